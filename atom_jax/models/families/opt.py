"""OPT: learned positions and layer norm. OPT-350M has its norms last, and narrow embeddings."""

from atom_jax.models.config import LayerConfig, ModelConfig
from atom_jax.models.families.base import Family, HFConfig, Names, Path, Shape, Source

_PADDING_POSITIONS = 2  # the table's first rows, which no real token reads
_LAYER = "decoder.layers.{layer}."


def configure(hf: HFConfig) -> ModelConfig:
    head_dim, narrow = hf.hidden_size // hf.num_attention_heads, hf.word_embed_proj_dim
    return ModelConfig(
        model_type=hf.model_type,
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        embedding_size=None if narrow == hf.hidden_size else narrow,
        intermediate_size=hf.ffn_dim,
        num_heads=hf.num_attention_heads,
        num_kv_heads=hf.num_attention_heads,
        head_dim=head_dim,
        layers=(LayerConfig(head_dim**-0.5),) * hf.num_hidden_layers,
        context_length=hf.max_position_embeddings,
        rope=None,
        norm="layer",
        norm_eps=1e-5,  # the config has no field for it
        norm_weights=hf.layer_norm_elementwise_affine,
        block="pre-norm" if hf.do_layer_norm_before else "post-norm",
        final_norm=hf.do_layer_norm_before and not hf._remove_final_layer_norm,
        activation=hf.activation_function,
        gated_mlp=False,
        tied_embeddings=hf.tie_word_embeddings,
        qkv_bias=hf.enable_bias,
        out_bias=hf.enable_bias,
        mlp_bias=hf.enable_bias,
    )


def _positions(path: Path, shape: Shape) -> Source:
    tensors: dict[str, Shape] = {
        "decoder.embed_positions.weight": (_PADDING_POSITIONS + shape[0], shape[1])
    }
    return Source(tensors, lambda table: [table[_PADDING_POSITIONS:]])


NAMES: Names = {
    "embed.tokens": "decoder.embed_tokens",
    "embed.project": "decoder.project_in",
    "embed.positions": _positions,
    "attention_norm": _LAYER + "self_attn_layer_norm",
    "attention.qkv": tuple(f"{_LAYER}self_attn.{part}_proj" for part in "qkv"),
    "attention.out": _LAYER + "self_attn.out_proj",
    "mlp_norm": _LAYER + "final_layer_norm",
    "mlp.up": _LAYER + "fc1",
    "mlp.down": _LAYER + "fc2",
    "head.norm": "decoder.final_layer_norm",
    "head.project": "decoder.project_out",
    "head": "lm_head",
}

FAMILY = Family(configure, lambda config: NAMES)
