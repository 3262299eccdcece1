"""The model runner: it launches a plan's forward pass and its sampling, and does not wait."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.stages import Traced
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from atom_jax.kernels.draw import Logits
from atom_jax.models.graph import Weights
from atom_jax.models.layers import Hidden
from atom_jax.runner import forward, inputs, programs, scoring
from atom_jax.runner.adapters import AdapterSlots
from atom_jax.runner.buckets import Bucket
from atom_jax.runner.hooks import HookStore, StepHooks
from atom_jax.runner.inputs import PackedStep
from atom_jax.runner.outputs import LaunchedSeries, LaunchedStep
from atom_jax.runner.pipeline import Feedback, hand_over
from atom_jax.runner.sampler import Masks, Sampler
from atom_jax.runner.scoring import PromptScores
from atom_jax.runner.spec import RunnerSpec
from atom_jax.runner.speculation.proposer import NO_DRAFT
from atom_jax.runner.speculation.speculator import DraftedStep, Speculator
from atom_jax.runner.state import Stage, allocate_stage, page_table_width
from atom_jax.sampling import metadata as sampling
from atom_jax.sampling.draw import Logprobs
from atom_jax.sampling.metadata import HostMetadata
from atom_jax.scheduler import Admission, PageCopy, Plan

Compiled = Mapping[Hashable, Callable[..., Any]]  # programs compiled ahead, by `program_key`
Compiler = Callable[[Hashable, Callable[[], Traced]], Callable[..., Any]]  # from a key and a trace
StageWeights = Sequence[Weights]  # one for each stage of a pipeline


@dataclasses.dataclass
class PendingStep:
    """A step whose forward pass has been launched, and whose sampling is yet to be finished."""

    plan: Plan
    metadata: HostMetadata
    hooks: StepHooks
    result: Array  # the logits; or, for several steps, `LaunchedStep.tokens`
    scores: PromptScores | None = None
    drafted: DraftedStep | None = None
    series: Sequence[LaunchedStep] = ()  # the plan's steps, if each was launched by itself

    def drafts(self) -> list[list[int]]:
        """Each row's drafts, once the device has them. Those on other hosts are `NO_DRAFT`."""
        assert self.drafted is not None
        drafts = self.drafted.verified.drafts
        shards = drafts.addressable_shards
        known = np.asarray(shards[0].data) if shards else np.full(drafts.shape, NO_DRAFT)
        rows = zip(known.tolist(), self.plan.counts.tolist(), strict=False)
        return [row[: count - 1] for row, count in rows]

    @property
    def grammar_rows(self) -> list[int]:
        """The rows that need a mask before they can be sampled."""
        return np.flatnonzero(self.metadata["has_grammar"]).tolist()


def program_key(
    program: Any, stage: Stage, arrays: tuple[object, ...], static: dict[str, Any]
) -> Hashable:
    """What tells one of a fused runner's programs from its others. Quick, and made of numbers."""
    shapes = (getattr(array, "shape", None) for array in arrays)
    bucket = tuple(static.get("bucket", ()))
    return program.__name__, stage.model.layers.start, *shapes, bucket, static.get("top")


