"""The shapes of `linear`, `rope_cache`, `routing` and `draw`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from atom_jax.kernels import linear, rope_cache
from atom_jax.kernels.backends import Call
from atom_jax.kernels.draw import DrawParams
from atom_jax.kernels.draw.xla import filtered
from atom_jax.kernels.linear.op import FEW_ROWS, call_of
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.paged_attention import pages_shape
from atom_jax.research.ablation.case import (
    CACHE_BYTES,
    Case,
    Run,
    TileSettings,
    Variant,
    one_change_each,
)
from atom_jax.research.ablation.matrices import (
    problem_of,
    random_matrix,
    triton_tile_settings,
    weight_bytes,
)
from atom_jax.research.ablation.timing import random_array


@dataclasses.dataclass
class Linear(Case):
    """A matmul with what is fused into it, such as `Linear(8, 14336, 4096, "gated")`."""

    rows: int
    outputs: int
    inputs_: int
    kind: str  # "norm", "gated" (with a norm) or "residual"
    quantization: str | None = None
    op = "linear"

    def __post_init__(self) -> None:
        self.name = f"{self.rows} x {self.inputs_:,} to {self.outputs:,}, {self.kind}"
        self.shape = (2,) * (self.kind == "gated") + (self.outputs, self.inputs_)
        self.activation = "silu" if self.kind == "gated" else None
        self.bytes = weight_bytes(self.shape, self.quantization)
        self.bytes += 2 * self.rows * (self.inputs_ + self.outputs)
        if self.quantization:
            self.name += f", {self.quantization}"
        if self.quantization == "fp8":  # that backend rounds the inputs to 4 bits of precision
            self.tolerance = 6e-2
        self.flops = 2 * self.rows * math.prod(self.shape)
        self.calls = min(CACHE_BYTES // self.bytes + 2, 32)

    def problem(self) -> linear.Problem:
        return problem_of(self.shape, self.quantization, self.activation)

    def variants(self, tiles: bool) -> dict[str, Variant]:
        """Without the backends that would only call `triton`."""
        most_rows = math.inf if self.quantization else FEW_ROWS
        has_kernel = {
            "fp8": self.rows > 1 and self.quantization == "fp8",
            "mosaic": 1 < self.rows <= most_rows and self.quantization != "nf4",
        }
        found = super().variants(tiles).items()
        return {name: each for name, each in found if has_kernel.get(each.backend.name, True)}

    def inputs(self) -> tuple[Any, ...]:
        def layer(seed: int) -> tuple[Any, ...]:
            x = random_array(seed, (self.rows, self.inputs_))
            kernel = random_matrix(seed + 99, self.shape, self.quantization)
            if self.kind == "residual":
                return x, kernel, None, random_array(seed, (self.rows, self.outputs))
            return x, kernel, Norm(random_array(seed, (self.inputs_,)), None, 1e-6), None

        return ([layer(seed) for seed in range(self.calls)],)

    def program(self, run: Run, calls: int, *inputs: Any) -> list[Any]:
        fixed = {"activation": self.activation, "gated": self.kind == "gated"}
        apply = jax.jit(functools.partial(run, bias=None, out_dtype=jnp.bfloat16, **fixed))
        return [apply(x, w, norm=norm, residual=r) for x, w, norm, r in inputs[0][:calls]]

    def call(self, *inputs: Any) -> Call:
        return call_of(self.rows, inputs[0][0][1], self.kind == "gated")

    def tile_settings(self, backend: str) -> TileSettings:
        if backend == "mosaic" and self.quantization is None:
            from atom_jax.kernels.linear import mosaic_decode

            usual = mosaic_decode.Tiles()
            return one_change_each(usual, blocks=[0.7], chunk_kib=[16], stages_kib=[48])
        if backend == "mosaic":
            from atom_jax.kernels.linear.mosaic_quantized import Tiles

            return one_change_each(Tiles(), stages=[2], splits=[1])
        if backend == "triton" and (self.rows == 1 or self.quantization):  # or cuBLAS multiplies
            return triton_tile_settings(self.rows, self.quantization)
        return {}


@dataclasses.dataclass
class RopeCache(Case):
    """The norms, RoPE and cache write of a step's tokens, such as `RopeCache(256)`."""

    tokens: int
    kv_heads: int = 8
    group: int = 2
    head_dim: int = 128
    op = "rope_cache"

    def __post_init__(self) -> None:
        self.name = f"{self.tokens:,} tokens"
        self.shape = self.tokens, self.kv_heads, self.group + 2, self.head_dim
        self.bytes = 4 * math.prod(self.shape)

    def problem(self) -> rope_cache.Problem:
        return rope_cache.Problem(jax.devices()[0], jnp.bfloat16, self.head_dim, False)

    def inputs(self) -> tuple[Any, ...]:
        angles = random_array(0, (self.tokens, self.head_dim // 2), 3.0).astype(jnp.float32)
        rotation = jnp.cos(angles), jnp.stack([-jnp.sin(angles), jnp.sin(angles)], axis=1)
        norm = Norm(random_array(1, (self.head_dim,)), None, 1e-6)
        fused = [random_array(seed, self.shape) for seed in range(self.calls)]
        pages = random_array(
            2, pages_shape(self.tokens // 16 + 1, self.kv_heads, 16, self.head_dim)
        )
        slots = jnp.asarray(np.random.default_rng(0).permutation(self.tokens), jnp.int32)
        return fused, rotation, (norm, norm), pages, slots

    def program(self, run: Run, calls: int, *inputs: Any) -> list[Any]:
        (fused, rotation, norms, pages, slots), results = inputs, []
        for x in reversed(fused[:calls]):  # the first one's keys are then those that stay
            queries, pages = jax.jit(run)(rope_cache.Heads(x, rotation, norms), pages, slots)
            results.append(queries)
        return [(results.pop(), pages), *results]

    def tile_settings(self, backend: str) -> TileSettings:
        return {f"rows={rows}": {"rows": rows} for rows in (4, 64)} if backend == "triton" else {}


@dataclasses.dataclass
class Routing(Case):
    """A router's choice of experts, such as `Routing(256, experts=128, choices=8)`."""

    tokens: int
    experts: int = 128
    choices: int = 8
    op = "routing"

    def __post_init__(self) -> None:
        self.name = f"{self.tokens:,} tokens, {self.choices} of {self.experts}"
        self.bytes = 4 * self.tokens * (self.experts + 2 * self.choices)

    def problem(self) -> Any:
        return jax.devices()[0]

    def inputs(self) -> tuple[Any, ...]:
        shape = self.tokens, self.experts
        return ([jax.random.normal(jax.random.key(seed), shape) for seed in range(self.calls)],)

    def program(self, run: Run, calls: int, *inputs: Any) -> list[Any]:
        choose = jax.jit(functools.partial(run, count=self.choices, renormalise=True))
        return [choose(scores) for scores in inputs[0][:calls]]


@dataclasses.dataclass
class Draw(Case):
    """A token drawn for each row of logits, such as `Draw("top-p", 256, 32_000, top_p=0.9)`.

    The error is the share of rows whose token the reference's filters rule out.
    """

    label: str
    rows: int
    vocab: int
    temperature: Any = 0.7
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0
    op = "draw"
    calls = 2
    tolerance = 0.0

    def __post_init__(self) -> None:
        self.name = f"{self.rows} x {self.vocab:,}, {self.label}"
        self.bytes = 4 * self.rows * self.vocab

    def problem(self) -> Any:
        return jax.devices()[0]

    def inputs(self) -> tuple[Any, ...]:
        def each(values: Any, dtype: type) -> np.ndarray:
            return np.random.default_rng(0).choice(np.atleast_1d(values), self.rows).astype(dtype)

        keys = np.random.default_rng(0).integers(0, 2**32, (2, self.rows), np.uint32)
        filters = each(self.top_k, np.int32), each(self.top_p, np.float32)
        options = each(self.temperature, np.float32), *filters, each(self.min_p, np.float32)
        shape = self.rows, self.vocab
        logits = [2 * jax.random.normal(jax.random.key(seed), shape) for seed in range(self.calls)]
        fields: Any = each(7, np.int32), *keys, *options
        return logits, jax.device_put(DrawParams(*fields))

    def program(self, run: Run, calls: int, *inputs: Any) -> list[Any]:
        draw = jax.jit(functools.partial(run, num_tokens=self.vocab))
        return [draw(logits, inputs[1]) for logits in inputs[0][:calls]]

    def error(self, result: Any, reference: Any, *inputs: Any) -> float:
        kept = jax.jit(filtered)(inputs[0][0], inputs[1])[np.arange(self.rows), result] > -np.inf
        right = jnp.where(inputs[1].temperature > 0, kept & (result >= 0), result == reference)
        return float(1 - np.asarray(right).mean())

    def tile_settings(self, backend: str) -> TileSettings:
        from atom_jax.kernels.draw.triton import Tiles

        return {"warps=8": {"tiles": Tiles(1024, 8, 8)}} if backend == "triton" else {}


def cases(small: bool) -> list[Case]:
    mixed: dict[str, Any] = {
        "top_k": range(1, 200),
        "top_p": np.linspace(0.5, 0.99),
        "min_p": (0, 0.01, 0.1),
    }
    if small:
        draw = Draw("all three, by row", 4, 300, **mixed)
        return [
            Linear(4, 64, 64, "gated"),
            Linear(1, 64, 64, "norm", "int4"),
            RopeCache(8, 1, head_dim=64),
            Routing(4, 8, 2),
            draw,
        ]
    matrices = [(4096, 1024, "norm"), (1024, 3072, "residual")]
    matrices += [(14336, 4096, "gated"), (4096, 14336, "residual")]
    size = 256, 151_936
    return [
        *(Linear(rows, *matrix) for matrix in matrices for rows in (1, 8, 32, 256)),
        *(
            Linear(rows, *matrix, kind)
            for kind in ("fp8", "int4", "nf4")
            for matrix in matrices[2:]
            for rows in (1, 16, 128, 256)
        ),
        *(RopeCache(tokens) for tokens in (1, 256, 8192)),
        *(Routing(tokens) for tokens in (1, 256, 8192)),
        Draw("greedy", 1, size[1], temperature=0),
        Draw("no filter", *size),
        Draw("top-p", *size, top_p=0.9),
        Draw("top-k 50", *size, top_k=50),
        Draw("top-k 5,000", *size, top_k=5000),
        Draw("all three, by row", *size, **mixed),
    ]
