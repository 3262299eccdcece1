"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and experts chosen by groups."""

import dataclasses
import re
from collections.abc import Collection

import jax
import jax.numpy as jnp
from flax import nnx

from atom_jax.kernels.routing import Chosen, Routes, Scores, top_k
from atom_jax.models.config import ExpertsConfig, ModelConfig
from atom_jax.models.decoder import Decoder, DecoderLayer
from atom_jax.models.families import llama
from atom_jax.models.families.base import (
    Family,
    HFConfig,
    NameOrSource,
    Names,
    whole_tensor,
)
from atom_jax.models.families.experts import expert_names, shared_expert_names, with_experts
from atom_jax.models.layers import LatentAttention, LatentConfig, MoE, param
from atom_jax.models.layers.mlp import ByExpert
from atom_jax.models.ops import Ops
from atom_jax.models.rope import Rope, yarn_growth

_LAYER = re.compile(r"layers\.(\d+)\.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepseekConfig(ModelConfig):
    latent: LatentConfig
    sigmoid_router: bool  # V3's, which has a bias too; V2's takes a softmax
    groups: int  # of experts
    chosen_groups: int  # from which a token's experts come
    routed_scale: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.experts is None:
            return
        size, rest = divmod(self.experts.total, self.groups)
        if (
            rest
            or self.chosen_groups > self.groups
            or self.chosen_groups * size < self.experts.chosen
        ):
            raise ValueError(
                f"{self.experts.chosen} experts cannot come from {self.chosen_groups} of "
                f"{self.groups} equal groups of {self.experts.total}. Check n_group and topk_group."
            )


def _configure(hf: HFConfig, sparse_layers: Collection[int], is_v2: bool = False) -> DeepseekConfig:
    latent = LatentConfig(
        query_rank=hf.q_lora_rank,
        latent_rank=hf.kv_lora_rank,
        plain_dim=hf.qk_nope_head_dim,
        rope_dim=hf.qk_rope_head_dim,
        value_dim=hf.v_head_dim,
        interleaved=is_v2 or bool(hf.rope_interleave),
    )
    rope, scale = hf.rope_parameters, (latent.plain_dim + latent.rope_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_growth(rope, rope["mscale_all_dim"]) ** 2
    fields = llama.fields_of(
        hf,
        scale=scale,
        rope=Rope.from_parameters(rope, latent.rope_dim, hf.max_position_embeddings),
        num_kv_heads=hf.num_attention_heads,
        qkv_bias=hf.attention_bias,
        out_bias=hf.attention_bias,
        mlp_bias=is_v2 and hf.mlp_bias,
    )
    if is_v2 and hf.topk_method not in ("greedy", "group_limited_greedy"):
        raise ValueError(f"topk_method={hf.topk_method!r} is not DeepSeek V2's. Check config.json.")
    is_grouped = not is_v2 or hf.topk_method == "group_limited_greedy"
    dense = DeepseekConfig(
        **fields,
        architecture=Deepseek,
        latent=latent,
        sigmoid_router=not is_v2,
        groups=hf.n_group if is_grouped else 1,
        chosen_groups=hf.topk_group if is_grouped else 1,
        routed_scale=hf.routed_scaling_factor,
    )
    if not sparse_layers:
        return dense
    experts = ExpertsConfig(
        total=hf.n_routed_experts,
        chosen=hf.num_experts_per_tok,
        width=hf.moe_intermediate_size,
        renormalise=not is_v2 and bool(hf.norm_topk_prob),
        shared_width=hf.moe_intermediate_size * hf.n_shared_experts,
    )
    return with_experts(dense, experts, sparse_layers)


def configure_v2(hf: HFConfig) -> DeepseekConfig:
    return _configure(hf, range(hf.first_k_dense_replace, hf.num_hidden_layers), is_v2=True)


def configure_v3(hf: HFConfig) -> DeepseekConfig:
    return _configure(hf, range(hf.first_k_dense_replace, hf.num_hidden_layers))


def configure_glm(hf: HFConfig) -> DeepseekConfig:
    kinds = hf.mlp_layer_types[: hf.num_hidden_layers]
    return _configure(hf, [index for index, kind in enumerate(kinds) if kind == "sparse"])


class GroupedMoE(MoE):
    """A mixture that picks the best groups of experts, and then the best experts in those."""

    def __init__(self, config: DeepseekConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.groups, self.chosen_groups = config.groups, config.chosen_groups
        self.routed_scale = config.routed_scale
        # It balances the load, so it bears on the choice and not on the shares.
        bias = param((None, self.routing.total), float32=True, neutral=0.0, rngs=rngs)
        self.choice_bias = bias if config.sigmoid_router else None

    def by_expert(self) -> ByExpert:
        return None if self.choice_bias is None else self.choice_bias[...]

    def route(self, ops: Ops, scores: Scores, chosen: Chosen | None, by_expert: ByExpert) -> Routes:
        if by_expert is None:
            merits = affinities = jax.nn.softmax(scores)
        else:
            affinities = jax.nn.sigmoid(scores)
            merits = affinities + by_expert
        if chosen is None:
            chosen = top_k(self._in_best_groups(merits), self.routing.chosen)
        shares = jnp.take_along_axis(affinities, chosen, axis=1)
        if self.routing.renormalise:
            shares /= shares.sum(1, keepdims=True) + 1e-20
        return shares * self.routed_scale, chosen

    def _in_best_groups(self, merits: Scores) -> Scores:
        """Minus infinity outside them. V2 judges a group by its best expert, and V3 by two."""
        if self.chosen_groups == self.groups:
            return merits
        by_group = merits.reshape(len(merits), self.groups, -1)
        leaders, _ = jax.lax.top_k(by_group, 1 if self.choice_bias is None else 2)
        _, best = jax.lax.top_k(leaders.sum(-1), self.chosen_groups)
        is_chosen = (best[..., None] == jnp.arange(self.groups)).any(1)
        return jnp.where(is_chosen[..., None], by_group, -jnp.inf).reshape(merits.shape)


def _attention(config: DeepseekConfig, index: int, *, rngs: nnx.Rngs) -> LatentAttention:
    return LatentAttention(config, index, config.latent, rngs=rngs)


class DeepseekLayer(DecoderLayer):
    attention_class = _attention
    experts_class = GroupedMoE


class Deepseek(Decoder):
    layer_class = DeepseekLayer


def names(config: ModelConfig) -> Names:
    assert isinstance(config, DeepseekConfig)
    attention = "layers.{layer}.self_attn."

    own: dict[str, NameOrSource] = {
        "attention.q_down": attention + "q_a_proj",
        "attention.q_norm": attention + "q_a_layernorm",
        "attention.q_up": attention + ("q_b_proj" if config.latent.query_rank else "q_proj"),
        "attention.kv_down": attention + "kv_a_proj_with_mqa",
        "attention.kv_norm": attention + "kv_a_layernorm",
        "attention.kv_up": attention + "kv_b_proj",
        "experts.choice_bias": whole_tensor("layers.{layer}.mlp.gate.e_score_correction_bias"),
    }
    return llama.NAMES | expert_names(config) | shared_expert_names("mlp.shared_experts") | own


def _is_draft_layer(hf: HFConfig, name: str) -> bool:
    """Checkpoints store their layers for multi-token prediction after the model's own."""
    extra = getattr(hf, "num_nextn_predict_layers", None) or 0
    found = _LAYER.match(name)
    return found is not None and 0 <= int(found[1]) - hf.num_hidden_layers < extra


V2_FAMILY = Family(configure_v2, names)
V3_FAMILY = Family(configure_v3, names, passes_over=_is_draft_layer)
GLM_FAMILY = Family(configure_glm, names, passes_over=_is_draft_layer)
