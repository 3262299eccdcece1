"""A router's choice, against NumPy's sort and SciPy's softmax; and the pairs' tiles."""

import functools

import jax
import numpy as np
import pytest
from scipy.special import softmax

from atom_jax.kernels.experts import tiling, triton_tiling
from atom_jax.kernels.routing import ROUTING

ON_A_GPU = functools.partial(pytest.param, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("backend", "experts", "count", "renormalise"),
    [
        ("xla", 12, 3, True),
        ("triton", 12, 3, True),
        ("triton", 40, 2, False),
        ON_A_GPU("triton", 128, 8, True),
    ],
)
def test_the_best_experts_and_their_shares(backend, experts, count, renormalise):
    scores = np.random.default_rng(0).normal(0, 3, (9, experts)).astype(np.float32)
    scores[1], scores[2], scores[3, 1:] = scores[1].round(), -abs(scores[2]), -np.inf
    scores[-1] = np.nan
    run = functools.partial(ROUTING.named(backend).run, count=count, renormalise=renormalise)
    shares, chosen = jax.jit(run)(scores)

    best = np.argsort(-scores, kind="stable")[:, :count]
    expected = np.take_along_axis(softmax(scores, axis=1), best, axis=1)
    expected /= expected.sum(1, keepdims=True) if renormalise else 1
    np.testing.assert_array_equal(chosen, best)
    np.testing.assert_allclose(shares, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("tokens", "experts"), [(3, 5), (90, 21), ON_A_GPU(256, 128), ON_A_GPU(2048, 300)]
)
def test_the_kernel_tiles_pairs_as_xla_does(tokens, experts):
    chosen = np.random.default_rng(0).integers(-2, experts + 2, (tokens, 4), np.int32)
    ours, expected = (
        jax.jit(module.tile_pairs, static_argnums=(1, 2))(chosen, experts, 16)
        for module in (triton_tiling, tiling)
    )
    np.testing.assert_array_equal(ours.experts, expected.experts)
    used = np.asarray(expected.experts) < experts
    np.testing.assert_array_equal(np.asarray(ours.pairs)[used], np.asarray(expected.pairs)[used])
