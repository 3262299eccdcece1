"""The triangular solve of the chunked delta rule."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Square = Float[Array, "... size size"]
Columns = Float[Array, "... size columns"]


def solve_unit_lower(matrix: Square, columns: Columns) -> Columns:
    """Solve for the matrix that has ones on its diagonal, and `matrix`'s numbers below it.

    On a CPU, JAX's own solve waits for threads of the pool that it runs in. Virtual devices take up
    all of those, and would hang.
    """
    in_jax = functools.partial(
        lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True
    )
    return lax.platform_dependent(matrix, columns, cpu=_by_substitution, default=in_jax)


def _by_substitution(matrix: Square, columns: Columns) -> Columns:
    """Forward substitution gives the inverse, which also serves the gradient."""
    below, identity = jnp.tril(matrix, -1), jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    known = lax.stop_gradient(below)

    def add_row(row: Array, inverse: Square) -> Square:
        return inverse.at[..., row, :].add(-(known[..., row, :, None] * inverse).sum(-2))

    inverse = lax.fori_loop(1, len(identity), add_row, jnp.broadcast_to(identity, below.shape))
    return lax.custom_linear_solve(
        lambda x: x + below @ x,
        columns,
        solve=lambda _, b: inverse @ b,
        transpose_solve=lambda _, b: inverse.mT @ b,
    )
