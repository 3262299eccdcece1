"""Whether a text is whole under a grammar. A stop string counts only where it is."""

import time

from atom_jax.text.grammar.compiler import Grammar
from atom_jax.text.grammar.escapes import respell

# Checks run between steps, so a request has an allowance of CPU time, which ordinary use refills.
_MOST_SECONDS, _SECONDS_A_CHECK, _SECONDS_A_CHARACTER = 0.2, 1e-3, 2e-5
_TOKENS_AT_ONCE = 8


class Allowance:
    """The time that one request's sequences have left for their checks."""

    def __init__(self) -> None:
        self._seconds = _MOST_SECONDS

    def earn(self, new_characters: int) -> None:
        earned = _SECONDS_A_CHECK + _SECONDS_A_CHARACTER * new_characters
        self._seconds = min(self._seconds, _MOST_SECONDS) + earned

    def spend(self, seconds: float) -> None:
        self._seconds -= seconds
        if self._seconds < 0:
            raise ValueError("The grammar is too slow to check stop strings. Leave them out.")


class TextChecker:
    """Checks one sequence's texts. Each mostly continues the last, so only its new part is read."""

    def __init__(self, grammar: Grammar, allowance: Allowance) -> None:
        self._grammar, self._allowance = grammar, allowance
        self._read: str | None = None  # what `_state` has consumed, if that is known
        self._longest = 0

    def accepts(self, text: str) -> bool:
        self._allowance.earn(max(len(text) - self._longest, 0))
        self._longest = max(self._longest, len(text))
        if self._grammar.escapes and "\\" in text:
            text = b"".join(respell(text.encode())).decode()
        if self._read is None or not text.startswith(self._read):
            self._state, self._read = self._grammar.start.deep_copy(), ""
        new, self._read = text[len(self._read) :], None
        if not self._consume(new):
            return False
        self._read = text
        return self._state.is_accepting()

    def _consume(self, text: str) -> bool:
        tokens = self._grammar.vocabulary.tokenize_str(text, parse_special=True)
        for start in range(0, len(tokens), _TOKENS_AT_ONCE):
            part, began = tokens[start : start + _TOKENS_AT_ONCE], time.thread_time()
            fits = self._state.try_consume_tokens(part) == len(part)
            self._allowance.spend(time.thread_time() - began)
            if not fits:
                return False
        return True
