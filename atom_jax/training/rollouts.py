"""`pack_rollouts`: an engine's results as the arrays that a policy gradient needs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from atom_jax.checks import check_counts
from atom_jax.models import Params
from atom_jax.outputs import RequestOutput
from atom_jax.training.packed import Packed, packed_pairs


class Rollouts(NamedTuple):
    """A row for each completion, one prompt's after another's."""

    packed: Packed  # for `score_packed`
    logprobs: Float[np.ndarray, "batch width"] | None  # the sampler's, if they were asked for
    groups: Int[np.ndarray, " batch"]  # the index of each row's prompt


def pack_rollouts(
    params: Params,
    outputs: Sequence[RequestOutput],
    *,
    length: int | None = None,
    width: int | None = None,
    num_tokens: int | None = None,
) -> Rollouts:
    """Pack the results of `generate`, with their tokens as they were drawn.

    It returns the arrays for `score_packed`, the sampler's logprobs (`None` unless they were asked
    for), and the index of each row's prompt.

    Args:
        params: The model, as for `pack`.
        outputs: What `generate` returned. Each completion becomes a row.
        length, width, num_tokens: As for `pack`.

    Example:
        outputs = llm.generate(prompts, SamplingParams(n=8, logprobs=0))
        packed, old_logprobs, groups = atom_jax.pack_rollouts(params, outputs)
        ratios = jnp.exp(atom_jax.score_packed(params, packed).logprobs - old_logprobs)
    """
    check_counts(length=length, width=width, num_tokens=num_tokens)
    if not outputs or not all(isinstance(output, RequestOutput) for output in outputs):
        raise TypeError(f"outputs must be the list that generate returns; got {outputs!r:.60}")
    if any(output.has_prompt_embeds for output in outputs):
        raise ValueError(
            "pack_rollouts needs token ids, which prompt_embeds lack. Score those completions with "
            "atom_jax.forward(inputs_embeds=...)."
        )
    completions = [(output, completion) for output in outputs for completion in output.outputs]
    pairs = [(output.prompt_token_ids, each.token_ids) for output, each in completions]
    packed = packed_pairs(params, pairs, length, width, num_tokens)
    groups = np.repeat(np.arange(len(outputs)), [len(output.outputs) for output in outputs])

    drawn = [completion.token_logprobs for _, completion in completions]
    if any(each is None for each in drawn):
        return Rollouts(packed, None, groups)
    logprobs = np.zeros(np.shape(packed.mask), np.float32)
    logprobs[np.asarray(packed.mask)] = np.concatenate(drawn)  # type: ignore[arg-type]
    return Rollouts(packed, logprobs, groups)
