"""The shapes of steps with drafts, and the predicted times by which the scheduler picks one.

Only ratios of these times matter, and those are much alike on all GPUs, and on all CPUs.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from atom_jax.kernels.quantized import Quantized
from atom_jax.models import Params, placing
from atom_jax.runner.speculation.proposer import Drafter, Proposer
from atom_jax.scheduler import DraftingConfig, DraftShape
from atom_jax.speculative_config import SpeculativeConfig

_EXPERTS = jax.tree_util.DictKey("experts")
_FEWER_PASSES_UP_TO = 128  # tokens; in larger steps the verifying costs most, not the drafting
_OVERLAP = 0.65  # the share of the shorter of reading and arithmetic that hides behind the longer


class Speeds(NamedTuple):
    """A kind of device."""

    bytes_a_second: float
    flops: float
    seconds_a_layer: float  # of starting its kernels
    seconds_a_launch: float  # the host's, which bounds a step from below


_GPU = Speeds(bytes_a_second=3e12, flops=6.5e14, seconds_a_layer=1.2e-5, seconds_a_launch=6e-4)
_CPU = Speeds(bytes_a_second=1.5e10, flops=8e10, seconds_a_layer=2e-4, seconds_a_launch=1e-3)


class Work(NamedTuple):
    """What a pass of a model reads on one device."""

    layers: int
    dense_bytes: int
    expert_bytes: int
    weights_a_byte: float
    expert_share: float  # of the experts, that one token uses

    @classmethod
    def of(cls, weights: Any, layers: int, ways: int, expert_share: float) -> "Work":
        """From the matrices that the pass multiplies by, which are split that many `ways`."""
        stored = dict(jax.tree.leaves_with_path(weights, lambda node: isinstance(node, Quantized)))
        total = placing.device_bytes(weights)
        experts = sum(placing.device_bytes(w) for path, w in stored.items() if _EXPERTS in path)
        count = sum(math.prod(weight.shape) for weight in stored.values())
        return cls(layers, total - experts, experts, count / ways / max(total, 1), expert_share)

    def seconds(self, tokens: int, speeds: Speeds) -> float:
        touched = 1 - (1 - self.expert_share) ** tokens
        reading = (self.dense_bytes + touched * self.expert_bytes) / speeds.bytes_a_second
        active = (self.dense_bytes + self.expert_share * self.expert_bytes) * self.weights_a_byte
        shorter, longer = sorted([reading, 2 * active * tokens / speeds.flops])
        return longer + (1 - _OVERLAP) * shorter + (self.layers + 1) * speeds.seconds_a_layer


@dataclasses.dataclass(frozen=True)
class Speculation:
    """The static facts of an engine's speculative decoding."""

    proposer: Proposer
    max_drafts: int
    is_adaptive: bool
    forced_length: float | None  # of `rejection_sample_method="synthetic"`
    target: Work
    drafter: Work
    drafter_bytes: int  # of all its weights, on one device

    @classmethod
    def of(cls, config: SpeculativeConfig, drafter: Drafter, target: Params) -> "Speculation":
        assert target.layout is not None
        proposer, weights, model = drafter.proposer, target.weights, target.config
        ways = len(target.layout.devices) // target.layout.replicas
        share = model.experts.chosen / model.experts.total if model.experts else 1.0
        read = [weights["layers"], weights["embed" if model.tied_embeddings else "head"]]
        drafted_with = proposer.weights_of_a_pass(weights | {"drafter": drafter.weights})
        return cls(
            proposer=proposer,
            max_drafts=drafter.max_drafts,
            is_adaptive=config.enable_adaptive_verification,
            forced_length=config.synthetic_acceptance_length,
            target=Work.of(read, len(model.layers), ways, share),
            drafter=Work.of(drafted_with, len(proposer.cache_specs), ways, share),
            drafter_bytes=placing.device_bytes(drafter.weights),
        )

    @property
    def may_shorten(self) -> bool:
        """Forced acceptance is stated for drafts of the full length, so those stay whole."""
        return self.is_adaptive and self.forced_length is None

    def shapes(
        self, token_counts: Sequence[int], max_rows: int, multiple: int, on_gpu: bool
    ) -> tuple[DraftShape, ...]:
        """The buckets of these sizes, the smallest first. Rows come in a `multiple`."""
        speeds, found = _GPU if on_gpu else _CPU, []
        tokens_a_row = max(2, (self.max_drafts + 1) // 3)  # shorter drafts would hardly pay
        for tokens in token_counts:
            rows = 1 if tokens == token_counts[0] else min(tokens // tokens_a_row, max_rows)
            rows += -rows % multiple
            lengths = {self.max_drafts}
            is_stepwise = not self.proposer.drafts_in_one_pass
            if self.may_shorten and is_stepwise and tokens <= _FEWER_PASSES_UP_TO:
                lengths.add(-(-self.max_drafts // 2))
            found += [
                DraftShape(tokens, rows, drafts, self._seconds(tokens, rows, drafts, speeds))
                for drafts in sorted(lengths)
            ]
        return tuple(found)

    def _seconds(self, tokens: int, rows: int, drafts: int, speeds: Speeds) -> float:
        if self.proposer.drafts_in_one_pass:
            drafting = self.drafter.seconds(rows * (drafts + 1), speeds)
        else:
            drafting = drafts * self.drafter.seconds(rows, speeds)
        return max(drafting + self.target.seconds(tokens, speeds), speeds.seconds_a_launch)

    def drafting_config(
        self,
        shapes: tuple[DraftShape, ...],
        plain_tokens: tuple[int, ...],
        kv_bytes: tuple[int, int],
        on_gpu: bool,
    ) -> DraftingConfig:
        """`kv_bytes` is what a token takes in the target's layers, and in the drafter's."""
        speeds = _GPU if on_gpu else _CPU
        target, drafter = (size / speeds.bytes_a_second for size in kv_bytes)
        if self.proposer.drafts_in_one_pass:
            drafter /= self.max_drafts
        return DraftingConfig(
            max_drafts=self.max_drafts,
            shapes=shapes,
            plain_tokens=plain_tokens,
            plain_seconds=tuple(self.target.seconds(tokens, speeds) for tokens in plain_tokens),
            context_seconds=target,
            context_seconds_a_draft=drafter,
            may_shorten=self.may_shorten,
            may_drop=self.is_adaptive,
        )
