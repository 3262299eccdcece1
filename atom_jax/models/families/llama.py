"""Llama 2 and 3.x, SmolLM2 and Mistral. Several other families start from these."""

from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from atom_jax.models.config import LayerConfig, ModelConfig
from atom_jax.models.families.base import Family
from atom_jax.models.rope import Rope, extended_context

NAMES: dict[str, Any] = {
    "embed.tokens": "embed_tokens",
    "attention_norm": "layers.{layer}.input_layernorm",
    "attention.qkv": tuple(f"layers.{{layer}}.self_attn.{part}_proj" for part in "qkv"),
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
    hf: Any, windows: Sequence[int | None] | None = None, **changes: Any
) -> dict[str, Any]:
    """The fields of a `ModelConfig`, from a config with Llama's fields and from `changes`."""
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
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
    layers = tuple(LayerConfig(head_dim**-0.5, window) for window in windows)
    return (
        fields
        | {"head_dim": head_dim, "layers": layers, "norm": "rms", "gated_mlp": True}
        | changes
    )


def configure(hf: Any, windows: Sequence[int | None] | None = None, **changes: Any) -> ModelConfig:
    """A `ModelConfig` from a config with Llama's fields.

    `windows` has each layer's sliding window, and `changes` are fields of `ModelConfig`.
    """
    return ModelConfig(**fields_of(hf, windows, **changes))


def _llama(hf: Any, architecture: type[nnx.Module] | None = None) -> ModelConfig:
    bias, mlp_bias = getattr(hf, "attention_bias", False), getattr(hf, "mlp_bias", False)
    return configure(hf, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias, architecture=architecture)


def family_with(architecture: type[nnx.Module]) -> Family:
    """Llama's config and tensor names, for another model."""
    return LLAMA._replace(configure=lambda hf: _llama(hf, architecture))


def _mistral(hf: Any) -> ModelConfig:
    # Ministral checkpoints call themselves "mistral", and list which layers slide.
    kinds = getattr(hf, "layer_types", None) or ["sliding_attention"] * hf.num_hidden_layers
    return configure(hf, windows_of(kinds, hf.sliding_window))


def windows_of(layer_types: Sequence[str], window: int | None) -> list[int | None]:
    return [window if kind == "sliding_attention" else None for kind in layer_types]


LLAMA = Family(_llama, lambda config: NAMES)
MISTRAL = LLAMA._replace(configure=_mistral)
