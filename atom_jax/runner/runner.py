"""Launching a plan: the forward pass, then sampling, while the host goes on."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, Int

from atom_jax.kernels.draw import Logits
from atom_jax.kernels.paged_attention.layout import is_narrow, pages_dtype, pages_shape
from atom_jax.models.ops import Ops
from atom_jax.models.transformer import Weights
from atom_jax.runner import packing, programs
from atom_jax.runner.prefixes import Prefixes
from atom_jax.runner.probing import Prober, StepProbes
from atom_jax.runner.programs import Pool
from atom_jax.runner.results import Launched, PromptScores
from atom_jax.runner.spec import SCORED_ROWS, Bucket, RunnerSpec
from atom_jax.runner.stages import Feedback, Stage, hand_over
from atom_jax.sampling import controls, draw, history
from atom_jax.sampling.controls import Records
from atom_jax.sampling.draw import Logprobs
from atom_jax.scheduler import Admission, Plan, divide

# Programs compiled ahead of time, by `program_key`.
Compiled = Mapping[Any, Callable[..., Any]]
# A step's grammar masks, or `None` if it needs none. Asked once the forward pass is under way.
Masks = Callable[[], Int[np.ndarray, "rows words"] | None]
Stages = Sequence[Weights]  # each stage's weights

_LEAST_BATCH = 256  # tokens; cutting prefill finer would only read the weights more often


def program_key(program: Any, stage: int, arrays: tuple[Any, ...], static: dict[str, Any]) -> Any:
    """What tells one of a fused runner's programs from its others. Quick, and made of numbers."""
    shapes = (getattr(array, "shape", None) for array in arrays)
    return program.__name__, stage, *shapes, tuple(static.get("bucket", ())), static.get("top")


def _ends(weights: Stages) -> Weights:
    """What the head needs; each argument costs the host time."""
    return {"embed": weights[-1]["embed"], "head": weights[-1]["head"]}


def _given(probing: Any) -> dict[str, Any]:
    """A program that was compiled ahead of time takes no keyword, not even for `None`."""
    return {} if probing is None else {"probing": probing}


