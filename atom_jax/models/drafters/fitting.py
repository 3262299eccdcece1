"""Fitting a drafter to its target: their sizes must agree, and it takes the target's mesh."""

import dataclasses
import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from atom_jax.models import paths, placing
from atom_jax.models.drafters.config import DrafterConfig
from atom_jax.models.drafters.params import DrafterParams, head_matrix
from atom_jax.models.params import Params
from atom_jax.models.paths import Path
from atom_jax.sharding import Axes, Layout


def check_fit(config: DrafterConfig, target: Params, name: str = "The drafter") -> None:
    """Refuse a drafter that was made for another model."""
    model, remedy = target.config, "Use a drafter that was trained for this model."
    if config.target_hidden_size != model.residual_size:
        raise ValueError(
            f"{name} reads hidden states of size {config.target_hidden_size}, but the model's "
            f"hidden size is {model.residual_size}. {remedy}"
        )
    if config.target_vocab_size != model.vocab_size:
        raise ValueError(
            f"{name} is for a vocabulary of {config.target_vocab_size} tokens, but the model's has "
            f"{model.vocab_size}. {remedy}"
        )
    if not all(0 <= layer < len(model.layers) for layer in config.feature_layers):
        raise ValueError(
            f"{name} reads the outputs of layers {list(config.feature_layers)}, but the model's "
            f"layers are 0 to {len(model.layers) - 1}. {remedy}"
        )
    borrowed = {} if config.own_embeddings else {"embeddings": target.weights["embed"]["tokens"]}
    borrowed |= {"head": head_matrix(target.weights)} if config.tied_embeddings else {}
    for part, matrix in borrowed.items():
        if matrix.shape[-1] != config.hidden_size:
            raise ValueError(
                f"{name} has no {part} of its own, and cannot use the model's: it needs a width "
                f"of {config.hidden_size}, not {matrix.shape[-1]}. {remedy}"
            )


def _layout_beside(target: Params, config: DrafterConfig) -> Layout:
    """The devices of the target's last stage, under the target's rules."""
    assert target.layout is not None
    last_stage = target.layout.part((len(target.layout.stages) - 1,))
    return dataclasses.replace(last_stage, stage_layers=(len(config.layers),))


def _dividing(config: DrafterConfig, layout: Layout) -> DrafterConfig:
    """`config` with as many query heads, and as wide an MLP, as the layout can divide.

    A mesh is chosen for the target, so the drafter has to follow. What is added is zeros.
    """
    ways, stored = layout.split.ways, cast(DrafterConfig, config.unpadded)
    head_ways = math.lcm(ways("kv_heads"), ways("cache_heads"), ways("heads"))
    copies = math.lcm(stored.num_kv_heads, head_ways) // stored.num_kv_heads
    return dataclasses.replace(
        stored,
        num_heads=stored.num_kv_heads * (stored.group + -stored.group % copies),
        intermediate_size=stored.intermediate_size + -stored.intermediate_size % ways("mlp"),
    )


def shapes_beside(target: Params, config: DrafterConfig) -> DrafterParams:
    """A drafter of shapes, with the dtype and shardings that it has beside the target."""
    layout = _layout_beside(target, config)
    fitted = cast(DrafterConfig, placing.fitted(_dividing(config, layout), layout))
    target_ids = None
    if config.vocab_size != config.target_vocab_size:
        target_ids = jax.ShapeDtypeStruct(
            (config.vocab_size,), np.int32, sharding=layout.sharding()
        )
    weights = placing.shapes(fitted, layout, target.dtype, forms={})
    return DrafterParams(weights, cast(Array | None, target_ids), fitted)


def _zero_padded(weight: Array, axes: Axes, old: DrafterConfig, new: DrafterConfig) -> Array:
    """A weight with the query heads and MLP units that `_dividing` adds."""

    def insert(x: Array, axis: int, after: int, count: int) -> Array:
        return jnp.insert(x, np.full(count, after), 0, axis) if count else x

    more_heads = new.group - old.group
    if axes[0] == "kv_heads":
        return insert(weight, 1, old.group, more_heads)
    if axes[-1] == "heads":
        by_group = weight.reshape(len(weight), old.num_kv_heads, old.group, old.head_dim)
        return insert(by_group, 2, old.group, more_heads).reshape(len(weight), -1)
    if "mlp" in axes:
        width = old.intermediate_size
        return insert(weight, axes.index("mlp"), width, new.intermediate_size - width)
    return weight


def place_weight(
    weight: Array, axes: Axes, wanted: jax.ShapeDtypeStruct, old: DrafterConfig, new: DrafterConfig
) -> Array:
    """A weight of the config `old`, as `shapes_beside` wants it. One that is so is not copied."""
    if (old.num_heads, old.intermediate_size) != (new.num_heads, new.intermediate_size):
        stored, padded = cast(DrafterConfig, old.unpadded), cast(DrafterConfig, new.unpadded)
        if axes[0] == "kv_heads":
            rows = weight.shape[1] - old.group + stored.group
            weight = placing.refit(weight, axes, (stored.num_kv_heads, rows))
        weight = _zero_padded(weight, axes, stored, padded)
    return placing.move(weight.astype(wanted.dtype), wanted, axes)


def place_target_ids(target_ids: ArrayLike, shapes: DrafterParams, name: str) -> Array:
    """Check the map from a drafter's vocabulary to the target's, and put it on the devices."""
    ids, config = np.asarray(target_ids), shapes.config
    in_range = ids.shape == (config.vocab_size,) and ids.min() >= 0
    if not in_range or ids.max() >= config.target_vocab_size:
        raise ValueError(
            f"{name} must map each of the drafter's {config.vocab_size} tokens to one of the "
            f"model's {config.target_vocab_size}."
        )
    assert shapes.target_ids is not None
    ids, sharding = ids.astype(np.int32), shapes.target_ids.sharding
    return jax.make_array_from_callback(ids.shape, sharding, ids.__getitem__)


def place(drafter: DrafterParams, target: Params) -> DrafterParams:
    """Check a drafter from memory, and give it the target's dtype, devices and rules."""
    check_fit(drafter.config, target)
    shapes = shapes_beside(target, drafter.config)
    given, layout = paths.by_path(drafter.weights), paths.layout_of(drafter.config)
    for path in (*layout, *given):
        found = getattr(given.get(path), "shape", None)
        expected = layout[path][0] if path in layout else None
        if found != expected:
            raise ValueError(
                f"The drafter's weight {paths.dotted(path)} has the shape {found}, but its config "
                f"calls for {expected}. Change values only."
            )

    def placed(path: Path, wanted: jax.ShapeDtypeStruct) -> Array:
        return place_weight(given[path], layout[path][1], wanted, drafter.config, shapes.config)

    target_ids = None
    if shapes.target_ids is not None:
        target_ids = place_target_ids(np.asarray(drafter.target_ids), shapes, "target_ids")
    return DrafterParams(paths.map_weights(placed, shapes.weights), target_ids, shapes.config)
