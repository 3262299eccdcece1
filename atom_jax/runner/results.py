"""A launched step's results, which stay on the device until the host asks for them."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from atom_jax.sampling.draw import Logprobs
from atom_jax.scheduler import Plan


class RowLogprobs(NamedTuple):
    chosen: float
    rank: int
    top_ids: list[int]
    top: list[float]


class PromptScores(NamedTuple):
    """Logprobs of `length` prompt tokens from `position` on."""

    request_id: int
    position: int
    length: int
    logprobs: Logprobs


def _rows(logprobs: Logprobs, count: int) -> list[RowLogprobs]:
    columns = (np.asarray(column)[:count].tolist() for column in logprobs)
    return [RowLogprobs(*row) for row in zip(*columns, strict=True)]


class Launched:
    """Reading any of its results waits for the step. The steps of a burst share one array."""

    def __init__(
        self,
        plan: Plan,
        last_tokens: Int[Array, "*steps slots"],
        logprobs: Logprobs | None,
        scores: list[PromptScores],
        step: int = 0,
    ) -> None:
        self.plan, self._step = plan, step
        self._last_tokens, self._logprobs, self._scores = last_tokens, logprobs, scores
        for array in jax.tree.leaves([last_tokens, logprobs, [s.logprobs for s in scores]]):
            array.copy_to_host_async()

    def tokens(self) -> Int[np.ndarray, " rows"]:
        return np.atleast_2d(np.asarray(self._last_tokens))[self._step, self.plan.slots]

    def logprobs(self) -> list[RowLogprobs] | None:
        """One for each row, if any row asked."""
        return None if self._logprobs is None else _rows(self._logprobs, self.plan.num_rows)

    def prompt_logprobs(self) -> Iterator[tuple[int, int, list[RowLogprobs]]]:
        """Request id, first position, and one entry a position."""
        for request_id, position, count, logprobs in self._scores:
            yield request_id, position, _rows(logprobs, count)
