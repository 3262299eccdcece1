"""Quantising with no calibration: each value goes to the nearest that its group can hold."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from atom_jax.checks import check_choice, is_count
from atom_jax.config import ParallelOptions
from atom_jax.kernels.quantized import BITS, FP8, LEVELS, Form, Quantized, codes_a_word, pack
from atom_jax.models import paths, placing
from atom_jax.models.config import ModelConfig
from atom_jax.models.params import Params
from atom_jax.models.paths import Forms, Path
from atom_jax.models.sharded import placed

WHOLE_ROW = -1
_USUAL_GROUP = {"int4": 128, "nf4": 64, "fp4": 64}


class Scheme(NamedTuple):
    kind: str
    group_size: int | None = None
    experts_only: bool = False

    def form(self, inputs: int, dtype: DTypeLike) -> Form:
        size = self.group_size or _USUAL_GROUP.get(self.kind, WHOLE_ROW)
        groups = 1 if size == WHOLE_ROW else inputs // math.gcd(inputs, size)
        narrow = groups > 1 and self.kind != "fp8"  # FP8's would be too small for float16
        return Form(self.kind, groups, str(dtype) if narrow else "float32")

    def forms(self, config: ModelConfig, dtype: DTypeLike) -> Forms:
        """The forms of the layers' matrices. The embedding and the head stay plain."""
        return {
            path: self.form(shape[-1], dtype)
            for path, shape in paths.quantizable(config).items()
            if path[0] == "layers" and shape[-1] % codes_a_word(self.kind) == 0
            if "experts" in path or not self.experts_only
        }


def nearest(matrix: Float[Array, "*outputs inputs"], form: Form) -> Quantized:
    kind, zeros, top = form.kind, None, 2 ** BITS[form.kind] - 1
    values = matrix.astype(jnp.float32).reshape(*matrix.shape[:-1], form.groups, -1)
    low, high = jnp.minimum(values.min(-1), 0), jnp.maximum(values.max(-1), 0)
    if kind.startswith("int"):
        scales = (high - low) / top
    else:
        largest = max(LEVELS[kind]) if kind in LEVELS else float(jnp.finfo(FP8).max)
        scales = jnp.maximum(high, -low) / largest
    # The codes must suit the scales as they are stored, and a compiler may drop a pair of casts.
    scales = jax.lax.optimization_barrier(scales.astype(form.scale_dtype))
    steps = jnp.where(scales > 0, scales, 1).astype(jnp.float32)
    values /= steps[..., None]
    if kind == "fp8":
        return Quantized(values.astype(FP8).reshape(matrix.shape), scales, None, None, kind)
    if kind in LEVELS:
        ranked = np.argsort(LEVELS[kind], kind="stable")
        levels = np.array(LEVELS[kind], np.float32)[ranked]
        rank = sum((values > edge).astype(jnp.uint8) for edge in (levels[1:] + levels[:-1]) / 2)
        codes = jnp.asarray(ranked)[rank]
    else:
        zeros = jnp.clip(jnp.round(-low / steps), 0, top).astype(jnp.uint8)
        codes = jnp.clip(jnp.round(values) + zeros[..., None], 0, top)
    return Quantized(pack(codes.reshape(matrix.shape), BITS[kind]), scales, zeros, None, kind)


@functools.cache
def _rounder(form: Form, wanted: Quantized) -> Any:
    def run(matrix: Array) -> Quantized:
        return jax.tree.map(placing.regroup, nearest(matrix, form), wanted)

    return jax.jit(run, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, wanted))


def round_to(matrix: Float[Array, "*outputs inputs"], form: Form, wanted: Quantized) -> Quantized:
    """Quantise a matrix to `form`, on its own devices.

    `wanted` may cut the form's groups, but the values are the same.
    """
    return _rounder(form, wanted)(matrix)


def quantize(params: Params, scheme: str, *, group_size: int | None = None) -> Params:
    """A copy of `params` whose layers' matrices are quantised. See docs/quantization.md.

    Args:
        scheme: "int8", "fp8", "int4", "nf4" or "fp4".
        group_size: How many inputs share a scale; -1 is a whole row.

    Example:
        small = atom_jax.quantize(params, "int4", group_size=32)
    """
    check_choice("scheme", scheme, [kind for kind in BITS if kind != "mxfp4"])
    params = placed(params, ParallelOptions())
    if paths.forms_of(params.weights):
        raise ValueError("These params are quantised already. Pass atom_jax.dequantize(params).")
    assert params.layout is not None
    forms = Scheme(scheme, WHOLE_ROW).forms(params.config, params.dtype)
    common = math.gcd(
        *(w.shape[-1] for p, w in paths.by_path(params.weights).items() if p in forms)
    )
    if group_size not in (None, WHOLE_ROW) and not (
        is_count(group_size) and common % group_size == 0
    ):
        raise ValueError(
            f"group_size must divide every matrix's inputs, and so {common}; or be -1 for whole "
            f"rows. Got {group_size!r}."
        )
    forms = Scheme(scheme, group_size).forms(params.config, params.dtype)
    wanted = paths.by_path(placing.shapes(params.config, params.layout, params.dtype, forms))

    def change(path: Path, weight: Any) -> Any:
        return round_to(weight, forms[path], wanted[path]) if path in forms else weight

    return dataclasses.replace(params, weights=paths.map_weights(change, params.weights))


widen = jax.jit(Quantized.dequantize, static_argnums=1)


def dequantize(params: Params) -> Params:
    """A copy of `params` in which each quantised matrix is a plain one of `params.dtype`.

    Example:
        rounded = atom_jax.dequantize(atom_jax.quantize(params, "int4"))
    """
    params = placed(params, ParallelOptions())
    weights = paths.map_weights(
        lambda _, w: widen(w, params.dtype) if isinstance(w, Quantized) else w, params.weights
    )
    return placed(dataclasses.replace(params, weights=weights), ParallelOptions())


def cast(params: Params, dtype: DTypeLike) -> Params:
    """Cast the weights to another type for computing. Quantised and float32-only ones stay."""
    kept = paths.kept_in_float32(params.config) | set(paths.forms_of(params.weights))
    weights = paths.map_weights(
        lambda path, w: w if path in kept else w.astype(dtype), params.weights
    )
    return dataclasses.replace(params, weights=weights)
