"""`forward` and `unembed`: logits, as differentiable functions of the weights."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from atom_jax.hooks import EMBED, BatchToken, Intervention, Layers, parse_list
from atom_jax.models import Params
from atom_jax.models.adapter import Adapter
from atom_jax.models.differentiable import Pass, final_hidden
from atom_jax.models.graph import graph_of
from atom_jax.models.hook_points import check_embeddings
from atom_jax.models.hooks import PassHooks
from atom_jax.training import arguments
from atom_jax.training.arguments import PassOptions
from atom_jax.training.hooks import BatchActivations, CallHooks, by_row


def forward(
    params: Params,
    tokens: Int[ArrayLike, "batch tokens"] | None = None,
    *,
    inputs_embeds: Float[ArrayLike, "batch tokens embed"] | None = None,
    capture: Mapping[str, Layers] | None = None,
    interventions: Sequence[Intervention] | None = None,
    adapter: Adapter | None = None,
    remat: bool = False,
    dtype: Any = None,
    kernel_backends: Mapping[str, str] | None = None,
    batch_invariant: bool | None = None,
) -> Any:
    """Float32 logits `[batch, tokens, vocab]`. It works under `jax.jit`, `grad` and `vmap`.

    Args:
        params: From `atom_jax.load`, on one device or on a mesh without a pipeline.
        tokens: Token ids, padded on the right with any valid id. An id outside the vocabulary is
            refused; where the ids are traced, the logits from there on are NaN.
        inputs_embeds: Embeddings in place of `tokens`, as the hook point "embed" has them.
        capture: From hook point to layers. The result is then `(logits, activations)`.
        interventions: Edits of the activations. See docs/probes.md.

    The other keywords are those of `score`.

    Example:
        ids = params.tokenizer.encode("The capital of France is")
        logits = atom_jax.forward(params, np.array([ids]))
        logits, found = atom_jax.forward(params, np.array([ids]), capture={"pattern": "all"})
    """
    arguments.check_one_program(params)
    options = PassOptions(remat, dtype, kernel_backends, batch_invariant)
    if (tokens is None) == (inputs_embeds is None):
        raise TypeError("Pass either tokens or inputs_embeds.")
    if inputs_embeds is not None:
        check_embeddings(graph_of(params.config), np.shape(inputs_embeds), 3, "inputs_embeds")
        given = Intervention(EMBED, 0, _in_place_of_tokens)
        given.args = (inputs_embeds,)  # with no snapshot, since this call is its only use
        others = parse_list("interventions", interventions or [], Intervention)
        tokens, interventions = np.zeros(np.shape(inputs_embeds)[:2], np.int32), [given, *others]
    assert tokens is not None
    tokens = arguments.as_token_ids(tokens, params)
    arguments.check_in_vocabulary(tokens, params)
    call = CallHooks.of(params, capture, interventions, dtype, tokens.shape[1])

    def run(params: Params, adapter: Adapter | None, tokens: Array, hooks: PassHooks | None) -> Any:
        return _forward(params, adapter, tokens, hooks, how=options.pass_for(params, tokens))

    return call.beside(*arguments.run_on_mesh(run, params, adapter, tokens, call.hooks))


def _in_place_of_tokens(x: Array, token: BatchToken, embeddings: Array) -> Array:
    return embeddings[token.row, token.position]


@functools.partial(jax.jit, static_argnames="how")
def _forward(
    params: Params,
    adapter: Adapter | None,
    tokens: Int[Array, "batch tokens"],
    hooks: PassHooks | None,
    *,
    how: Pass,
) -> tuple[Float[Array, "batch tokens vocab"], BatchActivations]:
    is_spoiled = arguments.spoiled(tokens, params)
    flat = how.whole_rows(jnp.where(is_spoiled, 0, tokens))
    hidden, captured = final_hidden(params, adapter, flat, hooks, how=how)
    logits = how.as_rows(how.logits(how.ends(params.weights), hidden), *tokens.shape)
    logits *= jnp.where(is_spoiled, jnp.nan, 1)[..., None]
    return logits, by_row(captured, how, *tokens.shape)


def unembed(params: Params, residual: Float[ArrayLike, "... embed"]) -> Float[Array, "... vocab"]:
    """The logit lens: apply the final norm and the head to any layer's output.

    Args:
        params: The model.
        residual: Values captured at the point "residual", with any leading axes.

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
