"""The differentiable pass: the engine's own layers over whole sequences, with no cache."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from atom_jax.cache import SharedKV
from atom_jax.kernels import Kernels
from atom_jax.models import paths, placing, transformer
from atom_jax.models.context import Context
from atom_jax.models.dense_batch import DenseBatch
from atom_jax.models.graph import ModelGraph, graph_of
from atom_jax.models.hooks import LayerHooks
from atom_jax.models.ops import Ops
from atom_jax.models.params import Params
from atom_jax.startup import check_not_forked

T = TypeVar("T")

# XLA's own ops have gradients, and XLA splits them over a mesh by itself.
DENSE_OPS = Ops(Kernels(linear="xla", experts="xla"))


def forward(
    params: Params, tokens: Int[ArrayLike, "batch tokens"]
) -> Float[Array, "batch tokens vocab"]:
    """Float32 logits at every position. It works under `jax.jit` and `jax.grad`.

    Args:
        params: From `atom_jax.load`, on one device or on a mesh without a pipeline.
        tokens: Token ids, padded on the right with any valid id. An id outside the vocabulary is
            refused; where the ids are traced, the logits from there on are NaN.

    Example:
        ids = params.tokenizer.encode("The capital of France is")
        logits = atom_jax.forward(params, np.array([ids]))
    """
    check_one_program(params)
    tokens = as_token_ids(tokens, params)
    check_in_vocabulary(tokens, params)
    return run_on_mesh(functools.partial(_forward, graph=graph_of(params.config)), params, tokens)


def unembed(params: Params, residual: Float[ArrayLike, "... embed"]) -> Float[Array, "... vocab"]:
    """The logits that the model would give if this were its last layer's output: the logit lens.

    Example:
        (out,) = atom_jax.generate(params, "Rivers flow", capture={"residual": 10})
        guesses = atom_jax.unembed(params, out.activations["residual", 10]).argmax(-1)
    """
    check_one_program(params)
    x = jnp.asarray(residual, params.dtype)
    if x.shape[-1:] != (params.config.residual_size,):
        raise ValueError(
            f"residual must be [..., {params.config.residual_size}]; got shape {x.shape}"
        )
    return run_on_mesh(functools.partial(logits_of, graph=graph_of(params.config)), params, x)


@functools.partial(jax.jit, static_argnames="graph")
def _forward(
    params: Params, tokens: Int[Array, "batch tokens"], *, graph: ModelGraph
) -> Float[Array, "batch tokens vocab"]:
    lengths = jnp.full(len(tokens), tokens.shape[1])
    return logits_of(params, final_hidden(params, tokens, lengths, graph=graph), graph=graph)


@functools.partial(jax.jit, static_argnames="graph")
def logits_of(
    params: Params, x: Float[Array, "... embed"], *, graph: ModelGraph
) -> Float[Array, "... vocab"]:
    """The head's logits for the last layer's output."""
    logits = transformer.head(graph, params.weights, x.reshape(-1, x.shape[-1]), DENSE_OPS)
    return logits.reshape(*x.shape[:-1], logits.shape[-1])


def final_hidden(
    params: Params,
    tokens: Int[Array, "batch tokens"],
    lengths: Int[Array, " batch"],
    *,
    graph: ModelGraph,
    remat: bool = False,
) -> Float[Array, "batch tokens embed"]:
    """The last layer's output. It is NaN from an id that is outside the vocabulary on."""
    # NaN as an input would spread to earlier tokens too, through attention's zero weights.
    invalid = (tokens < 0) | (tokens >= params.config.vocab_size)
    if params.config.kv_copies > 1:
        params = _with_copies_tied(params)
    *_, x = layer_outputs(params, jnp.where(invalid, 0, tokens), lengths, graph=graph, remat=remat)
    return jnp.where(invalid.cumsum(1)[..., None] > 0, jnp.nan, x)


def layer_outputs(
    params: Params,
    tokens: Int[Array, "batch tokens"],
    lengths: Int[Array, " batch"],
    *,
    graph: ModelGraph,
    remat: bool = False,
) -> Iterator[Float[Array, "batch tokens embed"]]:
    """The embeddings, and then each layer's output."""
    batch, length = tokens.shape
    context = Context(
        DENSE_OPS,
        positions=jnp.tile(jnp.arange(length), batch),
        lengths=lengths.repeat(length),
        batch=DenseBatch(length),
    ).with_rotations(graph.ropes)
    x = transformer.embed(graph, params.weights, tokens.ravel(), context)
    inputs = transformer.layer_inputs(graph, params.weights, tokens.ravel(), x, context)
    yield x.reshape(batch, length, x.shape[-1])
    caches: list[Any] = []
    for index, layer in enumerate(graph.layers):
        spec, weights = layer.cache_spec, params.weights["layers"][index]
        # A copy, since the layer's cache is donated.
        cache = jnp.copy(caches[spec.layer]) if isinstance(spec, SharedKV) else None
        own = dataclasses.replace(context, layer_input=inputs[index] if inputs else None)
        run = functools.partial(transformer.run_layer, layer=layer)
        x, cache, _ = (jax.checkpoint(run) if remat else run)(weights, x, cache, own, LayerHooks())
        caches.append(cache)
        yield x.reshape(batch, length, x.shape[-1])


