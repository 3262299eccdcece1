"""Hooks inside a layer: the named points at which values are edited and captured."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from atom_jax.hooks import EMBED, BatchToken, Intervention, Site, Token

Activations = Shaped[Array, "tokens ..."]


class Operands(NamedTuple):
    """What an edit's function is given in a step, besides the tokens and their values."""

    active: Bool[Array, " tokens"]
    args: tuple[Shaped[Array, "tokens ..."], ...]
    group: Int[ArrayLike, " tokens"] | None = None  # an index into `shared`, if that has several
    shared: tuple[tuple[Any, ...], ...] = ((),)  # the arrays that each group of tokens shares


def edited(
    x: Activations, function: Callable[..., Any], token: Token | BatchToken, operands: Operands
) -> Activations:
    """`x`, with the active tokens' rows replaced by the function's results."""

    def write(
        rows: Activations, where: Bool[Array, " tokens"], shared: tuple[Array, ...]
    ) -> Activations:
        changed = jax.vmap(lambda *own: function(*own, *shared))(x, token, *operands.args)
        return jnp.where(where.reshape(-1, *[1] * (x.ndim - 1)), changed.astype(x.dtype), rows)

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

    token: Token | BatchToken | None = None
    operands: tuple[Operands, ...] = ()
    edits: tuple[tuple[str, Callable[..., Any]], ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )
    captures: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    def of_embedding(self, wanted: bool = True) -> "LayerHooks":
        """The first layer's hooks include the embedding's. This gives those, or all the others."""
        own = [index for index, (at, _) in enumerate(self.edits) if (at == EMBED) == wanted]
        return LayerHooks(
            self.token if own else None,
            tuple(self.operands[index] for index in own),
            tuple(self.edits[index] for index in own),
            tuple(point for point in self.captures if (point == EMBED) == wanted),
        )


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


class PassEdit(NamedTuple):
    """What is compiled of an intervention in the differentiable pass."""

    point: str
    layers: tuple[int, ...]
    function: Callable[..., Any]  # of (x, token, *arrays)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PassHooks:
    """The hooks of the differentiable pass, which are the same for all its tokens."""

    arrays: tuple[tuple[ArrayLike, ...], ...] = ()  # each edit's
    edits: tuple[PassEdit, ...] = dataclasses.field(default=(), metadata={"static": True})
    captures: tuple[Site, ...] = dataclasses.field(default=(), metadata={"static": True})

    def in_layer(self, layer: int, token: BatchToken) -> LayerHooks:
        own = [index for index, edit in enumerate(self.edits) if layer in edit.layers]
        everywhere = jnp.ones(len(token.id), bool)
        return LayerHooks(
            token if own else None,
            tuple(Operands(everywhere, (), None, (self.arrays[index],)) for index in own),
            tuple((self.edits[index].point, self.edits[index].function) for index in own),
            tuple(point for point, at in self.captures if at == layer),
        )


def _with_args(static: tuple[Any, ...], args: Any) -> Intervention:
    hook = Intervention(*static)
    hook.args = tuple(args)  # JAX may put any object in an array's place
    return hook


jax.tree_util.register_pytree_node(
    Intervention, lambda hook: (hook.args, (hook.point, hook.layers, hook.function)), _with_args
)
