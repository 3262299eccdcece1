"""Qwen3-MoE: Qwen3 with experts in place of some or all of the MLPs."""

from atom_jax.models.config import ExpertsConfig, ModelConfig
from atom_jax.models.families import llama
from atom_jax.models.families.base import Family, HFConfig, Names
from atom_jax.models.families.experts import expert_names, with_experts


def configure(hf: HFConfig) -> ModelConfig:
    windows, bias = [hf.sliding_window] * hf.num_hidden_layers, hf.attention_bias
    dense = llama.configure(hf, windows, qkv_bias=bias, out_bias=bias, qk_norm=True)
    experts = ExpertsConfig(
        total=hf.num_experts,
        chosen=hf.num_experts_per_tok,
        width=hf.moe_intermediate_size,
        renormalise=hf.norm_topk_prob,
    )
    return with_experts(dense, experts, sparse_layers_of(hf))


def sparse_layers_of(hf: HFConfig) -> set[int]:
    """The layers that have experts, from a config with `decoder_sparse_step`."""
    step = hf.decoder_sparse_step
    every_step = range(step - 1, hf.num_hidden_layers, step) if hf.num_experts else ()
    return set(every_step) - set(hf.mlp_only_layers)


def names(config: ModelConfig) -> Names:
    return llama.NAMES | expert_names(config)


FAMILY = Family(configure, names)
