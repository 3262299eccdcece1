"""Falcon: attention beside the MLP or before it, one KV head or more, and RoPE or ALiBi."""

from atom_jax.models.config import BlockKind, LayerConfig, ModelConfig
from atom_jax.models.families.base import Family, HFConfig, Names
from atom_jax.models.rope import Rope, extended_context


def _slopes(heads: int) -> tuple[float, ...]:
    """A geometric series over a power of two of the heads. The others fall between its terms."""
    even = 1 << heads.bit_length() - 1
    steps = [*range(1, even + 1), *(i + 0.5 for i in range(heads - even))]
    return tuple(2 ** (-8 * step / even) for step in steps)


def configure(hf: HFConfig) -> ModelConfig:
    heads, new = hf.num_attention_heads, hf.new_decoder_architecture
    two_norms = (hf.num_ln_in_parallel_attn or (2 if new else 1)) == 2
    parallel: BlockKind = "parallel" if two_norms else "parallel-one-norm"
    context = hf.max_position_embeddings
    return ModelConfig(
        model_type=hf.model_type,
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        intermediate_size=hf.ffn_hidden_size,
        num_heads=heads,
        num_kv_heads=hf.num_kv_heads if new else 1 if hf.multi_query else heads,
        head_dim=hf.head_dim,
        layers=(LayerConfig(hf.head_dim**-0.5),) * hf.num_hidden_layers,
        context_length=context if hf.alibi else extended_context(hf.rope_parameters, context),
        rope=None if hf.alibi else Rope.from_parameters(hf.rope_parameters, hf.head_dim),
        alibi=_slopes(heads) if hf.alibi else (),
        norm="layer",
        norm_eps=hf.layer_norm_epsilon,
        block=parallel if hf.parallel_attn else "pre-norm",
        activation=hf.activation,
        gated_mlp=False,
        tied_embeddings=hf.tie_word_embeddings,
        qkv_bias=bool(hf.bias),
        out_bias=bool(hf.bias),
        mlp_bias=bool(hf.bias),
    )


def names(config: ModelConfig) -> Names:
    apart = config.block == "parallel"
    return {
        "embed.tokens": "word_embeddings",
        "attention_norm": "h.{layer}.ln_attn" if apart else "h.{layer}.input_layernorm",
        "attention.qkv": "h.{layer}.self_attention.query_key_value",  # fused in our order
        "attention.out": "h.{layer}.self_attention.dense",
        "mlp_norm": "h.{layer}.ln_mlp" if apart else "h.{layer}.post_attention_layernorm",
        "mlp.up": "h.{layer}.mlp.dense_h_to_4h",
        "mlp.down": "h.{layer}.mlp.dense_4h_to_h",
        "head.norm": "ln_f",
        "head": "lm_head",
    }


FAMILY = Family(configure, names, "transformer.")
