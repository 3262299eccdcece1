"""What a simulated step takes: any function of a `Step`, or the planner's model of a card."""

import collections
import copy
import dataclasses
from typing import Any, NamedTuple

from atom_jax.checks import refuse_unknown
from atom_jax.config import EngineOptions, ParallelOptions, parse_options
from atom_jax.research import planner, timing
from atom_jax.research.hardware import CARDS, Card, look_up

_SCHEDULERS = "max_num_seqs", "max_num_batched_tokens", "block_size"  # `simulate` takes these
_MATMUL_ROWS = 64  # queries that attention brings to a shared page at once


class Step(NamedTuple):
    """What a cost model is told."""

    decodes: int
    context_tokens: int  # that the decodes attend to, all together
    chunks: tuple[tuple[int, int], ...] = ()  # of prompts: the first position, and how many tokens
    shared_tokens: int = 0  # of `context_tokens`, those in pages that another decode reads already

    @property
    def prefill_tokens(self) -> int:
        return sum(count for _, count in self.chunks) if self.chunks else 0


class _Attention(NamedTuple):
    """The layers that have one cache spec."""

    layers: int
    window: int | None
    seconds_a_key: float  # to read a token's key and value
    seconds_a_pair: float  # for a query to use them


class CostModel:
    """A model on one card, from its config alone. Called with a `Step`, it predicts seconds."""

    def __init__(self, model: planner.Model, card: str | Card = "h100", **options: Any) -> None:
        refuse_unknown(options, set(planner.OPTIONS).difference(_SCHEDULERS), "cost model option")
        loading, *_, self._options = parse_options(options)
        read = planner.read(model, loading)
        self._model, self.card = read._replace(config=read.config.unpadded), look_up(card, CARDS)
        self._fit(self._options)

    def under(self, options: EngineOptions) -> "CostModel":
        """This model with the buckets and the pool of an engine that has those options."""
        own = {
            name: getattr(self._options, name)
            for name in ("kv_cache_dtype", "gpu_memory_utilization")
        }
        other = copy.copy(self)
        other._fit(dataclasses.replace(options, **own))
        return other

    def _fit(self, options: EngineOptions) -> None:
        option = planner.candidate(self._model, ParallelOptions(), options)
        self.spec = option.spec
        share = options.gpu_memory_utilization
        self.num_pages, _ = planner.pool_of(option, self.card.memory_bytes, share)
        specs = self.spec.graph.cache_parts
        caches = collections.Counter(map(self.spec.graph.pages_read, specs))
        self._attention = [
            _Attention(layers, cache.window, *timing.attention_rates(self.spec, cache, self.card))
            for cache, layers in caches.items()
            if cache is not None
        ]
        self._one_read_serves = max(_MATMUL_ROWS // self.spec.config.group, 1)
        self._but_attention: dict[int, float] = {}  # by the step's tokens
        self._state_seconds = sum(
            timing.state_seconds(self.spec, each, self.card) for each in specs
        )

    def __call__(self, step: Step) -> float:
        decodes, context, chunks, shared = step
        tokens = decodes + step.prefill_tokens
        if (seconds := self._but_attention.get(tokens)) is None:
            seconds = self._but_attention[tokens] = timing.compute_seconds(
                self.spec, 0, timing.Batch(tokens, 0, 0), self.card, forms=self._model.forms
            )
        # That took each token for a sequence with a recurrent state of its own.
        seconds -= (step.prefill_tokens - len(chunks)) * self._state_seconds
        for layers, window, per_key, per_pair in self._attention:
            if window:  # such layers share nothing
                attending = per_key * min(context, decodes * window)
            else:
                per_shared_key = max(per_key / self._one_read_serves, per_pair)
                attending = per_key * (context - shared) + per_shared_key * shared
            for start, count in chunks:
                behind = min(start + count / 2, window or start + count)
                attending += behind * max(per_key, count * per_pair)
            seconds += layers * attending
        return seconds

    def __repr__(self) -> str:
        return f"CostModel({self._model.name} on {self.card.name})"
