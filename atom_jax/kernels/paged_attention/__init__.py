"""Causal attention of a ragged batch over a paged KV cache."""

from atom_jax.kernels.paged_attention.layout import RaggedBatch, pages_shape, write_pages
from atom_jax.kernels.paged_attention.op import (
    AttentionBackend,
    Problem,
    choose_backend,
    paged_attention,
    register_backend,
)

__all__ = [
    "AttentionBackend",
    "Problem",
    "RaggedBatch",
    "choose_backend",
    "paged_attention",
    "pages_shape",
    "register_backend",
    "write_pages",
]
