"""A proposer that knows what the target will write, but for some mistakes."""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

DRAFTS = 3
ALWAYS = {"num_speculative_tokens": DRAFTS, "enable_adaptive_verification": False}


def look_up(table, tokens, length):
    """Drafts from the row of `table` that begins as `tokens` do."""
    known = jnp.arange(table.shape[1]) < length
    matches = ((table == tokens[: table.shape[1]]) & known).sum(1)
    return table[matches.argmax()].at[length + jnp.arange(DRAFTS)].get(mode="fill", fill_value=-1)


def oracle(outputs, wrong=0.2):
    """A proposer that knows these outputs, but for a share of their tokens."""
    table, rng = np.full((16, 128), -2), np.random.RandomState(0)
    samples = [(out.prompt_token_ids, each.token_ids) for out in outputs for each in out.outputs]
    for row, (prompt, generated) in zip(table, samples, strict=False):
        errors = rng.choice([-1, 7, 10**6], len(generated))
        guessed = np.where(rng.rand(len(generated)) < wrong, errors, generated)
        row[: len(prompt) + len(generated)] = [*prompt, *guessed]
    return {"proposer": Partial(look_up, table), **ALWAYS}
