"""`forward` and `unembed`: logits, as differentiable functions of the weights."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from atom_jax.models import Params
from atom_jax.models.adapter import Adapter
from atom_jax.models.differentiable import Pass, final_hidden
from atom_jax.training import arguments
from atom_jax.training.arguments import PassOptions


def forward(
    params: Params,
    tokens: Int[ArrayLike, "batch tokens"],
    *,
    adapter: Adapter | None = None,
    remat: bool = False,
    dtype: Any = None,
    kernel_backends: Mapping[str, str] | None = None,
    batch_invariant: bool | None = None,
) -> Float[Array, "batch tokens vocab"]:
    """Float32 logits at every position. It works under `jax.jit` and `jax.grad`.

    Args:
        params: From `atom_jax.load`, on one device or on a mesh without a pipeline.
        tokens: Token ids, padded on the right with any valid id. An id outside the vocabulary is
            refused; where the ids are traced, the logits from there on are NaN.

    The keywords are those of `score`.

    Example:
        ids = params.tokenizer.encode("The capital of France is")
        logits = atom_jax.forward(params, np.array([ids]))
    """
    arguments.check_one_program(params)
    options = PassOptions(remat, dtype, kernel_backends, batch_invariant)
    tokens = arguments.as_token_ids(tokens, params)
    arguments.check_in_vocabulary(tokens, params)

    def run(params: Params, adapter: Adapter | None, tokens: Array) -> Array:
        return _forward(params, adapter, tokens, how=options.pass_for(params, tokens))

    return arguments.run_on_mesh(run, params, adapter, tokens)


@functools.partial(jax.jit, static_argnames="how")
def _forward(
    params: Params, adapter: Adapter | None, tokens: Int[Array, "batch tokens"], *, how: Pass
) -> Float[Array, "batch tokens vocab"]:
    is_spoiled = arguments.spoiled(tokens, params)
    hidden = final_hidden(
        params, adapter, how.whole_rows(jnp.where(is_spoiled, 0, tokens)), how=how
    )
    logits = how.as_rows(how.logits(how.ends(params.weights), hidden), *tokens.shape)
    return logits * jnp.where(is_spoiled, jnp.nan, 1)[..., None]


def unembed(params: Params, residual: Float[ArrayLike, "... embed"]) -> Float[Array, "... vocab"]:
    """The logits that the model would give if this were its last layer's output: the logit lens.

    Example:
        (out,) = atom_jax.generate(params, "Rivers flow", capture={"residual": 10})
        guesses = atom_jax.unembed(params, out.activations["residual", 10]).argmax(-1)
    """
    arguments.check_one_program(params)
    x = jnp.asarray(residual, params.dtype)
    if x.shape[-1:] != (params.config.residual_size,):
        raise ValueError(
            f"residual must be [..., {params.config.residual_size}]; got shape {x.shape}"
        )
    return arguments.run_on_mesh(lambda p, _, x: _unembed(p, x, how=Pass.of(p, x)), params, None, x)


@functools.partial(jax.jit, static_argnames="how")
def _unembed(params: Params, x: Float[Array, "... embed"], *, how: Pass) -> Array:
    logits = how.logits(params.weights, x.reshape(-1, x.shape[-1]))
    return logits.reshape(*x.shape[:-1], logits.shape[-1])
