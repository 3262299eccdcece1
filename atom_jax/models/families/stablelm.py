"""StableLM: Llama with layer norm, and RoPE on a part of each head."""

import numpy as np

from atom_jax.models.config import ModelConfig
from atom_jax.models.families import llama
from atom_jax.models.families.base import Family, HFConfig, Names, Path, Pieces, Shape, Source


def configure(hf: HFConfig) -> ModelConfig:
    return llama.configure(
        hf,
        norm="layer",
        norm_eps=hf.layer_norm_eps,
        qkv_bias=hf.use_qkv_bias,
        head_norms=hf.qk_layernorm,
        block="parallel-one-norm" if hf.use_parallel_residual else "pre-norm",
    )


def names(config: ModelConfig) -> Names:
    group = config.group

    def pieces(*scales: np.ndarray) -> Pieces:
        views = [scale[None, None] for scale in scales]
        return [views[start : start + group + 1] for start in range(0, len(views), group + 1)]

    def head_norms(path: Path, shape: Shape) -> Source:
        modules = []
        for head in range(config.num_kv_heads):
            modules += [f"q_layernorm.norms.{head * group + i}" for i in range(group)]
            modules.append(f"k_layernorm.norms.{head}")
        tensors = {f"layers.{path[1]}.self_attn.{module}.weight": shape[2:] for module in modules}
        return Source(tensors, pieces)

    return llama.NAMES | {"attention.head_norms": head_norms}


FAMILY = Family(configure, names)
