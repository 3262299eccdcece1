"""Every family against transformers' stored float32 results."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from scipy.special import log_softmax
from tiny_configs import FORWARD_ONLY, LONGROPE_SWITCH

import atom_jax
from atom_jax.models import families, paths

# One config of each of these families, in sizes that four devices divide.
ON_A_MESH = "gemma2", "gemma3", "gpt-neox", "granite", "ministral3", "olmo2", "olmo3"
ON_A_MESH += "phi3-longrope", "smollm3"


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_family_matches_transformers(name, tmp_path):
    params = tiny.load(tiny.write_checkpoint(tmp_path, name))
    ids, positions = tiny.prompt_of(name)
    expected, vocab = tiny.expected_logits(name), params.config.vocab_size
    logits = atom_jax.forward(params, np.array([ids]))[0, positions]
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
    if name in FORWARD_ONLY:
        return

    options = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 100}
    llm = tiny.engine(params, max_logprobs=vocab, **options)
    (scored,) = tiny.run(llm, [ids], max_tokens=0, prompt_logprobs=vocab)
    paged = [[scored.prompt_logprobs[at + 1][t].logprob for t in range(vocab)] for at in positions]
    np.testing.assert_allclose(paged, log_softmax(expected, axis=-1), atol=1e-3, rtol=0)

    if any(layer.recurrent for layer in params.config.layers):
        tiny.run(llm, [[*ids[:66], 0]], max_tokens=1)  # a state is kept only where a prompt parts
    (continued,) = tiny.run(llm, [ids[:70]], max_tokens=20)
    # Under LongRoPE, the longer prompt's keys were turned by other angles.
    assert continued.num_cached_tokens == (0 if "longrope" in name else 64)
    assert continued["token_ids"] == tiny.expected()["greedy"][name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_A_MESH)
def test_greedy_tokens_under_preemption_on_a_mesh(name, tmp_path, plans):
    params = tiny.load(tiny.write_checkpoint(tmp_path, name), tensor_parallel_size=4)
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "enable_prefix_caching": False}
    # Room for both prompts, and not for both completions. A windowed layer needs less.
    pages = 24 if any(layer.window for layer in params.config.layers) else 38
    llm = tiny.engine(params, block_size=4, num_gpu_blocks_override=pages, **options)
    outputs = tiny.run(llm, [tiny.prompt_of(name)[0][:70]] * 2, max_tokens=20)
    assert tiny.ids(outputs) == [tiny.expected()["greedy"][name]] * 2
    assert any(plan.preempted for plan in plans)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_A_MESH)
def test_a_quantised_family_is_saved_from_a_mesh_and_loaded(name, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "in", name)
    params = tiny.load(folder, quantization="int8", tensor_parallel_size=4)
    assert {path[-2] for path in paths.forms_of(params.weights)} == {"qkv", "out", "up", "down"}
    atom_jax.save(params, tmp_path / "out")
    ids, positions = tiny.prompt_of(name)
    logits = atom_jax.forward(tiny.load(tmp_path / "out"), np.array([ids]))[0, positions]
    expected = tiny.expected_logits(name)
    assert 0 < np.abs(logits - expected).mean() < 0.05 * expected.std()


def test_olmos_norm_across_heads_is_right_when_a_mesh_copies_them(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "olmo2")
    loaded = tiny.load(folder, tensor_parallel_size=4)
    assert loaded.config.kv_copies == 2
    ids, positions = tiny.prompt_of("olmo2")
    for params in (loaded, atom_jax.shard(tiny.load(folder), tensor_parallel_size=4)):
        logits = atom_jax.forward(params, np.array([ids]))[0, positions]
        np.testing.assert_allclose(logits, tiny.expected_logits("olmo2"), atol=1e-3, rtol=0)


def test_longrope_turns_a_short_sequence_by_its_short_factors(tmp_path):
    name = "phi3-longrope"
    params = tiny.load(tiny.write_checkpoint(tmp_path, name))
    tokens = (tiny.prompt_of(name)[0][:70] + tiny.expected()["greedy"][name])[: LONGROPE_SWITCH + 1]
    logits = atom_jax.forward(params, np.array([tokens[:-1]]))[0]
    assert logits[69:].argmax(-1).tolist() == tokens[70:]


def test_the_released_docs_family_replaces_the_built_in_phi3(tmp_path, monkeypatch):
    from atom_jax.models.families import Family, by_name, llama, split_qkv

    def configure(hf):
        return llama.configure(hf, windows=[hf.sliding_window] * hf.num_hidden_layers)

    def names(config):
        def pieces(fused):
            ends = np.cumsum([config.num_heads, config.num_kv_heads]) * config.head_dim
            return split_qkv(config, *np.split(fused, ends))

        def qkv(path, shape):
            source = by_name(config, "layers.{layer}.self_attn.qkv_proj", path, shape)
            return source._replace(pieces=pieces)

        return llama.NAMES | {"attention.qkv": qkv, "mlp.up": "layers.{layer}.mlp.gate_up_proj"}

    monkeypatch.setitem(families.FAMILIES, "phi3", families.FAMILIES["phi3"])  # to be put back
    atom_jax.register_model("phi3", Family(configure, names))
    # Only a registered family may stand for custom code.
    tiny.write_checkpoint(tmp_path, "phi3", auto_map={"AutoModel": "mine.Model"})
    ids, positions = tiny.prompt_of("phi3")
    logits = atom_jax.forward(tiny.load(tmp_path), np.array([ids]))[0, positions]
    np.testing.assert_allclose(logits, tiny.expected_logits("phi3"), atol=1e-3, rtol=0)


def test_params_is_a_pytree_of_weights_alone(params, folder, tmp_path):
    again = atom_jax.load(folder, use_tqdm=False)
    assert again.tokenizer is not params.tokenizer
    difference = jax.tree.map(jnp.subtract, params, again)
    assert difference.tokenizer is params.tokenizer
    assert not any(leaf.any() for leaf in jax.tree.leaves(difference))

    # transformers counts a tied matrix once, and no RoPE table.
    tied = tiny.load(tiny.write_checkpoint(tmp_path, "qwen3"))
    stored = sum(tensor.size for tensor in tiny.tensors_of("qwen3").values())
    assert sum(leaf.size for leaf in jax.tree.leaves(tied)) == stored
    assert f"{stored:,} float32" in repr(tied)
    with pytest.raises(dataclasses.FrozenInstanceError):
        tied.config.vocab_size = 1


def test_grad_optax_and_orbax_work_on_params(params, tmp_path):
    import optax
    import orbax.checkpoint as ocp

    tokens = np.array(tiny.random_prompts(12, 12))

    def loss(params):
        logits = atom_jax.forward(params, tokens)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    before, gradient = jax.jit(jax.value_and_grad(loss))(params)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradient))
    optimiser = optax.sgd(0.01)
    trained = optax.apply_updates(params, optimiser.update(gradient, optimiser.init(params))[0])
    assert loss(trained) < before

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", trained)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", params)
    assert loss(restored) == loss(trained)


def test_every_axis_of_every_weight_is_named(params):
    ranks = jax.tree.map(lambda x, axes: x.ndim == len(axes), params.weights, params.logical_axes())
    assert all(jax.tree.leaves(ranks))
    attention = params.logical_axes()["layers"][0]["attention"]
    assert attention["qkv"]["kernel"] == ("kv_heads", None, "head_dim", "embed")
    assert attention["out"]["kernel"] == ("embed", "heads")


def test_bfloat16_stays_close_to_float32(folder):
    ids, positions = tiny.prompt_of("llama")
    (scored,) = tiny.run(tiny.engine(folder, dtype="bfloat16"), [ids], prompt_logprobs=0)
    targets = np.take(ids, positions + 1)
    found = [scored.prompt_logprobs[at + 1][ids[at + 1]].logprob for at in positions]
    exact = log_softmax(tiny.expected_logits("llama"), axis=-1)[range(len(targets)), targets]
    assert 1e-4 < np.abs(found - exact).mean() < 0.1
