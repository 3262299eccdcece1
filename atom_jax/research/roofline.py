"""The predicted time of one kernel on one device, and the constants behind every prediction."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from atom_jax.kernels.quantized import BITS
from atom_jax.models import ModelConfig, paths
from atom_jax.models.graph import ModuleGraph
from atom_jax.models.paths import Forms
from atom_jax.research.hardware import Card
from atom_jax.sharding import Axes, Split

_QUERY_TILE = 128  # attention computes whole tiles, also across the causal mask's edge
# A score's softmax lasts as long as this much matmul, whatever the size of a head. The attention
# ablation's prompts give 100 to 230.
_SOFTMAX_FLOPS = 170


class Calibration(NamedTuple):
    """Fitted to an H100 and its host by benchmarks/calibration.py. Others are taken to match."""

    # The GPU
    read_share: float = 0.845  # of the data sheet's bandwidth
    matmul_share: float = 0.747  # of its arithmetic
    activation_passes: float = 1.19  # over a matmul's ends, by the norms, RoPE and sums beside it
    gradient_passes: float = 3.42  # more of them in a gradient, whose kernels fuse less
    kernel_s: float = 2.61e-6  # to start a kernel, fill its pipeline and drain it
    # The host
    array_s: float = 7.07e-6  # for each array that a launch is passed
    program_s: float = 488e-6  # to upload a program's inputs, launch it and fetch its result
    row_s: float = 5.31e-6  # to schedule a decode and commit its token
    logprobs_s: float = 2.9e-6  # to make Python objects of one token's logprobs
    prompt_token_s: float = 0.239e-6  # to check and hash it when its request arrives
    evicting_s: float = 1.51e-6  # for a prefilled token's share of taking a page from a full cache


class Matmul(NamedTuple):
    """One device's part of a matmul."""

    rows: float
    inputs: float
    outputs: float
    matrices: float = 1  # that are read: of experts, those that some row has chosen

    @property
    def weights(self) -> float:
        return self.matrices * self.inputs * self.outputs

    @property
    def activations(self) -> float:
        """The numbers that go in and come out."""
        return self.rows * (self.inputs + self.outputs)

    @property
    def flops(self) -> float:
        return 2 * self.rows * self.inputs * self.outputs


def matmul_of(shape: tuple[int, ...], axes: Axes, split: Split, tokens: float) -> Matmul:
    """A device's part of `tokens` times `[*outputs, inputs]`, as `Ops.linear` splits that."""
    sizes = split.mesh.shape if split.mesh else {}
    # A matrix that is stored split along "embed" is gathered for use.
    *outputs, inputs, rows = (
        math.prod(sizes[name] for name in names)
        for names in split.assign((*(None if a == "embed" else a for a in axes), "tokens"))
    )
    return Matmul(tokens / rows, shape[-1] / inputs, math.prod(shape[:-1]) / math.prod(outputs))


def layer_matmuls(
    layer: ModuleGraph, config: ModelConfig, split: Split, tokens: float
) -> dict[paths.Path, Matmul]:
    """A layer's matmuls, by their matrices' paths. Tokens are taken to choose experts evenly."""
    found = {}
    for path, weight in paths.by_path(layer.weight_specs).items():
        if weight.quantizable or weight.adaptable:
            matmul = matmul_of(weight.shape, weight.logical_axes, split, tokens)
            if config.experts and "experts" in weight.logical_axes:
                held = config.experts.total / split.ways("experts")
                share = config.experts.chosen / config.experts.total
                reached = held * (1 - (1 - share) ** matmul.rows)
                rows = matmul.rows * share * held
                matmul = Matmul(rows, matmul.inputs, matmul.outputs / held, reached)
            found[path] = matmul
    return found


def head_matmul(config: ModelConfig, split: Split, rows: float) -> Matmul:
    inputs = config.embedding_size or config.hidden_size
    return Matmul(rows, inputs, config.vocab_size / split.ways("vocab"))


def keys_behind(start: int, count: int, window: int | None) -> float:
    """The keys that a query of a prompt's chunk meets, on average."""
    return min(start + count / 2, window or math.inf) + min(count, _QUERY_TILE)


def pair_flops(heads: float, head_dim: int) -> float:
    """What one token's queries spend on one key: two matmuls, and the softmax between them."""
    return heads * (4 * head_dim + _SOFTMAX_FLOPS)


class Roofline:
    """What a GPU reaches for a model of this type."""

    def __init__(self, card: Card, dtype: jnp.dtype, forms: Forms, fit: Calibration) -> None:
        self.fit, self.itemsize = fit, dtype.itemsize
        # Quantised matrices are taken to be read as fast as plain ones, and multiplied as fast.
        self.weight_size = max((BITS[f.kind] / 8 for f in forms.values()), default=dtype.itemsize)
        slower = 1 if dtype.itemsize == 2 else 16  # no tensor cores
        self.bytes_per_s = card.bytes_per_s * fit.read_share
        self.flops_per_s = card.flops_per_s * fit.matmul_share / slower

    def seconds(self, moved: float, flops: float) -> float:
        """The time to move that many bytes during that much arithmetic."""
        return max(moved / self.bytes_per_s, flops / self.flops_per_s)

    def matmul_seconds(self, matmul: Matmul) -> float:
        """A matmul, and the small ops beside it, which move its ends again."""
        ends = matmul.activations * self.itemsize
        moved = matmul.weights * self.weight_size + ends
        return (
            self.seconds(moved, matmul.flops) + self.fit.activation_passes * ends / self.bytes_per_s
        )
