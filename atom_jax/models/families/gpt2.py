"""GPT-2: learned positions, layer norm, and matrices stored transposed."""

import functools

import numpy as np

from atom_jax.models.config import LayerConfig, ModelConfig
from atom_jax.models.families.base import (
    Family,
    HFConfig,
    Names,
    Path,
    Shape,
    Source,
    by_name,
    split_qkv,
)


def configure(hf: HFConfig) -> ModelConfig:
    head_dim = hf.n_embd // hf.n_head
    scale = head_dim**-0.5 if hf.scale_attn_weights else 1.0
    divisors = [i + 1 if hf.scale_attn_by_inverse_layer_idx else 1 for i in range(hf.n_layer)]
    return ModelConfig(
        model_type=hf.model_type,
        vocab_size=hf.vocab_size,
        hidden_size=hf.n_embd,
        intermediate_size=hf.n_inner or 4 * hf.n_embd,
        num_heads=hf.n_head,
        num_kv_heads=hf.n_head,
        head_dim=head_dim,
        layers=tuple(LayerConfig(scale / divisor) for divisor in divisors),
        context_length=hf.n_positions,
        rope=None,
        norm="layer",
        norm_eps=hf.layer_norm_epsilon,
        activation=hf.activation_function,
        gated_mlp=False,
        tied_embeddings=hf.tie_word_embeddings,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )


def names(config: ModelConfig) -> Names:
    def transposed(module: str, path: Path, shape: Shape) -> Source:
        source = by_name(config, "h.{layer}." + module, path, shape)._replace(transposed=True)
        if module == "attn.c_attn":
            return source._replace(pieces=lambda fused: split_qkv(config, *np.split(fused, 3)))
        return source

    return {
        "embed.tokens": "wte",
        "embed.positions": "wpe",
        "attention_norm": "h.{layer}.ln_1",
        "attention.qkv": functools.partial(transposed, "attn.c_attn"),
        "attention.out": functools.partial(transposed, "attn.c_proj"),
        "mlp_norm": "h.{layer}.ln_2",
        "mlp.up": functools.partial(transposed, "mlp.c_fc"),
        "mlp.down": functools.partial(transposed, "mlp.c_proj"),
        "head.norm": "ln_f",
        "head": "lm_head",
    }


FAMILY = Family(configure, names, "transformer.")
