"""A launched step's results, which stay on the device until the host asks for them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from atom_jax.probes import Site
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


class Results(NamedTuple):
    """A step's results on the host."""

    tokens: Int[np.ndarray, " rows"]
    logprobs: list[RowLogprobs] | None  # one for each row, if any row asked
    prompt_logprobs: list[tuple[int, int, list[RowLogprobs]]]  # request id, first position, entries
    captured: dict[Site, np.ndarray]  # a row for each of the step's tokens


@dataclasses.dataclass
class Launched:
    """The steps of a burst share one array."""

    plan: Plan
    last_tokens: Int[Array, "*steps slots_plus_1"]
    step: int = 0
    sampled: Logprobs | None = None
    top: int = 0  # the most alternatives that a row asked for
    scores: Sequence[PromptScores] = ()
    captured: Mapping[Site, Array] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        results = [self.last_tokens, self.sampled, [score.logprobs for score in self.scores]]
        for array in jax.tree.leaves([results, self.captured]):
            if array.sharding.addressable_devices:  # not if they lie on other hosts
                array.copy_to_host_async()

    def read(self) -> Results:
        """It waits for the step."""
        return Results(
            np.atleast_2d(np.asarray(self.last_tokens))[self.step, self.plan.slots],
            None if self.sampled is None else _rows(self.sampled, self.plan.num_rows, self.top),
            [(request, at, _rows(found, count)) for request, at, count, found in self.scores],
            {site: np.asarray(rows) for site, rows in self.captured.items()},
        )
