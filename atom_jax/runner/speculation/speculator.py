"""`Speculator`: the part of a runner that launches steps with drafts."""

import functools
from typing import Any, NamedTuple

import numpy as np

from atom_jax.models.graph import Weights
from atom_jax.runner.buckets import Bucket
from atom_jax.runner.inputs import PackedStep, blank_large_write
from atom_jax.runner.spec import RunnerSpec
from atom_jax.runner.speculation import draft_model, history, step
from atom_jax.runner.speculation.proposer import Launch, ProposerState
from atom_jax.runner.speculation.step import Verified
from atom_jax.runner.state import Stage, Zeros, page_table_width
from atom_jax.scheduler import Plan


class DraftedStep(NamedTuple):
    """A launched step with drafts, with the inputs that its later stages read again."""

    bucket: Bucket
    packed: PackedStep
    verified: Verified
    logits: step.AllLogits


class Speculator:
    """Launches a replica's speculative programs, and keeps its proposer informed."""

    def __init__(
        self, spec: RunnerSpec, num_pages: int, stage: Stage, launch: Launch, zeros: Zeros
    ) -> None:
        assert spec.speculation is not None
        self._spec, self._stage, self._launch = spec, stage, launch
        self._proposer, self._max_drafts = spec.speculation.proposer, spec.speculation.max_drafts
        self.logits = zeros((spec.most_verified, spec.config.vocab_size), np.float32, stage.whole)
        self._progress = None
        if isinstance(self._proposer, draft_model.DraftModel):
            self._progress = draft_model.ReadingProgress(
                slots=spec.max_num_seqs,
                width=page_table_width(spec, num_pages),
                pool_pages=num_pages * len(spec.cache.windows),
                page_size=spec.page_size,
            )

    def follow(self, weights: Weights, plan: Plan) -> None:
        """Before every step: give the proposer the tokens that no step will show it."""
        if plan.admitted and isinstance(self._proposer, history.HistoryProposer):
            for writes in history.cached_tokens(plan.admitted):
                self._write_history(writes)
        if self._progress is not None:
            for runs, size in self._progress.follow(plan, self._max_drafts):
                self._catch_up(weights, runs, size)

    def dummy_follow(self, weights: Weights) -> None:
        """Launch every program that `follow` may, on padding alone."""
        if isinstance(self._proposer, history.HistoryProposer):
            self._write_history(blank_large_write(fields=3))
        for size in draft_model.CATCH_UP_TOKENS if self._progress else ():
            self._catch_up(weights, draft_model.blank_runs(), size)

    def run(self, weights: Weights, bucket: Bucket, packed: PackedStep) -> DraftedStep:
        """Launch a step. Unless some row adjusts its logits, that also accepts its drafts."""
        stage = self._stage
        stage.state, self.logits, stage.last_tokens, verified = self._program("step", bucket)(
            weights,
            stage.state,
            self.logits,
            stage.last_tokens,
            packed,
            model=stage.model,
            bucket=bucket,
        )
        return DraftedStep(bucket, packed, verified, self.logits)

    def _program(self, name: str, bucket: Bucket) -> Any:
        """One launch on a GPU, and a launch for each part on a CPU."""
        if self._spec.fused:
            fused = step.fused(self._spec.uses_command_buffers(bucket))
            return functools.partial(self._launch, getattr(fused, name))
        parts: Any = step.draft_and_verify if name == "step" else step.catch_up
        return functools.partial(parts, launch=self._launch)

    @property
    def _state(self) -> ProposerState:
        assert self._stage.state.proposer is not None
        return self._stage.state.proposer

    @_state.setter
    def _state(self, state: ProposerState) -> None:
        self._stage.state = self._stage.state._replace(proposer=state)

    def _write_history(self, writes: history.HistoryWrites) -> None:
        written = self._launch(history.write_history, self._state.by_slot, writes)
        self._state = self._state._replace(by_slot=written)

    def _catch_up(self, weights: Weights, runs: draft_model.CatchUp, size: int) -> None:
        bucket = Bucket(size, draft_model.CATCH_UP_ROWS, decode_only=False)
        self._state = self._program("catch_up", bucket)(
            weights["drafter"],
            self._state,
            self._stage.state.page_tables[0],
            runs,
            model=self._stage.model,
            bucket=bucket,
        )
