"""A sequence's captured rows, gathered from its steps."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Shaped

from atom_jax.hooks import Site
from atom_jax.requests import Request

Captured = Mapping[Site, Shaped[np.ndarray, "tokens ..."]]

_LIKELY_OUTPUT = 1024


class CapturedRows:
    """One sequence's captured activations.

    A row is written once, so one that is recomputed changes no result already handed out.

    Only a request's first sequence computes all of the prompt. The others are given it as `first`.
    """

    def __init__(self, request: Request, first: "CapturedRows | None") -> None:
        assert request.hooks is not None
        self._names, self._first, self._prompt = request.hooks.captures, first, len(request.prompt)
        self._filled = self._prompt if first else 0
        self._room = self._prompt + min(request.max_tokens, _LIKELY_OUTPUT)
        self._rows: dict[Site, np.ndarray] = {}
        self._skipped = 0

    def skip(self, count: int) -> None:
        """Keep no rows for the first positions. Call it before any is written."""
        self._skipped, self._prompt, self._room = count, self._prompt - count, self._room - count

    def _reserve(self, like: Captured, end: int) -> None:
        self._room = self._room if end <= self._room else 2 * end
        for site in self._names.values():
            old = self._rows.get(site, like[site][:0])
            if len(old) < self._room:
                # NumPy sums 16-bit floats in 16 bits, and cannot save bfloat16.
                dtype = old.dtype if np.issubdtype(old.dtype, np.integer) else np.dtype(np.float32)
                rows = np.empty((self._room, *old.shape[1:]), dtype)
                rows[: len(old)] = old
                self._rows[site] = rows

    def write(self, captured: Captured, offset: int, start: int, end: int) -> None:
        """The step's rows from `offset` on are those of the positions from `start` to `end`."""
        start, end = start - self._skipped, end - self._skipped
        if (filled := self._filled) >= end:
            return
        self._reserve(captured, end)
        for site, rows in self._rows.items():
            rows[filled:end] = captured[site][offset + filled - start : offset + end - start]
        self._filled = end

    def output(self, generated: int) -> dict[Site, np.ndarray]:
        """The rows so far, by site. The last token has not been read, so it has none."""
        if first := self._first:
            if first._filled < self._prompt:
                return first.output(0)
            self._reserve(first._rows, self._prompt)
            for site, rows in self._rows.items():
                rows[: self._prompt] = first._rows[site][: self._prompt]
            self._first = None
        count = min(self._filled, self._prompt + max(generated - 1, 0))
        return {name: self._rows[site][:count] for name, site in self._names.items() if count}
