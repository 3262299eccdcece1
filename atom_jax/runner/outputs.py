"""A launched step's results, which stay on the device until the host asks for them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, Shaped

from atom_jax.hooks import Site
from atom_jax.runner.scoring import PromptLogprobs, PromptScores
from atom_jax.sampling.draw import Logprobs
from atom_jax.scheduler import Plan
from atom_jax.scheduler.plan import Column


class RowLogprobs(NamedTuple):
    """One token's logprob and rank, and the likeliest tokens at its place."""

    chosen: float
    rank: int
    top_ids: list[int]
    top: list[float]


class StepOutput(NamedTuple):
    """A step's results on the host."""

    tokens: Int[np.ndarray, "rows width"]
    counts: Int[np.ndarray, " rows"]  # how many of each row's tokens are real
    logprobs: list[list[RowLogprobs]] | None  # like `tokens`, if any row asked
    prompt_logprobs: list[PromptLogprobs]
    captured: dict[Site, Shaped[np.ndarray, "tokens ..."]]


@dataclasses.dataclass
class LaunchedStep:
    """A step that the device may still be working on."""

    plan: Plan
    # For one step, every slot's last token. Otherwise `[width + 1, rows]`: tokens, then counts.
    tokens: Array
    logprobs: Logprobs | None = None
    top: int = 0  # the most alternatives that a row asked for
    scores: PromptScores | None = None
    captured: dict[Site, Array] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        scores = self.scores and self.scores.slices
        for array in jax.tree.leaves([self.tokens, self.logprobs, scores, self.captured]):
            if array.sharding.addressable_devices:  # not if they lie on other hosts
                array.copy_to_host_async()

    def wait(self) -> StepOutput:
        """The results, once the device has them."""
        plan, drawn = self.plan, np.asarray(self.tokens)
        if plan.width == 1:
            tokens, counts = drawn[plan.slots, None], plan.reserved
        else:
            tokens, counts = drawn[:-1, : plan.num_rows].T, drawn[-1, : plan.num_rows]
        return StepOutput(
            tokens=tokens,
            counts=counts,
            logprobs=None
            if self.logprobs is None
            else _by_row(self.logprobs, plan, counts, self.top),
            prompt_logprobs=self.scores.on_host() if self.scores else [],
            captured={site: np.asarray(rows) for site, rows in self.captured.items()},
        )


@dataclasses.dataclass
class LaunchedSeries(LaunchedStep):
    """A plan of several steps, each of which was a launch of its own."""

    steps: Sequence[LaunchedStep] = ()

    def wait(self) -> StepOutput:
        plan = self.plan
        tokens = np.zeros((plan.num_rows, plan.steps), np.int32)
        logprobs: list[list[RowLogprobs]] = [[] for _ in range(plan.num_rows)]
        for index, step in enumerate(self.steps):
            rows, output = np.flatnonzero(plan.reserved > index), step.wait()
            tokens[rows, index] = output.tokens[:, 0]
            for row, entries in zip(rows.tolist(), output.logprobs or (), strict=False):
                logprobs[row] += entries
        return StepOutput(tokens, plan.reserved, logprobs if any(logprobs) else None, [], {})


def _by_row(logprobs: Logprobs, plan: Plan, counts: Column, top: int) -> list[list[RowLogprobs]]:
    """A step has logprobs for each row or, with drafts, for each of its input tokens."""
    if not plan.drafts:
        return [[row] for row in _entries(logprobs, np.arange(plan.num_rows), top)]
    firsts, offsets = plan.counts.cumsum() - plan.counts, np.arange(plan.width)
    kept = iter(_entries(logprobs, (firsts[:, None] + offsets)[offsets < counts[:, None]], top))
    return [list(itertools.islice(kept, count)) for count in counts.tolist()]


def _entries(logprobs: Logprobs, index: Column, top: int) -> list[RowLogprobs]:
    chosen, rank, ids, values = (np.asarray(column)[index] for column in logprobs)
    columns = (column.tolist() for column in (chosen, rank, ids[:, :top], values[:, :top]))
    return list(map(RowLogprobs._make, zip(*columns, strict=True)))
