"""Causal self-attention with grouped queries, and the projections around it."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jaxtyping import Array, Float

from atom_jax.cache import Cache, CacheSpec, PagedKV
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.rope_cache import Heads
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.layers.linear import Linear
from atom_jax.models.layers.norm import AnyNorm, fusible, make_norm
from atom_jax.models.layers.param import Hidden, param

# Each KV head's queries, then its key, then its value. So splitting one axis splits all three.
QKV = Float[Array, "tokens kv_heads group_plus_2 head_dim"]


def hooked_heads(point: str, x: Float[Array, "tokens ... dim"], context: Context) -> Array:
    """`x` after the hooks at a point, which see it as `[heads, dim]`."""
    if not context.hooks.wants(point):
        return x
    return context.hooks(point, x.reshape(len(x), -1, x.shape[-1])).reshape(x.shape)


def project_out(
    out: Linear, by_head: Float[Array, "tokens ..."], context: Context, residual: Hidden | None
) -> Hidden:
    """The end of any kind of attention: its output projection, hook points and residual."""
    by_head = hooked_heads("z", by_head, context)
    joined = context.output_rows_of(by_head.reshape(len(by_head), -1))
    residual = None if residual is None else context.output_rows_of(residual)
    return out(joined, context, hook="attention", residual=residual)


class HeadNorms(nnx.Module):
    """A layer norm of its own, with no bias, for each query head and each key head."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        heads = ("kv_heads", config.num_kv_heads), (None, config.group + 1)
        self.eps = config.norm_eps
        self.scale = param(*heads, ("head_dim", config.head_dim), init=initializers.ones, rngs=rngs)

    def __call__(self, qkv: QKV) -> QKV:
        queries_and_keys, values = qkv[:, :, :-1], qkv[:, :, -1:]
        normed = Norm(self.scale[...], jnp.zeros(()), self.eps)(queries_and_keys)
        return jnp.concatenate([normed, values], axis=2)


class Attention(nnx.Module):
    """The attention of layer `index`: projection, norms, RoPE, attending, output projection.

    An architecture varies it by setting `rope`, `window`, `scale` or `soft_cap` after it is made,
    or by overriding `project` or `variant`.
    """

    hook_points: tuple[str, ...] = ("q", "k", "v", "pattern", "z", "attention")

    def __init__(
        self, config: ModelConfig, index: int, *, rngs: nnx.Rngs, sinks: bool = False
    ) -> None:
        self.num_kv_heads, self.head_dim = config.num_kv_heads, config.head_dim
        self.scale, self.window = config.layers[index].scale, config.layers[index].window
        self.rope, self.slopes = config.rope, config.alibi
        self.soft_cap: float | None = None
        self.kv_copies = config.kv_copies

        embed, head_dim = ("embed", config.hidden_size), ("head_dim", config.head_dim)
        kv_heads = "kv_heads", config.num_kv_heads
        heads = "heads", config.num_heads * config.head_dim
        qkv = kv_heads, (None, config.group + 2), head_dim
        self.qkv = Linear(embed, *qkv, bias=config.qkv_bias, rngs=rngs)
        self.out = Linear(heads, embed, bias=config.out_bias, rngs=rngs)
        self.q_norm = make_norm(config, head_dim, rngs=rngs) if config.qk_norm else None
        self.k_norm = make_norm(config, head_dim, rngs=rngs) if config.qk_norm else None
        self.head_norms = HeadNorms(config, rngs=rngs) if config.head_norms else None
        self.sinks = param(kv_heads, (None, config.group), rngs=rngs) if sinks else None

    @property
    def cache_spec(self) -> CacheSpec:
        return PagedKV(self.num_kv_heads, self.head_dim, self.window)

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
        with jax.named_scope("attention"):
            heads = self.heads(self.project(x, context, norm), context)
            attended, cache = context.attend(heads, cache, self.variant())
            return project_out(self.out, attended, context, residual), cache

    def project(self, x: Hidden, context: Context, norm: AnyNorm | None) -> QKV:
        """The queries, keys and values, before `q_norm`, `k_norm` and RoPE."""
        qkv = self.qkv(x, context, norm=norm)
        return qkv if self.head_norms is None else self.head_norms(qkv)

    def variant(self) -> AttentionVariant:
        """How the kernel is to turn this layer's scores into weights."""
        return AttentionVariant(
            scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            slopes=jnp.array(self.slopes).reshape(self.num_kv_heads, -1) if self.slopes else None,
            sinks=None if self.sinks is None else self.sinks[...].astype(jnp.float32),
        )

    def heads(self, qkv: QKV, context: Context) -> Heads:
        """`qkv` with its norms and RoPE, which are left to the cache's kernel if it can do them."""
        qkv = self._hooked(qkv, context)
        rotation = None if self.rope is None else context.rotation(self.rope)
        if self.q_norm is None or self.k_norm is None:
            return Heads(qkv, rotation, None)
        q_norm, k_norm = fusible(self.q_norm), fusible(self.k_norm)
        if q_norm is not None and k_norm is not None:
            return Heads(qkv, rotation, (q_norm, k_norm))
        parts = self.q_norm(qkv[:, :, :-2]), self.k_norm(qkv[:, :, -2:-1]), qkv[:, :, -1:]
        return Heads(jnp.concatenate(parts, axis=2), rotation, None)

    def _hooked(self, qkv: QKV, context: Context) -> QKV:
        """`qkv` after the hooks at q, k and v. They see each KV head once, whatever the mesh."""
        if not any(map(context.hooks.wants, "qkv")):
            return qkv
        parts = [hooked_heads("q", qkv[:, :, :-2], context)]
        for point, part in ("k", qkv[:, :, -2:-1]), ("v", qkv[:, :, -1:]):
            once = hooked_heads(point, part[:, :: self.kv_copies], context)
            parts.append(once.repeat(self.kv_copies, 1) if context.hooks.wants(point) else part)
        return jnp.concatenate(parts, axis=2)
