"""Qwen3.5's text model: Gated DeltaNet in most layers, and attention with a gate in the others.

The mixtures add a shared expert, which has a gate too.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from atom_jax.cache import Cache
from atom_jax.kernels.paged_attention.layout import Queries
from atom_jax.kernels.rope_cache import Heads
from atom_jax.models.config import ExpertsConfig, ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.decoder import Decoder, DecoderLayer
from atom_jax.models.families import llama
from atom_jax.models.families.base import (
    Family,
    HFConfig,
    NameOrSource,
    Path,
    Pieces,
    Shape,
    Source,
    by_name,
    whole_tensor,
)
from atom_jax.models.families.experts import expert_names, shared_expert_names, with_experts
from atom_jax.models.layers import (
    AnyNorm,
    Attention,
    DeltaNetConfig,
    GatedDeltaNet,
    Hidden,
    Linear,
    MoE,
    normed,
)
from atom_jax.models.layers.attention import project_out

LAYER_TYPES = "full_attention", "linear_attention"
DELTA_NET = "layers.{layer}.linear_attn."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35Config(ModelConfig):
    delta_net: DeltaNetConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delta_net.value_heads % self.delta_net.key_heads:
            raise ValueError(
                "linear_num_value_heads must be a multiple of linear_num_key_heads. "
                "Check config.json."
            )
        if self.activation not in ("silu", "swish"):
            raise ValueError(f"Gated DeltaNet needs hidden_act='silu', not {self.activation!r}.")


def configure(hf: HFConfig, **changes: Any) -> Qwen35Config:
    bias = hf.attention_bias
    fields = llama.fields_of(
        hf, norm_offset=1.0, qk_norm=True, qkv_bias=bias, out_bias=bias, **changes
    )
    fields["layers"] = tuple(
        layer._replace(recurrent=kind == "linear_attention")
        for layer, kind in zip(fields["layers"], hf.layer_types, strict=True)
    )
    delta_net = DeltaNetConfig(
        key_heads=hf.linear_num_key_heads,
        value_heads=hf.linear_num_value_heads,
        key_dim=hf.linear_key_head_dim,
        value_dim=hf.linear_value_head_dim,
        conv_taps=hf.linear_conv_kernel_dim,
    )
    return Qwen35Config(**fields, architecture=Qwen35, delta_net=delta_net)


def with_shared_experts(
    config: Qwen35Config, hf: HFConfig, layers: Collection[int], renormalise: bool
) -> Qwen35Config:
    """The config with Qwen's mixture in those layers."""
    experts = ExpertsConfig(
        total=hf.num_experts,
        chosen=hf.num_experts_per_tok,
        width=hf.moe_intermediate_size,
        renormalise=renormalise,
        shared_width=hf.shared_expert_intermediate_size,
    )
    return with_experts(config, experts, layers)


def _configure_moe(hf: HFConfig) -> Qwen35Config:
    dense = configure(hf, intermediate_size=hf.shared_expert_intermediate_size)
    return with_shared_experts(dense, hf, range(hf.num_hidden_layers), renormalise=True)


