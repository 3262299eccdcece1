"""Llama 2 and 3.x, and SmolLM2. Most other families start from its config and tensor names."""

from collections.abc import Callable, Sequence
from typing import Any

from atom_jax.models.config import LayerConfig, ModelConfig
from atom_jax.models.families.base import Family, HFConfig, NameOrSource
from atom_jax.models.rope import Rope, extended_context

QKV = tuple(f"layers.{{layer}}.self_attn.{part}_proj" for part in "qkv")
NAMES: dict[str, NameOrSource] = {
    "embed.tokens": "embed_tokens",
    "attention_norm": "layers.{layer}.input_layernorm",
    "attention.qkv": QKV,
    "attention.q_norm": "layers.{layer}.self_attn.q_norm",
    "attention.k_norm": "layers.{layer}.self_attn.k_norm",
    "attention.out": "layers.{layer}.self_attn.o_proj",
    "mlp_norm": "layers.{layer}.post_attention_layernorm",
    "mlp.up": ("layers.{layer}.mlp.gate_proj", "layers.{layer}.mlp.up_proj"),
    "mlp.down": "layers.{layer}.mlp.down_proj",
    "head.norm": "norm",
    "head": "lm_head",
}


def fields_of(
    hf: HFConfig,
    windows: Sequence[int | None] | None = None,
    *,
    scale: float | None = None,
    **changes: object,
) -> dict[str, Any]:
    """The fields of a `ModelConfig`, from a config with Llama's fields and from `changes`.

    `scale` multiplies the attention scores, in place of `head_dim ** -0.5`.
    """
    head_dim = head_dim_of(hf)
    windows = windows or [None] * hf.num_hidden_layers
    context = hf.max_position_embeddings
    # A field that is changed is not read, so the config need not have it.
    readers: dict[str, Callable[[], object]] = {
        "model_type": lambda: hf.model_type,
        "vocab_size": lambda: hf.vocab_size,
        "hidden_size": lambda: hf.hidden_size,
        "intermediate_size": lambda: hf.intermediate_size,
        "num_heads": lambda: hf.num_attention_heads,
        "num_kv_heads": lambda: hf.num_key_value_heads,
        "context_length": lambda: extended_context(hf.rope_parameters, context),
        "rope": lambda: Rope.from_parameters(hf.rope_parameters, head_dim, context),
        "norm_eps": lambda: hf.rms_norm_eps,
        "activation": lambda: hf.hidden_act,
        "tied_embeddings": lambda: hf.tie_word_embeddings,
    }
    fields = {name: read() for name, read in readers.items() if name not in changes}
    scale = head_dim**-0.5 if scale is None else scale
    layers = tuple(LayerConfig(scale, window) for window in windows)
    return (
        fields
        | {"head_dim": head_dim, "layers": layers, "norm": "rms", "gated_mlp": True}
        | changes
    )


def configure(
    hf: HFConfig, windows: Sequence[int | None] | None = None, **changes: Any
) -> ModelConfig:
    """A `ModelConfig` from a config with Llama's fields.

    `windows` has each layer's sliding window, and `changes` are fields of `ModelConfig`.
    """
    return ModelConfig(**fields_of(hf, windows, **changes))


def head_dim_of(hf: HFConfig) -> int:
    """The width of an attention head, which many configs leave to be worked out."""
    return getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads


def windows_of(hf: HFConfig) -> list[int | None]:
    """Each layer's sliding window, from a config with `layer_types`."""
    return [hf.sliding_window if kind == "sliding_attention" else None for kind in hf.layer_types]


def _configure_llama(hf: HFConfig) -> ModelConfig:
    # The config of a registered model may leave these out.
    bias, mlp_bias = getattr(hf, "attention_bias", False), getattr(hf, "mlp_bias", False)
    return configure(hf, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)


FAMILY = Family(_configure_llama, lambda config: NAMES)
