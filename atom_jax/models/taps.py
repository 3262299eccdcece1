"""The points in a layer at which values can be edited and kept."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from atom_jax.models.config import ModelConfig
from atom_jax.probes import LOGITS, Token

Rows = Shaped[Array, "tokens size"]


class Operands(NamedTuple):
    """What an edit's function is given in a step, besides the tokens and their values."""

    active: Bool[Array, " tokens"]
    args: tuple[Shaped[Array, "tokens ..."], ...]
    group: Int[ArrayLike, " tokens"] | None = None  # an index into `shared`, if that has several
    shared: tuple[tuple[Array, ...], ...] = ((),)  # the arrays that each group of tokens shares


def value_at(point: str, config: ModelConfig, dtype: Any) -> jax.ShapeDtypeStruct:
    """What one token has there."""
    types = {LOGITS: (config.vocab_size, jnp.float32)}
    if experts := config.experts:
        types |= {"router": (experts.total, jnp.float32), "experts": (experts.chosen, jnp.int32)}
    size, dtype = types.get(point, (config.hidden_size, dtype))
    return jax.ShapeDtypeStruct((size,), dtype)


def edited(x: Rows, function: Callable[..., Any], token: Token, operands: Operands) -> Rows:
    """`x`, with the active tokens' rows replaced by the function's results."""

    def write(rows: Rows, where: Bool[Array, " tokens"], shared: tuple[Array, ...]) -> Rows:
        changed = jax.vmap(lambda *own: function(*own, *shared))(x, token, *operands.args)
        return jnp.where(where[:, None], changed.astype(x.dtype), rows)

    if len(operands.shared) == 1:
        return write(x, operands.active, operands.shared[0])

    # One pass over the step for each group costs less than a copy of a matrix for each token.
    def write_group(rows: Rows, group: tuple[Array, tuple[Array, ...]]) -> tuple[Rows, None]:
        index, shared = group
        return write(rows, operands.active & (operands.group == index), shared), None

    stacked = tuple(map(jnp.stack, zip(*operands.shared, strict=True)))
    return jax.lax.scan(write_group, x, (jnp.arange(len(operands.shared)), stacked))[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Taps:
    """One layer's. They do not say which, so layers that are probed alike are traced once."""

    token: Token | None = None
    operands: tuple[Operands, ...] = ()
    edits: tuple[tuple[str, Callable[..., Any]], ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )
    captures: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})


class Tapping:
    """Applies a layer's taps while it is traced, and gathers what they keep."""

    def __init__(self, taps: Taps) -> None:
        self.taps = taps
        self.captured: dict[str, Rows] = {}

    def wants(self, point: str) -> bool:
        return point in self.taps.captures or point in dict(self.taps.edits)

    def __call__(self, point: str, x: Rows) -> Rows:
        for (at, function), operands in zip(self.taps.edits, self.taps.operands, strict=True):
            if at == point and self.taps.token:
                with jax.named_scope("intervention"):
                    x = edited(x, function, self.taps.token, operands)
        if point in self.taps.captures:
            self.captured[point] = x
        return x

    def added(self, point: str, branch: Callable[..., Rows], residual: Rows) -> Rows:
        """A branch plus the residual. Untapped, its last matmul does the adding."""
        if self.wants(point):
            return residual + self(point, branch(residual=None))
        return branch(residual=residual)
