"""The differentiable pass: the engine's own layers over whole sequences, with no cache."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from atom_jax.cache import SharedKV
from atom_jax.hooks import BatchToken, Site
from atom_jax.kernels import Kernels
from atom_jax.kernels.packing import Packing
from atom_jax.kernels.quantized import Quantized
from atom_jax.models import paths, placing, transformer
from atom_jax.models.adapter import EMBEDDING, Adapter, LayerFactors, attached, stacked
from atom_jax.models.context import Context
from atom_jax.models.graph import ModelGraph, ModuleGraph, Weights, graph_of
from atom_jax.models.hooks import Activations, LayerHooks, PassHooks
from atom_jax.models.layers import Hidden
from atom_jax.models.ops import Ops
from atom_jax.models.packed_batch import PackedBatch
from atom_jax.models.params import Params
from atom_jax.sharding import Split

ByRow = Int[Array, " batch"]
Captured = dict[Site, Activations]


class Flat(NamedTuple):
    """A batch's tokens, packed. On a mesh, each part of the batch has an equal share of them."""

    ids: Int[Array, " tokens"]
    lengths: Int[Array, " tokens"]  # of each token's sequence
    packing: Packing

    @classmethod
    def of(
        cls,
        tokens: Int[Array, "parts rows length"],
        lengths: Int[Array, "parts rows"],
        ends: Int[Array, "parts rows"],
        skipped: Int[Array, "parts rows"],
        leaders: Int[Array, "parts rows"],
        size: int,
    ) -> tuple["Flat", Int[Array, "parts rows"]]:
        """Pack each row's tokens from `skipped` to `ends`, into `size` tokens a part.

        Also returns where each row's position 0 would lie in its part. A leader is the first row
        of its group.
        """

        def pack_part(tokens: Array, lengths: ByRow, *rest: ByRow) -> tuple[Flat, ByRow]:
            ends, skipped, leaders = rest
            order = jnp.argsort(jnp.where(ends > 0, leaders, len(ends)))
            rank = jnp.argsort(order)
            in_order = (ends - skipped)[order], skipped[order], rank[leaders[order]]
            packing = Packing.of(*in_order, size, longest=tokens.shape[1])
            seq = jnp.searchsorted(jnp.cumsum(packing.counts), packing.tokens.indices, side="right")
            row = order[jnp.minimum(seq, len(order) - 1)]
            ids = jnp.where(seq < len(order), tokens[row, packing.tokens.positions], 0)
            return cls(ids, lengths[row], packing), packing.starts[rank] - skipped

        flat, origins = jax.vmap(pack_part)(tokens, lengths, ends, skipped, leaders)
        return jax.tree.map(jnp.ravel, flat), origins


