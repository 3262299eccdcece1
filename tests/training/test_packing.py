"""Packing and shared prompts change no result, and save what they should, on a mesh too."""

import jax
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from test_scoring import assert_close

import atom_jax
from atom_jax.kernels.flash_attention import xla


def groups(vocab=48):
    """Two groups whose rows are mixed, a prompt by itself, and a row with nothing to score."""
    rng = np.random.default_rng(0)
    first, second, third = (rng.integers(vocab, size=n).tolist() for n in (70, 66, 5))
    prompts = [first, second, third, first, second, first, second]
    return prompts, [rng.integers(vocab, size=n).tolist() for n in (9, 0, 30, 1, 40, 12, 3)]


def total(params, packed, **options):
    logprobs = atom_jax.score_packed(params, packed, **options).logprobs
    return (logprobs * np.cos(np.arange(logprobs.size)).reshape(logprobs.shape)).sum()


def total_by_forward(params, packed):
    """The same, from every row's own logits."""
    tokens, starts, mask = packed
    at = np.minimum(starts[:, None] + np.arange(mask.shape[1]), tokens.shape[1] - 1)
    rows = np.arange(len(at))[:, None]
    logprobs = jax.nn.log_softmax(atom_jax.forward(params, tokens))[rows, at - 1, tokens[rows, at]]
    return (logprobs * mask * np.cos(np.arange(mask.size)).reshape(mask.shape)).sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral-window", "falcon-alibi", "qwen4-moe"])
def test_shared_prompts_in_small_blocks_give_each_rows_own_gradient(
    name, tmp_path, monkeypatch, fresh_traces
):
    params = tiny.load(tiny.write_checkpoint(tmp_path, name))
    packed = atom_jax.pack(params, *groups())
    assert packed.room.tokens == 256 < np.count_nonzero(packed.tokens) - 64
    expected = jax.value_and_grad(total_by_forward)(params, packed)
    monkeypatch.setattr(xla, "block_size", lambda: 32)
    assert_close(jax.jit(jax.value_and_grad(total))(params, packed), expected, 1e-3)


@pytest.mark.slow
def test_longrope_shares_a_prompt_only_among_sequences_of_one_kind(tmp_path):
    params = tiny.load(tiny.write_checkpoint(tmp_path, "phi3-longrope"))
    switch = atom_jax.models.graph.graph_of(params.config).rope_switch
    prompt, completions = [5, 9, 11] * 8, [[7] * 3, [7] * switch]
    together = atom_jax.score(params, [prompt] * 2, completions).logprobs
    for row, completion in zip(together, completions, strict=True):
        logprobs = log_softmax(atom_jax.forward(params, np.array([prompt + completion]))[0], -1)
        np.testing.assert_allclose(row[:3], logprobs[23:26, 7], atol=1e-4)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from([1, 17, 33, 34]), st.integers(0, 255)),
        min_size=5,
        max_size=5,
    )
)
def test_any_mask_over_any_groups(params, rows):
    rng = np.random.default_rng(0)
    prompts, tokens = rng.integers(tiny.VOCAB, size=(3, 48)), rng.integers(tiny.VOCAB, size=(5, 48))
    for row, (prompt, start, _) in zip(tokens, rows, strict=True):
        row[:start] = prompts[prompt, :start]
    starts = np.array([start for _, start, _ in rows])
    mask = np.unpackbits(np.array([[bits] for *_, bits in rows], np.uint8), axis=1).astype(bool)
    found = _under_jit(params, (tokens, starts, mask))

    logits, at = np.asarray(atom_jax.forward(params, tokens)), starts[:, None] + np.arange(8)
    logits = np.take_along_axis(logits, at[..., None] - 1, axis=1)
    targets = np.take_along_axis(tokens, at, axis=1)[..., None]
    expected = np.take_along_axis(log_softmax(logits, -1), targets, -1)[..., 0]
    np.testing.assert_allclose(found.logprobs, expected * mask, atol=1e-4)
    entropies = -(softmax(logits, -1) * log_softmax(logits, -1)).sum(-1)
    np.testing.assert_allclose(found.entropies, entropies * mask, atol=1e-4)


