"""Checking what `forward` and `score` are given, and bringing it to the weights' devices."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Int

from atom_jax.checks import refuse_unknown
from atom_jax.kernels import Kernels
from atom_jax.models import Params, invariance
from atom_jax.models.adapter import Adapter, check_fits
from atom_jax.models.differentiable import Pass
from atom_jax.models.ops import Ops
from atom_jax.startup import check_not_forked

T = TypeVar("T")

_DTYPES = "bfloat16", "float16", "float32"
_OPS_WITH_A_CHOICE = "flash_attention", "experts", "linear"


@dataclasses.dataclass(frozen=True)
class PassOptions:
    """The keywords that `forward`, `score` and `score_packed` share."""

    remat: bool
    dtype: Any
    kernel_backends: Mapping[str, str] | None
    batch_invariant: bool | None

    def __post_init__(self) -> None:
        if (
            self.dtype is not None
            and getattr(self.dtype, "__name__", str(self.dtype)) not in _DTYPES
        ):
            raise ValueError(
                f"dtype must be None or one of {', '.join(_DTYPES)}; got {self.dtype!r}."
            )
        refuse_unknown(list(self.kernel_backends or ()), _OPS_WITH_A_CHOICE, "op of this pass")

    def pass_for(self, params: Params, batch: Any) -> Pass:
        """Call it under `run_on_mesh`, since it looks at the arrays' mesh."""
        how = Pass.of(params, batch, Kernels.named(None, self.kernel_backends or {}))
        dtype = None if self.dtype is None else jnp.dtype(self.dtype)
        if invariance.is_asked_for(self.batch_invariant):
            given = how.ops.kernels, params, dtype or params.dtype, how.ops.split.mesh is not None
            how = dataclasses.replace(how, ops=Ops(invariance.invariant_kernels(*given)))
        return dataclasses.replace(how, remat=bool(self.remat), dtype=dtype)


def check_one_program(params: Params) -> None:
    """Refuse weights that no single program can take, as a pipeline's."""
    check_not_forked()
    if not isinstance(params, Params):
        raise TypeError(f"Expected the Params from atom_jax.load; got {type(params).__name__}.")
    if not params.config.pooling.generates:
        raise ValueError(
            "This checkpoint has no language model's head, so it has no logits. Use an LLM's "
            "embed, classify or reward."
        )
    if len(_device_sets(params)) > 1:
        raise ValueError(
            "This runs as one program, but the weights lie on different devices, as a pipeline's "
            "do. Lay them out without stages: atom_jax.shard(params, tensor_parallel_size=...)."
        )


def as_token_ids(tokens: Int[ArrayLike, "batch tokens"], params: Params) -> Array:
    """The tokens as an array, if they have the type and shape of a batch for this model."""
    ids: Any = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"tokens must be integer ids; got {ids.dtype}")
    limit = params.config.context_length
    if ids.ndim != 2 or not 0 < ids.shape[1] <= limit:
        raise ValueError(f"tokens must be [batch, at most {limit}]; got shape {ids.shape}")
    return ids


def is_readable(array: ArrayLike) -> bool:
    """Whether this host can see an array's values: it is neither traced nor on other hosts."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def check_in_vocabulary(
    tokens: Int[Array, "batch tokens"],
    params: Params,
    read: Bool[ArrayLike, "*#shape"] = True,
) -> None:
    """Refuse an id outside the vocabulary where `read` is true, unless the ids are traced."""
    if not is_readable(tokens):
        return
    ids, size = np.asarray(tokens), params.config.vocab_size
    outside = (ids < 0) | (ids >= size)
    if len(wrong := np.argwhere(outside & np.asarray(read))):
        row, column = wrong[0]
        raise ValueError(
            f"tokens[{row}, {column}] is {ids[row, column]}, but ids run from 0 to {size - 1}. "
            "Pad with a valid id, and mask the loss."
        )


def _device_sets(tree: object) -> set[frozenset[jax.Device]]:
    """The sets of devices to which a tree's concrete arrays are committed."""
    leaves = (leaf for leaf in jax.tree.leaves(tree) if not isinstance(leaf, jax.core.Tracer))
    committed = (leaf for leaf in leaves if getattr(leaf, "committed", False))
    return {frozenset(leaf.sharding.device_set) for leaf in committed}


def run_on_mesh(
    function: Callable[..., T], params: Params, adapter: Adapter | None, *batch: Any
) -> T:
    """Call `function(params, adapter, *batch)` on the weights' mesh, wherever the batch lies.

    `jax.make_mesh` makes explicit axes, under which every gather and matmul would have to name its
    result's sharding. They are made automatic for the call. Results are split as the batch is.
    """
    if adapter is not None:
        check_fits(adapter, params.config)
    if len(_device_sets([params, adapter])) > 1:
        adapter = jax.device_get(adapter)
    weights_on_mesh = not jax.typeof(params.weights["embed"]["tokens"]).sharding.mesh.empty
    batch_on_mesh = any(len(devices) > 1 for devices in _device_sets(batch))
    if len(_device_sets([params, batch])) > 1 or (batch_on_mesh and not weights_on_mesh):
        batch = jax.device_get(batch)  # it is small, so it goes to where the weights are
    shardings = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves([batch, params]))
    explicit = next((s for s in shardings if AxisType.Explicit in s.mesh.axis_types), None)
    if explicit is None:
        return function(params, adapter, *batch)
    by_row = PartitionSpec(*jax.typeof(batch[0]).sharding.spec[:1])
    out_sharding = NamedSharding(explicit.mesh, by_row)
    return jax.jit(jax.sharding.auto_axes(function, out_sharding=out_sharding))(
        params, adapter, *batch
    )


def spoiled(tokens: Int[Array, "batch length"], params: Params) -> Bool[Array, "batch length"]:
    """The positions from an id outside the vocabulary on. Only traced ids get that far."""
    return ((tokens < 0) | (tokens >= params.config.vocab_size)).cumsum(1) > 0
