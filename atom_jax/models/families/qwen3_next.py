"""Qwen3-Next: Qwen3.5's mixture, whose Gated DeltaNet is stored as we hold it, by key head."""

from atom_jax.models.config import ModelConfig
from atom_jax.models.families import qwen3_5, qwen3_moe
from atom_jax.models.families.base import Family, HFConfig, Names


def configure(hf: HFConfig) -> ModelConfig:
    sparse_layers = qwen3_moe.sparse_layers_of(hf)
    return qwen3_5.with_shared_experts(qwen3_5.configure(hf), hf, sparse_layers, hf.norm_topk_prob)


def names(config: ModelConfig) -> Names:
    return qwen3_5.names(config) | {
        "attention.qkvz": qwen3_5.DELTA_NET + "in_proj_qkvz",
        "attention.rates": qwen3_5.DELTA_NET + "in_proj_ba",
    }


FAMILY = Family(configure, names, layer_types=qwen3_5.LAYER_TYPES)