class Runner:
    """Owns one replica's KV pool and the other state on its devices, but no weights."""

    def __init__(self, spec: RunnerSpec, num_pages: int, replica: int = 0) -> None:
        self.spec, self.num_pages, self.replica = spec, num_pages, replica
        self.compiled: Compiled = {}
        self._fused = programs.fused(spec.command_buffers)
        self._prefixes = Prefixes(spec.max_num_seqs)
        self.table_width = min(num_pages, -(-spec.config.context_length // spec.page_size))
        self.stages = [self._stage(index) for index in range(len(spec.layout.stages))]
        first, self._last = self.stages[0], self.stages[-1]
        # Virtual devices share a few threads, which a long queue of layers takes up: those left
        # would be too few to finish a collective.
        self._one_at_a_time = not spec.fused and len(first.layout.devices) > 1
        self._feedback = None
        if first is not self._last:
            send = functools.partial(self._hand_over, target=first.whole)
            self._feedback = Feedback(first, len(self.stages), send)
        self._logits: dict[int, Logits] = {}  # the latest of each height
        self._masks: dict[int, Array] = {}  # likewise
        self.records = controls.blank_records(spec.max_num_seqs + 1, spec.max_num_seqs)
        self.on_new_bucket: Callable[[], object] = lambda: None  # it may have to be compiled
        self._buckets_met: set[Bucket] = set()
        self._history: history.History | None = None
        self._prober = Prober(spec.max_num_seqs, [(s.model.layers, s.whole) for s in self.stages])

    def _stage(self, index: int) -> Stage:
        spec, config, slots = self.spec, self.spec.config, self.spec.max_num_seqs
        layout, layers = spec.layout.part((index,), self.replica), spec.layout.stages[index]
        ops = Ops(spec.kernels, layout.split)
        model = programs.Model(
            spec.graph, layers, spec.page_size, ops, spec.shares_prefixes, spec.num_tokens
        )
        whole, by_head = layout.sharding(), layout.sharding(None, "cache_heads")
        shape = pages_shape(self.num_pages, config.num_kv_heads, spec.page_size, config.head_dim)
        stored = pages_dtype(spec.cache_dtype, spec.device.platform)
        hidden = spec.token_counts[-1], config.hidden_size
        pool = Pool(
            [self._zeros(shape, stored, by_head) for _ in layers],
            self._zeros((slots * self.table_width,), np.int32, whole),
            self._zeros(hidden, spec.dtype, whole) if model.is_last else None,
        )
        return Stage(model, layout, pool, self._zeros((slots + 1,), np.int32, whole))

    # The warm-up overrides these three, to compile every program without running it.
    _hand_over = staticmethod(hand_over)

    @staticmethod
    def _zeros(shape: tuple[int, ...], dtype: Any, sharding: Sharding) -> Any:
        # Waiting makes a lack of memory an error here, not in some later step.
        return jnp.zeros(shape, dtype, device=sharding).block_until_ready()

    def _call(self, program: Any, *arrays: Any, on: Stage | None = None, **static: Any) -> Any:
        """Run it on a stage, by default the last."""
        if static.get("probing") is None and self.compiled:
            key = program_key(program, (on or self._last).model.layers.start, arrays, static)
            if ready := self.compiled.get(key):
                return ready(*arrays)
        result = program(*arrays, **static)
        return jax.block_until_ready(result) if self._one_at_a_time else result

    def free(self) -> None:
        """Return the memory now, even if a traceback still refers to the arrays."""
        pools = [stage.pool for stage in self.stages]
        others = self._history, self._logits, self._masks, list(self._prober.tables.values())
        for array in jax.tree.leaves([pools, others]):
            array.delete()

    @property
    def history(self) -> history.History:
        if self._history is None:  # most jobs never need it
            types = history.history_types(self.spec.max_num_seqs, self.spec.config.vocab_size)
            self._history = history.History(*(self._zeros(*t, self._last.whole) for t in types))
        return self._history

    def batches(self, plan: Plan) -> list[Plan]:
        """A batch for each stage, so that all have work."""
        least = min(_LEAST_BATCH, self.spec.max_num_batched_tokens // len(self.stages))
        return divide(plan, len(self.stages), least)

    def launch(self, weights: Stages, plan: Plan, masks_for: Callable[..., Any]) -> Launched:
        """`masks_for` takes the plan as it is run, and the `has_grammar` of each row."""
        if plan.admitted:
            self._admit(plan.admitted)
        bucket, (plan, shared) = self.spec.bucket_of(plan), self._arrange(plan)
        if self.spec.narrows(bucket):
            lengths = plan.counts, plan.starts + plan.counts
            narrow = is_narrow(*lengths, int(shared.sum()), self.spec.config.group)
            bucket = bucket._replace(narrow=narrow)
        rows = self.spec.sampled_rows(bucket, plan.num_rows)
        records, probes = packing.pack_controls(plan, self.records, rows), StepProbes()
        if (wiring := self._prober.wiring(plan)) is not None:
            probes = self._prober.for_step(wiring, plan, bucket.tokens, rows)
            if len(self.spec.config.layers) - 1 in wiring.layers:
                bucket = bucket._replace(row_ends_only=False)
        if bucket.row_ends_only:
            records["source"] = np.arange(rows)
        masks = functools.partial(masks_for, plan, records["has_grammar"])
        packed = packing.pack_step(plan, shared, bucket)
        logprobs = self.step(weights, bucket, packed, records, masks, probes)
        scores = list(self._score_prompts(weights, plan))
        top = int(records["logprobs"].max())
        return Launched(plan, self._last.last_tokens, 0, logprobs, top, scores, probes.captured)

    def can_burst(self, plan: Plan) -> bool:
        """Whether this step may be one of several in a launch."""
        if plan.chunks or not plan.num_rows or not self.spec.bursts(self.spec.bucket_of(plan)):
            return False
        if self._prober.wiring(plan) is not None:
            return False
        records = self.records[plan.slots]
        return not records["has_history"].any() and records["logprobs"].max() < 0

    def launch_burst(self, weights: Stages, plans: list[Plan]) -> list[Launched]:
        bucket, arranged = self.spec.bucket_of(plans[0]), [self._arrange(plan) for plan in plans]
        steps = [
            packing.with_controls(
                packing.pack_step(plan, shared, bucket),
                packing.pack_controls(plan, self.records, bucket.rows),
            )
            for plan, shared in arranged
        ]
        tokens = self.burst(weights, bucket, np.stack(steps))
        return [Launched(plan, tokens, step) for step, (plan, _) in enumerate(arranged)]

    def _arrange(self, plan: Plan) -> tuple[Plan, Int[np.ndarray, " decodes"]]:
        plan, pages = self._prefixes.arrange(plan)
        return plan, pages * self.spec.page_size

    def _admit(self, admitted: tuple[Admission, ...]) -> None:
        for slot, request, _, pages, _ in admitted:
            self.records[slot] = controls.record_of(request, slot)
            if self.spec.shares_prefixes:
                self._prefixes.enter(slot, pages)
        self._prober.admit(admitted)
        for writes in packing.pack_table_writes(admitted, self.table_width):
            self.write_table(writes)
        newcomers = [a[:3] for a in admitted if controls.needs_history(a.request)]
        sizes = self.spec.max_num_seqs, self.spec.config.vocab_size
        for entries in history.pack_entries(newcomers, *sizes):
            self.write_history(entries)

    def write_history(self, entries: Int[np.ndarray, " packed"]) -> None:
        self._history = self._call(history.enter, self.history, entries)

    def write_table(self, writes: Int[np.ndarray, "2 writes"]) -> None:
        for stage in self.stages:
            table = self._call(programs.write_table, stage.pool.page_table, writes, on=stage)
            stage.pool = stage.pool._replace(page_table=table)

    def step(
        self,
        weights: Stages,
        bucket: Bucket,
        packed: Int[np.ndarray, " packed"],
        records: Records,
        masks: Masks = lambda: None,
        probes: StepProbes | None = None,
    ) -> Logprobs | None:
        """Run a step. Its tokens go into `last_tokens`, for the next one to read."""
        last, probes = self._last, probes or StepProbes()
        if records["has_history"].any():
            undrawn = controls.blank_records(len(records), self.spec.max_num_seqs)
            undrawn["source"] = records["source"]
            logits = self._run_model(weights, bucket, packed, undrawn, probes)
            allowed = self._upload(masks(), len(records))
            arrays = logits, allowed, self.history, last.last_tokens, controls.pack(records)
            self._history, last.last_tokens = self._call(
                programs.sample_with_history, *arrays, model=last.model, **_given(probes.logits)
            )
        else:
            logits = self._run_model(weights, bucket, packed, records, probes)
        if self._feedback is not None:
            self._feedback.note(records["slot"], last.last_tokens)
        if (top := int(records["logprobs"].max())) < 0:
            return None
        return self._logprobs(logits, last.last_tokens, records["slot"].copy(), top)

    def _upload(self, masks: Int[np.ndarray, "rows words"] | None, rows: int) -> Array:
        """Without masks, any array of their shape will do."""
        shape, whole = (rows, draw.mask_words(self.spec.config.vocab_size)), self._last.whole
        if masks is not None:  # `device_put` would stop to compare the hosts' values
            self._masks[rows] = jax.make_array_from_callback(
                shape, whole, lambda _: masks[:, : shape[1]], masks.dtype
            )
        elif rows not in self._masks:
            self._masks[rows] = self._zeros(shape, np.int32, whole)
        return self._masks[rows]

    def _forward(
        self,
        stage: Stage,
        weights: Weights,
        x: Any,
        packed: np.ndarray,
        bucket: Bucket,
        probes: StepProbes,
    ) -> programs.Hidden:
        call = functools.partial(self._call, on=stage)
        static: dict[str, Any] = {"model": stage.model, "bucket": bucket}
        static |= _given(probes.layers.get(stage.model.layers.start))
        arrays: tuple[Any, ...] = weights, stage.pool, stage.last_tokens, x, packed
        if self.spec.fused:
            stage.pool, x, captured = call(self._fused.relay, *arrays, **static)
        else:
            stage.pool, x, captured = programs.forward_in_parts(*arrays, call=call, **static)
        probes.captured |= captured
        return x

    def _run_earlier_stages(
        self,
        weights: Stages,
        bucket: Bucket,
        packed: Int[np.ndarray, " packed"],
        probes: StepProbes,
    ) -> programs.Hidden | None:
        """What the last stage starts from, unless it is the only one."""
        if self._feedback is None:
            return None
        tokens, x = self._feedback.tokens_for(packing.decode_slots(packed, bucket)), None
        self.stages[0].last_tokens = tokens
        for stage in self.stages[1:-1]:
            if stage.model.layers.start in probes.layers:  # an intervention may read the token's id
                stage.last_tokens = self._hand_over(tokens, stage.whole)
        for stage, following, held in zip(self.stages, self.stages[1:], weights, strict=False):
            x = self._forward(stage, held, x, packed, bucket, probes)
            self._feedback.send_finished()
            x = self._hand_over(x, following.by_token)
        return x

    def _run_model(
        self,
        weights: Stages,
        bucket: Bucket,
        packed: Int[np.ndarray, " packed"],
        records: Records,
        probes: StepProbes,
    ) -> Logits:
        if bucket not in self._buckets_met:
            self._buckets_met.add(bucket)
            self.on_new_bucket()
        x, last = self._run_earlier_stages(weights, bucket, packed, probes), self._last
        model, tokens, rows = last.model, last.last_tokens, len(records)
        if not self.spec.fused:
            self._forward(last, weights[-1], x, packed, bucket, probes)
            inputs = _ends(weights), last.pool.hidden, tokens, controls.pack(records)
            logits, last.last_tokens = self._call(programs.sample, *inputs, model=model)
            return logits
        if rows not in self._logits:
            shape = rows, model.config.vocab_size
            self._logits[rows] = self._zeros(shape, np.float32, last.whole)
        arrays = last.pool, self._logits[rows], tokens, x, packing.with_controls(packed, records)
        probing = _given(probes.layers.get(model.layers.start))
        last.pool, self._logits[rows], last.last_tokens, captured = self._call(
            self._fused.step, weights[-1], *arrays, model=model, bucket=bucket, **probing
        )
        probes.captured |= captured
        return self._logits[rows]

    def burst(
        self, weights: Stages, bucket: Bucket, packed: Int[np.ndarray, "steps all"]
    ) -> Int[Array, "steps slots_plus_1"]:
        (stage,) = self.stages
        arrays = *weights, stage.pool, stage.last_tokens, packed
        stage.pool, stage.last_tokens, tokens = self._call(
            self._fused.burst, *arrays, model=stage.model, bucket=bucket
        )
        return tokens

    def score(self, weights: Stages, first: int, targets: tuple[int, ...], top: int) -> Logprobs:
        """Logprobs of up to `SCORED_ROWS` targets, after the step's tokens from `first` on."""
        index, padded = np.arange(SCORED_ROWS, dtype=np.int32), np.zeros(SCORED_ROWS, np.int32)
        padded[: len(targets)] = targets
        arrays = _ends(weights), self._last.pool.hidden, index + first
        logits = self._call(programs.head, *arrays, model=self._last.model)
        return self._logprobs(logits, padded, index, top)

    def _score_prompts(self, weights: Stages, plan: Plan) -> Iterator[PromptScores]:
        first = plan.num_decodes
        for chunk in plan.chunks:
            for offset in range(0, len(chunk.targets), SCORED_ROWS):
                targets = chunk.targets[offset : offset + SCORED_ROWS]
                top = chunk.request.sampling.prompt_logprobs or 0
                scores = self.score(weights, first + offset, targets, top)
                jax.block_until_ready(scores)  # each slice in flight holds its logits
                yield PromptScores(chunk.request.id, chunk.start + offset + 1, len(targets), scores)
            first += len(chunk.tokens)

    def _logprobs(self, logits: Any, tokens: Any, index: Any, top: int) -> Logprobs:
        width = self.spec.max_logprobs if top else 0
        return self._call(draw.logprobs, logits, tokens, index, top=width)
