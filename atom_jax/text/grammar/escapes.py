r"""The escapes that JSON allows and llguidance does not: `\/`, and `\u00e7` under a `pattern`.

Where llguidance has allowed a backslash, banning the rest of such an escape would force the model
to write another character. So the escape is allowed wherever its character is, and llguidance is
shown that character in its place.
"""

import functools
import itertools
import json
import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_HEX = rb"[0-9a-fA-F]"
_HIGH_SURROGATE = rb"\\u[dD][89abAB]" + _HEX * 2
_ESCAPE = re.compile(
    rb"(?P<unfinished>%s(?:\\(?:u(?:[dD](?:[c-fC-F]%s?)?)?)?)?\Z|\\(?:u%s{0,3})?\Z)"
    % (_HIGH_SURROGATE, _HEX, _HEX)
    + rb"|(?P<foreign>%s\\u[dD][c-fC-F]%s{2}|\\u(?![dD][89a-fA-F])%s{4}|\\/)"
    % (_HIGH_SURROGATE, _HEX, _HEX)
    + rb"|\\.",
    re.DOTALL,
)
_FIRST_HIGH, _FIRST_LOW, _LAST_LOW = 0xD800, 0xDC00, 0xDFFF


def _usual_spelling(character: str) -> bytes:
    """How llguidance writes a character in a string."""
    return json.dumps(character, ensure_ascii=character == "\x7f")[1:-1].encode()


def respell(text: bytes) -> tuple[bytes, bytes]:
    """The text with its escapes as llguidance writes them, and an escape that it leaves open."""
    unfinished = b""

    def replace(escape: re.Match[bytes]) -> bytes:
        nonlocal unfinished
        if escape["unfinished"]:
            unfinished = escape[0]
            return b""
        return _usual_spelling(json.loads(b'"%s"' % escape[0])) if escape["foreign"] else escape[0]

    return _ESCAPE.sub(replace, text), unfinished


def _code_points(unfinished: bytes) -> list[range]:
    """The characters that an open escape may still become."""

    def units(escape: bytes) -> tuple[int, int]:
        digits = escape[2:6]
        return int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16)

    def paired(high: int, low: int) -> int:
        return 0x10000 + ((high - _FIRST_HIGH) << 10) + low - _FIRST_LOW

    (first, last), (first_low, last_low) = units(unfinished), units(unfinished[6:])
    return [
        range(first, min(last + 1, _FIRST_HIGH)),
        range(max(first, _LAST_LOW + 1), last + 1),
        range(
            paired(max(first, _FIRST_HIGH), max(first_low, _FIRST_LOW)),
            paired(min(last, _FIRST_LOW - 1), min(last_low, _LAST_LOW)) + 1,
        ),
    ]


class OpenEscape(NamedTuple):
    """A sequence's text ends inside an escape."""

    before: "LLMatcher"  # at its backslash
    text: bytes
    is_foreign: bool  # llguidance does not follow it, so its own mask means nothing


