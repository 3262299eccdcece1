"""The reference backend of `routing`, and its parts, from which other routers are made."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from atom_jax.kernels.fixed_order import softmax

Scores = Float[Array, "tokens experts"]
Chosen = Int[Array, "tokens choices"]
Shares = Float[Array, "tokens choices"]
Routes = tuple[Shares, Chosen]

_MOST_COMPARISONS = 1 << 22


def top_k(scores: Scores, count: int) -> Chosen:
    """The experts that `lax.top_k` finds. For a decode step, counting ranks beats its sort."""
    experts = jnp.arange(scores.shape[1])
    if scores.size * len(experts) > _MOST_COMPARISONS:
        return jax.lax.top_k(scores, count)[1]
    ours, theirs = (jnp.nan_to_num(each) for each in (scores[:, :, None], scores[:, None]))
    ranks = ((theirs > ours) | (theirs == ours) & (experts < experts[:, None])).sum(-1)
    return jnp.where(ranks[:, None] == jnp.arange(count)[:, None], experts, 0).sum(-1)


def shares_of(scores: Scores, chosen: Chosen, renormalise: bool) -> Shares:
    """The chosen experts' softmax: among themselves with `renormalise`, or else among all."""
    if renormalise:
        return softmax(jnp.take_along_axis(scores, chosen, axis=1))
    return jnp.take_along_axis(softmax(scores), chosen, axis=1)


def choose_experts(scores: Scores, *, count: int, renormalise: bool) -> Routes:
    chosen = top_k(scores, count)
    return shares_of(scores, chosen, renormalise), chosen
