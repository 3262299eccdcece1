"""Tokens to text, one at a time, up to a stop string."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from atom_jax.requests import SamplingParams

_CONTEXT_TOKENS = 8
_REPLACEMENT = "\ufffd"


def stream_backend(tokenizer: Any) -> Any:
    """The Rust tokenizer inside a transformers one."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(
            f"{type(tokenizer).__name__} cannot decode a stream. Load a tokenizer that has a "
            "tokenizer.json, or pass detokenize=False."
        )
    return tokenizer.backend_tokenizer


def _context(backend: Any, tokens: Sequence[int], skip_special_tokens: bool) -> list[int]:
    """The last few tokens, which decide whether the next one brings a leading space.

    The stream takes a text that ends in a broken character for unfinished, and would repeat it.
    """
    context = list(tokens[-_CONTEXT_TOKENS:])
    while context and backend.decode(context, skip_special_tokens).endswith(_REPLACEMENT):
        context.pop()
    return context


def token_text(backend: Any, before: Sequence[int], token: int) -> str:
    """How `token` reads after the tokens `before`: decoded alone, it could lose its space."""
    context = _context(backend, before[-1:], False)
    head, whole = backend.decode(context, False), backend.decode([*context, token], False)
    return whole[len(head) :] if whole.startswith(head) else backend.decode([token], False)


class Detokenizer:
    """`text` only grows, until a stop string cuts it; `settled_text` is never taken back."""

    def __init__(self, backend: Any, prompt: Sequence[int], options: SamplingParams) -> None:
        self.text = ""
        self._backend, self._skip = backend, options.skip_special_tokens
        self._stops = list(options.stop or ())
        self._keep_stop = options.include_stop_str_in_output
        self._stream = DecodeStream(_context(backend, prompt, self._skip), self._skip)
        self._held: list[int] = []  # tokens that have given no text yet

    def push(self, token: int, *, may_stop: bool = True) -> str | None:
        """Add a token. Returns the stop string that it completes, if any."""
        self._held.append(token)
        try:
            piece = self._stream.step(self._backend, token)
        except Exception:  # a bare Exception: a stray byte changed how earlier ones decode
            self._stream = DecodeStream([], self._skip)
            piece = self._stream.step(self._backend, self._held)
        if piece is None:
            return None
        self._held = []
        return self._extend(piece, may_stop)

    def flush(self, *, may_stop: bool = True) -> str | None:
        """At the end, add what was held, less a character that was cut short."""
        piece = self._backend.decode(self._held, self._skip).rstrip(_REPLACEMENT)
        self._held = []
        return self._extend(piece, may_stop)

    def _extend(self, piece: str, may_stop: bool) -> str | None:
        checked = len(self.text)
        self.text += piece
        matches = [
            (start + len(stop), start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := self.text.find(stop, max(checked - len(stop) + 1, 0))) >= 0
        ]
        if not matches:
            return None
        end, start, stop = min(matches)  # the first to complete; of those, the longest
        self.text = self.text[: end if self._keep_stop else start]
        return stop

    @property
    def settled_text(self) -> str:
        """The text, less an ending that may yet turn out to begin a stop string."""
        if not self._keep_stop:
            longest = max(map(len, self._stops), default=0)
            for start in range(max(len(self.text) - longest + 1, 0), len(self.text)):
                if any(stop.startswith(self.text[start:]) for stop in self._stops):
                    return self.text[:start]
        return self.text
