"""Gemma 4's config and tensor names."""

import functools
import math
import re

from atom_jax.models.config import ExpertsConfig, ModelConfig
from atom_jax.models.families import gemma2, llama
from atom_jax.models.families.base import (
    Family,
    HFConfig,
    NameOrSource,
    Names,
    Path,
    Shape,
    Source,
    split_qkv,
    tensor_name,
    whole_tensor,
)
from atom_jax.models.families.experts import expert_names, shared_expert_names, with_experts
from atom_jax.models.families.gemma4.model import Gemma4, Gemma4Config, LayerShape
from atom_jax.models.rope import Rope

_LAYER = "layers.{layer}."
_KEY_OR_VALUE = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


def _first_shared(hf: HFConfig) -> int:
    """The first layer that has no cache of its own."""
    return hf.num_hidden_layers - hf.num_kv_shared_layers


def _shape_of(hf: HFConfig, index: int) -> LayerShape:
    kind, own = hf.layer_types[index], hf.per_layer_config[index]
    shape = LayerShape(
        num_kv_heads=own.num_key_value_heads,
        head_dim=own.head_dim,
        rope=Rope.from_parameters(
            hf.rope_parameters[kind], own.head_dim, hf.max_position_embeddings
        ),
        mlp_width=hf.intermediate_size,
        projections="qk" if hf.attention_k_eq_v and kind == "full_attention" else "qkv",
    )
    if index < _first_shared(hf):
        return shape
    owners = [at for at in range(_first_shared(hf)) if hf.layer_types[at] == kind]
    if not owners:
        raise ValueError(
            f"num_kv_shared_layers={hf.num_kv_shared_layers} leaves no {kind} layer with keys and "
            "values of its own. Check config.json."
        )
    width = hf.intermediate_size * (2 if hf.use_double_wide_mlp else 1)
    return shape._replace(mlp_width=width, projections="q", reads_layer=owners[-1])


def configure(hf: HFConfig) -> Gemma4Config:
    shapes = tuple(_shape_of(hf, index) for index in range(hf.num_hidden_layers))
    layer_input_size = getattr(hf, "hidden_size_per_layer_input", 0) or 0
    if layer_input_size and hf.vocab_size_per_layer_input != hf.vocab_size:
        raise ValueError("vocab_size_per_layer_input must equal vocab_size. Check config.json.")
    fields = llama.fields_of(
        hf.per_layer_config[0],
        llama.windows_of(hf),
        scale=1.0,
        num_kv_heads=math.gcd(*(shape.num_kv_heads for shape in shapes)),
        rope=shapes[0].rope,
        context_length=hf.max_position_embeddings,
        activation=hf.hidden_activation,
        qk_norm=True,
        qkv_bias=hf.attention_bias,
        out_bias=hf.attention_bias,
    )
    dense = Gemma4Config(
        **fields,
        architecture=Gemma4,
        attention_soft_cap=None,
        logits_soft_cap=hf.final_logit_softcapping,
        shapes=shapes,
        layer_input_size=layer_input_size if hf.model_type != "gemma4_unified_text" else 0,
    )
    if hf.model_type == "gemma4_unified_text" or not hf.enable_moe_block:
        return dense
    experts = ExpertsConfig(
        total=hf.num_experts,
        chosen=hf.top_k_experts,
        width=hf.moe_intermediate_size,
        renormalise=True,
        shared_width=hf.intermediate_size,
    )
    return with_experts(dense, experts, range(hf.num_hidden_layers))


def _qkv(config: Gemma4Config, path: Path, shape: Shape) -> Source:
    own, parts = config.of_layer(path[1]), config.shapes[path[1]].projections
    heads = {"q": own.num_heads, "k": own.num_kv_heads, "v": own.num_kv_heads}
    inputs = () if path[-1] == "bias" else shape[-1:]
    tensors = {
        tensor_name(f"{_LAYER}self_attn.{part}_proj", path): (heads[part] * own.head_dim, *inputs)
        for part in parts
    }
    return Source(tensors, functools.partial(split_qkv, own))


def names(config: ModelConfig) -> Names:
    assert isinstance(config, Gemma4Config)
    own: dict[str, NameOrSource] = {
        "embed.layer_tokens": "embed_tokens_per_layer",
        "embed.layer_project": "per_layer_model_projection",
        "embed.layer_norm": "per_layer_projection_norm",
        "attention.qkv": functools.partial(_qkv, config),
        "experts.router": _LAYER + "router.proj",
        "experts.router_norm": whole_tensor(_LAYER + "router.scale"),
        "experts.gains": whole_tensor(_LAYER + "router.per_expert_scale"),
        "experts.routed_norm": _LAYER + "pre_feedforward_layernorm_2",
        "experts.post_routed_norm": _LAYER + "post_feedforward_layernorm_2",
        "experts.post_shared_norm": _LAYER + "post_feedforward_layernorm_1",
        "own_input.gate": _LAYER + "per_layer_input_gate",
        "own_input.out": _LAYER + "per_layer_projection",
        "own_input.norm": _LAYER + "post_per_layer_input_norm",
        "gain": whole_tensor(_LAYER + "layer_scalar"),
    }
    experts = expert_names(config, block="", stacked_in="", usually_stacked=True)
    return gemma2.NAMES | experts | shared_expert_names("mlp") | own


def _is_unread_key_or_value(hf: HFConfig, name: str) -> bool:
    """Checkpoints store these for the layers that share a cache too."""
    found = _KEY_OR_VALUE.match(name)
    return found is not None and int(found[1]) >= _first_shared(hf)


FAMILY = Family(configure, names, passes_over=_is_unread_key_or_value)
