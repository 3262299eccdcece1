"""What the drafters' differentiable passes share: the target's features, and masked attention."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from atom_jax.cache import Cache
from atom_jax.kernels import Kernels
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.paged_attention.layout import Queries
from atom_jax.kernels.rope_cache import Heads
from atom_jax.kernels.sparse_attention import ChosenBlocks
from atom_jax.models.batches import KVScales, PagedBatch
from atom_jax.models.context import AttentionLog, Context
from atom_jax.models.differentiable import Pass
from atom_jax.models.ops import Ops
from atom_jax.models.params import Params

Feature = Float[Array, "batch tokens target_embed"]  # the output of one of the target's layers
KeysValues = Float[Array, "batch keys kv_heads 2 head_dim"]

# XLA's own ops have gradients, and XLA splits them over a mesh by itself.
DENSE_OPS = Ops(Kernels(linear="xla", experts="xla"))


def context_at(
    positions: Int[Array, " tokens"], batch: "PagedBatch | MaskedBatch | None", ops: Ops
) -> Context:
    """The context of a drafter's layers, for tokens at these positions."""
    return Context(ops, positions, lengths=positions + 1, batch=batch, log=AttentionLog())  # type: ignore[arg-type]


def target_features(
    target: Params, tokens: Int[Array, "batch tokens"], layers: Sequence[int]
) -> tuple[Feature, ...]:
    """The outputs of some of a model's layers, from which a drafter is run or trained.

    Example:
        features = target_features(target, tokens, drafter.config.feature_layers)
    """
    how = Pass.of(target, tokens)
    every = how.layer_outputs(target.weights, how.whole_rows(tokens))
    _embeddings, *outputs = itertools.islice(every, max(layers) + 2)
    return tuple(how.as_rows(outputs[index][0], *tokens.shape) for index in layers)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MaskedBatch:
    """Rows of one length, whose queries see what a mask allows, of earlier keys and of their own.

    A layer's cache is the earlier `KeysValues`, or `None`. The batch's own are added at its end.
    """

    length: int = dataclasses.field(metadata={"static": True})
    visible: Bool[Array, "#batch queries keys"]

    def attend(
        self,
        heads: Heads,
        cache: Cache,
        variant: AttentionVariant,
        ops: Ops,
        kv_scales: KVScales | None,
        chosen: ChosenBlocks | None = None,
    ) -> tuple[Queries, KeysValues]:
        flat_queries, own = heads.finish()
        queries = flat_queries.reshape(-1, self.length, *flat_queries.shape[1:])
        own = own.reshape(-1, self.length, *own.shape[1:])
        keys_values = own if cache is None else jnp.concatenate([cache, own], axis=1)
        keys, values = keys_values[..., 0, :], keys_values[..., 1, :]

        # A GPU would otherwise round float32 operands to TF32.
        precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
        products = jnp.einsum("bqhgd,bkhd->bhgqk", queries, keys, precision=precision)
        scores = products.astype(jnp.float32) * variant.scale
        weights = jax.nn.softmax(jnp.where(self.visible[:, None, None], scores, -jnp.inf))
        attended = jnp.einsum(
            "bhgqk,bkhd->bqhgd", weights.astype(values.dtype), values, precision=precision
        )
        return attended.reshape(flat_queries.shape), keys_values
