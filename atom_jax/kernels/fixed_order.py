"""Sums and boundaries that give the same bits in every program, for `batch_invariant`.

XLA picks a sum's order by the array's shape, and may skip a rounding between two ops that it fuses.
While `tracing(True)`, the functions here leave it neither choice. Otherwise they are JAX's own.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

T = TypeVar("T")

_is_on = contextvars.ContextVar("fixed_order", default=False)
_MANTISSA_BITS = 24


@contextlib.contextmanager
def tracing(batch_invariant: bool) -> Iterator[None]:
    """Enter it inside a jitted function to which `batch_invariant` is static."""
    token = _is_on.set(batch_invariant)
    try:
        yield
    finally:
        _is_on.reset(token)


def settled(values: T) -> T:
    """The values, rounded to their types and fused with nothing."""
    return lax.optimization_barrier(values) if _is_on.get() else values


def total(x: Float[Array, "..."], axis: int = -1) -> Float[Array, "..."]:
    """The float32 sum along an axis, which is kept."""
    return _in_any_order(x, axis) if _is_on.get() else x.sum(axis, keepdims=True)


def softmax(x: Float[Array, "... size"]) -> Float[Array, "... size"]:
    if not _is_on.get():
        return jax.nn.softmax(x)
    odds = jnp.exp(x - lax.stop_gradient(x.max(-1, keepdims=True)))
    return odds / total(odds)


def log_total(
    logits: Float[Array, "rows vocab"], peak: Array | None = None
) -> Float[Array, "rows 1"]:
    """Each row's log-sum-exp. `peak` is its maximum, if that is at hand."""
    peak = lax.stop_gradient(logits.max(-1, keepdims=True)) if peak is None else peak
    return peak + settled(jnp.log(total(jnp.exp(logits - peak))))


def tempered(logits: Float[Array, "rows vocab"], temperature: Array) -> Float[Array, "rows vocab"]:
    """The logits over the temperature. XLA would divide by a constant in another way."""
    return settled(logits * (1 / settled(jnp.float32(temperature))))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _in_any_order(x: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """A sum in fixed point, below the largest term. Integers add up alike in any order."""
    spare = (x.shape[axis] - 1).bit_length()
    bits = 30 - spare
    # A CPU's float max may skip a NaN. As bits, magnitudes keep their order and NaN is the largest.
    magnitudes = lax.bitcast_convert_type(jnp.abs(jnp.float32(x)), jnp.int32)
    peak = lax.bitcast_convert_type(magnitudes.max(axis, keepdims=True), jnp.float32)
    _, exponent = jnp.frexp(jnp.maximum(peak, 2.0**-100))
    unit = lax.bitcast_convert_type(exponent.clip(max=126) + 127 << 23, jnp.float32)
    rest = x * lax.bitcast_convert_type(127 - exponent.clip(max=126) << 23, jnp.float32)
    result = jnp.float32(0)
    for limb in range(1, -(-(_MANTISSA_BITS + spare) // bits) + 1):
        rest *= 2.0**bits  # all these products are exact, so a fused multiply-add changes nothing
        whole = jnp.trunc(rest)
        rest -= whole
        summed = whole.astype(jnp.int32).sum(axis, keepdims=True)
        result += summed.astype(jnp.float32) * 2.0 ** (-bits * limb)
    return jnp.where(jnp.isfinite(peak), result * unit, jnp.nan)


@_in_any_order.defjvp
def _in_any_order_jvp(axis: int, x: tuple[Array], tangent: tuple[Array]) -> tuple[Array, Array]:
    return _in_any_order(x[0], axis), tangent[0].sum(axis, keepdims=True)


def with_gradient_of(reference: Callable[..., T], run: Callable[..., T]) -> Callable[..., T]:
    """`run`, which has no gradient of its own, with that of a function that nearly equals it."""

    @jax.custom_vjp
    def function(*operands: Any) -> T:
        return run(*operands)

    function.defvjp(
        lambda *operands: (run(*operands), operands),
        lambda operands, cotangent: jax.vjp(reference, *operands)[1](cotangent),
    )
    return function
