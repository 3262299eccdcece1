"""A model in three pure parts: embed, a range of layers, head.

Weights are nested dicts: `{"embed": ..., "layers": [...], "head": ...}`. Modules are put together
only while a function is traced, so no step walks a Flax graph.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from atom_jax.kernels.rope_cache import Rotation
from atom_jax.models.attending import Dense, Paged
from atom_jax.models.config import LayerConfig, ModelConfig
from atom_jax.models.ends import Embed, Head
from atom_jax.models.layers import Block, Hidden
from atom_jax.models.ops import Ops
from atom_jax.models.taps import Rows, Tapping, Taps
from atom_jax.probes import Site

Weights = dict[str, Any]
Part = TypeVar("Part", Embed, Block, Head)


@functools.cache
def _split(part: Any, config: ModelConfig, *variant: Any) -> tuple[nnx.GraphDef, nnx.State]:
    return nnx.split(part(config, *variant))


def bind(part: type[Part], config: ModelConfig, weights: Weights, *variant: Any) -> Part:
    """The Flax module with these weights in it."""
    return nnx.merge(_split(part, config, *variant)[0], weights)


def map_layout(describe: Callable[[nnx.Param], Any], config: ModelConfig) -> Weights:
    """A tree like the weights, from their `shape` and `logical_axes`. Alike layers share a dict."""

    @functools.cache
    def layout(part: Any, *variant: Any) -> Weights:
        return nnx.to_pure_dict(_split(part, config, *variant)[1], describe)

    layers = [layout(Block, layer.sparse) for layer in config.layers]
    return {"embed": layout(Embed), "layers": layers, "head": layout(Head)}


def embed(
    config: ModelConfig,
    weights: Weights,
    tokens: Int[Array, "..."],
    positions: Int[Array, "..."],
    ops: Ops,
) -> Hidden:
    with jax.named_scope("embed"):
        return bind(Embed, config, weights["embed"])(tokens, positions, ops)


def rotation_at(config: ModelConfig, positions: Int[Array, "..."]) -> Rotation | None:
    """What the layers need to know of the tokens' positions."""
    return config.rope.rotation(positions) if config.rope else None


# Jitted, so that equal layers are traced once.
@functools.partial(jax.jit, static_argnames=("config", "layer"), donate_argnames="cache")
def _layer(
    weights: Weights,
    x: Hidden,
    rotation: Rotation | None,
    attending: Any,
    cache: Array | None,
    only: Int[Array, " wanted"] | None,
    taps: Taps,
    *,
    config: ModelConfig,
    layer: LayerConfig,
) -> tuple[Hidden, Array | None, dict[str, Rows]]:
    slopes = jnp.array(config.alibi).reshape(-1, config.group) if config.alibi else None
    attend = functools.partial(attending, layer, slopes, cache)
    block, tap = bind(Block, config, weights, layer.sparse), Tapping(taps)
    return *block(x, rotation, attend, attending.ops, tap, only), tap.captured


def run_layers(
    config: ModelConfig,
    weights: Weights,
    x: Hidden,
    rotation: Rotation | None,
    attending: Paged | Dense,
    caches: Sequence[Array] | None = None,
    layers: range | None = None,
    only: Int[Array, " wanted"] | None = None,
    call: Callable[..., Any] = operator.call,
    taps: Mapping[int, Taps] | None = None,
) -> tuple[Hidden, list[Array], dict[Site, Rows]]:
    """Run `layers` (all by default), each through `call`. Also returns what the `taps` kept.

    `Paged` attending takes an array of pages for each layer, and donates it. With `only`, the
    result is for those tokens alone, which spares the others most of the last layer.
    """
    updated, captured = [], dict[Site, Rows]()
    layers = range(len(config.layers)) if layers is None else layers
    for i, index in enumerate(layers):
        arrays = weights["layers"][index], x, rotation, attending, caches[i] if caches else None
        wanted = only if index == layers[-1] else None
        own, layer = (taps or {}).get(index, Taps()), config.layers[index]
        with jax.named_scope(f"layer_{index}"):
            x, cache, kept = call(_layer, *arrays, wanted, own, config=config, layer=layer)
        updated.append(cache)
        captured |= {(point, index): rows for point, rows in kept.items()}
    return x, updated, captured


def head(config: ModelConfig, weights: Weights, x: Hidden, ops: Ops) -> Float[Array, "... vocab"]:
    """Float32 logits."""
    with jax.named_scope("head"):
        return bind(Head, config, weights["head"])(x, weights["embed"]["tokens"], ops)
