"""How every Triton kernel is launched: with whole arrays, which it indexes itself."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from atom_jax.kernels.backends import target_device
from atom_jax.kernels.quantized import FP8

Ref = Any  # a kernel's view of memory, or a pytree of them

# Users can do nothing about it: where the backend is gone, "auto" takes another.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")


def interpreted() -> bool:
    """Whether kernels run in Pallas's interpreter, for want of a GPU."""
    return target_device().platform == "cpu"


def own_rows(count: int, axis: int = 0) -> jax.Array:
    """This program's `count` rows. From Hopper on, asking also lets the next kernel launch.

    XLA has each kernel wait for the one before to finish, so all that overlaps is the launch.
    """
    rows = pl.program_id(axis) * count + jnp.arange(count)
    if interpreted() or float(target_device().compute_capability) < 9:
        return rows
    # The rows pass through, because assembly whose result is unused would be dropped.
    (rows,) = plt.elementwise_inline_asm(
        "griddepcontrol.launch_dependents; mov.b32 $0, $1;",
        args=[rows],
        constraints="=r,r",
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(rows.shape, rows.dtype)],
    )
    return rows


def barrier() -> None:
    """Wait for the program's other warps."""
    if not interpreted():
        plt.debug_barrier()


def multiply_add(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """`a * b + c` in float32 as one instruction, which XLA's Triton never makes of the two."""
    if interpreted():
        return a * b + c
    operands = jnp.broadcast_arrays(a, b, c)
    (result,) = plt.elementwise_inline_asm(
        "fma.rn.f32 $0, $1, $2, $3;",
        args=operands,
        constraints="=f,f,f,f",
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(operands[0].shape, jnp.float32)],
    )
    return result


def widen_fp8(pairs: jax.Array, byte: int) -> jax.Array:
    """The first or second FP8 number of each `uint16`, as float16."""
    if interpreted():
        return (pairs >> 8 * byte).astype(jnp.uint8).view(FP8).astype(jnp.float16)
    (result,) = plt.elementwise_inline_asm(
        "{ .reg .b32 sorted; .reg .b16 byte<2>; prmt.b32 sorted, $1, 0, 0x3120;"
        f" mov.b32 {{byte0, byte1}}, sorted; cvt.rn.f16x2.e4m3x2 $0, byte{byte}; }}",
        args=[pairs],
        constraints="=r,r",
        pack=2,
        result_shape_dtypes=[jax.ShapeDtypeStruct(pairs.shape, jnp.float16)],
    )
    return result


def load(ref: Ref, mask: jax.Array | None) -> jax.Array:
    """Load from a ref, with zeros where the mask, if there is one, is false."""
    zero = 0.0 if ref.dtype == FP8 else 0  # Triton casts no integer to FP8
    return plt.load(ref, mask=mask, other=None if mask is None else zero)


def triton_call(
    body: Callable[..., None],
    out_type: jax.ShapeDtypeStruct | Sequence[jax.ShapeDtypeStruct],
    *,
    name: str,
    grid: tuple[int, ...],
    warps: int = 4,
    stages: int = 1,
    aliases: dict[int, int] | None = None,
) -> Callable[..., Any]:
    """A function that launches `body` on a grid of programs.

    `body` takes a ref for each input, then for each output. An input of `None` stays `None`.
    """
    return pl.pallas_call(
        body,
        out_type,
        name=name,
        grid=grid,
        input_output_aliases=aliases or {},
        compiler_params=plt.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpreted(),
    )