_under_jit = jax.jit(lambda params, packed: atom_jax.score_packed(params, packed, entropies=True))


def operations(params, packed, function=None):
    """What one device computes for a gradient."""
    function = function or jax.grad(lambda p, k: total(p, k, chunk_size=4096))
    return jax.jit(function).lower(params, packed).compile().cost_analysis()["flops"]


def test_a_group_costs_its_prompt_once_unless_both_sizes_are_fixed(params):
    prompts, completions = [[5, 6, 7] * 43] * 8, tiny.random_prompts(*[15] * 8)
    sizes = {"length": 160, "width": 16}
    shared, fixed = (atom_jax.pack(params, prompts, completions, **each) for each in ({}, sizes))
    assert (shared.room.tokens, fixed.room) == (256, None)
    assert operations(params, shared, total) < operations(params, fixed, total) / 2
    with pytest.raises(ValueError, match="room for 248 tokens, but num_tokens is 200"):
        atom_jax.pack(params, prompts, completions, **sizes, num_tokens=200)


def test_a_batch_that_outgrows_its_room_is_never_scored_wrongly(params):
    prompts, completions = [[5, 6, 7] * 11] * 5, tiny.random_prompts(*[8] * 5)
    packed = atom_jax.pack(params, prompts, completions, length=48, width=8, num_tokens=80)
    first_tokens = np.eye(1, 48, dtype=np.int32) * np.arange(5, dtype=np.int32)[:, None]
    edited = jax.tree.map(lambda x: x + first_tokens if x.shape == (5, 48) else x, packed)
    assert edited.room == packed.room
    assert np.isnan(_under_jit(params, edited).logprobs).all()
    expected = _under_jit(params, tuple(edited)).logprobs
    assert_close(atom_jax.score_packed(params, edited).logprobs, expected)


MESHES = {
    "data": {"data_parallel_size": 4},
    "tensor": {"tensor_parallel_size": 2, "data_parallel_size": 2},
    "weight-gathered": {
        "tensor_parallel_size": 2,
        "data_parallel_size": 2,
        "rules": "weight-gathered",
    },
    "context": {"mesh": {"context": 2, "tensor": 2}, "rules": "sequence-parallel"},
    "fsdp": {"mesh": {"fsdp": 4}, "rules": {"embed": "fsdp", "tokens": "fsdp"}},
}


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
def test_four_devices_each_do_a_quarter(params, mesh):
    pairs = tiny.random_prompts(*[20] * 8), tiny.random_prompts(*[12] * 8, seed=1)
    sharded, packed = atom_jax.shard(params, **mesh), atom_jax.pack(params, *pairs)
    own = atom_jax.pack(sharded, *pairs)
    assert operations(sharded, own) < 0.3 * operations(params, packed)
    assert_close(jax.jit(jax.grad(total))(sharded, own), jax.grad(total)(params, packed))


def test_float32_master_weights_compute_in_bfloat16(params):
    packed = atom_jax.pack(params, *groups())
    halved = jax.tree.map(lambda weight: weight.astype("bfloat16"), params)
    ours = total(params, packed, dtype="bfloat16")
    gradient = jax.eval_shape(jax.grad(lambda p: total(p, packed, dtype="bfloat16")), params)
    assert abs(ours - total(halved, packed)) < 1e-5
    assert abs(ours - total(params, packed)) > 1e-3
    assert {leaf.dtype.name for leaf in jax.tree.leaves(gradient)} == {"float32"}


@pytest.mark.slow
def test_forward_mode_agrees(tmp_path):
    params = tiny.load(tiny.write_checkpoint(tmp_path, "qwen3-moe"))
    packed, plain = atom_jax.pack(params, [[3, 4, 5]], [[6, 7]]), {"experts": "xla"}
    _, slope = jax.jvp(lambda p: total(p, packed, kernel_backends=plain), (params,), (params,))
    along = jax.tree.map(np.vdot, jax.grad(total)(params, packed), params)
    assert slope == pytest.approx(sum(jax.tree.leaves(along)), rel=1e-3)
