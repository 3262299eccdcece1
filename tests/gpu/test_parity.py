"""Through `generate`, on the GPU kernels: as close to float32 as transformers' own 16 bits.

Random weights attend to everything alike and hide mistakes, so each model is first trained for
some seconds on Python's standard library.
"""

import argparse
import copy
import inspect
import json
import logging
import pathlib
import typing

import jax
import numpy as np
import pytest

import atom_jax
from atom_jax.models import Decoder, DecoderLayer
from atom_jax.models.layers import Attention

pytestmark = pytest.mark.gpu

DEVICE = "cuda"  # PyTorch's
TEXT = "".join(inspect.getsource(module) for module in (argparse, inspect, logging, typing))
WINDOW = {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
IN_XLA = {"kernel_backends": dict.fromkeys(("attention", "linear", "experts", "rope_cache"), "xla")}
FALCON = {"ffn_hidden_size": 768}
MODELS = {
    "llama-group3-head64": ("bfloat16", "llama", 6, 2, {"head_dim": 64}),
    "qwen2-group7-head128-window": ("bfloat16", "qwen2", 7, 1, {"head_dim": 128, **WINDOW}),
    "qwen3-float16": ("float16", "qwen3", 4, 2, {"head_dim": 128}),
    "mixtral": ("bfloat16", "mixtral", 4, 2, {"num_local_experts": 4}),
    "qwen3-moe": ("bfloat16", "qwen3_moe", 4, 1, EXPERTS),
    "opt-head80": ("float16", "opt", 4, 4, {"hidden_size": 320, "ffn_dim": 768, "dropout": 0.0}),
    "falcon-group71": ("bfloat16", "falcon", 71, 1, {"num_hidden_layers": 1, **FALCON}),
    "falcon-alibi": ("bfloat16", "falcon", 6, 6, {"alibi": True, "multi_query": False, **FALCON}),
    "stablelm-head256": ("bfloat16", "stablelm", 2, 1, {"hidden_size": 512}),
}

# These get one small engine each, whose prompts pass the windows and the original lengths.
BRIEF = {"num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SLIDING = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}
CAPS = {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 10.0}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
GROWING = {"rope_parameters": YARN | {"rope_theta": 1e5, "llama_4_scaling_beta": 0.3}}
LONGROPE = {
    "original_max_position_embeddings": 128,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [1.5] * 48},
}
MULTIPLIERS = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22}
MULTIPLIERS |= {"attention_multiplier": 0.1, "logits_scaling": 0.5}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 256}
DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"]}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 128}
INDEXER = {"indexer_budget": 128, "hc_lowrank": 32}
GEMMA4 = SLIDING | {"vocab_size_per_layer_input": 1024, "hidden_size_per_layer_input": 64}
GPT_OSS = SLIDING | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 256}
LATENTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
FAMILIES = {
    "gemma2-head256-caps": ("bfloat16", "gemma2", 4, 2, SLIDING | CAPS),
    "gemma3-head256": ("bfloat16", "gemma3_text", 4, 1, SLIDING | LINEAR),
    "olmo2-head128": ("bfloat16", "olmo2", 2, 2, {"hidden_size": 256}),
    "olmo3-group5": ("bfloat16", "olmo3", 5, 1, SLIDING | {"rope_scaling": YARN}),
    "gpt-neox-head80": ("float16", "gpt_neox", 4, 4, {"hidden_size": 320}),
    "phi3-head96-longrope": ("bfloat16", "phi3", 4, 4, LONGROPE | {"hidden_size": 384}),
    "smollm3": ("bfloat16", "smollm3", 4, 1, {"no_rope_layer_interval": 2}),
    "granite": ("bfloat16", "granite", 4, 1, MULTIPLIERS),
    "ministral3-head128": ("bfloat16", "ministral3", 4, 1, GROWING),
    "qwen3.5": ("bfloat16", "qwen3_5_text", 4, 1, DELTA_NET),
    "qwen3.5-moe": ("bfloat16", "qwen3_5_moe_text", 4, 1, DELTA_NET | SHARED_EXPERT),
    "qwen4": ("bfloat16", "qwen4_text", 4, 1, DELTA_NET | INDEXER),
    "gemma4-head512": ("bfloat16", "gemma4_text", 4, 1, GEMMA4),
    "gpt-oss": ("bfloat16", "gpt_oss", 8, 1, GPT_OSS),
    "glm-latents": ("bfloat16", "glm4_moe_lite", 5, 5, LATENTS),
    "sinks": ("bfloat16", "mistral", 8, 1, {"sliding_window": 128, "sinks": [1.0, 4.0] * 4}),
}