def _with_copies_tied(params: Params) -> Params:
    """Give each of a mesh's copies of a KV head the gradient of the whole head.

    The copies then stay equal in training, and an optimiser's step is that on one device.
    """
    layout = paths.layout_of(params.config.unpadded)

    def tie(path: paths.Path, weight: Any) -> Any:
        shape, axes = layout[path]
        if axes[:1] != ("kv_heads",) or weight.shape == shape:
            return weight
        copies = weight.shape[0] // shape[0]
        group = weight.shape[1] - placing.rows_in_every_copy(weight.shape, shape)

        def tie_leaf(leaf: Array) -> Array:
            return _tied(leaf, copies, group) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

        return jax.tree.map(tie_leaf, weight)

    return dataclasses.replace(params, weights=paths.map_weights(tie, params.weights))


def _sum_over_copies(copies: int, group: int, _: None, gradient: Array) -> tuple[Array]:
    keys_values = gradient[:, group:]
    total = keys_values.reshape(len(gradient) // copies, copies, *keys_values.shape[1:]).sum(1)
    return (gradient.at[:, group:].set(total.repeat(copies, axis=0)),)


_tied = jax.custom_vjp(lambda weight, copies, group: weight, nondiff_argnums=(1, 2))
_tied.defvjp(lambda weight, copies, group: (weight, None), _sum_over_copies)


def check_one_program(params: Params) -> None:
    """Refuse weights that no single program can take, as a pipeline's."""
    check_not_forked()
    if not isinstance(params, Params):
        raise TypeError(f"Expected the Params from atom_jax.load; got {type(params).__name__}.")
    if len(_device_sets(params)) > 1:
        raise ValueError(
            "This runs as one program, but the weights lie on different devices, as a pipeline's "
            "do. Lay them out without stages: atom_jax.shard(params, tensor_parallel_size=...)."
        )


def as_token_ids(tokens: Int[ArrayLike, "batch tokens"], params: Params) -> Array:
    """The tokens as an array, if they have the type and shape of a batch for this model."""
    ids: Any = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"tokens must be integer ids; got {ids.dtype}")
    limit = params.config.context_length
    if ids.ndim != 2 or not 0 < ids.shape[1] <= limit:
        raise ValueError(f"tokens must be [batch, at most {limit}]; got shape {ids.shape}")
    return ids


def is_readable(array: ArrayLike) -> bool:
    """Whether this host can see an array's values: it is neither traced nor on other hosts."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def check_in_vocabulary(
    tokens: Int[Array, "batch tokens"],
    params: Params,
    read: Bool[ArrayLike, "*#shape"] = True,
) -> None:
    """Refuse an id outside the vocabulary where `read` is true, unless the ids are traced."""
    if not is_readable(tokens):
        return
    ids, size = np.asarray(tokens), params.config.vocab_size
    outside = (ids < 0) | (ids >= size)
    if len(wrong := np.argwhere(outside & np.asarray(read))):
        row, column = wrong[0]
        raise ValueError(
            f"tokens[{row}, {column}] is {ids[row, column]}, but ids run from 0 to {size - 1}. "
            "Pad with a valid id, and mask the loss."
        )


def _device_sets(tree: object) -> set[frozenset[jax.Device]]:
    """The sets of devices to which a tree's concrete arrays are committed."""
    leaves = (leaf for leaf in jax.tree.leaves(tree) if not isinstance(leaf, jax.core.Tracer))
    committed = (leaf for leaf in leaves if getattr(leaf, "committed", False))
    return {frozenset(leaf.sharding.device_set) for leaf in committed}


def run_on_mesh(function: Callable[..., T], params: Params, *batch: ArrayLike) -> T:
    """Call `function(params, *batch)` on the weights' mesh, wherever the batch lies.

    `jax.make_mesh` makes explicit axes, under which every gather and matmul would have to name its
    result's sharding. They are made automatic for the call. Results are split as the batch is.
    """
    weights_on_mesh = not jax.typeof(params.weights["embed"]["tokens"]).sharding.mesh.empty
    batch_on_mesh = any(len(devices) > 1 for devices in _device_sets(batch))
    if len(_device_sets([params, batch])) > 1 or (batch_on_mesh and not weights_on_mesh):
        batch = jax.device_get(batch)  # it is small, so it goes to where the weights are
    shardings = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves([batch, params]))
    explicit = next((s for s in shardings if AxisType.Explicit in s.mesh.axis_types), None)
    if explicit is None:
        return function(params, *batch)
    by_row = PartitionSpec(*jax.typeof(batch[0]).sharding.spec[:1])
    out_sharding = NamedSharding(explicit.mesh, by_row)
    return jax.jit(jax.sharding.auto_axes(function, out_sharding=out_sharding))(params, *batch)
