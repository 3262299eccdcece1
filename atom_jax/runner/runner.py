"""Launching a plan: the forward pass, then sampling, while the host goes on."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from atom_jax.kernels.paged_attention.layout import pages_dtype, pages_shape
from atom_jax.models.transformer import Weights
from atom_jax.runner import packing, programs
from atom_jax.runner.prefixes import Prefixes
from atom_jax.runner.programs import Pool
from atom_jax.runner.results import Launched, PromptScores
from atom_jax.runner.spec import SCORED_ROWS, Bucket, RunnerSpec
from atom_jax.sampling import controls, draw, history
from atom_jax.sampling.controls import Records
from atom_jax.sampling.draw import Logprobs
from atom_jax.scheduler import Admission, Plan

# Programs compiled ahead of time, by `program_key`.
Compiled = Mapping[Any, Callable[..., Any]]


def program_key(program: Any, arrays: tuple[Any, ...], static: dict[str, Any]) -> Any:
    """What tells one of a fused runner's programs from its others. Quick, and made of numbers."""
    shapes = (getattr(array, "shape", None) for array in arrays)
    return program.__name__, *shapes, tuple(static.get("bucket", ())), static.get("top")


class Runner:
    """Owns a KV pool and the other state on the device, but no weights."""

    def __init__(self, spec: RunnerSpec, num_pages: int) -> None:
        self.spec, self.num_pages = spec, num_pages
        self.compiled: Compiled = {}
        self._model = programs.Model(
            spec.config, spec.page_size, spec.kernels, spec.shares_prefixes
        )
        self._forward, self._burst = programs.whole_model(spec.command_buffers)
        self._prefixes = Prefixes(spec.max_num_seqs)
        config, slots = spec.config, spec.max_num_seqs
        self.table_width = min(num_pages, -(-config.context_length // spec.page_size))
        shape = pages_shape(num_pages, config.num_kv_heads, spec.page_size, config.head_dim)
        stored = pages_dtype(spec.dtype, spec.device.platform)
        layers = [self._zeros(shape, stored) for _ in config.layers]
        table = self._zeros((slots * self.table_width,), np.int32)
        hidden = self._zeros((spec.max_num_batched_tokens, config.hidden_size), spec.dtype)
        self.pool = Pool(layers, table, hidden)
        self.last_tokens = self._zeros((slots,), np.int32)
        self.records = controls.blank_records(slots + 1, slots)
        self.buckets_met: set[Bucket] = set()
        self._history: history.History | None = None

    # The warm-up overrides these two, to compile every program without running it.
    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        # Waiting makes a lack of memory an error here, not in some later step.
        return jnp.zeros(shape, dtype, device=self.spec.device).block_until_ready()

    def _call(self, program: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
        if self.compiled and (ready := self.compiled.get(program_key(program, arrays, static))):
            return ready(*arrays)
        return program(*arrays, **static)

    def free(self) -> None:
        """Return the memory now, even if a traceback still refers to the arrays."""
        for array in jax.tree.leaves([self.pool, self._history]):
            array.delete()

    @property
    def history(self) -> history.History:
        if self._history is None:  # most jobs never need it
            types = history.history_types(self.spec.max_num_seqs, self.spec.config.vocab_size)
            self._history = history.History(*(self._zeros(*type_) for type_ in types))
        return self._history

    def bucket_for(self, plan: Plan) -> Bucket:
        tokens = plan.num_tokens
        return self.spec.bucket_for(tokens, decode_only=tokens == plan.num_rows)

    def launch(self, weights: Weights, plan: Plan) -> Launched:
        for admission in plan.admitted:
            self._admit(admission)
        for writes in packing.pack_table_writes(plan.admitted, self.table_width):
            self.write_table(writes)
        bucket, (plan, shared) = self.bucket_for(plan), self._arrange(plan)
        self.forward(weights, bucket, packing.pack_step(plan, shared, bucket))
        rows = self.spec.rows_for(plan.num_rows)
        records = packing.pack_controls(plan, self.records, rows)
        logprobs = self.sample(weights, packing.row_ends(plan, rows), records)
        scores = list(self._score_prompts(weights, plan))
        return Launched(plan, self.last_tokens, logprobs, scores)

    def can_burst(self, plan: Plan) -> bool:
        """Whether this step may be one of several in a launch."""
        if plan.chunks or not plan.num_rows or not self.spec.bursts(self.bucket_for(plan)):
            return False
        records = self.records[plan.slots]
        return not records["has_history"].any() and records["logprobs"].max() < 0

    def launch_burst(self, weights: Weights, plans: list[Plan]) -> list[Launched]:
        bucket, arranged = self.bucket_for(plans[0]), [self._arrange(plan) for plan in plans]
        plans = [plan for plan, _ in arranged]
        packed = np.stack([packing.pack_step(*step, bucket) for step in arranged])
        records = np.stack([packing.pack_controls(p, self.records, bucket.rows) for p in plans])
        tokens = self.burst(weights, bucket, packed, records)
        return [Launched(plan, tokens, None, [], step) for step, plan in enumerate(plans)]

    def _arrange(self, plan: Plan) -> tuple[Plan, Int[np.ndarray, " decodes"]]:
        plan, pages = self._prefixes.arrange(plan)
        return plan, pages * self.spec.page_size

    def _admit(self, admission: Admission) -> None:
        slot, request, tokens, pages, _ = admission
        if self.spec.shares_prefixes:
            self._prefixes.enter(slot, pages)
        self.records[slot] = controls.record_of(request, slot)
        if controls.needs_history(request):
            self.set_history(
                slot, *history.history_row(request, tokens, self.spec.config.vocab_size)
            )

    def set_history(
        self, slot: int, marks: Int[np.ndarray, " vocab"], bias: Float[np.ndarray, " vocab"]
    ) -> None:
        self._history = self._call(history.set_row, self.history, np.int32(slot), marks, bias)

    def write_table(self, writes: Int[np.ndarray, "2 writes"]) -> None:
        table = self._call(programs.write_table, self.pool.page_table, writes)
        self.pool = self.pool._replace(page_table=table)

    def forward(self, weights: Weights, bucket: Bucket, packed: Int[np.ndarray, " packed"]) -> None:
        arrays: tuple[Any, ...] = weights, self.pool, self.last_tokens, packed
        static: dict[str, Any] = {"model": self._model, "bucket": bucket}
        if self.spec.fused:
            self.pool = self._call(self._forward, *arrays, **static)
        else:
            self.pool = programs.forward_in_parts(*arrays, **static, call=self._call)
        self.buckets_met.add(bucket)

    def burst(
        self, weights: Weights, bucket: Bucket, packed: Int[np.ndarray, "steps n"], records: Records
    ) -> Int[Array, "steps slots"]:
        arrays = weights, self.pool, self.last_tokens, packed, controls.pack(records)
        static = {"model": self._model, "bucket": bucket, "num_tokens": self.spec.num_tokens}
        self.pool, self.last_tokens, tokens = self._call(self._burst, *arrays, **static)
        return tokens

    def sample(
        self, weights: Weights, index: Int[np.ndarray, " rows"], records: Records
    ) -> Logprobs | None:
        """Draw what follows the tokens at `index` into `last_tokens`, for the next step to read."""
        packed, adjusted = controls.pack(records), records["has_history"].any()
        raw = self._head(weights, index)
        logits = self._call(history.adjust, raw, self.history, packed) if adjusted else raw
        static = {"num_tokens": self.spec.num_tokens, "kernels": self.spec.kernels}
        self.last_tokens = self._call(draw.draw, logits, self.last_tokens, packed, **static)
        if adjusted:
            self._history = self._call(history.count, self.history, self.last_tokens, packed)
        if (top := int(records["logprobs"].max())) < 0:
            return None
        return self._logprobs(raw, self.last_tokens, records["slot"].copy(), top)

    def score(self, weights: Weights, first: int, targets: tuple[int, ...], top: int) -> Logprobs:
        """Logprobs of up to `SCORED_ROWS` targets, after the step's tokens from `first` on."""
        index, padded = np.arange(SCORED_ROWS, dtype=np.int32), np.zeros(SCORED_ROWS, np.int32)
        padded[: len(targets)] = targets
        return self._logprobs(self._head(weights, index + first), padded, index, top)

    def _score_prompts(self, weights: Weights, plan: Plan) -> Iterator[PromptScores]:
        first = plan.num_decodes
        for chunk in plan.chunks:
            for offset in range(0, len(chunk.targets), SCORED_ROWS):
                targets = chunk.targets[offset : offset + SCORED_ROWS]
                top = chunk.request.sampling.prompt_logprobs or 0
                scores = self.score(weights, first + offset, targets, top)
                jax.block_until_ready(scores)  # each slice in flight holds its logits
                yield PromptScores(chunk.request.id, chunk.start + offset + 1, len(targets), scores)
            first += len(chunk.tokens)

    def _head(self, weights: Weights, index: Int[np.ndarray, " rows"]) -> Any:
        ends = {"embed": weights["embed"], "head": weights["head"]}  # each argument costs time
        return self._call(programs.head, ends, self.pool.hidden, index, model=self._model)

    def _logprobs(self, logits: Any, tokens: Any, index: Any, top: int) -> Logprobs:
        width = self.spec.max_logprobs if top else 0
        return self._call(draw.logprobs, logits, tokens, index, top=width)
