"""A step's predicted time: a roofline for each matmul and for attention, and fixed costs."""

import math
from typing import NamedTuple

from atom_jax.cache import CacheSpec, PagedKV
from atom_jax.kernels.quantized import BITS
from atom_jax.models.paths import Forms
from atom_jax.research.collectives import Collective
from atom_jax.research.hardware import Card, Interconnect
from atom_jax.runner import RunnerSpec

_LINK_SHARE = 0.75  # of an interconnect's bandwidth that a collective gets; an assumption
_PASSES = {"all-reduce": 2}  # a ring reduces, and then gathers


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


def _attention_work(spec: RunnerSpec, cache: PagedKV) -> tuple[float, float]:
    """The bytes of one token's keys and values in a layer, and one query's operations on them."""
    split = spec.layout.split
    operations = 4 * spec.config.num_heads * cache.head_dim / split.ways("cache_heads")
    return cache.bytes_a_token(spec.cache_dtype, split), operations


def attention_rates(spec: RunnerSpec, cache: PagedKV, card: Card) -> tuple[float, float]:
    """The seconds to read one token's keys and values in a layer, and for a query to use them."""
    size, operations = _attention_work(spec, cache)
    bandwidth, arithmetic = _rates(spec, card, Calibration())
    return size / bandwidth, operations / arithmetic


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

    def attention(cache: CacheSpec) -> float:
        if cache is None:
            return 0
        window = cache.window
        context, behind = (min(n, window or n) for n in (batch.context, batch.prompt_tokens // 2))
        read, operations = _attention_work(spec, cache)
        return roofline(batch.decodes * context * read, batch.prompt_tokens * behind * operations)

    def mlp(sparse: bool) -> float:
        if not (sparse and config.experts):
            widths = config.intermediate_size * (1 + config.gated_mlp), config.intermediate_size
            return sum(matmul("mlp", width, rows_of("mlp")) for width in widths)
        # Tokens are taken to choose evenly, and an expert's matmul to do as well as a dense one.
        count, chosen, width, _ = config.experts
        names = [name for axis in split.assign(("experts", "mlp")) for name in axis]
        ways = math.prod(layout.mesh.shape[name] for name in names)
        each = config.hidden_size * width * (2 + config.gated_mlp) / ways
        rows = rows_of("experts", "mlp")
        read = count * (1 - (1 - chosen / count) ** rows)
        return roofline(read * each * packed, 2 * rows * chosen * each)

    widths = [
        ("kv_heads", (config.num_heads + 2 * config.num_kv_heads) * config.head_dim),
        ("heads", config.num_heads * config.head_dim),
    ]
    fixed = sum(matmul(axis, width, rows_of(axis)) for axis, width in widths)
    fixed += fit.one_row_layer_s if bucket.tokens == 1 else fit.layer_s
    total = sum(
        fixed + mlp(config.layers[index].sparse) + attention(spec.graph.layers[index].cache_spec)
        for index in layout.stages[stage]
    )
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
