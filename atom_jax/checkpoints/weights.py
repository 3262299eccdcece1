"""Filling a model's weights on the device: from stored tensors, or at random."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from atom_jax.checkpoints.tensors import StoredTensors
from atom_jax.models import ModelConfig
from atom_jax.models.families import FAMILIES
from atom_jax.models.families.base import Path, Shape
from atom_jax.models.transformer import Weights, map_layout
from atom_jax.progress import progress_bar

logger = logging.getLogger("atom_jax")

_HEAD = "lm_head.weight"
_NOT_WEIGHTS = (".inv_freq", ".attn.bias", ".attn.masked_bias", _HEAD)


def _layout(config: ModelConfig) -> tuple[dict[Path, Shape], Any]:
    tree = map_layout(lambda weight: weight.get_value(), config)
    leaves, structure = jax.tree.flatten_with_path(tree)
    paths = [tuple(k.key if hasattr(k, "key") else k.idx for k in path) for path, _ in leaves]
    return {path: leaf.shape for path, (_, leaf) in zip(paths, leaves, strict=True)}, structure


def _fill(
    config: ModelConfig, make: Callable[[Path, Shape], jax.Array], dtype: jnp.dtype, show: bool
) -> Weights:
    shapes, structure = _layout(config)
    total = sum(int(np.prod(shape)) for shape in shapes.values()) * dtype.itemsize
    leaves = []
    with progress_bar("Loading", total, show=show, unit="B", unit_scale=True) as bar:
        for path, shape in shapes.items():
            # Waiting keeps the host from reading ahead and holding many tensors.
            leaves.append(make(path, shape).block_until_ready())
            bar.update(leaves[-1].nbytes)
    return jax.tree.unflatten(structure, leaves)


def settle_tying(config: ModelConfig, stored: StoredTensors) -> ModelConfig:
    """A tied checkpoint may store the matrix under either name, or store two that differ."""
    if not config.tied_embeddings or _HEAD not in stored.entries:
        return config
    (name,) = FAMILIES[config.model_type].source(config, ("embed", "tokens"), ()).tensors
    if name not in stored.entries:
        stored.entries[name] = stored.entries.pop(_HEAD)
    elif not np.array_equal(stored.read(name, rows=256), stored.read(_HEAD, rows=256)):
        logger.warning("The config ties %s to the embeddings, but they differ; using both.", _HEAD)
        return dataclasses.replace(config, tied_embeddings=False)
    return config


def read_weights(
    config: ModelConfig, stored: StoredTensors, dtype: jnp.dtype, device: Any, show: bool
) -> Weights:
    """Check every tensor's name and shape, then move them to the device one weight at a time."""
    family = FAMILIES[config.model_type]
    sources = {
        path: family.source(config, path, shape) for path, shape in _layout(config)[0].items()
    }
    wanted = {name: shape for source in sources.values() for name, shape in source.tensors.items()}
    for name, shape in wanted.items():
        stored.check(name, shape)
    if unused := [n for n in stored.entries if n not in wanted and not n.endswith(_NOT_WEIGHTS)]:
        logger.warning("The config has no use for %d tensors, such as %s.", len(unused), unused[0])

    def read(path: Path, shape: Shape) -> jax.Array:
        tensors, assemble = sources[path]
        weight = assemble(*(stored.read(name) for name in tensors))
        return jax.device_put(np.ascontiguousarray(weight, dtype), device)

    return _fill(config, read, dtype, show)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(index: jax.Array, shape: Shape, dtype: jnp.dtype) -> jax.Array:
    # Uniform with a standard deviation of 0.02; it compiles much faster than a normal.
    key = jax.random.fold_in(jax.random.key(0), index)
    flat = jax.random.uniform(key, (int(np.prod(shape)),), jnp.float32, -0.035, 0.035)
    return flat.astype(dtype).reshape(shape)


def random_weights(config: ModelConfig, dtype: jnp.dtype, device: Any, show: bool) -> Weights:
    """The same draw every time, made on the device."""
    indices = {path: index for index, path in enumerate(_layout(config)[0])}

    def draw(path: Path, shape: Shape) -> jax.Array:
        if path[-1] in ("scale", "bias"):
            return jax.device_put(np.full(shape, path[-1] == "scale", dtype), device)
        return _draw(jax.device_put(np.int32(indices[path]), device), shape, dtype)

    return _fill(config, draw, dtype, show)
