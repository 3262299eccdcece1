"""Which of a model's layers have a hook point, and what one token's value there looks like."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from atom_jax.hooks import EMBED, POINTS, Site
from atom_jax.kernels import Kernels
from atom_jax.models.differentiable import Pass
from atom_jax.models.graph import ModelGraph, WeightSpec
from atom_jax.models.hooks import PassHooks
from atom_jax.models.ops import Ops


def _layers_having(point: str, graph: ModelGraph) -> list[int]:
    if point == EMBED:
        return [0]
    return [index for index, layer in enumerate(graph.layers) if point in layer.hook_points]


def layers_at(point: str, given: Any, graph: ModelGraph, label: str) -> dict[int, int]:
    """The index of each layer that the caller names, who may count from the end."""
    count, having = len(graph.layers), _layers_having(point, graph)
    if not having and point in POINTS:
        lacks = "experts" if point in ("router", "experts") else "module with that hook point"
        raise ValueError(f"{label}: this model has no {lacks}, so it has no {point!r}.")
    if not having:
        known = {EMBED}.union(*(layer.hook_points for layer in graph.layers))
        listed = [*(each for each in POINTS if each in known), *sorted(known.difference(POINTS))]
        raise ValueError(f"{label}: there is no point {point!r}. Choose from {', '.join(listed)}.")
    numbers = having if given == "all" else given
    for number in numbers:
        if not -count <= number < count or number % count not in having:
            choice = f"0 to {count - 1}" if len(having) == count else ", ".join(map(str, having))
            raise ValueError(f"{label}: layer {number} has no {point!r}. Choose from {choice}.")
    return {number: number % count for number in numbers}


def sites_of(capture: Mapping[str, Any], graph: ModelGraph, label: str) -> dict[Site, Site]:
    """From the caller's name for each captured site, whose layer may count from the end."""
    return {
        (point, name): (point, layer)
        for point, given in capture.items()
        for name, layer in layers_at(point, given, graph, label).items()
    }


def check_embeddings(graph: ModelGraph, shape: tuple[int, ...], axes: int, label: str) -> None:
    """Refuse embeddings in place of tokens, if they do not suit the model."""
    if graph.has_layer_inputs:
        raise ValueError(f"{label}: this model's layers read the token ids too, so pass those.")
    if len(shape) != axes or shape[-1] != graph.config.residual_size or 0 in shape:
        wanted = ", ".join(["batch", "tokens", str(graph.config.residual_size)][-axes:])
        raise ValueError(f"{label} must be [{wanted}]; got shape {shape}")


def layers_by_value(
    point: str, layers: Collection[int], graph: ModelGraph, dtype: DTypeLike, length: int = 1
) -> dict[jax.ShapeDtypeStruct, tuple[int, ...]]:
    """The layers, by the shape and type of one token's value. Most models have one of those.

    Only a pattern depends on the sequences' `length`.
    """
    found: dict[jax.ShapeDtypeStruct, tuple[int, ...]] = {}
    for layer, value in _values(point, tuple(sorted(layers)), graph, jnp.dtype(dtype), length):
        found[value] = (*found.get(value, ()), layer)
    return found


@functools.lru_cache(maxsize=256)
def _values(
    point: str, layers: tuple[int, ...], graph: ModelGraph, dtype: jnp.dtype, length: int
) -> list[tuple[int, jax.ShapeDtypeStruct]]:
    """The model is traced for them, so a layer need not declare the shapes of its points."""
    how = Pass(graph, Ops(Kernels(flash_attention="xla", experts="xla", differentiable=True)))
    hooks = PassHooks(captures=tuple((point, layer) for layer in layers))

    def like(spec: WeightSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(spec.shape, jnp.float32 if spec.float32 else dtype)

    def captured(weights: Any) -> dict[Site, jax.Array]:
        return how.run(weights, how.whole_rows(jnp.zeros((1, length), jnp.int32)), None, hooks)[1]

    found = jax.eval_shape(captured, jax.tree.map(like, graph.weight_specs))
    return [(n, jax.ShapeDtypeStruct(x.shape[1:], x.dtype)) for (_, n), x in sorted(found.items())]
