"""A step's predicted time: a roofline for each matmul and for attention, and fixed costs."""

import collections
import functools
import math
from typing import NamedTuple

import jax

from atom_jax.cache import Paged, PartSpec, RecurrentState
from atom_jax.kernels.quantized import BITS
from atom_jax.models.graph import ModuleGraph
from atom_jax.models.paths import Forms
from atom_jax.research.collectives import Collective
from atom_jax.research.hardware import Card, Interconnect
from atom_jax.runner import RunnerSpec

_LINK_SHARE = 0.75  # of an interconnect's bandwidth that a collective gets; an assumption
_PASSES = {"all-reduce": 2}  # a ring reduces, and then gathers
_SPLIT_AXES = "kv_heads", "heads", "mlp"


class Calibration(NamedTuple):
    """Fitted to an H100 by benchmarks/planner.py. Other cards are taken to do as well."""

    read_share: float = 0.897  # of the data sheet's bandwidth
    matmul_share: float = 0.705  # of its arithmetic
    overlap: float = 19.1  # reading and multiplying add up as this norm: 1 is their sum
    layer_s: float = 43e-6  # small kernels, and the gaps between kernels
    one_row_layer_s: float = 18.4e-6  # one row has fused kernels, so fewer of them


class Batch(NamedTuple):
    """What passes through the stages together."""

    decodes: int
    context: int  # of each of them
    prompt_tokens: int  # of one new prompt

    @property
    def tokens(self) -> int:
        return self.decodes + self.prompt_tokens


def _rates(spec: RunnerSpec, card: Card, fit: Calibration) -> tuple[float, float]:
    """Bytes and operations a second."""
    slower = 1 if spec.dtype.itemsize == 2 else 16  # no tensor cores
    return card.bytes_per_s * fit.read_share, card.flops_per_s * fit.matmul_share / slower


def _attention_work(spec: RunnerSpec, cache: Paged) -> tuple[float, float]:
    """The bytes of one token's keys and values in a layer, and one query's operations on them."""
    split = spec.layout.split
    operations = 4 * spec.config.num_heads * cache.shape(1, 1)[-1] / split.ways("cache_heads")
    return cache.bytes_a_token(spec.cache_dtype, split), operations


def attention_rates(spec: RunnerSpec, cache: Paged, card: Card) -> tuple[float, float]:
    """The seconds to read one token's keys and values in a layer, and for a query to use them."""
    size, operations = _attention_work(spec, cache)
    bandwidth, arithmetic = _rates(spec, card, Calibration())
    return size / bandwidth, operations / arithmetic


def state_seconds(spec: RunnerSpec, cache: PartSpec, card: Card) -> float:
    """The seconds to read and write one sequence's recurrent state in a layer, if it has one."""
    return _state_bytes(spec, cache) / _rates(spec, card, Calibration())[0]


def _state_bytes(spec: RunnerSpec, cache: PartSpec) -> float:
    if not isinstance(cache, RecurrentState):
        return 0
    return 2 * cache.bytes_a_sequence(max_pending=0) / spec.layout.split.ways("cache_heads")


def compute_seconds(
    spec: RunnerSpec,
    stage: int,
    batch: Batch,
    card: Card,
    fit: Calibration = Calibration(),  # noqa: B008
    forms: Forms | None = None,
) -> float:
    """One device's time for a batch in a stage, without its collectives."""
    config, layout, size = spec.config, spec.layout, spec.dtype.itemsize
    split, bucket = layout.split, spec.buckets.for_tokens(batch.tokens)
    # Quantised matrices are taken to be read as fast as plain ones, and multiplied as fast.
    packed = max((BITS[form.kind] / 8 for form in (forms or {}).values()), default=size)
    bandwidth, arithmetic = _rates(spec, card, fit)

    def roofline(moved: float, flops: float) -> float:
        times = moved / bandwidth, flops / arithmetic
        return sum(time**fit.overlap for time in times) ** (1 / fit.overlap)

    def matmul(axis: str, width: int, rows: float) -> float:
        """The time of a matmul between the hidden size and `width`.

        An op before or after it moves its ends again.
        """
        weights = config.hidden_size * (width := width // split.ways(axis))
        ends = rows * (config.hidden_size + width) * size / bandwidth
        return (
            roofline(weights * (size if axis == "vocab" else packed), 2 * rows * weights) + 2 * ends
        )

    def rows_of(*axes: str) -> float:
        free = set(split.mesh_axes("tokens")).difference(*map(split.mesh_axes, axes))
        return bucket.tokens / math.prod(layout.mesh.shape[name] for name in free)

    def attention(cache: PartSpec) -> float:
        if (pages := spec.graph.pages_read(cache)) is None:  # a recurrence's arithmetic is left out
            return (
                (batch.decodes + (batch.prompt_tokens > 0)) * _state_bytes(spec, cache) / bandwidth
            )
        window = pages.window
        context, behind = (min(n, window or n) for n in (batch.context, batch.prompt_tokens // 2))
        read, operations = _attention_work(spec, pages)
        return roofline(batch.decodes * context * read, batch.prompt_tokens * behind * operations)

    def projections(layer: ModuleGraph) -> float:
        """The layer's matmuls, but for the router's and the routed experts'."""
        total = 0.0
        for weight in jax.tree.leaves(layer.weight_specs):
            if weight.quantizable and "experts" not in weight.logical_axes:
                axis = next((each for each in weight.logical_axes if each in _SPLIT_AXES), "")
                total += matmul(axis, math.prod(weight.shape) // config.hidden_size, rows_of(axis))
        return total

    def experts() -> float:
        """Tokens are taken to choose evenly, and an expert to do as well as a dense matmul."""
        assert config.experts is not None
        count, chosen, width = config.experts.total, config.experts.chosen, config.experts.width
        names = [name for axis in split.assign(("experts", "mlp")) for name in axis]
        ways = math.prod(layout.mesh.shape[name] for name in names)
        each = config.hidden_size * width * (2 + config.gated_mlp) / ways
        rows = rows_of("experts", "mlp")
        read = count * (1 - (1 - chosen / count) ** rows)
        return roofline(read * each * packed, 2 * rows * chosen * each)

    @functools.cache
    def whole_layer(layer: ModuleGraph, sparse: bool) -> float:
        fixed = fit.one_row_layer_s if bucket.tokens == 1 else fit.layer_s
        return fixed + projections(layer) + (sparse and experts())

    layers = layout.stages[stage]
    total = sum(whole_layer(spec.graph.layers[at], config.layers[at].sparse) for at in layers)
    parts = collections.Counter(spec.graph.cache_parts[at] for at in spec.graph.parts_of(layers))
    total += sum(count * attention(part) for part, count in parts.items())
    if stage == len(layout.stages) - 1:
        draw = bucket.rows * config.vocab_size * 4 / bandwidth
        total += matmul("vocab", config.vocab_size, bucket.rows) + draw
    return total


def collective_seconds(collective: Collective, link: Interconnect) -> float:
    """The time of all a collective's repeats. None is taken to overlap with computing."""
    share = (collective.devices - 1) / collective.devices * _PASSES.get(collective.kind, 1)
    sent = collective.bytes * (
        1 if collective.kind in ("collective-permute", "hand-over") else share
    )
    return collective.times * (link.latency_s + sent / (link.bytes_per_s * _LINK_SHARE))
