"""Qwen4's config and tensor names."""

import math
from typing import Any

import numpy as np

from atom_jax.models.config import ModelConfig
from atom_jax.models.families import qwen3_5
from atom_jax.models.families.base import Family, HFConfig, NameOrSource, Names, Path, Shape, Source
from atom_jax.models.families.qwen4.model import IndexerConfig, Qwen4, Qwen4Config
from atom_jax.models.families.qwen4.ngrams import NGramConfig, NGramHash

_LAYER_TYPES = *qwen3_5.LAYER_TYPES, "indexed_attention"
_NGRAMS, _INDEXER = "layers.{layer}.ple.", "layers.{layer}.self_attn.indexer."
_MIXERS = {
    "attention_mixer": "layers.{layer}.attn_hyper_connection.",
    "mlp_mixer": "layers.{layer}.mlp_hyper_connection.",
    "head.mixer": "hyper_connection_mixer.",
}
_IN_A_MIXER = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "shares": "block_inject_weight",
}


def _ngrams_of(hf: HFConfig, layer: int) -> NGramConfig | None:
    with_tables = getattr(hf, "ple_layer_ids", None) or []  # counted from 1
    if hf.model_type == "qwen4_text" or layer + 1 not in with_tables:
        return None
    hashing = NGramHash.of(
        with_tables.index(layer + 1),
        longest=hf.ngram_size,
        heads=hf.heads_per_ngram,
        base=hf.ngram_vocab_size_base,
        vocab_size=hf.vocab_size,
        seed=hf.seed,
    )
    rows = hashing.rows + -hashing.rows % hf.make_ngram_vocab_size_divisible_by
    return NGramConfig(
        hash=hashing._replace(rows=rows, end_token=int(np.ravel(hf.eos_token_id)[0])),
        embedding_size=hf.ple_embed_dim,
        conv_taps=hf.ple_conv_kernel_size,
        state_heads=math.gcd(hf.linear_num_key_heads, hf.hc_count * hf.hidden_size),
        stored_parts=hf.split_ngram_parts,
    )


def configure(hf: HFConfig, **changes: Any) -> Qwen4Config:
    hybrid = qwen3_5.configure(hf, final_norm=False, **changes)
    if hybrid.rope and hybrid.rope.switch:
        raise ValueError("Qwen4's indexer cannot use LongRoPE. Check config.json.")
    gate: Any = hf.output_gate_type or "silu"
    own: dict[str, Any] = {"architecture": Qwen4, "delta_net": hybrid.delta_net._replace(gate=gate)}
    block_size = hf.indexer_compress_ratio
    return Qwen4Config(
        **vars(hybrid) | own,
        streams=hf.hc_count,
        mixer_rank=hf.hc_lowrank,
        indexer=IndexerConfig(
            hf.indexer_n_heads, hf.indexer_head_dim, block_size, hf.indexer_budget // block_size
        ),
        ngrams=tuple(_ngrams_of(hf, layer) for layer in range(hf.num_hidden_layers)),
    )


def _configure_moe(hf: HFConfig) -> ModelConfig:
    dense = configure(hf, intermediate_size=hf.shared_expert_intermediate_size)
    return qwen3_5.with_shared_experts(dense, hf, range(hf.num_hidden_layers), hf.norm_topk_prob)


def names(config: ModelConfig) -> Names:
    assert isinstance(config, Qwen4Config)

    def table(path: Path, shape: Shape) -> Source:
        """Checkpoints have it in parts, which are as long as they can be but for the last."""
        (rows, width), sizes = shape, config.ngrams[path[1]]
        assert sizes is not None
        stem = _NGRAMS.format(layer=path[1]) + "ple_embedding.ngram_embedding."
        each = -(-rows // sizes.stored_parts)
        parts: dict[str, Shape] = {
            f"{stem}shard_{index}.weight": (min(each, rows - start), width)
            for index, start in enumerate(range(0, rows, each))
        }
        return Source(parts, lambda *tensors: tensors, instead=Source({f"{stem}weight": shape}))

    def conv(path: Path, shape: Shape) -> Source:
        name = _NGRAMS.format(layer=path[1]) + "conv1d.weight"
        return Source({name: (shape[0], 1, shape[1])}, lambda taps: [taps[:, 0]])

    own: dict[str, NameOrSource] = {
        "attention.index_qk": _INDEXER + "index_qk_proj",
        "attention.index_q_norm": _INDEXER + "q_layernorm",
        "attention.index_k_norm": _INDEXER + "k_layernorm",
        "ngrams.table": table,
        "ngrams.key": _NGRAMS + "key_proj",
        "ngrams.value": _NGRAMS + "value_proj",
        "ngrams.key_norm": _NGRAMS + "norm_key",
        "ngrams.query_norm": _NGRAMS + "norm_query",
        "ngrams.conv_norm": _NGRAMS + "norm_conv",
        "ngrams.conv": conv,
    }
    for mixer, stem in _MIXERS.items():
        own |= {f"{mixer}.{ours}": stem + theirs for ours, theirs in _IN_A_MIXER.items()}
    return qwen3_5.names(config) | own


def _hash_constants(config: ModelConfig) -> dict[str, np.ndarray]:
    assert isinstance(config, Qwen4Config)
    constants = {}
    for layer, sizes in enumerate(config.ngrams):
        if sizes is not None:
            stem, hashing = _NGRAMS.format(layer=layer) + "ple_embedding.", sizes.hash
            constants[stem + "layer_multipliers"] = np.array(hashing.multipliers, np.int64)
            constants[stem + "ngram_heads_vocab_sizes"] = np.array(hashing.sizes, np.int64)
            constants[stem + "ngram_heads_offsets"] = hashing.offsets.astype(np.int64)
    return constants


FAMILY = Family(configure, names, layer_types=_LAYER_TYPES)
MOE_FAMILY = Family(_configure_moe, names, layer_types=_LAYER_TYPES, constants=_hash_constants)
