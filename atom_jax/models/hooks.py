"""Hooks inside a layer: the named points at which values are edited and captured."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from atom_jax.hooks import LOGITS, Token
from atom_jax.models.config import ModelConfig

Activations = Shaped[Array, "tokens size"]


class Operands(NamedTuple):
    """What an edit's function is given in a step, besides the tokens and their values."""

    active: Bool[Array, " tokens"]
    args: tuple[Shaped[Array, "tokens ..."], ...]
    group: Int[ArrayLike, " tokens"] | None = None  # an index into `shared`, if that has several
    shared: tuple[tuple[Array, ...], ...] = ((),)  # the arrays that each group of tokens shares


def value_at(point: str, config: ModelConfig, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """The shape and type of one token's value at a hook point."""
    types = {LOGITS: (config.vocab_size, jnp.float32)}
    if experts := config.experts:
        types |= {"router": (experts.total, jnp.float32), "experts": (experts.chosen, jnp.int32)}
    types["residual"] = config.residual_size, dtype
    size, dtype = types.get(point, (config.hidden_size, dtype))
    return jax.ShapeDtypeStruct((size,), dtype)


def edited(
    x: Activations, function: Callable[..., Any], token: Token, operands: Operands
) -> Activations:
    """`x`, with the active tokens' rows replaced by the function's results."""

    def write(
        rows: Activations, where: Bool[Array, " tokens"], shared: tuple[Array, ...]
    ) -> Activations:
        changed = jax.vmap(lambda *own: function(*own, *shared))(x, token, *operands.args)
        return jnp.where(where[:, None], changed.astype(x.dtype), rows)

    if len(operands.shared) == 1:
        return write(x, operands.active, operands.shared[0])

    # One pass over the step for each group costs less than a copy of a matrix for each token.
    def write_group(
        rows: Activations, group: tuple[Array, tuple[Array, ...]]
    ) -> tuple[Activations, None]:
        index, shared = group
        return write(rows, operands.active & (operands.group == index), shared), None

    stacked = tuple(map(jnp.stack, zip(*operands.shared, strict=True)))
    return jax.lax.scan(write_group, x, (jnp.arange(len(operands.shared)), stacked))[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerHooks:
    """The hooks of one layer. They do not say which, so layers hooked alike are traced once."""

    token: Token | None = None
    operands: tuple[Operands, ...] = ()
    edits: tuple[tuple[str, Callable[..., Any]], ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )
    captures: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})


class Hooks:
    """Applies a layer's hooks while it is traced, and gathers what they keep."""

    def __init__(self, hooks: LayerHooks) -> None:
        self.hooks = hooks
        self.captured: dict[str, Activations] = {}
        self._reached: set[str] = set()

    def missed(self) -> list[str]:
        """The points that have hooks, but that the layer has not come to."""
        return sorted({*self.hooks.captures, *dict(self.hooks.edits)} - self._reached)

    def wants(self, point: str) -> bool:
        """Whether anything happens at a point, so that its value must not be fused away."""
        return point in self.hooks.captures or point in dict(self.hooks.edits)

    def __call__(self, point: str, x: Activations) -> Activations:
        if self.wants(point):
            self._reached.add(point)
        for (at, function), operands in zip(self.hooks.edits, self.hooks.operands, strict=True):
            if at == point and self.hooks.token:
                with jax.named_scope("intervention"):
                    x = edited(x, function, self.hooks.token, operands)
        if point in self.hooks.captures:
            self.captured[point] = x
        return x
