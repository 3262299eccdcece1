"""ALiBi: a bias on the attention scores in place of position embeddings."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

Slopes = Float[Array, "kv_heads group"]


def alibi_bias(slopes: Float[Array, "*#shape"], keys: Int[Array, "*#shape"]) -> Array:
    """ALiBi's bias for keys at these positions, rounded to bfloat16 as in Falcon's training."""

    def rounded(x: Array) -> Array:
        # By way of the bits: XLA may drop a pair of casts, and Pallas has no reduce_precision.
        bits = lax.bitcast_convert_type(x.astype(jnp.float32).astype(jnp.bfloat16), jnp.uint16)
        return lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)

    return rounded(rounded(slopes) * rounded(keys))
