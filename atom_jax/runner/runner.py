"""Launching a plan: the forward pass, then sampling, while the host goes on."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from atom_jax.kernels.paged_attention.layout import pages_dtype, pages_shape
from atom_jax.models.transformer import Weights
from atom_jax.runner import packing, programs
from atom_jax.runner.programs import Pool
from atom_jax.runner.results import Launched, PromptScores
from atom_jax.runner.spec import SCORED_ROWS, Bucket, RunnerSpec
from atom_jax.sampling import controls, draw, filters, history
from atom_jax.sampling.controls import Records
from atom_jax.sampling.draw import Logprobs
from atom_jax.scheduler import Admission, Plan


class Stages(NamedTuple):
    """Which sampling stages a step needs."""

    adjust: bool
    top_k: bool
    top_p: bool
    all_greedy: bool
    logprobs: int  # the most that a row asks for, or -1

    @classmethod
    def of(cls, records: Records) -> "Stages":
        return cls(
            adjust=bool(records["has_history"].any()),
            top_k=bool(records["top_k"].any()),
            top_p=bool(records["top_p"].min() < 1 or records["min_p"].any()),
            all_greedy=not records["temperature"].any(),
            logprobs=int(records["logprobs"].max()),
        )


class Runner:
    """Owns a KV pool and the other state on the device, but no weights."""

    def __init__(self, spec: RunnerSpec, num_pages: int) -> None:
        self.spec, self.num_pages = spec, num_pages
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
        bucket = self.bucket_for(plan)
        self.forward(weights, bucket, packing.pack_step(plan, bucket))
        rows = self.spec.rows_for(plan.num_rows)
        records = packing.pack_controls(plan, self.records, rows)
        logprobs = self.sample(weights, packing.row_ends(plan, rows), records, Stages.of(records))
        scores = list(self._score_prompts(weights, plan))
        return Launched(plan, self.last_tokens, logprobs, scores)

    def _admit(self, admission: Admission) -> None:
        slot, request, tokens, _, _ = admission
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
        spec = self.spec
        arrays: tuple[Any, ...] = weights, self.pool, self.last_tokens, packed
        shape = programs.StepShape(spec.config, bucket, spec.page_size, spec.backend)
        if spec.device.platform == "cpu":  # launches are cheap there, and one layer compiles fast
            self.pool = programs.forward_in_parts(*arrays, shape=shape, call=self._call)
        else:
            self.pool = self._call(programs.forward, *arrays, shape=shape)
        self.buckets_met.add(bucket)

    def sample(
        self, weights: Weights, index: Int[np.ndarray, " rows"], records: Records, stages: Stages
    ) -> Logprobs | None:
        """Draw what follows the tokens at `index` into `last_tokens`, for the next step to read."""
        packed, static = controls.pack(records), {"num_tokens": self.spec.num_tokens}
        raw, finite = self._head(weights, index)
        logits = raw
        if stages.adjust:
            logits = self._call(history.adjust, logits, self.history, packed)
        if stages.top_k:
            logits = self._call(filters.keep_top_k, logits, packed, **static)
        if stages.top_p:
            logits = self._call(filters.keep_top_p, logits, packed, **static)
        static["all_greedy"] = stages.all_greedy
        self.last_tokens = self._call(draw.draw, logits, finite, self.last_tokens, packed, **static)
        if stages.adjust:
            self._history = self._call(history.count, self.history, self.last_tokens, packed)
        if stages.logprobs < 0:
            return None
        return self._logprobs(raw, self.last_tokens, records["slot"].copy(), stages.logprobs)

    def score(self, weights: Weights, first: int, targets: tuple[int, ...], top: int) -> Logprobs:
        """Logprobs of up to `SCORED_ROWS` targets, after the step's tokens from `first` on."""
        index, padded = np.arange(SCORED_ROWS, dtype=np.int32), np.zeros(SCORED_ROWS, np.int32)
        padded[: len(targets)] = targets
        return self._logprobs(self._head(weights, index + first)[0], padded, index, top)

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
        return self._call(programs.head, ends, self.pool.hidden, index, config=self.spec.config)

    def _logprobs(self, logits: Any, tokens: Any, index: Any, top: int) -> Logprobs:
        width = self.spec.max_logprobs if top else 0
        return self._call(draw.logprobs, logits, tokens, index, top=width)
