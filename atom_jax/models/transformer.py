"""A model as three pure functions of its weights: embed, a range of layers, and the head."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from atom_jax.cache import Cache, Caches, CacheSpec, Paged, SharedKV
from atom_jax.hooks import EMBED, Site
from atom_jax.kernels import fixed_order
from atom_jax.kernels.fixed_order import settled
from atom_jax.models.context import AttentionLog, Context
from atom_jax.models.graph import ModelGraph, ModuleGraph, Weights
from atom_jax.models.hooks import Activations, Hooks, LayerHooks
from atom_jax.models.layers import Hidden
from atom_jax.models.ops import Ops

__all__ = ["LayerOutput", "Weights", "embed", "head", "run_layer"]


class Embedded(NamedTuple):
    x: Hidden
    layer_inputs: tuple[Array, ...]  # each layer's `context.layer_input`; few models have any
    captured: dict[Site, Activations]


class LayerOutput(NamedTuple):
    x: Hidden
    cache: Any  # a `Cache`, or `Caches`
    captured: dict[str, Activations]  # by hook point


@contextlib.contextmanager
def _scope(name: str, ops: Ops) -> Iterator[None]:
    with jax.named_scope(name), fixed_order.tracing(ops.kernels.batch_invariant):
        yield


def embed(
    graph: ModelGraph,
    weights: Weights,
    tokens: Int[Array, " tokens"],
    context: Context,
    first_layers_hooks: LayerHooks = LayerHooks(),  # noqa: B008
) -> Embedded:
    """Embed the tokens. The embedding's hook points count as the first layer's."""
    module, hooks = graph.embed.bind(weights["embed"]), Hooks(first_layers_hooks.of_embedding())
    with _scope("embed", context.ops):
        x = module(tokens, dataclasses.replace(context, hooks=hooks))
        x = hooks(EMBED, x) if hooks.missed() else x
        x = settled(x.astype(weights["embed"]["tokens"].dtype))
        inputs = tuple(module.layer_inputs(tokens, x, context)) if graph.has_layer_inputs else ()
        return Embedded(x, settled(inputs), {(point, 0): y for point, y in hooks.captured.items()})


# Jitted, so that layers which share a graph are traced once.
@functools.partial(jax.jit, static_argnames="layer", donate_argnames="cache")
def run_layer(
    weights: Weights,
    x: Hidden,
    cache: "Cache | Caches",
    context: Context,
    layer_hooks: LayerHooks,
    *,
    layer: ModuleGraph,
) -> LayerOutput:
    """Call one layer with its hooks. With `context.output_rows`, only those rows come back."""
    module, hooks, rows = layer.bind(weights), Hooks(layer_hooks), context.output_rows
    own_rows = rows if layer.takes_output_rows else None
    name, log = type(module).__name__, AttentionLog(layer.cache_spec)
    context = dataclasses.replace(context, hooks=hooks, output_rows=own_rows, log=log)
    updated = None if isinstance(layer.cache_spec, SharedKV) else cache
    if cache is None and (parts := len(log.parts)):
        cache = Caches((None,) * parts, tuple(range(parts)))
    with fixed_order.tracing(context.ops.kernels.batch_invariant):
        result = module(settled(x), cache, context)
    _check_result(name, result, context.output_rows_of(x), updated)
    for each in log.parts or [log]:
        _check_attention(name, each, each.spec)
    # A layer's float32 constants would otherwise widen the rest of the model.
    y = hooks("residual", result[0].astype(x.dtype))
    if missed := hooks.missed():
        raise ValueError(f"{name} never calls the module that has {missed[0]!r}.")
    if rows is not None and own_rows is None:
        y = y[rows]
    return LayerOutput(y, result[1], hooks.captured)


def _check_result(name: str, result: object, x: Hidden, cache: object) -> None:
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"{name}.__call__ must return (x, cache); got {result!r:.60}")
    if jnp.shape(result[0]) != x.shape:
        raise TypeError(f"{name} was given x of {x.shape}, but returned {jnp.shape(result[0])}.")
    if cache is not None and (result[1] is None or result[1] is cache):
        raise TypeError(
            f"{name} has a cache_spec, but did not return an updated cache. Return the one that "
            "its attention gives back or, if it does not attend, set cache_spec to None."
        )


def _check_attention(name: str, log: AttentionLog, spec: CacheSpec) -> None:
    """Refuse a layer that would read other keys and values than its cache keeps."""
    if len(log.windows) > 1:
        raise TypeError(
            f"{name} attends {len(log.windows)} times, but a layer's cache holds one set of keys "
            "and values. Give each call a layer of its own."
        )
    for window in log.windows:
        if spec is None:
            raise TypeError(f"{name} attends, but its cache_spec is None. Use its attention's.")
        if (
            isinstance(spec, Paged)
            and spec.window is not None
            and (window is None or window > spec.window)
        ):
            raise TypeError(
                f"{name} attends with window={window}, but its cache_spec keeps only "
                f"{spec.window} tokens. Set the attention's window, which both follow."
            )


def head(graph: ModelGraph, weights: Weights, x: Hidden, ops: Ops) -> Float[Array, "tokens vocab"]:
    """Float32 logits, from the last layer's output."""
    context = Context(ops, positions=None, lengths=None)  # type: ignore[arg-type]
    with _scope("head", ops):
        logits = graph.head.bind(weights["head"])(x, weights["embed"]["tokens"], context)
        return settled(logits.astype(jnp.float32))