class SinkLayer(DecoderLayer):
    def __init__(self, config, index, *, rngs):
        super().__init__(config, index, rngs=rngs)
        self.attention = Attention(config, index, rngs=rngs, sinks=True)


class WithSinks(Decoder):
    layer_class = SinkLayer


def with_reference_attention(model):
    """Only eager attention applies a soft cap. A config's own `sinks` get that of gpt-oss."""
    import torch
    import transformers
    from transformers.masking_utils import eager_mask
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    if sinks := getattr(model.config, "sinks", None):
        transformers.AttentionInterface.register("sinks", eager_attention_forward)
        transformers.AttentionMaskInterface.register("sinks", eager_mask)
        model.set_attn_implementation("sinks")
        for layer in model.model.layers:
            layer.self_attn.sinks = torch.tensor(sinks, dtype=model.dtype, device=DEVICE)
    return model.to(DEVICE)


def train(folder: pathlib.Path, model_type, heads, kv_heads, fields, steps=300, length=768):
    import tokenizers
    import torch
    import transformers

    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT], vocab_size=1024, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer)
    tokenizer.save_pretrained(folder)
    data = torch.tensor(bpe.encode(TEXT).ids, device=DEVICE)

    torch.manual_seed(0)
    sizes = {"vocab_size": 1024, "hidden_size": 64 * heads, "intermediate_size": 768}
    sizes |= {"num_hidden_layers": 3, "max_position_embeddings": 2048}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = transformers.AutoConfig.for_model(model_type, **sizes | copy.deepcopy(fields))
    model = with_reference_attention(transformers.AutoModelForCausalLM.from_config(config))
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for _ in range(steps):
        batch = data[torch.randint(len(data) - length, (16, 1)) + torch.arange(length)]
        with torch.autocast(DEVICE, torch.bfloat16):
            model(batch, labels=batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def transformers_logprobs(folder, dtype, sequences, below_the_best=False):
    import torch
    import transformers

    options = {"dtype": getattr(torch, dtype), "use_kernels": False}  # those are on the Hub
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    model, rows = with_reference_attention(model), []
    with torch.no_grad():
        for ids in (torch.tensor([sequence], device=DEVICE) for sequence in sequences):
            logprobs = model(ids).logits[0, :-1].float().log_softmax(-1)
            if below_the_best:
                logprobs = logprobs.max(-1, keepdim=True).values - logprobs
            rows.append(logprobs.gather(1, ids[0, 1:, None])[:, 0].cpu().numpy())
    return rows


def our_logprobs(output):
    """Of the prompt if it was scored, and then of the completion."""
    (completion,) = output.outputs
    entries = (output.prompt_logprobs or [None])[1:] + completion.logprobs
    tokens = (output.prompt_token_ids + completion.token_ids)[-len(entries) :]
    return np.array([entry[token].logprob for entry, token in zip(entries, tokens, strict=True)])


def errors(rows, exact, quantile=1.0):
    gaps = np.concatenate([a - b[-len(a) :] for a, b in zip(rows, exact, strict=True)])
    return np.array([np.abs(gaps).mean(), np.quantile(np.abs(gaps), quantile)])


@pytest.mark.parametrize("name", MODELS)
def test_logprobs(name, tmp_path):
    dtype, *shape = MODELS[name]
    train(tmp_path, *shape)
    params = atom_jax.load(tmp_path, dtype=dtype, use_tqdm=False)
    rng = np.random.default_rng(0)
    texts = [TEXT[at : at + rng.integers(20, 2000)] for at in rng.integers(0, len(TEXT) - 2000, 30)]
    texts += [texts[0] + TEXT[at : at + 90] for at in range(0, 900, 90)]
    fields = {"max_tokens": 48, "seed": 0, "logprobs": 0, "ignore_eos": True}
    sampling = [atom_jax.SamplingParams(prompt_logprobs=0, **fields)] * 20
    sampling += [atom_jax.SamplingParams(**fields)] * 20

    batched = atom_jax.generate(params, texts, sampling, use_tqdm=False)
    assert batched[-1].num_cached_tokens > 0
    alone = atom_jax.generate(params, max(texts, key=len), sampling[0], use_tqdm=False)
    cramped = atom_jax.LLM(
        params, max_num_batched_tokens=100, max_num_seqs=4, num_gpu_blocks_override=70, level=0
    )
    assert cramped.attention_backend == "mosaic+triton"
    chunked = cramped.generate(texts, sampling, use_tqdm=False)

    portable = atom_jax.generate(params, texts, sampling[-1], attention_backend="triton")
    # Unscored prompts fill the largest bucket, and share their prefix in attention.
    unscored = atom_jax.generate(params, texts, sampling[-1], use_tqdm=False)

    # Rounding can change a token's experts, so a mixture's largest error is a matter of luck.
    quantile, found = 0.99 if params.config.experts else 1.0, {}
    settings = {"batched": batched, "alone": alone, "chunked": chunked}
    for setting, outputs in {**settings, "portable": portable, "unscored": unscored}.items():
        sequences = [output.prompt_token_ids + output["token_ids"] for output in outputs]
        exact = transformers_logprobs(tmp_path, "float32", sequences)
        rows = [our_logprobs(output) for output in outputs]
        halved = transformers_logprobs(tmp_path, dtype, sequences)
        theirs = errors([b[-len(a) :] for a, b in zip(rows, halved, strict=True)], exact, quantile)
        found[setting] = errors(rows, exact, quantile).tolist(), theirs.tolist()
    tails = transformers_logprobs(tmp_path, "float32", [ids[-32:] for ids in sequences])
    cut_short = errors(tails, exact)[0]
    # Without logprobs, a small model gets several steps a launch, on the fused decode kernels.
    # They round differently, so their greedy tokens may differ only where two nearly tie.
    plain = {"max_tokens": 48, "temperature": 0, "ignore_eos": True, "use_tqdm": False}
    (multi_step,) = atom_jax.generate(params, max(texts, key=len), **plain)
    greedy = multi_step.prompt_token_ids + multi_step["token_ids"]
    (shortfall,) = transformers_logprobs(tmp_path, "float32", [greedy], below_the_best=True)

    print(json.dumps({name: "ours, then transformers'", **found, "cut short": float(cut_short)}))
    assert shortfall[-48:].mean() < theirs[0]
    assert all(np.less_equal(ours, np.multiply(2, peer)).all() for ours, peer in found.values())
    assert cut_short > 10 * theirs[0]  # so the bound has teeth


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_on_the_fast_kernels(name, tmp_path):
    dtype, model_type, heads, kv_heads, fields = FAMILIES[name]
    train(tmp_path, model_type, heads, kv_heads, BRIEF | fields, steps=200, length=384)
    params = atom_jax.load(tmp_path, dtype=dtype, use_tqdm=False)
    if "sinks" in fields:
        params = atom_jax.with_architecture(params, WithSinks)
        for layer in params.weights["layers"]:
            layer["attention"]["sinks"] = np.array([fields["sinks"]], params.dtype)

    # No sequence passes LongRoPE's original length while it grows, so one pass can score it.
    ids = params.tokenizer.encode(TEXT[:40_000])
    prompts = [ids[:330], ids[1000:1020], ids[2000:2090], ids[3000:3200], ids[:250]]
    sampling = {"max_tokens": 32, "seed": 0, "logprobs": 0, "ignore_eos": True}
    scored = [atom_jax.SamplingParams(prompt_logprobs=0, **sampling)] * 4
    sizes = {"max_num_batched_tokens": 128, "max_num_seqs": 4, "num_gpu_blocks_override": 128}
    with atom_jax.LLM(params, level=0, **sizes) as llm:
        backend = llm.attention_backend
        outputs = llm.generate(prompts[:4], scored, use_tqdm=False)
        outputs += llm.generate(prompts[4:], atom_jax.SamplingParams(**sampling), use_tqdm=False)

    sequences = [output.prompt_token_ids + output["token_ids"] for output in outputs]
    rows = [our_logprobs(output) for output in outputs]
    exact = transformers_logprobs(tmp_path, "float32", sequences)
    halved = transformers_logprobs(tmp_path, dtype, sequences)
    # Over so few tokens, the largest error is a matter of luck.
    ours = errors(rows, exact, quantile=0.99)
    theirs = errors([b[-len(a) :] for a, b in zip(rows, halved, strict=True)], exact, quantile=0.99)
    tails = transformers_logprobs(tmp_path, "float32", [ids[-32:] for ids in sequences])
    cut_short = errors(tails, exact)[0]
    found = {"ours": ours.tolist(), "theirs": theirs.tolist(), "cut short": float(cut_short)}
    print(json.dumps({name: backend, **found}))
    assert np.less_equal(ours, 2 * theirs).all()
    assert cut_short > 4 * theirs[0]  # so the bound has teeth
    assert backend == "mosaic+triton"


@pytest.fixture(scope="module")
def trained_mixture(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("mixture"), *MODELS["qwen3-moe"][1:])
    return folder


def errors_against_float32(params, engines, **options):
    """The mean error of the first engine's tokens, as each engine scores them."""
    texts = [TEXT[at : at + size] for at, size in ((0, 1500), (9000, 300), (20_000, 40))]
    sampling = atom_jax.SamplingParams(
        max_tokens=24, temperature=0, logprobs=0, prompt_logprobs=0, ignore_eos=True
    )
    options |= {"num_gpu_blocks_override": 256, "level": 0}
    with atom_jax.LLM(params, **options, **engines[0]) as llm:
        outputs = llm.generate(texts, sampling) + llm.generate(texts[2], sampling)
    sequences = [output.prompt_token_ids + output["token_ids"] for output in outputs]
    rows = [[our_logprobs(output) for output in outputs]]
    for engine in [*engines[1:], {"dtype": "float32", **IN_XLA}]:
        with atom_jax.LLM(params, **options, **engine) as llm:
            rows.append([our_logprobs(out)[:-24] for out in llm.generate(sequences, sampling)])
    means = [float(errors(each, rows[-1])[0]) for each in rows[:-1]]
    print(json.dumps({"mean errors": means}))
    return means


@pytest.mark.parametrize("scheme", ["int4", "int8", "nf4", "fp8"])
def test_quantised_logprobs(scheme, trained_mixture):
    """The kernels against XLA on the same packed weights. With FP8, they round the inputs too."""
    params = atom_jax.load(trained_mixture, quantization=scheme, use_tqdm=False)
    (error,) = errors_against_float32(params, [{}])
    assert error < (0.08 if scheme == "fp8" else 0.03)


def test_logprobs_with_the_fp8_cache(trained_mixture):
    """Keys that differ in their 16 bits can round to different FP8 numbers, in XLA too."""
    params = atom_jax.load(trained_mixture, use_tqdm=False)
    ours, xla = errors_against_float32(params, [{}, IN_XLA], kv_cache_dtype="fp8")
    assert ours < 1.5 * xla


def test_score_against_the_sampler_and_its_gradient_against_pytorch(tmp_path):
    import torch
    import transformers

    train(tmp_path, *MODELS["llama-group3-head64"][1:])
    texts, gaps = [TEXT[at : at + 300] for at in range(0, 160_000, 10_000)], {}
    fields = {"max_tokens": 128, "seed": 0, "logprobs": 0, "ignore_eos": True, "use_tqdm": False}
    for dtype in ("bfloat16", "float32"):
        params = atom_jax.load(tmp_path, dtype=dtype, use_tqdm=False)
        outputs = atom_jax.generate(params, texts, **fields)
        prompts = [output.prompt_token_ids for output in outputs]
        drawn = [output["token_ids"] for output in outputs]
        scored = np.asarray(atom_jax.score(params, prompts, drawn).logprobs)
        gap = np.abs(scored - [our_logprobs(output) for output in outputs])
        gaps[dtype] = [float(gap.mean()), *np.quantile(gap, [0.99, 1]).tolist()]
    print(json.dumps({"mean, 99th percentile and largest gap": gaps}))
    assert gaps["float32"][2] < 1e-4
    assert gaps["bfloat16"][0] < 0.03

    ours = jax.grad(lambda p: atom_jax.score(p, prompts[:1], drawn[:1]).logprobs.sum())(params)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    logits = model(torch.tensor([prompts[0] + drawn[0]])).logits[0, len(prompts[0]) - 1 : -1]
    logits.log_softmax(-1)[range(128), drawn[0]].sum().backward()
    theirs = model.get_input_embeddings().weight.grad.numpy()  # it has passed through every layer
    error = np.linalg.norm(ours.weights["embed"]["tokens"] - theirs) / np.linalg.norm(theirs)
    assert error < 1e-4
