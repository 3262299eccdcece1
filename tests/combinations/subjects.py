"""The walk's models, and the engine options and requests that its features stand for."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import tiny
from pairs import AXES, MODELS, ONLY_REFUSED

import atom_jax
from atom_jax import Intervention, LogitsProcessor, SamplingParams, StructuredOutputsParams

LONGEST, GENERATED, BUDGET, TOP_K, TEMPERATURE = 64, 18, 3, 3, 4.0
OPEN, CLOSE, GO, FLOW = (tiny.ID[piece] for piece in ("ok", "!", "▁go", "▁flow"))
# The grammar takes a digit and a word by turns. With so few tokens, n-grams often guess right.
DIGITS, WORDS = tiny.byte_ids("01"), [GO, FLOW, tiny.ID["▁south"], CLOSE]
GRAMMAR = StructuredOutputsParams(regex="([01]( go| flow| south|!)){40}")
CAPTURE = {"embed": 0, "attention": 0, "residual": -1}
BIAS = np.float32(np.random.default_rng(0).normal(0, 2, tiny.VOCAB))


def steer(x, token, vector):
    return x + vector * jnp.cos(token.position)


def tilt(logits, token):
    return logits + BIAS * jnp.cos(token.position)


def write(folder, name):
    """A tiny model with the tiny Llama's vocabulary and tokenizer; the hybrid has an MTP layer."""
    tensors = tiny.tensors_of(name) | (tiny.mtp_tensors(name) if name == "qwen3.5" else {})
    for key in [key for key in tensors if "embed_tokens" in key or "lm_head" in key]:
        tensors[key] = tiny.seeded_tensor(key, (tiny.VOCAB, tensors[key].shape[1]))
    sizes = {key: tiny.VOCAB for key in tiny.CONFIGS[name] if key.startswith("vocab_size")}
    tiny.write_tokenizer(tiny.write_checkpoint(folder, name, tensors, **sizes))
    return folder


def sizes_of(case):
    return {f"{axis}_parallel_size": 2 for axis in AXES if axis in case}


class Subject:
    """A case's weights and adapter, and the plain weights that should give the same results."""

    def __init__(self, case, folder_of):
        names = MODELS | ONLY_REFUSED
        (model,) = names.keys() & case or ["dense"]
        self.case, self.name, self.folder_of = case, names[model], folder_of
        self.params = self.plain = atom_jax.load(folder_of(self.name), use_tqdm=False)
        if "quantised" in case:
            self.params = atom_jax.quantize(self.params, "int8")
            self.plain = atom_jax.dequantize(self.params)
        self.vector = BIAS[: self.params.config.hidden_size]

    @functools.cached_property
    def adapter(self):
        return tiny.trained(self.plain, seed=1)

    @functools.cached_property
    def merged(self):
        return atom_jax.merge_lora(self.plain, self.adapter)

    def engine_options(self):
        drafts = {"num_speculative_tokens": 2, "enable_adaptive_verification": False}
        proposers = {
            "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 2},
            "draft_model": {"model": str(self.folder_of("llama"))},
            "mtp": {"model": str(self.folder_of(self.name))},
        }
        by_feature = {
            method: {"speculative_config": {"method": method, **drafts, **fields}}
            for method, fields in proposers.items()
        }
        by_feature |= {
            "steps": {"num_scheduler_steps": 3},
            "fp8": {"kv_cache_dtype": "fp8"},
            "processed": {"logprobs_mode": "processed_logprobs"},
        }
        options = sizes_of(self.case)
        for feature in self.case:
            options |= by_feature.get(feature, {})
        return options


class Ask(NamedTuple):
    """One request: its features, and the tokens that its prompt holds or stands for."""

    features: tuple[str, ...]
    tokens: list[int]

    def sampling(self, subject):
        few = {"allowed_token_ids": DIGITS + WORDS}
        by_feature = {
            "capture": {"capture": CAPTURE},
            "steering": {"interventions": [Intervention("attention", 0, steer, subject.vector)]},
            "processor": {"logits_processors": [LogitsProcessor(tilt)]},
            "grammar": {"structured_outputs": GRAMMAR, **few},
            "bad_words": {"bad_words": ["go", "flow flow"], **few},
            "budget": {"thinking_token_budget": BUDGET},
            "frequency": {"frequency_penalty": 0.7, "presence_penalty": 0.4},
            "repetition": {"repetition_penalty": 1.5},
            "logprobs": {"logprobs": 2},
            "prompt_logprobs": {"prompt_logprobs": 0},
            "truncate": {"truncate_prompt_tokens": 2},
            "n": {"n": 2, "temperature": TEMPERATURE, "top_k": TOP_K, "seed": 0},
        }
        fields = {"temperature": 0, "max_tokens": GENERATED, "ignore_eos": True}
        for feature in self.features:
            fields |= by_feature.get(feature, {})
        return SamplingParams(**fields)
