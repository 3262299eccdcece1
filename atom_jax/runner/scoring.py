"""Prompt logprobs: the head runs again, on the hidden states that a step left for its prompts.

A step's logits would take gigabytes, so its scored tokens are cut into slices of one height. The
slices run across prompts, and each is one launch in which the logits are only scratch space. So
none has to be waited for, and the host runs ahead as it does in any other prefill.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from atom_jax.models import transformer
from atom_jax.models.graph import Weights
from atom_jax.runner.programs import AllHidden, compiler_options
from atom_jax.runner.state import StageModel
from atom_jax.sampling import draw
from atom_jax.sampling.draw import Logprobs
from atom_jax.scheduler import Plan
from atom_jax.scheduler.plan import Column


class ScoredRun(NamedTuple):
    """The tokens of one prompt that a step scores."""

    request_id: int
    position: int  # of the first target in its prompt
    source: int  # where the token before that one lies among the step's
    targets: tuple[int, ...]
    top: int  # the alternatives that the request asks for


class PromptLogprobs(NamedTuple):
    """The logprobs of a request's prompt tokens from `position` on, as NumPy arrays."""

    request_id: int
    position: int
    logprobs: Logprobs


class PromptScores(NamedTuple):
    """A step's prompt logprobs on the device. The runs lie end to end in the slices."""

    runs: list[ScoredRun]
    slices: list[Logprobs]

    def on_host(self) -> list[PromptLogprobs]:
        """Each run's logprobs, once the device has them."""
        slices = jax.tree.map(np.asarray, self.slices)
        width = max(run.top for run in self.runs)
        whole = [
            np.concatenate([part[:, :width] if part.ndim == 2 else part for part in column])
            for column in zip(*slices, strict=True)
        ]
        found, start = [], 0
        for run in self.runs:
            end = start + len(run.targets)
            logprobs = Logprobs._make(column[start:end] for column in whole)
            found.append(PromptLogprobs(run.request_id, run.position, logprobs))
            start = end
        return found


def scored_runs(plan: Plan) -> list[ScoredRun]:
    """What a plan's chunks ask to have scored."""
    runs, first_token = [], int(plan.counts[: plan.num_decodes].sum())
    for chunk in plan.chunks:
        request = chunk.request
        unwanted = max(request.scores_from - chunk.start, 0)
        if targets := chunk.targets[unwanted:]:
            position, top = chunk.start + unwanted + 1, request.sampling.prompt_logprobs or 0
            runs.append(ScoredRun(request.id, position, first_token + unwanted, targets, top))
        first_token += len(chunk.tokens)
    return runs


def in_slices(runs: Sequence[ScoredRun], height: int) -> Iterator[tuple[Column, Column]]:
    """The runs' sources and targets, `height` at a time."""
    sources = np.concatenate([np.arange(len(run.targets)) + run.source for run in runs])
    targets = np.concatenate([run.targets for run in runs])
    for start in range(0, len(targets), height):
        yield sources[start : start + height], targets[start : start + height]


@functools.partial(jax.jit, static_argnames=("model", "top"), compiler_options=compiler_options())
def score(
    weights: Weights,
    hidden: AllHidden,
    sources_and_targets: Int[Array, "2 rows"],
    *,
    model: StageModel,
    top: int,
) -> Logprobs:
    """The logprob of each target after the step's token at its source."""
    sources, targets = sources_and_targets
    logits = transformer.head(model.graph, weights, hidden[sources], model.ops)
    rows, invariant = np.arange(len(targets)), model.ops.kernels.batch_invariant
    return draw.logprobs(logits, targets, rows, top=top, batch_invariant=invariant)
