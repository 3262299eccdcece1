"""Tokens to text, one at a time, up to a stop string."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from atom_jax.requests import SamplingParams
from atom_jax.text.chat_sampling import ChatSamplingParams
from atom_jax.text.stops import AnswerStopFinder, StopFinder, StopMatch

_REPLACEMENT = "\ufffd"
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")  # SentencePiece's fallback


@functools.cache
def _byte_of_symbol() -> dict[str, int]:
    """The alphabet of byte-level BPE."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {symbol: byte for byte, symbol in bytes_to_unicode().items()}


def _find_lead(backend: Tokenizer) -> list[int]:
    """A token that is whole text and is never skipped, if the vocabulary has one."""
    lead: list[int] = []
    for token in range(backend.get_vocab_size()):
        text = backend.decode([token], skip_special_tokens=True)
        if text.strip() and _REPLACEMENT not in text:
            lead = [token]
            # A byte is the last resort, since it is decoded together with any bytes that follow.
            if not _BYTE_PIECE.fullmatch(backend.id_to_token(token) or ""):
                break
    return lead


class Decoder:
    """The Rust tokenizer inside a transformers one, set up to continue a text.

    SentencePiece drops the space before a text's first word, so continuations are decoded after a
    fixed `lead`. The prompt's own end would not do: it may begin or end inside a character.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(
                f"{type(tokenizer).__name__} cannot decode a stream. Load a tokenizer that has a "
                "tokenizer.json, or pass detokenize=False."
            )
        self.backend = tokenizer.backend_tokenizer
        self.lead = _find_lead(self.backend)
        self._lead_text = self.backend.decode(self.lead)

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of each special token, and of the others that were added to the vocabulary."""
        return {id_: each.content for id_, each in self.backend.get_added_tokens_decoder().items()}

    def text_of(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        text = self.backend.decode([*self.lead, *tokens], skip_special_tokens)
        return text[len(self._lead_text) :]

    def bytes_of(self, token: int) -> bytes:
        """Exact also for a token that is only part of a character."""
        text, piece = self.text_of([token]), self.backend.id_to_token(token) or ""
        if _REPLACEMENT not in text or _REPLACEMENT in piece:
            return text.encode()
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return bytes(_byte_of_symbol()[symbol] for symbol in piece)


class Detokenizer:
    """The incremental detokenizer of one sequence, with its stop strings.

    `text` only grows, until a stop string cuts it; `settled_text` is never taken back.
    """

    def __init__(
        self,
        decoder: Decoder,
        prompt: Sequence[int],
        options: SamplingParams,
        is_valid: Callable[[str], bool] | None = None,
    ) -> None:
        """With `is_valid`, a stop string counts only if it leaves a text that passes."""
        self.text, self._is_valid = "", is_valid
        self._decoder, self._skip = decoder, options.skip_special_tokens
        follows_text = len(prompt) > 1 or decoder.text_of(prompt, self._skip)  # not a lone BOS
        self._stream = DecodeStream(decoder.lead if follows_text else [], self._skip)
        self._held: list[int] = []  # tokens that have given no text yet
        self._joins_added = options.spaces_between_special_tokens is False and not self._skip
        self._follows_added = False

        chat = options if isinstance(options, ChatSamplingParams) else None
        self._skipped_ids = chat.skipped_token_ids if chat else frozenset()
        self._keep_stop = options.include_stop_str_in_output
        self._stops_from = 0  # a stop string that ends before this character does not count
        self._stops: StopFinder | AnswerStopFinder | None = None
        if stops := options.stop:
            self._stops = AnswerStopFinder(stops, chat.markup) if chat else StopFinder(stops)

    def push(self, token: int, *, may_stop: bool = True) -> str | None:
        """Add a token. Returns the stop string that it completes, if any."""
        if token in self._skipped_ids:
            return None
        self._held.append(token)
        try:
            piece = self._stream.step(self._decoder.backend, token)
        except Exception:  # a bare Exception: a stray byte changed how earlier ones decode
            self._stream = DecodeStream(self._decoder.lead, self._skip)
            piece = self._stream.step(self._decoder.backend, self._held)
        if piece is None:
            return None
        self._held = []
        if self._joins_added:
            added = self._decoder.added_tokens.get(token)
            piece = added if added and self._follows_added else piece
            self._follows_added = added is not None
        return self._cut_at_first(self._extend(piece, may_stop))

    def flush(self, *, may_stop: bool = True, cut_short: bool = True) -> str | None:
        """Add the text that was held back when the sequence ends, less an unfinished character.

        `cut_short` says that the model had more to write.
        """
        piece = self._decoder.text_of(self._held, self._skip)
        if not b"".join(map(self._decoder.bytes_of, self._held)).endswith(_REPLACEMENT.encode()):
            piece = piece.rstrip(_REPLACEMENT)  # they stand for bytes; the model did not write them
        self._held = []
        matches = self._extend(piece, may_stop)
        if self._stops:
            matches += self._stops.finish(cut_short=cut_short)
        return self._cut_at_first(matches)

    @property
    def settled_text(self) -> str:
        """The text, less an ending that a stop string may yet cut off."""
        if self._stops is None:
            return self.text
        return self.text[: self._stops.checked if self._keep_stop else self._stops.settled]

    def _extend(self, piece: str, may_stop: bool) -> list[StopMatch]:
        self.text += piece
        if not may_stop:
            self._stops_from = len(self.text) + 1
        return self._stops.feed(piece) if self._stops else []

    def _cut_at_first(self, matches: list[StopMatch]) -> str | None:
        for match in sorted(matches):
            if match.end >= self._stops_from:
                kept = self.text[: match.end if self._keep_stop else match.start]
                if self._is_valid is None or self._is_valid(kept):
                    self.text = kept
                    return match.stop
        return None
