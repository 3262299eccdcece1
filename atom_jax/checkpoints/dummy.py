"""Random weights: the same draw every time and on every mesh, made on the devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from atom_jax.kernels.quantized import Quantized
from atom_jax.models import ModelConfig, paths, placing
from atom_jax.models.graph import graph_of
from atom_jax.models.paths import Path, Shape
from atom_jax.sharding import Axes


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(index: jax.Array, shape: Shape, dtype: jnp.dtype) -> jax.Array:
    # Uniform with a standard deviation of 0.02; it compiles much faster than a normal.
    key = jax.random.fold_in(jax.random.key(0), index)
    flat = jax.random.uniform(key, (int(np.prod(shape)),), jnp.float32, -0.035, 0.035)
    return flat.astype(dtype).reshape(shape)


def random_mxfp4(key: jax.Array, like: Quantized) -> Quantized:
    """A random MXFP4 matrix with the shapes of `like`, and values about as large as `_draw`'s."""
    for_codes, for_scales = jax.random.split(key)
    codes = jax.random.bits(for_codes, like.codes.shape, like.codes.dtype)
    # The scales differ, so that a kernel which reads the wrong one gives a wrong result.
    scales = jnp.where(jax.random.bernoulli(for_scales, shape=like.scales.shape), 2**-7, 2**-8)
    return dataclasses.replace(like, codes=codes, scales=scales.astype(like.scales.dtype))


@functools.cache
def _mxfp4_drawer(wanted: Quantized) -> Callable[[np.int32], Quantized]:
    def draw(index: jax.Array) -> Quantized:
        return random_mxfp4(jax.random.fold_in(jax.random.key(0), index), wanted)

    return jax.jit(draw, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, wanted))


def random_weights(config: ModelConfig) -> Callable[[Path, Any], Any]:
    """A function that makes the weight at a path. Norms and biases are made to change nothing."""
    layout = paths.layout_of(config.unpadded)
    specs = paths.by_path(graph_of(config).weight_specs)
    indices = {path: np.int32(index) for index, path in enumerate(layout)}

    @functools.cache
    def spread(axes: Axes, shape: Shape, wanted: Any) -> Callable[[Any], jax.Array]:
        def draw(index: jax.Array) -> jax.Array:
            return placing.refit(_draw(index, shape, wanted.dtype), axes, wanted.shape)

        return jax.jit(draw, out_shardings=wanted.sharding)

    def make(path: Path, wanted: Any) -> Any:
        if isinstance(wanted, Quantized):
            return _mxfp4_drawer(wanted)(indices[path])
        (shape, axes), sharding = layout[path], wanted.sharding
        if (value := specs[path].neutral) is None:
            value = {"scale": 1, "bias": 0}.get(path[-1])
        if value is not None:
            part = np.full(sharding.shard_shape(wanted.shape), value, wanted.dtype)
            return jax.make_array_from_callback(wanted.shape, sharding, lambda _: part, part.dtype)
        if not isinstance(sharding, jax.NamedSharding):  # models share this program
            return _draw(jax.device_put(indices[path], sharding), shape, wanted.dtype)
        return spread(axes, shape, wanted)(indices[path])

    return make
