"""The shapes of `experts`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from atom_jax.kernels import linear
from atom_jax.kernels.backends import Call
from atom_jax.kernels.experts.tiling import tile_height
from atom_jax.kernels.linear.op import call_of
from atom_jax.research.ablation.case import CACHE_BYTES, Case, Run, TileSettings, one_change_each
from atom_jax.research.ablation.matrices import (
    problem_of,
    random_matrix,
    triton_tile_settings,
    weight_bytes,
)
from atom_jax.research.ablation.timing import random_array


@dataclasses.dataclass
class Experts(Case):
    """A grouped matmul, such as `Experts(tokens=16, outputs=768, inputs_=2048, gated=True)`.

    Each call has weights of its own, so none comes from L2. Only chosen experts' bytes count.
    """

    tokens: int
    outputs: int
    inputs_: int
    gated: bool  # the first of an MLP's two matmuls
    count: int = 128
    choices: int = 8
    quantization: str | None = None
    op = "experts"

    def __post_init__(self) -> None:
        pairs, rng = self.tokens * self.choices, np.random.default_rng(0)
        self.name = f"{pairs:,} pairs, {self.inputs_:,} to {self.outputs:,}{', gated' * self.gated}"
        self.name += f", {self.quantization}" if self.quantization else ""
        self.shape = (2,) * self.gated + (self.outputs, self.inputs_)
        self.activation = "silu" if self.gated else None
        self.chosen = rng.random((self.tokens, self.count)).argsort(1)[:, : self.choices]
        self.bytes = weight_bytes(self.shape, self.quantization) * len(np.unique(self.chosen))
        self.flops = 2 * pairs * math.prod(self.shape)
        self.calls = min(CACHE_BYTES // self.bytes + 2, 8)

    def problem(self) -> linear.Problem:
        return problem_of(self.shape, self.quantization, self.activation)

    def inputs(self) -> tuple[Any, ...]:
        x = random_array(0, (self.tokens, 1 if self.gated else self.choices, self.inputs_))
        shape = self.count, *self.shape
        kernels = [random_matrix(seed + 1, shape, self.quantization) for seed in range(self.calls)]
        return x, kernels, jnp.asarray(self.chosen, jnp.int32)

    def program(self, run: Run, calls: int, *inputs: Any) -> list[Any]:
        x, kernels, chosen = inputs
        apply = jax.jit(functools.partial(run, activation=self.activation, gated=self.gated))
        return [apply(x, kernel, chosen) for kernel in kernels[:calls]]

    def call(self, *inputs: Any) -> Call:
        return call_of(self.chosen.size, inputs[1][0], self.gated)

    def tile_settings(self, backend: str) -> TileSettings:
        if backend == "triton":
            return triton_tile_settings(self.tokens, self.quantization)
        if backend != "mosaic":
            return {}
        from atom_jax.kernels.experts.mosaic import usual_tiles

        usual = usual_tiles(tile_height(jnp.asarray(self.chosen), self.count), self.quantization)
        lower = max(usual.height // 2, 16)
        return one_change_each(usual, consumers=[1], height=[lower], chunk=[64])


def cases(small: bool) -> list[Case]:
    if small:
        return [Experts(4, 32, 64, True, count=4, choices=2)]
    matrices = (768, 2048, True), (2048, 768, False)  # Qwen3-30B-A3B's
    gpt_oss: dict[str, Any] = {"count": 32, "choices": 4, "quantization": "mxfp4"}
    return [
        *(Experts(tokens, *matrix) for tokens in (1, 16, 256, 2048, 8192) for matrix in matrices),
        *(Experts(tokens, 2880, 2880, False, **gpt_oss) for tokens in (1, 16, 128, 8192)),
    ]
