"""Compiling grammars for a vocabulary, and keeping the latest."""

import collections
import dataclasses
import threading
import weakref
from typing import TYPE_CHECKING, Any

from atom_jax.config import Tokenizer
from atom_jax.requests import StructuredOutputsParams
from atom_jax.text.grammar import trial_process
from atom_jax.text.grammar.definitions import source_of, takes_every_escape
from atom_jax.text.grammar.escapes import Escapes
from atom_jax.text.grammar.trial import Trials, holding

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 128
_CACHED_SECONDS = 4.0  # of compiling, which stands for the memory that the grammars hold
_CACHED_CHARACTERS = 16 << 20


@dataclasses.dataclass(eq=False)
class Grammar:
    """A compiled grammar. All of its matchers share one lexer, which grows as they use it."""

    start: "LLMatcher"  # has seen nothing
    vocabulary: "LLTokenizer"
    escapes: Escapes | None  # for a grammar of JSON
    compile_seconds: float
    spoiled: bool = False  # a matcher failed, which may have left the lexer unusable


class _Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: tuple[int, ...]) -> None:
        from llguidance import hf

        size = max(vocab_size, len(tokenizer))
        self._vocabulary = hf.from_tokenizer(tokenizer, size, list(eos))
        self._escapes = Escapes(self._vocabulary)
        special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values()]
        self._trials = Trials(size, special_tokens)
        self._lock = threading.Lock()  # guards the two below
        # By source, the latest last. A text says why that grammar was refused.
        self._cache = collections.OrderedDict[str, Grammar | str]()
        self._under_way: weakref.WeakValueDictionary[str, threading.Lock] = (
            weakref.WeakValueDictionary()
        )

    def compile(self, source: str) -> Grammar:
        with self._lock:
            turn = self._under_way.setdefault(source, threading.Lock())
        with holding(turn):  # a burst of requests with one schema compiles it once
            if (found := self._look_up(source)) is None:
                found = self._compile(source)
                self._keep(source, found)
        if isinstance(found, str):
            raise ValueError(found)
        return found

    def _compile(self, source: str) -> Grammar | str:
        try:
            with self._trials.passed(source) as passed:
                start = trial_process.call_with_stack(
                    lambda: trial_process.start_matcher(self._vocabulary, passed.source),
                    2 * trial_process.STACK_BYTES,
                )
        except ValueError as refusal:
            return str(refusal)
        escapes = self._escapes if takes_every_escape(passed.source) else None
        return Grammar(start, self._vocabulary, escapes, passed.seconds)

    def _look_up(self, source: str) -> Grammar | str | None:
        with self._lock:
            found = self._cache.get(source)
            if found is None or (isinstance(found, Grammar) and found.spoiled):
                return None
            self._cache.move_to_end(source)
            return found

    def _keep(self, source: str, result: Grammar | str) -> None:
        with self._lock:
            self._cache[source] = result
            self._cache.move_to_end(source)
            while len(self._cache) > 1 and self._is_overfull():
                self._cache.popitem(last=False)

    def _is_overfull(self) -> bool:
        grammars = [found for found in self._cache.values() if isinstance(found, Grammar)]
        return (
            len(self._cache) > _CACHED_GRAMMARS
            or sum(grammar.compile_seconds for grammar in grammars) > _CACHED_SECONDS
            or sum(map(len, self._cache)) > _CACHED_CHARACTERS
        )


_compilers: "weakref.WeakKeyDictionary[Any, dict[Any, _Compiler]]" = weakref.WeakKeyDictionary()
_indexing = threading.Lock()  # or each request of a burst would index the vocabulary


def compile_grammar(
    wanted: StructuredOutputsParams, tokenizer: Tokenizer, vocab_size: int, eos: tuple[int, ...]
) -> Grammar:
    """Compile a request's constraint into a grammar over the tokenizer's vocabulary.

    Other threads run meanwhile, except for a second or two at a tokenizer's first use.
    """
    if tokenizer is None or not eos:
        raise ValueError("Structured output needs a tokenizer, with an end-of-sequence token.")
    source = source_of(wanted)
    with _indexing:
        known = _compilers.setdefault(tokenizer, {})
        if (vocab_size, eos) not in known:
            known[vocab_size, eos] = _Compiler(tokenizer, vocab_size, eos)
    return known[vocab_size, eos].compile(source)