class Runner:
    """One replica's KV cache and other device state. It is handed the weights at each step."""

    def __init__(self, spec: RunnerSpec, num_pages: int, replica: int = 0) -> None:
        self.spec, self.num_pages, self.replica = spec, num_pages, replica
        self.compiled: Compiled = {}
        self.compile_missing: Compiler | None = None  # by default, `jit` does
        self.on_new_bucket: Callable[[], object] | None = None  # which may have to be compiled
        self.buckets_met: set[Bucket] = set()
        self.stages = [
            allocate_stage(spec, num_pages, replica, index, self._zeros)
            for index in range(len(spec.layout.stages))
        ]
        first, self._last = self.stages[0], self.stages[-1]
        self._table_width = page_table_width(spec, num_pages)
        # By slot, and then a blank entry for rows that draw nothing.
        self._metadata = sampling.blank_metadata(spec.max_num_seqs + 1, spec.max_num_seqs)
        self._hooks = HookStore(spec.max_num_seqs, [(s.model.layers, s.whole) for s in self.stages])
        self._adapters = AdapterSlots(spec, self.stages, self._zeros)
        self._logits: dict[int, Logits] = {}  # the latest of each height
        # A bound method would make a cycle, and the pool would outlive `del llm`.
        launch = functools.partial(type(self)._call, weakref.proxy(self))
        self.sampler = Sampler(spec, self._last, launch, self._zeros)
        self.speculator = None
        if spec.speculation is not None:
            self.speculator = Speculator(spec, num_pages, first, launch, self._zeros)
        self._feedback = None
        if first is not self._last:
            send = functools.partial(self._hand_over, target=first.whole)
            self._feedback = Feedback(first, len(self.stages), send)
        # Virtual devices share a few threads, which a long queue of layers takes up: those left
        # would be too few to finish a collective.
        self._one_at_a_time = not spec.fused and len(first.layout.devices) > 1

    def forward(self, weights: StageWeights, plan: Plan) -> PendingStep:
        """Launch the model on a plan. Unless some row adjusts its logits, that draws the tokens."""
        self._admit(plan.admitted)
        for copy in plan.copies:
            self.copy_pages(copy)
        options = self._metadata[plan.slots] if plan.steps > 1 else self._metadata[:0]
        plain_draws = not options["adjusts_logits"].any() and (options["logprobs"] < 0).all()
        bucket, hooks = self.spec.buckets.for_plan(plan, bool(plain_draws)), StepHooks()
        if bucket.steps < plan.steps:
            steps = map(plan.one_step, range(plan.steps))
            series = [self.sample(self.forward(weights, each), None) for each in steps]
            return PendingStep(plan, options, hooks, series[-1].tokens, series=series)
        if self.speculator is not None:
            self.speculator.follow(weights[-1], plan)
        rows = self.spec.buckets.sampled_rows(bucket, plan.num_rows)
        metadata = inputs.row_metadata(plan, self._metadata, rows)
        if plan.drafts:
            drafted = self.run_drafts(weights, bucket, self._pack(plan, bucket), metadata)
            return PendingStep(plan, metadata, hooks, drafted.verified.result, drafted=drafted)
        if (hook_set := self._hooks.hook_set(plan)) is not None:
            hooks = self._hooks.for_step(hook_set, plan, bucket.tokens, rows)
            if len(self.spec.graph.layers) - 1 in hook_set.layers:  # they need every token's row
                bucket = bucket._replace(row_ends_only=False)
        if bucket.row_ends_only:
            metadata["source"] = np.arange(rows)
        result = self.run_model(weights, bucket, self._pack(plan, bucket), metadata, hooks)
        return PendingStep(plan, metadata, hooks, result, self._score_prompts(weights, plan))

    def sample(self, step: PendingStep, masks: Masks | None) -> LaunchedStep:
        """Launch what is left of a step: any penalties and grammars, the draw, and logprobs."""
        if step.drafted is not None:
            result, logprobs = self.sampler.finish_drafted(step.drafted, step.metadata, masks)
            return LaunchedStep(step.plan, result, logprobs, int(step.metadata["logprobs"].max()))
        if step.series:
            return LaunchedSeries(step.plan, step.result, steps=step.series)
        if step.plan.steps > 1:
            return LaunchedStep(step.plan, step.result)
        logprobs = self.run_sampler(step.result, step.metadata, masks, step.hooks)
        top = int(step.metadata["logprobs"].max())
        tokens = self._last.last_tokens
        return LaunchedStep(step.plan, tokens, logprobs, top, step.scores, step.hooks.captured)

    def free(self) -> None:
        """Return the memory now, even if a traceback still refers to the arrays."""
        states = [stage.state for stage in self.stages]
        others = self.sampler.arrays, self._logits, list(self._hooks.tables.values())
        verified = self.speculator.logits if self.speculator else None
        for array in jax.tree.leaves([states, others, verified, self._adapters.tables]):
            array.delete()

    # A step's inputs

    def _admit(self, admitted: tuple[Admission, ...]) -> None:
        """Set up the slots that new sequences take."""
        if not admitted:
            return
        for admission in admitted:
            self._metadata[admission.slot] = sampling.metadata_of(admission.request, admission.slot)
        self._hooks.admit(admitted)
        self._adapters.admit(admitted)
        self.sampler.admit(admitted)

    def _pack(self, plan: Plan, bucket: Bucket) -> PackedStep:
        groups = self.spec.cache.num_tables
        writes = inputs.page_writes_of(plan.new_pages, self.spec.max_num_seqs, self._table_width)
        room = bucket.rows * groups
        for large in inputs.in_large_writes(writes[:, room:]):
            self.write_page_tables(large)
        packed = inputs.pack_step(plan, writes[:, :room], bucket, groups)
        if self.spec.max_loras:
            inputs.unpack(packed, bucket).adapters[: plan.num_rows] = self._adapters.slots_for(plan)
        return packed

    def _with_adapters(self, weights: StageWeights) -> StageWeights:
        """Each stage's weights, with the factors of its adapters' slots."""
        if not self.spec.max_loras:
            return weights
        pairs = zip(weights, self._adapters.tables, strict=True)
        return [held | {"adapters": tables} for held, tables in pairs]

    def write_page_tables(self, writes: inputs.PageWrites) -> None:
        for stage in self.stages:
            tables = self._call(
                forward.write_page_tables, stage.state.page_tables, writes, on=stage
            )
            stage.state = stage.state._replace(page_tables=tables)

    def copy_pages(self, copy: PageCopy) -> None:
        pairs = np.array(copy, np.int32)
        for stage in self.stages:
            pages = self._call(forward.copy_pages, stage.state.kv_cache, pairs, on=stage)
            stage.state = stage.state._replace(kv_cache=pages)

    # The model

    def run_model(
        self,
        weights: StageWeights,
        bucket: Bucket,
        packed: PackedStep,
        metadata: HostMetadata,
        hooks: StepHooks,
    ) -> Array:
        """Launch every layer, the head and the plain draw. Returns `PendingStep.result`."""
        self._meet(bucket)
        weights = self._with_adapters(weights)
        if bucket.steps > 1:
            return self._run_several_steps(
                weights[-1], bucket, inputs.with_metadata(packed, metadata)
            )
        if metadata["adjusts_logits"].any():  # the draw is left to `run_sampler`
            sources = metadata["source"]
            metadata = sampling.blank_metadata(len(metadata), self.spec.max_num_seqs)
            metadata["source"] = sources

        x, last = self._run_earlier_stages(weights, bucket, packed, hooks), self._last
        if self.spec.fused:
            packed = inputs.with_metadata(packed, metadata)
            return self._run_fused_step(weights[-1], bucket, x, packed, hooks)
        self._run_layers(last, weights[-1], bucket, x, packed, hooks)
        logits, last.last_tokens = self._call(
            programs.sample,
            _head_weights(weights),
            last.state.hidden,
            last.state.lengths,
            last.last_tokens,
            sampling.pack(metadata),
            model=last.model,
        )
        return logits

    def _fused(self, bucket: Bucket) -> programs.FusedPrograms:
        return programs.fused(self.spec.uses_command_buffers(bucket))

    def _meet(self, bucket: Bucket) -> None:
        if bucket not in self.buckets_met:
            self.buckets_met.add(bucket)
            if self.on_new_bucket is not None:
                self.on_new_bucket()

    def _run_fused_step(
        self,
        weights: Weights,
        bucket: Bucket,
        x: Hidden | None,
        packed: PackedStep,
        hooks: StepHooks,
    ) -> Logits:
        last, rows = self._last, bucket.rows
        if rows not in self._logits:
            shape = rows, self.spec.config.vocab_size
            self._logits[rows] = self._zeros(shape, np.float32, last.whole)
        last.state, self._logits[rows], last.last_tokens, captured = self._call(
            self._fused(bucket).step,
            weights,
            last.state,
            self._logits[rows],
            last.last_tokens,
            x,
            packed,
            model=last.model,
            bucket=bucket,
            hooks=hooks.layers.get(last.model.layers.start),
        )
        hooks.captured |= captured
        return self._logits[rows]

    def _run_several_steps(self, weights: Weights, bucket: Bucket, packed: PackedStep) -> Array:
        (stage,) = self.stages
        stage.state, stage.last_tokens, tokens = self._call(
            self._fused(bucket).multi_step,
            weights,
            stage.state,
            stage.last_tokens,
            packed,
            model=stage.model,
            bucket=bucket,
        )
        return tokens

    def _run_layers(
        self,
        stage: Stage,
        weights: Weights,
        bucket: Bucket,
        x: Hidden | None,
        packed: PackedStep,
        hooks: StepHooks,
    ) -> Hidden:
        call = functools.partial(self._call, on=stage)
        if self.spec.fused:
            run = functools.partial(call, self._fused(bucket).forward)
        else:
            run = functools.partial(forward.forward, call=call)
        stage.state, y, captured = run(
            weights,
            stage.state,
            stage.last_tokens,
            x,
            packed,
            model=stage.model,
            bucket=bucket,
            hooks=hooks.layers.get(stage.model.layers.start),
        )
        hooks.captured |= captured
        return y

    def _run_earlier_stages(
        self, weights: StageWeights, bucket: Bucket, packed: PackedStep, hooks: StepHooks
    ) -> Hidden | None:
        """In a pipeline, the hidden states that the last stage starts from."""
        if self._feedback is None:
            return None
        tokens, x = self._feedback.tokens_for(inputs.decode_slots(packed, bucket)), None
        self.stages[0].last_tokens = tokens
        for stage in self.stages[1:-1]:
            if stage.model.layers.start in hooks.layers:  # an intervention may read the token's id
                stage.last_tokens = self._hand_over(tokens, stage.whole)
        for stage, following, held in zip(self.stages, self.stages[1:], weights, strict=False):
            x = self._run_layers(stage, held, bucket, x, packed, hooks)
            self._feedback.send_finished()
            x = self._hand_over(x, following.by_token)
        return x

    # Sampling

    def run_sampler(
        self, logits: Logits, metadata: HostMetadata, masks: Masks | None, hooks: StepHooks
    ) -> Logprobs | None:
        """Launch the programs that only some steps need. The tokens go into `last_tokens`."""
        logprobs = self.sampler.finish(logits, metadata, masks, hooks.logits)
        if self._feedback is not None:
            self._feedback.note(metadata["slot"], self._last.last_tokens)
        return logprobs

    # Steps with drafts

    def run_drafts(
        self, weights: StageWeights, bucket: Bucket, packed: PackedStep, metadata: HostMetadata
    ) -> DraftedStep:
        """`run_model`, for a step with drafts."""
        assert self.speculator is not None
        self._meet(bucket)
        return self.speculator.run(
            self._with_adapters(weights)[-1], bucket, inputs.with_metadata(packed, metadata)
        )

    # Prompt logprobs

    def _score_prompts(self, weights: StageWeights, plan: Plan) -> PromptScores | None:
        if not (runs := scoring.scored_runs(plan)):
            return None
        wide = any(run.top > 1 for run in runs)
        slices = scoring.in_slices(runs, self.spec.scored_rows)
        return PromptScores(runs, [self.score(weights, *each, wide) for each in slices])

    def score(
        self,
        weights: StageWeights,
        sources: ArrayLike,
        targets: Sequence[int] | np.ndarray,
        wide: bool,
    ) -> Logprobs:
        """Launch one slice. Unless it is `wide`, the only alternative is the likeliest token."""
        packed = np.zeros((2, self.spec.scored_rows), np.int32)
        packed[0, : len(targets)], packed[1, : len(targets)] = sources, targets
        return self._call(
            scoring.score,
            _head_weights(weights),
            self._last.state.hidden,
            packed,
            model=self._last.model,
            top=self.spec.max_logprobs if wide else 1,
        )

    # The warm-up overrides these three, to compile every program without running it.

    _hand_over = staticmethod(hand_over)

    @staticmethod
    def _zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: Sharding) -> Array:
        # Waiting makes a lack of memory an error here, not in some later step.
        return jnp.zeros(shape, dtype, device=sharding).block_until_ready()

    def _call(self, program: Any, *arrays: object, on: Stage | None = None, **static: Any) -> Any:
        """Launch a jitted program on a stage, by default the last."""
        if static.get("hooks") is None:
            static.pop("hooks", None)  # a program that was compiled ahead of time takes no keyword
            key = program_key(program, on or self._last, arrays, static)
            if ready := self.compiled.get(key):
                return ready(*arrays)
            if self.compile_missing is not None:
                return self.compile_missing(key, lambda: program.trace(*arrays, **static))(*arrays)
        result = program(*arrays, **static)
        return jax.block_until_ready(result) if self._one_at_a_time else result


def _head_weights(weights: StageWeights) -> Weights:
    """Just what the head needs, since each argument costs the host time."""
    return {"embed": weights[-1]["embed"], "head": weights[-1]["head"]}