class GatedAttention(Attention):
    """Attention whose result is multiplied by a sigmoid. In `qkv`, each query's gate follows it."""

    def __init__(self, config: ModelConfig, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        rows = ("kv_heads", config.num_kv_heads), (None, 2 * config.group + 2)
        embed, head_dim = ("embed", config.hidden_size), ("head_dim", config.head_dim)
        self.qkv = Linear(embed, *rows, head_dim, bias=config.qkv_bias, rngs=rngs)

    def __call__(
        self,
        x: Hidden,
        cache: Cache,
        context: Context,
        *,
        norm: AnyNorm | None = None,
        residual: Hidden | None = None,
    ) -> tuple[Hidden, Cache]:
        with jax.named_scope("attention"):
            heads, gates = self.heads_and_gates(x, context, norm)
            attended, cache = context.attend(heads, cache, self.variant())
            return project_out(self.out, attended * jax.nn.sigmoid(gates), context, residual), cache

    def heads_and_gates(
        self, x: Hidden, context: Context, norm: AnyNorm | None
    ) -> tuple[Heads, Queries]:
        projected = self.project(x, context, norm)
        queries, gates = projected[:, :, 0:-2:2], projected[:, :, 1:-2:2]
        return self.heads(jnp.concatenate([queries, projected[:, :, -2:]], axis=2), context), gates


class GatedSharedMoE(MoE):
    """A mixture whose shared expert is multiplied by a sigmoid of the token."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        embed = "embed", config.hidden_size
        self.shared_gate = Linear(embed, (None, 1), quantizable=False, rngs=rngs)

    def mix(self, x: Hidden, context: Context, norm: AnyNorm) -> Hidden:
        assert self.shared is not None
        x = normed(x, norm, context)
        shared = jax.nn.sigmoid(self.shared_gate(x, context)) * self.shared(x, context)
        return self.routed(x, x, context) + shared


def _attention(config: Qwen35Config, index: int, *, rngs: nnx.Rngs) -> nnx.Module:
    if config.layers[index].recurrent:
        return GatedDeltaNet(config, config.delta_net, rngs=rngs)
    return GatedAttention(config, index, rngs=rngs)


class Qwen35Layer(DecoderLayer):
    attention_class = _attention
    experts_class = GatedSharedMoE


class Qwen35(Decoder):
    layer_class = Qwen35Layer


def _by_key_head(sizes: DeltaNetConfig, *tensors: np.ndarray) -> Pieces:
    """The tensors' rows, side by side under each key head."""
    return [[tensor.reshape(sizes.key_heads, -1, tensor.shape[-1]) for tensor in tensors]]


def _q_k_v(sizes: DeltaNetConfig, fused: np.ndarray) -> list[np.ndarray]:
    keys = sizes.key_heads * sizes.key_dim
    return np.split(fused, [keys, 2 * keys])


def names(config: ModelConfig) -> dict[str, NameOrSource]:
    assert isinstance(config, Qwen35Config)
    sizes, width = config.delta_net, config.hidden_size
    channels, by_key_head = sizes.key_heads * sizes.channels, functools.partial(_by_key_head, sizes)

    def stored(path: Path, **shapes: Shape) -> dict[str, Shape]:
        stem = DELTA_NET.format(layer=path[1])
        return {f"{stem}{module}.weight": shape for module, shape in shapes.items()}

    def qkvz(path: Path, _: Shape) -> Source:
        gates = sizes.value_heads * sizes.value_dim
        tensors = stored(path, in_proj_qkv=(channels, width), in_proj_z=(gates, width))
        return Source(tensors, lambda qkv, z: by_key_head(*_q_k_v(sizes, qkv), z))

    def rates(path: Path, _: Shape) -> Source:
        shape = sizes.value_heads, width
        return Source(stored(path, in_proj_b=shape, in_proj_a=shape), by_key_head)

    def conv(path: Path, _: Shape) -> Source:
        tensors = stored(path, conv1d=(channels, 1, sizes.conv_taps))
        return Source(tensors, lambda taps: by_key_head(*_q_k_v(sizes, taps)))

    def qkv(path: Path, shape: Shape) -> Source:
        with_gates = dataclasses.replace(config, num_heads=2 * config.num_heads)
        return by_name(with_gates, llama.QKV, path, shape)

    def out(path: Path, shape: Shape) -> Source:
        is_recurrent = config.layers[path[1]].recurrent
        module = DELTA_NET + "out_proj" if is_recurrent else "layers.{layer}.self_attn.o_proj"
        return by_name(config, module, path, shape)

    own: dict[str, NameOrSource] = {
        "attention.qkv": qkv,
        "attention.out": out,
        "attention.qkvz": qkvz,
        "attention.rates": rates,
        "attention.conv": conv,
        "attention.log_rate": whole_tensor(DELTA_NET + "A_log"),
        "attention.step_bias": whole_tensor(DELTA_NET + "dt_bias"),
        "attention.norm": DELTA_NET + "norm",
        "experts.shared_gate": "layers.{layer}.mlp.shared_expert_gate",
    }
    return llama.NAMES | expert_names(config) | shared_expert_names("mlp.shared_expert") | own


FAMILY = Family(configure, names, layer_types=LAYER_TYPES)
MOE_FAMILY = Family(_configure_moe, names, layer_types=LAYER_TYPES)
