"""Each pair of the differentiable pass's features gives the plain pass's value and slopes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pairs
import pytest
import subjects
import tiny
from subjects import Subject

import atom_jax

FEATURES = [*pairs.MODELS, "tensor", "data", "context"]
FEATURES += ["quantised", "adapter", "steering", "remat", "embeds", "packed"]
TOKENS, START = np.array(tiny.random_prompts(10, 10, shared=6)), 6


def total(logits):
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), TOKENS[:, 1:, None], -1)
    return logprobs[:, START - 1 :].sum()


def loss(params, adapter, vector, case):
    options = {"adapter": adapter if "adapter" in case else None, "remat": "remat" in case}
    if "steering" in case:
        options["interventions"] = [atom_jax.Intervention("attention", 0, subjects.steer, vector)]
    if "embeds" in case:
        embeds = params.weights["embed"]["tokens"][TOKENS]
        return total(atom_jax.forward(params, inputs_embeds=embeds, **options))
    return atom_jax.score(params, TOKENS[:, :START], TOKENS[:, START:], **options).logprobs.sum()


@jax.jit
@functools.partial(jax.value_and_grad, argnums=(0, 1))
def plain_loss(params, vector):
    steering = atom_jax.Intervention("attention", 0, subjects.steer, vector)
    return total(atom_jax.forward(params, TOKENS, interventions=[steering]))


def as_plain(params, adapter, vector, case):
    """The arguments of `plain_loss` that stand for those of `loss`."""
    params = atom_jax.dequantize(params)
    merged = atom_jax.merge_lora(params, adapter) if "adapter" in case else params
    return merged, vector * ("steering" in case)


def moved(tree, sign):
    """A step along a random direction. Quantised codes stay, and their scales move."""
    rng = np.random.default_rng(0)

    def move(x):
        is_number = x.dtype == np.float32
        return np.asarray(x) * np.float32(1 + sign * rng.normal(size=x.shape)) if is_number else x

    return jax.tree.map(move, tree)


def rise(gradient, high, low):
    """The gradient's product with `high - low`, and the size of the terms of that sum."""
    leaves = zip(*(jax.tree.leaves(jax.device_get(x)) for x in (gradient, high, low)), strict=True)
    terms = np.concatenate([np.ravel(g * (a - b)) for g, a, b in leaves if a.dtype == np.float32])
    return float(terms.sum(dtype=np.float64)), float(np.linalg.norm(terms))


def possible(case):
    """`score` packs its rows only if it has no hooks, of which embeddings are one."""
    return pairs.is_possible(case) and not ("packed" in case and {"steering", "embeds"} & {*case})


CASES = pairs.cover(FEATURES, possible=possible)


@pytest.mark.parametrize("case", pairs.as_parameters(CASES))
def test_a_gradient(case, folder_of):
    subject = Subject(case, folder_of)
    given = [subject.params, jax.device_get(subject.adapter), subject.vector]

    def on_the_mesh(params, *others):
        return atom_jax.shard(params, **subjects.sizes_of(case)), *others

    differentiate = jax.value_and_grad(loss, argnums=(0, 1, 2), allow_int=True)
    value, gradients = jax.jit(differentiate, static_argnums=3)(*on_the_mesh(*given), case)
    expected_value, plain_gradient = plain_loss(*as_plain(*given, case))
    assert float(value) == pytest.approx(float(expected_value), rel=1e-4)

    # Plain weights are at most quadratic in each argument, so a central difference is exact.
    for index, gradient in enumerate(gradients):
        ends = [[*given[:index], moved(given[index], s), *given[index + 1 :]] for s in (1, -1)]
        found, _ = rise(gradient, *(on_the_mesh(*end)[index] for end in ends))
        expected, size = rise(plain_gradient, *(as_plain(*end, case) for end in ends))
        assert found == pytest.approx(expected, abs=2e-3 * size), f"argument {index}"
