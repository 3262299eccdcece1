"""A causal convolution of each channel by itself: a recurrence whose state is its last inputs."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

Recent = Float[Array, "reach channels"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CausalConv:
    """A `Rule`. The last tap is for the token itself, and what comes before the first is zeros."""

    taps: Float[Array, "*heads channels taps"]
    dilation: int = dataclasses.field(default=1, metadata={"static": True})

    def initial(self) -> Recent:
        channels, taps = self.taps.shape
        return jnp.zeros(((taps - 1) * self.dilation, channels), jnp.float32)

    def __call__(
        self, recent: Recent, inputs: Float[Array, "block channels"], count: Int[Array, ""]
    ) -> tuple[Recent, Float[Array, "block channels"]]:
        window, starts = jnp.concatenate([recent, inputs]), range(0, len(recent) + 1, self.dilation)
        delayed = jnp.stack([window[start : start + len(inputs)] for start in starts], axis=-1)
        return lax.dynamic_slice_in_dim(window, count, len(recent)), (delayed * self.taps).sum(-1)
