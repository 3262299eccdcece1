"""Mixtral: Mistral with experts in place of the MLPs."""

from atom_jax.models.config import ExpertsConfig, ModelConfig
from atom_jax.models.families import llama
from atom_jax.models.families.base import Family, HFConfig, Names
from atom_jax.models.families.experts import expert_names, with_experts


def configure(hf: HFConfig) -> ModelConfig:
    dense = llama.configure(hf, [hf.sliding_window] * hf.num_hidden_layers)
    experts = ExpertsConfig(
        total=hf.num_local_experts,
        chosen=hf.num_experts_per_tok,
        width=hf.intermediate_size,
        renormalise=True,
    )
    return with_experts(dense, experts, sparse_layers=range(hf.num_hidden_layers))


def names(config: ModelConfig) -> Names:
    experts = expert_names(config, block="block_sparse_moe.", gate="w1", up="w3", down="w2")
    return llama.NAMES | experts


FAMILY = Family(configure, names)
