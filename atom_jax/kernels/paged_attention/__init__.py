"""Causal attention of a ragged batch over a paged KV cache."""

from atom_jax.kernels.paged_attention.layout import RaggedBatch, pages_shape, write_pages
from atom_jax.kernels.paged_attention.op import ATTENTION, Problem, paged_attention
from atom_jax.kernels.paged_attention.variant import AttentionVariant

__all__ = [
    "ATTENTION",
    "AttentionVariant",
    "Problem",
    "RaggedBatch",
    "paged_attention",
    "pages_shape",
    "write_pages",
]
