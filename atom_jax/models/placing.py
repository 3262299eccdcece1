"""Where each weight lies under a layout, and the shapes that make the weights divide."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from atom_jax.cache import RecurrentState
from atom_jax.kernels.quantized import Form, codes_a_word
from atom_jax.models import paths
from atom_jax.models.config import ModelConfig
from atom_jax.models.graph import Weights, graph_of
from atom_jax.models.paths import Forms, Path, Shape
from atom_jax.sharding import Axes, Layout

_VOCAB_ALIGNMENT = 8  # of each device's part of a padded vocabulary, for the tensor cores


def extents(config: ModelConfig) -> dict[str, tuple[int, str]]:
    """KV heads can be copied and a vocabulary padded; these sizes must divide as they are."""
    caches = graph_of(config).cache_parts
    recurrent = [cache.num_heads for cache in caches if isinstance(cache, RecurrentState)]
    all_heads = math.gcd(config.num_heads, *recurrent)
    heads = dict.fromkeys(("kv_heads", "cache_heads", "heads"), (all_heads, "attention heads"))
    sparse = config.experts if any(layer.sparse for layer in config.layers) else None
    dense = not sparse or not all(layer.sparse for layer in config.layers)
    widths = (sparse.width, sparse.shared_width) if sparse else ()
    width = math.gcd(config.intermediate_size * dense, *widths)
    sizes = {
        "mlp": (width, "MLP width"),
        "embed": (math.gcd(config.hidden_size, config.embedding_size or 0), "hidden size"),
    }
    return heads | sizes | ({"experts": (sparse.total, "experts")} if sparse else {})


def fitted(config: ModelConfig, layout: Layout) -> ModelConfig:
    """`config` with as many copies of each KV head, and as much padding, as the layout needs."""
    ways, stored = layout.split.ways, config.unpadded
    heads = math.lcm(stored.num_kv_heads, ways("kv_heads"), ways("cache_heads"))
    multiple = ways("vocab") * (_VOCAB_ALIGNMENT if config.vocab_size % ways("vocab") else 1)
    return dataclasses.replace(
        config,
        num_kv_heads=heads,
        kv_copies=heads // stored.num_kv_heads,
        vocab_padding=-config.vocab_size % multiple,
    )


def rows_in_every_copy(shape: Shape, other: Shape) -> int:
    """Of a weight by KV heads: the last rows of a head, which its copies repeat, as a key's.

    The rows before them are the queries', which the copies share out. So the count follows from
    the weight's shapes under two numbers of copies.
    """
    return (shape[0] * shape[1] - other[0] * other[1]) // (shape[0] - other[0])


@functools.partial(jax.jit, static_argnames=("axes", "shape"))
def refit(weight: Array, axes: Axes, shape: Shape) -> Array:
    """A weight with the copies of KV heads, or the padding of the vocabulary, that `shape` has."""
    if weight.shape[:1] == shape[:1]:
        return weight
    if axes[0] == "vocab":
        padding = max(shape[0] - len(weight), 0)
        return jnp.pad(weight[: shape[0]], [(0, padding)] + [(0, 0)] * (weight.ndim - 1))
    if axes[0] == "kv_heads":
        group = weight.shape[1] - rows_in_every_copy(weight.shape, shape)
        queries = weight[:, :group].reshape(shape[0], -1, *weight.shape[2:])
        keys_values = weight[np.arange(shape[0]) * len(weight) // shape[0], group:]
        return jnp.concatenate([queries, keys_values], axis=1)
    return weight


def regroup(leaf: Any, wanted: Any) -> Any:
    """Scales or zero points, repeated if the groups were cut so as to divide among devices."""
    cuts = wanted.shape[-1] // leaf.shape[-1]
    return leaf.repeat(cuts, axis=-1) if cuts > 1 else leaf


def move(leaf: Any, wanted: Any, axes: Axes) -> Array:
    """Give a leaf the wanted shape and sharding. One that has both is not copied."""
    if leaf.shape != wanted.shape:
        leaf = regroup(refit(leaf, axes, wanted.shape), wanted)
    if getattr(leaf, "committed", False) and leaf.sharding == wanted.sharding:
        return leaf
    if getattr(leaf, "is_fully_addressable", True) and not wanted.sharding.is_fully_addressable:
        whole = np.asarray(leaf)  # every host has its own copy, and takes its part of that
        return jax.make_array_from_callback(
            whole.shape, wanted.sharding, whole.__getitem__, whole.dtype
        )
    return jax.device_put(leaf, wanted.sharding)


def _holders(config: ModelConfig, layout: Layout, path: Path) -> tuple[int, ...]:
    """The stages that use a weight."""
    last = len(layout.stages) - 1
    if path[0] == "layers":
        return tuple(i for i, layers in enumerate(layout.stages) if path[1] in layers)
    if path[0] == "head":
        return (last,)
    return (0, last) if last and config.tied_embeddings and path[1] == "tokens" else (0,)


def _fitted_form(form: Form, path: Path, inputs: int, ways: int) -> Form:
    if (words := inputs // codes_a_word(form.kind)) % ways:
        raise ValueError(
            f"A row of {paths.dotted(path)} is {words} words of {form.kind}, which {ways} devices "
            "cannot share. Choose a parallel size that divides that."
        )
    return form._replace(groups=math.lcm(form.groups, ways)) if form.groups > 1 else form


def shapes(
    config: ModelConfig,
    layout: Layout,
    dtype: DTypeLike,
    forms: Forms,
    stage: int | None = None,
    replica: int = 0,
) -> Weights:
    """Each leaf's shape and sharding. With `stage`, of one replica's; the others are `None`."""

    exact = paths.kept_in_float32(config)

    def describe(path: Path, found: Any) -> Any:
        shape, axes = found
        holders = _holders(config, layout, path)
        if stage is not None and stage not in holders:
            return None
        part = layout.part(holders) if stage is None else layout.part((stage,), replica)
        if form := forms.get(path):
            form = _fitted_form(form, path, shape[-1], layout.split.ways(axes[-1]))
        weight = paths.described(shape, axes, jnp.float32 if path in exact else dtype, form)
        stored = () if axes == ("embed",) else axes  # a gather would cost more than it saves
        return jax.tree.map(
            lambda leaf, names: leaf.update(sharding=part.sharding(*names)),
            weight,
            paths.label(weight, stored),
        )

    return paths.map_weights(describe, paths.shapes_and_axes(config))


def stage_weights(
    weights: Weights, config: ModelConfig, layout: Layout, replica: int
) -> list[Weights]:
    """For each stage of a replica, its own devices' shards as arrays. Nothing is copied."""
    if not weights or len(layout.stages) == layout.replicas == 1:
        return [weights]

    def view(wanted: Any, weight: Any) -> Any:
        if wanted is None:
            return None
        if isinstance(weight, jax.ShapeDtypeStruct):
            return weight.update(sharding=wanted.sharding)
        return on_devices(weight, weight.shape, wanted.sharding)

    forms, stages = paths.forms_of(weights), range(len(layout.stages))
    each = (shapes(config, layout, "f4", forms, stage, replica) for stage in stages)
    return [jax.tree.map(view, wanted, weights, is_leaf=lambda w: w is None) for wanted in each]


def replica_part(arrays: Any, layout: Layout, replica: int) -> Any:
    """One replica's shards of any arrays that lie on a layout with one stage."""
    if layout.replicas == 1:
        return arrays
    mesh = layout.part((0,), replica).mesh
    return jax.tree.map(lambda a: on_devices(a, a.shape, a.sharding.update(mesh=mesh)), arrays)


def on_devices(array: Array, shape: tuple[int, ...], sharding: Any) -> Array:
    """The shards that lie on the sharding's devices, as an array of their own."""
    shards = [s.data for s in array.addressable_shards if s.device in sharding.device_set]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=array.dtype)


def device_bytes(weights: Any) -> int:
    """What one device holds of a stage's weights."""
    leaves = jax.tree.leaves(weights)
    return sum(math.prod(w.sharding.shard_shape(w.shape)) * w.dtype.itemsize for w in leaves)
