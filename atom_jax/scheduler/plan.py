"""What one step computes: all that the runner needs to know of the scheduler."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from atom_jax.requests import Request


class Admission(NamedTuple):
    """A sequence takes a slot in this step."""

    slot: int
    request: Request
    tokens: tuple[int, ...]  # the prompt, and what it generated before a preemption
    pages: tuple[int, ...]  # enough for all of `tokens`
    num_cached_tokens: int


class Chunk(NamedTuple):
    """A run of known tokens to prefill."""

    slot: int
    request: Request
    start: int
    tokens: tuple[int, ...]
    targets: tuple[int, ...]  # the prompt token after each of `tokens`, if it is to be scored
    samples: bool  # whether it reaches the end of what is known


class Plan(NamedTuple):
    """One row a sequence: first the decodes, then one row for each of `chunks`.

    A decode's input is the token last sampled in its slot, which the host may not have seen yet.
    """

    slots: Int[np.ndarray, " rows"]
    tickets: Int[np.ndarray, " rows"]
    starts: Int[np.ndarray, " rows"]  # position of the row's first token
    counts: Int[np.ndarray, " rows"]
    new_pages: Int[np.ndarray, " rows"]  # the page that a decode opens, or -1
    chunks: tuple[Chunk, ...]
    admitted: tuple[Admission, ...]
    preempted: tuple[int, ...]  # request ids
    max_tokens: int | None = None  # what `schedule` was held to

    @property
    def num_rows(self) -> int:
        return len(self.slots)

    @property
    def num_decodes(self) -> int:
        return len(self.slots) - len(self.chunks)

    @property
    def num_tokens(self) -> int:
        return int(self.counts.sum())

    def reordered(self, order: Int[np.ndarray, " rows"]) -> "Plan":
        """The same step with its decodes in another order."""
        rows = ("slots", "tickets", "starts", "counts", "new_pages")
        return self._replace(**{name: getattr(self, name)[order] for name in rows})
