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


def as_tokens(
    prompt: Any, options: SamplingParams, graph: ModelGraph, label: str
) -> tuple[Any, SamplingParams]:
    """The prompt and its options, rewritten if it is `{"prompt_embeds": [tokens, hidden]}`."""
    if not isinstance(prompt, Mapping) or set(prompt) - {"cache_salt"} != {"prompt_embeds"}:
        return prompt, options
    rows = prompt["prompt_embeds"]
    if hasattr(rows, "detach"):  # PyTorch's, which may be in bfloat16 or on a GPU
        rows = rows.detach().float().cpu().numpy()
    table = np.asarray(rows, np.float32)
    check_embeddings(graph, table.shape, 2, f"{label}: prompt_embeds")
    reads_ids = options.prompt_logprobs is not None or options.truncate_prompt_tokens
    if reads_ids or options.repetition_penalty != 1:
        raise ValueError(
            f"{label} has no token ids, which prompt_logprobs and repetition_penalty need, as does "
            "truncate_prompt_tokens. Leave those out."
        )
    length = len(table)
    spare = max(power_of_two(length), _SHORTEST) - length
    first = Intervention(EMBED, 0, _replace, np.pad(table, ((0, spare), (0, 0))), length)
    interventions = [first, *(options.interventions or ())]
    placeholders = {"prompt_token_ids": [0] * length, "cache_salt": prompt.get("cache_salt")}
    return placeholders, dataclasses.replace(options, interventions=interventions)