def in_parts(x: Array, parts: int) -> Array:
    """`[batch, ...]` as `[parts, rows, ...]`, with rows of zeros at the end; in NumPy or in JAX."""
    xp = x.__array_namespace__()
    padded = xp.pad(x, [(0, -len(x) % parts)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(parts, len(padded) // parts, *x.shape[1:])


@dataclasses.dataclass(frozen=True)
class Pass:
    """How a model is run over whole sequences: all that is static about it."""

    graph: ModelGraph
    ops: Ops
    remat: bool = False
    dtype: DTypeLike | None = None  # to compute in; by default, that of the weights

    @classmethod
    def of(cls, params: Params, batch: Any = (), kernels: Kernels | None = None) -> "Pass":
        """The pass for these weights, on the mesh that they or the batch lie on."""
        device = params.layout.local_devices[0] if params.layout else None
        kernels = dataclasses.replace(kernels or Kernels(), device=device, differentiable=True)
        return cls(graph_of(params.config), Ops(kernels, _split_of(params, batch)))

    @property
    def parts(self) -> int:
        """How many parts a mesh cuts the batch into."""
        return self.ops.split.ways("batch")

    def divisible(self, tokens: int) -> int:
        """The next size of a part that the mesh can split."""
        split = self.ops.split
        halves = 2 if split.mesh_axes("context") else 1  # see `attend_all_gathered`
        return tokens + -tokens % (halves * split.ways("tokens") // self.parts)

    def cast(self, weights: Weights, module: ModuleGraph) -> Weights:
        """One module's weights in the dtype to compute in. Those kept in another form stay."""
        specs = paths.by_path(module.weight_specs)

        def cast(path: paths.Path, weight: Any) -> Any:
            stays = self.dtype is None or isinstance(weight, Quantized) or specs[path].float32
            if stays:
                return weight
            # XLA may skip a cast's own rounding, and the sampler has the rounded weights.
            bits = jnp.finfo(self.dtype)
            rounded = lax.reduce_precision(weight, 8, bits.nmant)
            return rounded.astype(self.dtype)

        return paths.map_weights(cast, weights)

    def ends(self, weights: Weights) -> Weights:
        """The weights of the embedding and of the head, cast."""
        names = "embed", "head"
        return {name: self.cast(weights[name], getattr(self.graph, name)) for name in names}

    def layer_outputs(
        self,
        weights: Weights,
        flat: Flat,
        adapter: Adapter | None = None,
        hooks: PassHooks | None = None,
    ) -> Iterator[tuple[Hidden, Captured]]:
        """The embeddings, and then each layer's output. With hooks, `flat` must be whole rows."""
        graph, ends, batch = self.graph, self.ends(weights), PackedBatch(flat.packing)
        context = Context(self.ops, flat.packing.tokens.positions, flat.lengths, batch)
        context = context.with_rotations(graph.ropes)
        factors = stacked(adapter, graph, ends["embed"]["tokens"].dtype) if adapter else {}
        ends["embed"] = attached(ends["embed"], factors.get(EMBEDDING, {}))
        hooks_in = self._hooks_by_layer(hooks, flat)
        x, inputs, at_embed = transformer.embed(graph, ends, flat.ids, context, hooks_in[0])
        yield x, at_embed
        caches: list[Any] = []
        for index, layer in enumerate(graph.layers):
            spec = layer.cache_spec
            # A copy, since the layer's cache is donated.
            cache = jnp.copy(caches[spec.layer]) if isinstance(spec, SharedKV) else None
            own = dataclasses.replace(context, layer_input=inputs[index] if inputs else None)
            given = x, cache, own, hooks_in[index].of_embedding(False)
            x, cache, captured = _layer_function(self, layer)(
                weights["layers"][index], factors.get(index, {}), *given
            )
            caches.append(cache)
            yield x, {(point, index): rows for point, rows in captured.items()}

    def _hooks_by_layer(self, hooks: PassHooks | None, flat: Flat) -> list[LayerHooks]:
        if hooks is None:
            return [LayerHooks()] * len(self.graph.layers)
        size, rows = len(flat.ids) // self.parts, len(flat.packing.counts) // self.parts
        part, index = jnp.divmod(jnp.arange(len(flat.ids)), size)
        row = part * rows + jnp.minimum(index // flat.packing.longest, rows - 1)
        token = BatchToken(flat.ids, flat.packing.tokens.positions, row)
        return [hooks.in_layer(layer, token) for layer in range(len(self.graph.layers))]

    def run(
        self, weights: Weights, flat: Flat, adapter: Adapter | None, hooks: PassHooks | None
    ) -> tuple[Hidden, Captured]:
        """The last layer's output, and all that the hooks have captured."""
        outputs = list(self.layer_outputs(weights, flat, adapter, hooks))
        return outputs[-1][0], {site: x for _, captured in outputs for site, x in captured.items()}

    def logits(self, ends: Weights, x: Hidden) -> Float[Array, "tokens vocab"]:
        """The head's logits for the last layer's output. `ends` are those of `Pass.ends`."""
        return transformer.head(self.graph, ends, x, self.ops)

    def whole_rows(self, tokens: Int[Array, "batch length"]) -> Flat:
        """Every token of every row, with nothing shared."""
        by_part = in_parts(jnp.asarray(tokens), self.parts)
        _, rows, length = by_part.shape
        lengths = jnp.full(by_part.shape[:2], length)
        leaders = jnp.broadcast_to(jnp.arange(rows), lengths.shape)
        size = self.divisible(rows * length)
        return Flat.of(by_part, lengths, lengths, 0 * lengths, leaders, size)[0]

    def as_rows(self, x: Activations, batch: int, length: int) -> Array:
        """The results for `whole_rows`, as `[batch, length, ...]`."""
        rows = -(-batch // self.parts)
        by_part = x.reshape(self.parts, -1, *x.shape[1:])[:, : rows * length]
        return by_part.reshape(-1, length, *x.shape[1:])[:batch]


@functools.lru_cache(maxsize=64)  # one function for equal layers, so that JAX traces it once
def _layer_function(how: Pass, layer: ModuleGraph) -> Any:
    def run_layer(
        weights: Weights,
        factors: LayerFactors,
        x: Hidden,
        cache: Any,
        context: Context,
        hooks: LayerHooks,
    ) -> transformer.LayerOutput:
        x = how.ops.split.constrain(x, "tokens")
        cast = attached(how.cast(weights, layer), factors)
        return transformer.run_layer(cast, x, cache, context, hooks, layer=layer)

    # What follows from the context alone, such as attention's tables, all layers may share.
    recomputed = True, True, True, True, False, True
    if not how.remat:
        return run_layer

    @functools.partial(jax.checkpoint, prevent_cse=recomputed)
    def from_pieces(
        weights: Weights, factors: LayerFactors, pieces: list[Hidden], *rest: Any
    ) -> Any:
        return run_layer(weights, factors, jnp.concatenate(pieces, axis=-1), *rest)

    def recomputing(weights: Weights, factors: LayerFactors, x: Hidden, *rest: Any) -> Any:
        # XLA keeps the input where a weight's gradient will lie later, but only a piece that fits.
        largest = max((weight.size for weight in jax.tree.leaves(weights)), default=0)
        pieces = jnp.array_split(x, 2, axis=-1) if largest < x.size <= 2 * largest else [x]
        return from_pieces(weights, factors, pieces, *rest)

    return recomputing


def _split_of(params: Params, batch: Any) -> Split:
    """The layout's rules, if the weights lie on its mesh. On another, all axes split the batch."""
    arrays = jax.tree.leaves([params.weights["embed"]["tokens"], batch])
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    mesh = next((mesh for mesh in meshes if mesh.size > 1), None)
    if mesh is None or mesh.manual_axes:  # under a caller's own `shard_map`, nothing is left to do
        return Split()
    own = params.layout.split if params.layout else Split()
    if own.mesh is not None and own.mesh.shape == mesh.shape:
        return Split(mesh, own.rules).for_whole_sequences()
    return Split(mesh, (("replicas", mesh.axis_names),)).for_whole_sequences()


@functools.partial(jax.jit, static_argnames="how")
def final_hidden(
    params: Params, adapter: Adapter | None, flat: Flat, hooks: PassHooks | None, *, how: Pass
) -> tuple[Hidden, Captured]:
    """`Pass.run`, as a program of its own."""
    if params.config.kv_copies > 1:
        params = _with_copies_tied(params)
    return how.run(params.weights, flat, adapter, hooks)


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
