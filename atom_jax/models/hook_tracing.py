"""Tracing a user's function into what is compiled (a jaxpr) and what is passed (its arrays).

`jax.jit` knows a function by its identity, and keeps the values that it closed over at first. A
notebook rebinds those between calls, so a function is traced at each call and known by its jaxpr.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jaxtyping import Array, ArrayLike

from atom_jax.hooks import BatchToken, Token


@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """A function of `(x, token, *args, *closed_over)`. Two are equal if they compute the same."""

    digest: bytes
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    # For each input, the generator of the random key whose raw data it is given as, or `None`.
    key_impls: tuple[Any, ...] = dataclasses.field(compare=False, repr=False)

    def __call__(self, x: Array, token: Token, *arrays: Array) -> Array:
        types: list[Any] = [variable.aval for variable in self.jaxpr.invars]
        inputs = [
            jax.random.wrap_key_data(array, impl=impl) if impl else array.astype(traced.dtype)
            for array, impl, traced in zip((x, *token, *arrays), self.key_impls, types, strict=True)
        ]
        (result,) = eval_jaxpr(self.jaxpr, (), *inputs)
        return jnp.asarray(result)


def trace(
    function: Callable[..., Any],
    value: jax.ShapeDtypeStruct,
    args: Sequence[jax.ShapeDtypeStruct],
    order: Sequence[int] | None = None,
    token: type[Token] | type[BatchToken] = Token,
) -> tuple[TracedFunction, list[ArrayLike]]:
    """Trace a hook's `function` as it is now. Also returns the arrays that it closes over.

    The result takes its `args` in `order`.
    """
    order = range(len(args)) if order is None else order

    def reordered(x: Array, token: Token, *arrays: Array) -> Any:  # new, so JAX has no trace of it
        by_index = dict(zip(order, arrays, strict=True))
        return function(x, token, *(by_index[index] for index in range(len(args))))

    number = jax.ShapeDtypeStruct((), jnp.int32)
    inputs = value, token._make([number] * len(token._fields)), *(args[index] for index in order)
    closed, result = jax.make_jaxpr(reordered, return_shape=True)(*inputs)
    if (shape := getattr(result, "shape", None)) != value.shape:
        found = f"{result!r:.60}" if shape is None else f"the shape {shape}"
        raise TypeError(f"it returned {found}")

    jaxpr, closed_over = _arrays_as_inputs(closed)
    digest = hashlib.sha256(str(jaxpr).encode())
    for constant in _embedded_constants(jaxpr):
        digest.update(np.asarray(_raw(constant)).tobytes())
    key_impls = [None] * (len(jaxpr.invars) - len(closed_over)) + [
        jax.random.key_impl(array) if _is_key(array) else None for array in closed_over
    ]
    traced = TracedFunction(digest.digest(), jaxpr, tuple(key_impls))
    return traced, [_raw(array) for array in closed_over]


@contextlib.contextmanager
def explaining(hook: object, value: jax.ShapeDtypeStruct, label: str) -> Iterator[None]:
    """Say of any error in here what a hook's function must be."""
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"{label}: {hook!r} must be a pure JAX function of (x, token, *args) that returns an "
            f"array like x, {value.dtype}{list(value.shape)}. But: {error!s:.500}"
        ) from error


def _arrays_as_inputs(closed: ClosedJaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr that takes its closed-over arrays as its last inputs, and those arrays.

    JAX 0.10 and 0.11 list them as constants. JAX 0.12 leaves them in the equations, as literals.
    """
    jaxpr = closed.jaxpr
    arrays = dict(zip(jaxpr.constvars, closed.consts, strict=True))

    def lifted(atom: Var | Literal) -> Var | Literal:
        if not isinstance(atom, Literal) or not np.ndim(atom.val):
            return atom
        variable = Var(atom.aval)
        arrays[variable] = atom.val
        return variable

    equations = [eqn.replace(invars=[lifted(atom) for atom in eqn.invars]) for eqn in jaxpr.eqns]
    outputs = [lifted(atom) for atom in jaxpr.outvars]
    inputs = [*jaxpr.invars, *arrays]
    opened = jaxpr.replace(constvars=[], invars=inputs, eqns=equations, outvars=outputs)
    return opened, list(arrays.values())


def _is_key(constant: ArrayLike) -> bool:
    return jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)


def _raw(constant: Any) -> ArrayLike:
    """A typed random key has no NumPy form, but its data has."""
    return jax.random.key_data(constant) if _is_key(constant) else constant


def _embedded_constants(jaxpr: Jaxpr) -> Iterator[ArrayLike]:
    """Literals, and what inner jitted functions closed over. A jaxpr's text omits arrays."""
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    yield from (atom.val for atom in atoms if isinstance(atom, Literal))
    for equation in jaxpr.eqns:
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else (parameter,):
                if hasattr(inner, "eqns"):
                    is_closed = isinstance(inner, ClosedJaxpr)
                    yield from inner.consts if is_closed else ()
                    yield from _embedded_constants(inner.jaxpr if is_closed else inner)
