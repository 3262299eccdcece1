"""The program that compiles grammars on trial. A grammar may crash it, and harms nothing else.

It is run by its path, and imports neither this package nor JAX. Messages are lines of JSON: first
the vocabulary, then a grammar and its time limit, each of which gets one answer.
"""

import concurrent.futures
import contextlib
import functools
import json
import os
import resource
import runpy
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

MAX_MEMORY_BYTES = 384 << 20
STACK_BYTES = 64 << 20  # llguidance's compiler recurses for each rule, reference and property

# By a word of llguidance's error.
_ADVICE = {
    "coerce_one_of": 'To do so, add "x-guidance": {"coerce_one_of": true} at the schema\'s top.',
    "uniqueItems": "No grammar can forbid repeats: leave that out, and drop them afterwards.",
}

_stack_size_lock = threading.Lock()


def call_with_stack(work: Callable[[], T], stack_bytes: int) -> T:
    """Run `work` on a new thread, since only a new thread's stack can be sized."""
    with concurrent.futures.ThreadPoolExecutor(1, "atom_jax-compile") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(stack_bytes)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def start_matcher(vocabulary: "LLTokenizer", source: str) -> "LLMatcher":
    """Compile a grammar, into a matcher that has seen nothing."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some faults show only now, and the copies inherit the work
    if matcher.is_error():
        cause = f"{matcher.get_error():.600}".strip()
        advice = "".join(f" {text}" for word, text in _ADVICE.items() if word in cause)
        raise ValueError(f"The schema or grammar does not compile: {cause}.{advice}")
    return matcher


class _StandInTokenizer:
    """Bytes, with the real vocabulary's size and special tokens, which a grammar may name.

    Indexing the real vocabulary would take seconds after every crash.
    """

    bos_token_id = None

    def __init__(self, size: int, special_tokens: list[str]) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.tokens += [token.encode() for token in ("<|end of trial|>", *special_tokens)]
        self.special_token_ids = list(range(256, len(self.tokens)))
        self.eos_token_id = self.special_token_ids[0]
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _rewrite(source: str, byte_vocabulary: "LLTokenizer") -> str:
    """The list of grammars, with GBNF converted to Lark and each schema made enforceable."""
    from llguidance import gbnf_to_lark

    try:
        listing = json.loads(source)
        for grammar in listing["grammars"]:
            if "lark_grammar" in grammar:
                grammar["lark_grammar"] = gbnf_to_lark.any_to_lark(grammar["lark_grammar"])
        schemas = [grammar.get("json_schema") for grammar in listing["grammars"]]
    except Exception as error:  # the converter raises a bare Exception
        raise ValueError(f"The grammar is neither Lark nor GBNF: {error!s:.600}") from None
    for schema in schemas:
        _schemas_module()["make_enforceable"](schema, byte_vocabulary)
    return json.dumps(listing)


@functools.cache
def _schemas_module() -> dict[str, Any]:
    """Importing it by name would import the package, and so JAX."""
    return runpy.run_path(os.path.join(os.path.dirname(__file__), "schemas.py"))


def _serve() -> None:
    from llguidance import LLTokenizer, TokenizerWrapper

    stand_in = _StandInTokenizer(**json.loads(sys.stdin.readline()))
    vocabulary = LLTokenizer(TokenizerWrapper(stand_in), slices=[])
    for line in sys.stdin:
        request, started = json.loads(line), time.process_time()
        # SIGPROF ends the process. It counts CPU time, so a busy machine refuses no more grammars.
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        try:
            source = _rewrite(request["source"], vocabulary)
            start_matcher(vocabulary, source)
            answer = {"source": source, "seconds": time.process_time() - started}
        except ValueError as refusal:
            answer = {"refusal": str(refusal)}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    call_with_stack(_serve, STACK_BYTES)
