"""GPT-NeoX and Pythia: attention beside the MLP, layer norm, and RoPE on a part of each head."""

from atom_jax.models.config import ModelConfig
from atom_jax.models.families import llama
from atom_jax.models.families.base import Family, HFConfig, Names, Path, Shape, Source


def configure(hf: HFConfig) -> ModelConfig:
    return llama.configure(
        hf,
        num_kv_heads=hf.num_attention_heads,
        block="parallel" if hf.use_parallel_residual else "pre-norm",
        norm="layer",
        norm_eps=hf.layer_norm_eps,
        gated_mlp=False,
        qkv_bias=hf.attention_bias,
        out_bias=hf.attention_bias,
        mlp_bias=True,
    )


def _head(path: Path, shape: Shape) -> Source:
    """The head under its published name, or under the one that it has in transformers."""
    return Source({"embed_out.weight": shape}, instead=Source({"lm_head.weight": shape}))


NAMES: Names = {
    "embed.tokens": "embed_in",
    "attention_norm": "layers.{layer}.input_layernorm",
    "attention.qkv": "layers.{layer}.attention.query_key_value",  # fused in our order
    "attention.out": "layers.{layer}.attention.dense",
    "mlp_norm": "layers.{layer}.post_attention_layernorm",
    "mlp.up": "layers.{layer}.mlp.dense_h_to_4h",
    "mlp.down": "layers.{layer}.mlp.dense_4h_to_h",
    "head.norm": "final_layer_norm",
    "head": _head,
}

FAMILY = Family(configure, lambda config: NAMES, prefix="gpt_neox.")
