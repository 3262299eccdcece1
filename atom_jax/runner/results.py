"""A launched step's results, which stay on the device until the host asks for them."""

import dataclasses
from collections.abc import Iterator, Sequence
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


def _rows(logprobs: Logprobs, count: int, top: int | None = None) -> list[RowLogprobs]:
    chosen, rank, ids, values = (np.asarray(column)[:count] for column in logprobs)
    columns = (column.tolist() for column in (chosen, rank, ids[:, :top], values[:, :top]))
    return list(map(RowLogprobs._make, zip(*columns, strict=True)))


@dataclasses.dataclass
class Launched:
    """Reading any of its results waits for the step. The steps of a burst share one array."""

    plan: Plan
    last_tokens: Int[Array, "*steps slots_plus_1"]
    step: int = 0
    sampled: Logprobs | None = None
    top: int = 0  # the most alternatives that a row asked for
    scores: Sequence[PromptScores] = ()

    def __post_init__(self) -> None:
        results = [self.last_tokens, self.sampled, [score.logprobs for score in self.scores]]
        for array in jax.tree.leaves(results):
            array.copy_to_host_async()

    def tokens(self) -> Int[np.ndarray, " rows"]:
        return np.atleast_2d(np.asarray(self.last_tokens))[self.step, self.plan.slots]

    def logprobs(self) -> list[RowLogprobs] | None:
        """One for each row, if any row asked."""
        return None if self.sampled is None else _rows(self.sampled, self.plan.num_rows, self.top)

    def prompt_logprobs(self) -> Iterator[tuple[int, int, list[RowLogprobs]]]:
        """Request id, first position, and one entry a position."""
        for request_id, position, count, logprobs in self.scores:
            yield request_id, position, _rows(logprobs, count)
