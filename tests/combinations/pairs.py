"""The features that are tried in pairs, the pairs that are refused, and a cover of all others."""

import itertools
import random

import pytest

MODELS = {
    "dense": "llama",
    "sinks": "gpt-oss",
    "mixture": "qwen3-moe",
    "hybrid": "qwen3.5",
    "latents": "deepseek-v3",
    "Gemma-4": "gemma4-small",
}
ONLY_REFUSED = {"Qwen4": "qwen4-moe"}  # it compiles too slowly for the walk
PROPOSERS = "ngram", "draft_model", "mtp"
AXES = "tensor", "pipeline", "data", "context"

# Each row of docs/combinations.md, with the features on either side and what the error must say.
REFUSED = {
    "`pipeline_parallel_size` | `speculative_config`": (
        ["pipeline"],
        PROPOSERS,
        "pipeline cannot speculate. Leave out speculative_config",
    ),
    "`pipeline_parallel_size` | `num_scheduler_steps`": (
        ["pipeline"],
        ["steps"],
        "pipeline .* Leave out num_scheduler_steps",
    ),
    "`pipeline_parallel_size` | `forward`, `score`": (
        ["pipeline"],
        ["score"],
        "one program.* pipeline.* atom_jax.shard",
    ),
    "`pipeline_parallel_size` | The small Gemma 4, Qwen4 with n-gram embeddings": (
        ["pipeline"],
        ["Gemma-4", "Qwen4"],
        "input for each layer.* tensor_parallel_size in place of pipeline_parallel_size",
    ),
    "`context_parallel_size` | Qwen4, in an engine": (
        ["context"],
        ["Qwen4"],
        "Sparse attention .* tensor_parallel_size in place of context_parallel_size",
    ),
    "`speculative_config` | `processed_logprobs`": (
        PROPOSERS,
        ["processed"],
        "drafts .* Leave out logprobs_mode",
    ),
    "`mtp` | Any model but Qwen3.5 and Qwen3-Next": (
        ["mtp"],
        [model for model in MODELS if model != "hybrid"],
        r"'mtp' is for Qwen3\.5.* not for a .* Use another method",
    ),
    "`prompt_embeds` | The small Gemma 4, Qwen4 with n-gram embeddings": (
        ["embeds"],
        ["Gemma-4", "Qwen4"],
        "prompt_embeds: this model's layers read the token ids too, so pass those",
    ),
    "`prompt_embeds` | `prompt_logprobs`, `repetition_penalty`, `truncate_prompt_tokens`": (
        ["embeds"],
        ["prompt_logprobs", "repetition", "truncate"],
        "prompt_embeds have no token ids, which (prompt_logprobs|repetition|truncate).* Leave it",
    ),
    "`prompt_embeds` | `thinking_token_budget`": (
        ["embeds"],
        ["budget"],
        "prompt_embeds have no token ids, which thinking_token_budget needs. Leave it out",
    ),
    "`prompt_embeds` | `pack_rollouts`": (
        ["embeds"],
        ["rollouts"],
        "pack_rollouts needs token ids, which prompt_embeds lack.* atom_jax.forward",
    ),
    "`merge_lora` | Quantised weights": (
        ["merge"],
        ["quantised"],
        "quantised.* the adapter. Merge it into atom_jax.dequantize",
    ),
}
REFUSED_PAIRS = {
    pair: message
    for ones, others, message in REFUSED.values()
    for pair in itertools.product(ones, others)
}


def pairs_in(case):
    return set(map(frozenset, itertools.combinations(case, 2)))


def is_possible(case):
    """One model, one proposer, at most four devices, and no refused pair."""
    limits = (MODELS, 1), (PROPOSERS, 1), (AXES, 2)
    fits = all(len(set(case).intersection(group)) <= most for group, most in limits)
    return fits and REFUSED_PAIRS.keys().isdisjoint(itertools.permutations(case, 2))


def cover(features, exercised=pairs_in, possible=is_possible, seed=0):
    """A few cases that between them exercise every possible pair, chosen greedily."""
    rng, models = random.Random(seed), [each for each in features if each in MODELS]

    def draw():
        case = rng.sample(models, 1) if models else []
        for feature in rng.sample(features, rng.randint(2, len(features))):
            if feature not in case and possible([*case, feature]):
                case.append(feature)
        return tuple(sorted(case, key=features.index))

    drawn = {case: exercised(case) for case in (draw() for _ in range(600))}
    left, cases = {pair for pair in pairs_in(features) if possible(pair)}, []
    while left:
        case = max(drawn, key=lambda case: (len(drawn[case] & left), -len(case)))
        assert drawn[case] & left, f"No case has {left}."
        cases.append(case)
        left -= drawn[case]
    return cases


def as_parameters(cases, in_ci=()):
    """Every case is slow, and CI runs only those that are named."""
    assert set(in_ci) <= set(cases), "The cover has changed. Choose one of its cheap cases for CI."
    left_out = [pytest.mark.slow, pytest.mark.exhaustive]
    return [
        pytest.param(case, marks=pytest.mark.slow if case in in_ci else left_out, id="+".join(case))
        for case in cases
    ]