class Escapes:
    """What the tokens of one vocabulary have to do with escapes."""

    def __init__(self, vocabulary: "LLTokenizer") -> None:
        self._spellings = [
            b"" if vocabulary.is_special_token(token) else vocabulary.decode_bytes([token])
            for token in range(vocabulary.vocab_size)
        ]
        ids = {spelling: token for token, spelling in enumerate(self._spellings) if spelling}
        self._byte_ids = {text[0]: token for text, token in ids.items() if len(text) == 1}
        self.with_backslash = {token for token, text in enumerate(self._spellings) if b"\\" in text}
        twins = {t: ids.get(b"".join(respell(self._spellings[t]))) for t in self.with_backslash}
        pairs = [(token, twin) for token, twin in twins.items() if twin not in (None, token)]
        self._foreign_ids, self._twin_ids = np.array(pairs, np.int32).reshape(-1, 2).T
        self._continuations = functools.cache(self._find_continuations)

    def _fitting(self, state: "LLMatcher", text: bytes) -> int:
        """How many of these bytes may follow."""
        known = itertools.takewhile(self._byte_ids.__contains__, text)
        tokens = [self._byte_ids[byte] for byte in known]
        return state.validate_tokens(tokens) if tokens else 0

    def _fits(self, state: "LLMatcher", text: bytes) -> bool:
        return self._fitting(state, text) == len(text)

    def _after(self, state: "LLMatcher", text: bytes) -> "LLMatcher":
        state = state.deep_copy()
        state.consume_tokens([self._byte_ids[byte] for byte in text])
        return state

    def follow(
        self, state: "LLMatcher", escape: OpenEscape | None, token: int
    ) -> tuple["LLMatcher | None", OpenEscape | None]:
        """The state after a token, or `None` if llguidance can consume it; and the escape left."""
        text = (escape.text if escape else b"") + self._spellings[token]
        before = escape.before if escape else state
        respelled, unfinished = respell(text)
        as_written = text.removesuffix(unfinished)
        # llguidance would not recognise a declared key that is spelled with escapes.
        is_foreign = escape is not None and (escape.is_foreign or respelled != as_written)
        is_foreign = is_foreign or not state.validate_tokens([token])
        whole = respelled if is_foreign else as_written
        if not (is_foreign or unfinished) or not self._fits(before, whole):
            return None, None
        before = self._after(before, whole)
        is_in_string = unfinished and not self._fits(before, rb"\q")  # rather than in reasoning
        left_open = OpenEscape(before, unfinished, is_foreign) if is_in_string else None
        return before if is_foreign else None, left_open

    def allow_whole(self, masks: Int[np.ndarray, "rows words"], rows: list[int]) -> None:
        r"""Allow a token such as `:\/\/` where both `://` and a backslash are allowed."""
        backslash = self._byte_ids.get(ord("\\"))
        if not len(self._twin_ids) or backslash is None:
            return
        column = np.array(rows, np.intp)[:, None]
        twins = masks[column, self._twin_ids >> 5] >> (self._twin_ids & 31)
        allowed = twins & (masks[column, backslash >> 5] >> (backslash & 31)) & 1
        bits = allowed << (self._foreign_ids & 31)
        np.bitwise_or.at(masks, (column, self._foreign_ids >> 5), bits)

    def allow_rest(self, mask: Int[np.ndarray, " words"], escape: OpenEscape) -> None:
        """Allow the tokens that go on with an open escape."""
        if escape.is_foreign:
            mask[:] = 0
        # In a string of any text, llguidance follows a `\u` itself, and few tokens need a look.
        is_followed = not escape.is_foreign and self._fits(escape.before, rb"\u00e7")
        octets, shape = mask.data.cast("B"), re.sub(_HEX, b"0", escape.text)
        for token in self._continuations(shape, is_followed):
            if self._can_follow(escape.before, escape.text + self._spellings[token]):
                octets[token >> 3] |= 1 << token % 8
            else:
                octets[token >> 3] &= ~(1 << token % 8)

    def _find_continuations(self, shape: bytes, is_followed: bool) -> list[int]:
        """The tokens that may go on with an escape of this shape, whose digits are all 0."""
        rest = rb"\u0000"[len(shape) % 6 :]
        each = [_HEX if byte == ord("0") else re.escape(bytes([byte])) for byte in rest]
        pattern = b"".join(rb"(?:%s|\Z)" % one for one in each)
        if is_followed and shape not in (rb"\u0000", b"\\u0000\\"):  # between two surrogates
            pattern += rb'.*"'  # it may end a key
        if shape == b"\\":
            pattern += b"|/"
        begins = re.compile(pattern).match
        return [token for token, text in enumerate(self._spellings) if text and begins(text)]

    def _can_follow(self, state: "LLMatcher", text: bytes) -> bool:
        whole, unfinished = respell(text)
        if not self._fits(state, whole):
            return False
        return not unfinished or any(
            self._any_fits(state, whole, characters) for characters in _code_points(unfinished)
        )

    def _any_fits(self, state: "LLMatcher", lead: bytes, characters: range) -> bool:
        point = characters.start
        while point < characters.stop:
            spelling = _usual_spelling(chr(point))
            unread = len(lead + spelling) - self._fitting(state, lead + spelling)
            if not unread:
                return True
            # Skip the characters that share the bytes up to the one refused. UTF-8 has 6 bits each.
            block = 64 ** (unread - 1) if point >= 0x80 else 1
            point += block - point % block
        return False
