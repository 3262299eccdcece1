"""Qwen4's hash at its real sizes, against Python's own integers; and its stored constants."""

import functools
import operator

import numpy as np
import pytest
import tiny

import atom_jax
from atom_jax.models.families.qwen4.ngrams import NGramHash


def test_the_hash_in_32_bits_is_that_in_64():
    hashing = NGramHash.of(1, longest=3, heads=8, base=20_000_000, vocab_size=248_320, seed=1234)
    recent = np.random.RandomState(0).randint(0, 248_320, (50, 3))
    recent[0] = 248_319

    def row(tokens, head):
        products = map(operator.mul, tokens[: 2 + head // 8], hashing.multipliers)
        mixed = functools.reduce(operator.xor, products)
        return sum(hashing.sizes[:head]) + mixed % hashing.sizes[head]

    expected = [[row(tokens, head) for head in range(16)] for tokens in recent.tolist()]
    assert hashing.rows_of(recent).tolist() == expected


def test_a_checkpoint_that_was_hashed_otherwise_is_refused(tmp_path):
    name = "model.layers.0.ple.ple_embedding.layer_multipliers"
    tensors = tiny.tensors_of("qwen4-moe") | {name: np.array([1, 3, 5])}
    with pytest.raises(atom_jax.CheckpointError, match=r"layer_multipliers .* not what the config"):
        tiny.load(tiny.write_checkpoint(tmp_path, "qwen4-moe", tensors))
