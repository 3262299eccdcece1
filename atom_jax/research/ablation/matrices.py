"""Plain or quantised weights for the matmuls' cases, and the tile settings to try on them."""

import math

import jax
import jax.numpy as jnp

from atom_jax.checkpoints.dummy import random_mxfp4
from atom_jax.kernels.linear import Problem
from atom_jax.kernels.quantized import Form, Matrix
from atom_jax.models import quantizing
from atom_jax.research.ablation.case import TileSettings
from atom_jax.research.ablation.timing import random_array


def random_matrix(seed: int, shape: tuple[int, ...], quantization: str | None) -> Matrix:
    if quantization == "mxfp4":  # which only checkpoints have
        like = Form("mxfp4", groups=shape[-1] // 32, scale_dtype="bfloat16").shapes(shape, False)
        return random_mxfp4(jax.random.key(seed), like)
    matrix = random_array(seed, shape, shape[-1] ** -0.5)
    if quantization is None:
        return matrix
    form = quantizing.Scheme(quantization).form(shape[-1], matrix.dtype)
    return jax.jit(quantizing.nearest, static_argnums=1)(matrix, form)


def problem_of(shape: tuple[int, ...], quantization: str | None, activation: str | None) -> Problem:
    kernel = jax.eval_shape(lambda: random_matrix(0, shape, quantization))
    return Problem.of(jnp.zeros(0, jnp.bfloat16), kernel, activation, None)


def weight_bytes(shape: tuple[int, ...], quantization: str | None) -> int:
    leaves = jax.tree.leaves(jax.eval_shape(lambda: random_matrix(0, shape, quantization)))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def triton_tile_settings(rows: int, quantization: str | None) -> TileSettings:
    from atom_jax.kernels.linear import triton_row, triton_tiles

    if rows > 1:
        # Named tiles run the kernel even where `linear` would take a copy.
        sizes = (64, 128, 4, 3), (128, 128, 8, 2)
        return {f"tiles={each}": {"tiles": triton_tiles.Tiles(*each)} for each in sizes}
    if quantization is None:
        return {f"outputs={n}": {"tiles": triton_row.Tiles(n, 1024, 4)} for n in (4, 8)}
    runs = (2, 128, 4), (4, 64, 2), (8, 128, 4)
    return {f"tiles={each}": {"tiles": triton_row.Tiles(*each)} for each in runs}
