"""What `forward` and `score` take: ids, types, and batches on the caller's own mesh."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny
from jax.sharding import NamedSharding, PartitionSpec

import atom_jax

TOKENS = np.array(tiny.random_prompts(12, 12))


@pytest.mark.parametrize("wrong", [tiny.VOCAB, 9999, -100, 2**32 + 5])
def test_an_id_outside_the_vocabulary_is_refused(params, wrong):
    tokens = TOKENS.copy()
    tokens[1, 7] = wrong
    with pytest.raises(ValueError, match=rf"tokens\[1, 7\] is {wrong}"):
        atom_jax.forward(params, tokens)
    with pytest.raises(ValueError, match=rf"tokens\[1, 7\] is {wrong}"):
        atom_jax.score_packed(params, (tokens, [4, 4], np.ones((2, 4), bool)))
    with pytest.raises(TypeError, match="integer"):
        atom_jax.forward(params, tokens.astype(float))


def test_a_traced_id_outside_the_vocabulary_gives_nan_from_there_on(params):
    tokens = TOKENS.copy()
    tokens[1, 7] = -100
    logits, clean = jax.jit(atom_jax.forward)(params, tokens), atom_jax.forward(params, TOKENS)
    assert np.isnan(logits[1, 7:]).all()
    np.testing.assert_allclose(logits[1, :7], clean[1, :7], atol=1e-5)
    np.testing.assert_allclose(logits[0], clean[0], atol=1e-5)

    mask = np.arange(6) < np.array([[6], [4]])
    logprobs, _ = jax.jit(atom_jax.score_packed)(params, (tokens, np.array([4, 4]), mask))
    assert np.argwhere(np.isnan(logprobs)).tolist() == [[1, 3]]


def test_padding_that_is_not_scored_may_hold_any_id(params):
    packed = atom_jax.pack(params, TOKENS[:, :4], TOKENS[:, 4:])
    padded = packed._replace(tokens=np.where(np.arange(16) < 12, packed.tokens, -100))
    found, expected = (atom_jax.score_packed(params, each) for each in (padded, packed))
    np.testing.assert_array_equal(found.logprobs, expected.logprobs)


def test_float16_runs_on_a_cpu(folder):
    ids, positions = tiny.prompt_of("llama")
    logits = atom_jax.forward(tiny.load(folder, dtype="float16"), np.array([ids]))
    np.testing.assert_allclose(logits[0, positions], tiny.expected_logits("llama"), atol=0.1)


@pytest.mark.parametrize("place", ["one device", "shard", "device_put"])
def test_a_batch_on_the_callers_own_mesh(params, place):
    mesh = jax.make_mesh((2, 2), ("data", "tensor"))
    weights = params
    if place == "shard":
        weights = atom_jax.shard(params, mesh)
    elif place == "device_put":
        weights = jax.device_put(params, NamedSharding(mesh, PartitionSpec()))
    by_row = NamedSharding(mesh, PartitionSpec("data"))
    logits = atom_jax.forward(weights, jax.device_put(TOKENS, by_row))
    np.testing.assert_allclose(logits, atom_jax.forward(params, TOKENS), atol=1e-4)

    def loss(params, packed):
        return atom_jax.score_packed(params, packed).logprobs.sum()

    packed = atom_jax.pack(params, TOKENS[:, :4], TOKENS[:, 4:])
    step = jax.value_and_grad(loss) if place == "one device" else jax.jit(jax.value_and_grad(loss))
    found, _ = step(weights, jax.device_put(packed, by_row))
    assert found == pytest.approx(float(loss(params, packed)), abs=1e-3)


@pytest.mark.parametrize(
    "change", [{"block": "pre_norm"}, {"norm": "gemma"}, {"gated_mlp": "no"}, {"alibi": (0.5,)}]
)
def test_a_config_of_an_unknown_kind_is_refused(params, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        dataclasses.replace(params.config, **change)


@pytest.mark.slow
def test_kv_scales_keep_large_values_from_saturating_an_fp8_cache(params):
    """Values of about 1e4 pass FP8's 448, unless they are divided by their scale."""
    weights = jax.tree.map(np.array, params.weights)
    for layer in weights["layers"]:
        qkv = layer["attention"]["qkv"]["kernel"]
        qkv[:, :-2] /= 4096
        qkv[:, -2:] *= 4096
        layer["attention"]["out"]["kernel"] /= 4096
    ids, _ = tiny.prompt_of("llama")
    exact = atom_jax.score(params, [ids[:1]], [ids[1:]]).logprobs[0]

    def error(scale):
        config = dataclasses.replace(params.config, kv_scales=((scale, scale),) * 2)
        model = dataclasses.replace(params, weights=weights, config=config)
        (out,) = tiny.run(tiny.engine(model, kv_cache_dtype="fp8"), [ids], prompt_logprobs=0)
        return np.abs(np.array(tiny.scores(out)) - exact).mean()

    assert error(4096.0) < 0.2 < 1 < error(1.0)


def test_copies_of_a_kv_head_each_get_the_whole_gradient(params):
    def gradient(params):
        return jax.grad(lambda params: atom_jax.forward(params, TOKENS).var())(params)

    copied = atom_jax.shard(params, {"tensor": 6}, {"kv_heads": "tensor"})
    assert copied.config.kv_copies == 3
    found = gradient(copied)
    expected = atom_jax.shard(gradient(params), {"tensor": 6}, {"kv_heads": "tensor"})
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
