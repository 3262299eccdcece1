"""Several residual streams, side by side, and the hyper-connections that read and write them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from atom_jax.kernels.norm import Norm
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.layers import Hidden, Linear, param

Streams = Float[Array, "tokens streams_times_embed"]


class StreamNorm(nnx.Module):
    """An RMS norm of its own for each stream."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.eps, width = config.norm_eps, config.hidden_size
        axes = (None, config.residual_size // width), (None, width)
        self.scale = param(*axes, neutral=0.0, rngs=rngs)

    def __call__(self, x: Streams) -> Float[Array, "tokens streams embed"]:
        return Norm(self.scale[...], None, self.eps, 1.0)(x.reshape(len(x), *self.scale.shape))


class HyperConnection(nnx.Module):
    """Mixes the streams into a sublayer's input, and says how much of its output each one takes."""

    def __init__(self, config: ModelConfig, rank: int, *, writes: bool, rngs: nnx.Rngs) -> None:
        streams, count = (None, config.residual_size), config.residual_size // config.hidden_size
        self.norm = StreamNorm(config, rngs=rngs)
        self.down = Linear(streams, (None, rank), quantizable=False, rngs=rngs)
        self.up = Linear((None, rank), streams, quantizable=False, rngs=rngs)
        self.shares = (
            Linear(streams, (None, count), quantizable=False, rngs=rngs) if writes else None
        )

    def read(self, x: Streams, context: Context) -> Hidden:
        normed = self.norm(x)
        hidden = jax.nn.silu(self.down(normed.reshape(x.shape), context) / normed.shape[1])
        return (jax.nn.sigmoid(self.up(hidden, context)).reshape(normed.shape) * normed).mean(1)

    def write(self, x: Streams, output: Hidden, context: Context) -> Streams:
        """The streams with the output of a sublayer that has read them."""
        assert self.shares is not None
        logits = self.shares(self.norm(x).reshape(x.shape), context)
        shares = 2 * jax.nn.sigmoid(logits / logits.shape[1])
        return x + jnp.reshape(shares[..., None] * output[:, None], x.shape)
