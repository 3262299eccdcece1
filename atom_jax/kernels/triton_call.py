"""How every Triton kernel is launched: with whole arrays, which it indexes itself."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

Ref = Any

# Users can do nothing about it: where the backend is gone, "auto" takes another.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")


def interpreted() -> bool:
    return jax.default_backend() == "cpu"


def load(ref: Ref, mask: jax.Array | None) -> jax.Array:
    """Zeros where the mask, if there is one, is false."""
    return plt.load(ref, mask=mask, other=None if mask is None else 0)


def triton_call(
    body: Callable[..., None],
    out_type: Any,
    *,
    name: str,
    grid: tuple[int, ...],
    warps: int = 4,
    stages: int = 1,
    aliases: dict[int, int] | None = None,
) -> Callable[..., Any]:
    """`body` takes a ref for each input, then for each output. An input of `None` stays `None`."""
    return pl.pallas_call(
        body,
        out_type,
        name=name,
        grid=grid,
        input_output_aliases=aliases or {},
        compiler_params=plt.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpreted(),
    )
