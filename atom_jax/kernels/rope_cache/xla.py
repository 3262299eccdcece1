"""The reference backend of `rope_cache`, and the op's inputs."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from atom_jax.kernels.norm import Norm
from atom_jax.kernels.paged_attention.layout import Pages, Queries, write_pages

# The cosines, and the sines with the sign that each half needs. They turn a head's leading part.
Rotation = tuple[Float[Array, "... half_turned"], Float[Array, "... 2 half_turned"]]


def rotate(
    x: Float[Array, "... kv_heads heads head_dim"], rotation: Rotation
) -> Float[Array, "... kv_heads heads head_dim"]:
    """RoPE on each head's leading part, whose two halves are the pairs."""
    if (turned := 2 * rotation[0].shape[-1]) < x.shape[-1]:
        return jnp.concatenate([rotate(x[..., :turned], rotation), x[..., turned:]], axis=-1)
    cos, signed_sin = rotation[0][..., None, None, None, :], rotation[1][..., None, None, :, :]
    halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
    return (halves * cos + halves[..., ::-1, :] * signed_sin).reshape(x.shape).astype(x.dtype)


class Heads(NamedTuple):
    """Each KV head's queries, key and value as projected, and what is yet to be done to them."""

    fused: Float[Array, "... kv_heads group_plus_2 head_dim"]
    rotation: Rotation | None
    norms: tuple[Norm, Norm] | None  # of the queries, and of the keys

    def finish(
        self,
    ) -> tuple[Float[Array, "... kv_heads group dim"], Float[Array, "... kv_heads 2 dim"]]:
        """Apply the norms and RoPE. Returns the queries, and the keys stacked on the values."""
        queries, keys, values = (self.fused[..., part, :] for part in jnp.s_[:-2, -2:-1, -1:])
        if self.norms is not None:
            queries, keys = self.norms[0](queries), self.norms[1](keys)
        if self.rotation is not None:
            queries, keys = rotate(queries, self.rotation), rotate(keys, self.rotation)
        return queries, jnp.concatenate([keys, values], axis=-2)


def rope_cache(heads: Heads, pages: Pages, slots: Int[Array, " tokens"]) -> tuple[Queries, Pages]:
    queries, keys_values = heads.finish()
    return queries, write_pages(pages, keys_values, slots)
