"""Multi-head latent attention (MLA), with a cache of latents in place of keys and values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from atom_jax.cache import Cache, PagedLatent
from atom_jax.kernels.latent_attention import Expansion
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.rope_cache import rotate
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.layers.attention import hooked_heads, project_out
from atom_jax.models.layers.linear import Linear
from atom_jax.models.layers.norm import AnyNorm, RMSNorm
from atom_jax.models.layers.param import Hidden, param

_NORM_EPS = 1e-6  # of the norms inside, whatever the config says


class LatentConfig(NamedTuple):
    """Latent attention's sizes. A query or a key is a part without RoPE, and then one with it."""

    query_rank: int | None  # with `None`, the queries are projected in one step
    latent_rank: int
    plain_dim: int
    rope_dim: int
    value_dim: int
    interleaved: bool  # whether RoPE pairs neighbours, and not the two halves


class LatentAttention(nnx.Module):
    """DeepSeek's attention. All heads' keys and values are linear in one latent vector a token.

    The cache holds only that, and then the part of the key that has RoPE, which all heads share.
    """

    hook_points = ("q", "pattern", "z", "attention")  # keys and values exist only as latents

    def __init__(
        self, config: ModelConfig, index: int, sizes: LatentConfig, *, rngs: nnx.Rngs
    ) -> None:
        assert config.rope is not None
        self.sizes, self.rope, self.scale = sizes, config.rope, config.layers[index].scale
        embed = "embed", config.hidden_size
        heads = "heads", config.num_heads
        bias = config.qkv_bias
        rank, latent = sizes.query_rank, (None, sizes.latent_rank)
        self.q_down = Linear(embed, (None, rank), bias=bias, rngs=rngs) if rank else None
        self.q_norm = RMSNorm((None, rank), _NORM_EPS, rngs=rngs) if rank else None
        query = "head_dim", sizes.plain_dim + sizes.rope_dim
        self.q_up = Linear((None, rank) if rank else embed, heads, query, rngs=rngs)
        self.kv_down = Linear(embed, (None, self.cache_spec.size), bias=bias, rngs=rngs)
        self.kv_norm = RMSNorm(latent, _NORM_EPS, rngs=rngs)
        self.kv_up = param(heads, (None, sizes.plain_dim + sizes.value_dim), latent, rngs=rngs)
        values = "heads", config.num_heads * sizes.value_dim
        self.out = Linear(values, embed, bias=config.out_bias, rngs=rngs)

    @property
    def cache_spec(self) -> PagedLatent:
        return PagedLatent(self.sizes.latent_rank + self.sizes.rope_dim)

    def __call__(
        self,
        x: Hidden,
        cache: Cache,
        context: Context,
        *,
        norm: AnyNorm | None = None,
        residual: Hidden | None = None,
    ) -> tuple[Hidden, Cache]:
        """`residual + attention(norm(x))`, and the cache with these tokens in it."""
        sizes = self.sizes
        with jax.named_scope("attention"):
            projected = hooked_heads("q", self._queries(x, context, norm), context)
            plain, turned = jnp.split(projected, [sizes.plain_dim], axis=-1)
            queries = jnp.concatenate([plain, self._turn(turned, context)], axis=-1)

            latent, key = jnp.split(self.kv_down(x, context, norm=norm), [sizes.latent_rank], -1)
            key = self._turn(key[:, None], context)[:, 0]
            latents = jnp.concatenate([self.kv_norm(latent), key], axis=-1)

            expansion = Expansion(*jnp.split(self.kv_up[...], [sizes.plain_dim], axis=1))
            variant = AttentionVariant(scale=self.scale)
            attended, cache = context.attend_latents(queries, latents, expansion, cache, variant)
            return project_out(self.out, attended, context, residual), cache

    def _queries(
        self, x: Hidden, context: Context, norm: AnyNorm | None
    ) -> Float[Array, "tokens heads dim"]:
        if self.q_down is None:
            return self.q_up(x, context, norm=norm)
        return self.q_up(self.q_down(x, context, norm=norm), context, norm=self.q_norm)

    def _turn(
        self, x: Float[Array, "tokens heads rope_dim"], context: Context
    ) -> Float[Array, "tokens heads rope_dim"]:
        """RoPE. Queries and keys may be put into any order, as long as it is the same."""
        if self.sizes.interleaved:
            x = jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)
        return rotate(x[:, None], context.rotation(self.rope))[:, 0]
