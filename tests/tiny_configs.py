"""The config.json of a tiny model of each family and variant."""

import numpy as np

VOCAB = 320  # wider than the tokenizer

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 48,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "eos_token_id": 2,
}
_GPT2 = {"model_type": "gpt2", "vocab_size": 48, "n_embd": 48, "n_layer": 2, "n_head": 3}
_GPT2 |= {"n_positions": 128, "bos_token_id": 2, "eos_token_id": 2}
_ORIGINAL = {"original_max_position_embeddings": 256}
_WINDOW = {"sliding_window": 11, "max_window_layers": 1}
_OPT = {"model_type": "opt", "vocab_size": 48, "hidden_size": 48, "ffn_dim": 80}
_OPT |= {"num_hidden_layers": 2, "num_attention_heads": 6, "max_position_embeddings": 128}
_FALCON = {"model_type": "falcon", "vocab_size": 48, "hidden_size": 48, "num_hidden_layers": 2}
_FALCON |= {"num_attention_heads": 6, "ffn_hidden_size": 80}
_STABLELM = _LLAMA | {"model_type": "stablelm", "num_attention_heads": 4}
_QWEN3_MOE = _LLAMA | {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 3}
_QWEN3_MOE |= {"moe_intermediate_size": 16}
# Four devices divide these, each with a copy of one of the two KV heads.
_WIDE = _LLAMA | {"hidden_size": 64, "num_attention_heads": 8, "pad_token_id": 0, "bos_token_id": 1}
_GEMMA = _WIDE | {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 11}
_UNTIED = {"tie_word_embeddings": False}  # tied, a random Gemma only repeats its last token
_CAPS = {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 12.0}
_NEOX = _WIDE | {"model_type": "gpt_neox"}
_DELTA_NET = _WIDE | {"head_dim": 16, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
_DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "num_hidden_layers": 3}
_DELTA_NET |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 24}
# With many heads in the indexer, no two blocks tie at a score of zero.
_QWEN4 = _DELTA_NET | {
    "hc_count": 3,
    "hc_lowrank": 8,
    "indexer_n_heads": 24,
    "indexer_head_dim": 24,
}
_QWEN4 |= {
    "indexer_budget": 16,
    "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
_GEMMA4 = _WIDE | _UNTIED | {"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16}
_GEMMA4 |= {"sliding_window": 11, "hidden_size_per_layer_input": 0}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"]}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LATENT = _WIDE | {"num_key_value_heads": 8, "q_lora_rank": 24, "kv_lora_rank": 40}
_LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
_LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
_LATENT |= {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
_DEEPSEEK_YARN = _ORIGINAL | {"type": "yarn", "factor": 16.0, "mscale": 0.7, "mscale_all_dim": 0.7}
LONGROPE_SWITCH = 80  # between the end of the greedy tests' prompt and that of their completion

CONFIGS = {
    "llama": _LLAMA | {"vocab_size": VOCAB, "max_position_embeddings": 512},
    "llama-biases-tied": _LLAMA
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": None},
    "rope-linear": _LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}, "head_dim": 16},
    "rope-llama3": _LLAMA
    | {
        "head_dim": 32,
        "rope_theta": 5e5,
        "rope_scaling": _ORIGINAL
        | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "rope-yarn": _LLAMA
    | {
        "head_dim": 32,
        "rope_parameters": _ORIGINAL | {"rope_type": "yarn", "factor": 16.0, "rope_theta": 1e6},
    },
    "rope-yarn-tuned": _LLAMA
    | {
        "head_dim": 32,
        "rope_scaling": _ORIGINAL
        | {"type": "yarn", "factor": 16.0, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False}
        | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "mistral-window": _LLAMA | {"model_type": "mistral", "sliding_window": 11},
    "mistral-no-window": _LLAMA | {"model_type": "mistral", "sliding_window": None},
    "qwen2-window-off": _LLAMA | _WINDOW | {"model_type": "qwen2", "use_sliding_window": False},
    "qwen2-some-layers": _LLAMA | _WINDOW | {"model_type": "qwen2", "use_sliding_window": True},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "gpt2": _GPT2,
    "gpt2-variant": _GPT2
    | {"n_inner": 40, "activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True},
    "mixtral": _LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 11},
    "qwen3-moe": _QWEN3_MOE | {"norm_topk_prob": True, "head_dim": 16},
    "qwen3-moe-some-dense": _QWEN3_MOE
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    | {"attention_bias": True, "use_sliding_window": True, "sliding_window": 11},
    "opt": _OPT,
    "opt-post-norm-narrow": _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 24},
    "opt-bare": _OPT
    | {"enable_bias": False, "layer_norm_elementwise_affine": False}
    | {"_remove_final_layer_norm": True, "tie_word_embeddings": False},
    "falcon-one-kv-head": _FALCON,
    "falcon-two-norms": _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-one-norm": _FALCON
    | {"new_decoder_architecture": True, "num_kv_heads": 3, "num_ln_in_parallel_attn": 1}
    | {"tie_word_embeddings": False, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "falcon-alibi": _FALCON
    | {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "stablelm": _STABLELM | {"use_qkv_bias": True, "partial_rotary_factor": 0.5},
    "stablelm-parallel-head-norms": _STABLELM
    | {"hidden_size": 64, "qk_layernorm": True, "use_parallel_residual": True},
    "phi3": _LLAMA | {"model_type": "phi3", "sliding_window": 11, "pad_token_id": 0},
    "phi3-longrope": _WIDE
    | {"model_type": "phi3", "partial_rotary_factor": 0.75, "tie_word_embeddings": True}
    | {"original_max_position_embeddings": LONGROPE_SWITCH}
    | {"rope_scaling": {"type": "su", "short_factor": [1, 1.2, 1.5], "long_factor": [1.5, 4, 9]}},
    "gemma2": _GEMMA | _UNTIED | _CAPS | {"model_type": "gemma2"},
    "gemma2-biases-no-caps": _GEMMA
    | dict.fromkeys(_CAPS)
    | {"model_type": "gemma2", "attention_bias": True, "hidden_activation": "silu"},
    "gemma3": _GEMMA
    | _UNTIED
    | {"model_type": "gemma3_text", "sliding_window_pattern": 2, "rope_local_base_freq": 100.0}
    | {"rope_theta": 5e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma3-caps-nested-rope": _GEMMA
    | _CAPS
    | {"model_type": "gemma3_text", "attention_bias": True}
    | {
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 300.0},
            "sliding_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0},
        },
    },
    "olmo2": _WIDE | {"model_type": "olmo2"},
    "olmo2-biases": _WIDE | {"model_type": "olmo2", "attention_bias": True},
    "olmo3": _WIDE
    | {"model_type": "olmo3", "sliding_window": 11}
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_scaling": _ORIGINAL | {"rope_type": "yarn", "factor": 16.0, "attention_factor": 1.2},
    },
    "gpt-neox": _NEOX | {"rotary_pct": 0.5, "rotary_emb_base": 500},
    "gpt-neox-sequential-tied": _NEOX
    | {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}
    | {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.75}},
    "smollm3": _WIDE | {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "smollm3-window-biases": _WIDE
    | {"model_type": "smollm3", "no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True}
    | {"use_sliding_window": True, "sliding_window": 11},
    "granite": _WIDE
    | {"model_type": "granite", "attention_bias": True, "mlp_bias": True}
    | {"embedding_multiplier": 3, "residual_multiplier": 0.22}
    | {"attention_multiplier": 0.2, "logits_scaling": 1.5},
    "ministral3": _WIDE
    | {"model_type": "ministral3", "head_dim": 16}
    | {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e5, "factor": 128.0}
        | {"mscale": 1.0, "mscale_all_dim": 1.0}
        | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3},
    },
    "qwen3.5": _DELTA_NET | {"model_type": "qwen3_5_text"},
    "qwen3.5-moe": _DELTA_NET
    | _QWEN_EXPERTS
    | {"model_type": "qwen3_5_moe_text", "linear_conv_kernel_dim": 3, "linear_num_value_heads": 4}
    | {
        "attention_bias": True,
        "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5},
    },
    "qwen3-next": _DELTA_NET
    | _QWEN_EXPERTS
    | {"model_type": "qwen3_next", "mlp_only_layers": [0], "norm_topk_prob": False},
    "qwen4": _QWEN4
    | {"model_type": "qwen4_text", "indexer_compress_ratio": 3, "indexer_budget": 12}
    | {"output_gate_type": "sigmoid"},
    "qwen4-moe": _QWEN4
    | _QWEN_EXPERTS
    | {"model_type": "qwen4_moe_text", "ple_layer_ids": [1, 3], "heads_per_ngram": 2}
    | {"ngram_vocab_size_base": 90, "split_ngram_parts": 5, "eos_token_id": [9, 2]},
    "gemma4-small": _GEMMA4
    | {"num_hidden_layers": 4, "layer_types": _GEMMA4["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 48}
    | {"use_double_wide_mlp": True, "final_logit_softcapping": 12.0},
    "gemma4-moe": _GEMMA4
    | _KEYS_AS_VALUES
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 16},
    "gemma4-unified": _GEMMA4
    | _KEYS_AS_VALUES
    | {"model_type": "gemma4_unified_text", "attention_bias": True, "tie_word_embeddings": True}
    | {"use_bidirectional_attention": "vision"},
    "gpt-oss": _WIDE
    | {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 11, "intermediate_size": 128}
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 3.0}
    | {"rope_scaling": _ORIGINAL | {"rope_type": "yarn", "factor": 16.0, "truncate": False}},
    "deepseek-v2": _LATENT
    | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy", "n_shared_experts": 2}
    | {"rope_scaling": _DEEPSEEK_YARN},
    "deepseek-v2-lite": _LATENT
    | {"model_type": "deepseek_v2", "q_lora_rank": None, "topk_method": "greedy"}
    | {"attention_bias": True, "mlp_bias": True},
    "deepseek-v3": _LATENT | {"model_type": "deepseek_v3", "rope_scaling": _DEEPSEEK_YARN},
    "glm4-moe-lite": _LATENT
    | {"model_type": "glm4_moe_lite", "n_group": 1, "topk_group": 1, "rope_interleave": False},
}
# These vary a family only in ways that paging does not touch, or get an engine on a mesh elsewhere.
FORWARD_ONLY = (
    "deepseek-v2",
    "gemma4-moe",
    "qwen3.5-moe",
    "qwen4",
    "deepseek-v2-lite",
    "gemma4-unified",
    "glm4-moe-lite",
    "qwen3-next",
    "gemma2-biases-no-caps",
    "gemma3-caps-nested-rope",
    "gpt-neox-sequential-tied",
    "olmo2-biases",
    "smollm3-window-biases",
)


def prompt_of(name):
    """Token ids, and the positions whose logits are stored. Some are checked far out."""
    length = 1500 if name.startswith("rope") else 600 if "alibi" in name else 100
    ids = np.random.RandomState(0).randint(3, CONFIGS[name]["vocab_size"], length)
    return ids.tolist(), np.linspace(0, length - 2, 12).astype(int)
