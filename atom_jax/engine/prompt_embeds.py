"""A prompt of embeddings, as placeholder tokens and an intervention that replaces them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from atom_jax.compiling import power_of_two
from atom_jax.hooks import EMBED, Intervention, Token
from atom_jax.models.graph import ModelGraph
from atom_jax.models.hook_points import check_embeddings
from atom_jax.requests import SamplingParams

_SHORTEST = 64  # the tables' lengths are few, since each is compiled


def _replace(x: Array, token: Token, table: Float[Array, "tokens embed"], length: Array) -> Array:
    return jnp.where(token.position < length, table[token.position], x)


def embeds_of(prompt: Any) -> Any:
    """The rows of a prompt that is `{"prompt_embeds": [tokens, hidden]}`, or else `None`."""
    has_rows = isinstance(prompt, Mapping) and set(prompt) - {"cache_salt"} == {"prompt_embeds"}
    return prompt["prompt_embeds"] if has_rows else None


def as_tokens(
    prompt: Any, options: SamplingParams, graph: ModelGraph, label: str
) -> tuple[Any, SamplingParams]:
    """The prompt and its options, rewritten if it has embeddings."""
    if (rows := embeds_of(prompt)) is None:
        return prompt, options
    if hasattr(rows, "detach"):  # PyTorch's, which may be in bfloat16 or on a GPU
        rows = rows.detach().float().cpu().numpy()
    table = np.asarray(rows, np.float32)
    check_embeddings(graph, table.shape, 2, f"{label}: prompt_embeds")
    reads_ids = {
        "prompt_logprobs": options.prompt_logprobs is not None,
        "repetition_penalty": options.repetition_penalty != 1,
        "truncate_prompt_tokens": options.truncate_prompt_tokens is not None,
        "thinking_token_budget": options.thinking_token_budget is not None,  # for open reasoning
    }
    if name := next((name for name, is_set in reads_ids.items() if is_set), None):
        raise ValueError(
            f"{label}: prompt_embeds have no token ids, which {name} needs. Leave it out, or pass "
            "the ids."
        )
    length = len(table)
    spare = max(power_of_two(length), _SHORTEST) - length
    first = Intervention(EMBED, 0, _replace, np.pad(table, ((0, spare), (0, 0))), length)
    interventions = [first, *(options.interventions or ())]
    placeholders = {"prompt_token_ids": [0] * length, "cache_salt": prompt.get("cache_salt")}
    return placeholders, dataclasses.replace(options, interventions=interventions)
