"""Weights whose axes have logical names, by which the sharding rules split them."""

import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jaxtyping import Array, Float

Hidden = Float[Array, "tokens embed"]  # the residual stream
Axis = tuple[str | None, int]  # a logical name, or `None` for one that is never split; and a size

_NORMAL = initializers.normal(stddev=0.02)


class ShapesOnly(nnx.Rngs):
    """The `rngs` of a model that is built only for its shapes, so `param` need trace no draw."""


def param(
    *axes: Axis,
    rngs: nnx.Rngs,
    init: initializers.Initializer = _NORMAL,
    quantizable: bool = False,
    float32: bool = False,
    neutral: float | None = None,
    on_host: bool = False,
) -> nnx.Param:
    """An `nnx.Param` with named axes, such as `param(("mlp", 512), ("embed", 64), rngs=rngs)`.

    A `quantizable` one may be given a `Quantized` value, which only `context.ops` can multiply by.
    One that is `float32` stays so in a 16-bit model. `neutral` is a value that changes nothing,
    such as a gain's: the weight starts with it, and has it among random weights. A table that is
    `on_host` is loaded into the host's memory, where one GPU reads it as it needs its rows.
    """
    names = tuple(name for name, _ in axes)
    shape = tuple(size for _, size in axes)
    if isinstance(rngs, ShapesOnly):
        value = jnp.zeros(shape, jnp.float32)
    elif neutral is not None:
        value = jnp.full(shape, neutral, jnp.float32)
    else:
        value = init(rngs.params(), shape, jnp.float32)
    traits = {"quantizable": quantizable, "float32": float32, "on_host": on_host}
    return nnx.Param(value, logical_axes=names, neutral=neutral, **traits)
