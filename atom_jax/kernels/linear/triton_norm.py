"""RMS norm and FP8 quantisation of a matmul's inputs, as one kernel. XLA makes two to five."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import FP8
from atom_jax.kernels.triton_call import Ref, load, own_rows, triton_call


def _by_row(
    x: Float[Array, "rows size"], norm: Norm | None, dtype: DTypeLike, residual: Array | None = None
) -> list[Array]:
    """The normed rows in `dtype`, and for FP8 their scales."""
    if norm is not None and norm.bias is not None:
        y = norm(x) if residual is None else residual + norm(x)
        return _by_row(y, None, dtype) if dtype == FP8 else [y]
    size = x.shape[-1]
    padded = pl.next_power_of_2(size)

    def body(x: Ref, gains: Ref, residual: Ref, out: Ref, scales: Ref = None) -> None:
        row, column = own_rows(1).sum(), jnp.arange(padded)
        inside = None if padded == size else column < size
        y = load(x.at[row, column], inside).astype(jnp.float32)
        if norm is not None:
            gain = norm.gain(load(gains.at[column], inside))
            y *= lax.rsqrt((y * y).sum() / size + norm.eps) * gain
        if residual is not None:
            y += load(residual.at[row, column], inside)
        if scales is not None:
            scales[row] = scale = jnp.maximum(abs(y).max(), 1e-20) / float(jnp.finfo(FP8).max)
            y *= 1 / scale
        plt.store(out.at[row, column], y.astype(dtype), mask=inside)

    out_types = [jax.ShapeDtypeStruct(x.shape, dtype)]
    out_types += [jax.ShapeDtypeStruct((len(x),), jnp.float32)] * (dtype == FP8)
    name, warps = "to_fp8" if dtype == FP8 else "rms_norm", min(max(padded // 512, 1), 8)
    call = triton_call(body, out_types, name=name, grid=(len(x),), warps=warps)
    return call(x, None if norm is None else norm.scale, residual)


def normed(
    x: Float[Array, "... size"],
    norm: Norm | None,
    residual: Float[Array, "rows size"] | None = None,
) -> Float[Array, "... size"]:
    """`residual + norm(x)` in one kernel, or `x` if there is no norm."""
    if norm is None:
        return x
    return _by_row(x.reshape(-1, x.shape[-1]), norm, x.dtype, residual)[0].reshape(x.shape)


def to_fp8(
    x: Float[Array, "rows size"], norm: Norm | None
) -> tuple[Float[Array, "rows size"], Float[Array, " rows"]]:
    """The normed rows in FP8, and a scale for each."""
    codes, scales = _by_row(x, norm, FP8)
    return codes, scales
