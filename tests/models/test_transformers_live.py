"""The stored expectations still are what transformers computes, and its own files load."""

import numpy as np
import pytest
import tiny

import atom_jax

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_a_checkpoint_saved_by_transformers(name, tmp_path):
    from reference import make_expected

    live = make_expected.tiny_logits(name)
    np.testing.assert_allclose(tiny.expected_logits(name), live, atol=1e-3, rtol=0)
    make_expected.tiny_model(name).save_pretrained(tmp_path, max_shard_size="40KB")
    ids, positions = tiny.prompt_of(name)
    ours = atom_jax.forward(tiny.load(tmp_path), np.array([ids]))[0, positions]
    np.testing.assert_allclose(ours, live, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [tiny.SMOLLM, tiny.GPT2])
def test_real_logits(name):
    import torch
    from transformers import AutoModelForCausalLM

    case = tiny.expected("real.json")[name][2]
    ids = [case["prompt_ids"] + case["tokens"]]
    with torch.no_grad():
        live = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(torch.tensor(ids))
    assert live.logits[0, -21:-1].argmax(-1).tolist() == case["tokens"]
    ours = atom_jax.forward(atom_jax.load(name), np.array(ids))
    np.testing.assert_allclose(ours, live.logits, atol=1e-3, rtol=0)


def test_pythia_is_as_close_to_float64_as_transformers_own_float32():
    """Its logits pass 1,000, so no float32 is within 1e-3 of them."""
    import torch
    from transformers import AutoModelForCausalLM

    case = tiny.expected("real.json")[tiny.PYTHIA][2]
    ids = [case["prompt_ids"] + case["tokens"]]

    def logits(dtype, attention):
        options = {"dtype": dtype, "attn_implementation": attention}
        model = AutoModelForCausalLM.from_pretrained(tiny.PYTHIA, **options)
        return model(torch.tensor(ids)).logits.detach().numpy()

    exact = logits(torch.float64, "sdpa")  # eager attention takes its softmax in float32
    assert exact[0, -21:-1].argmax(-1).tolist() == case["tokens"]
    theirs = np.abs(logits(torch.float32, "eager") - exact)
    ours = np.abs(np.asarray(atom_jax.forward(atom_jax.load(tiny.PYTHIA), np.array(ids))) - exact)
    assert theirs.max() > 1e-3
    assert ours.mean() < 2 * theirs.mean()
    # The largest error is a matter of luck: it doubles between transformers' own attentions.
    assert np.quantile(ours, 0.9) < 2 * np.quantile(theirs, 0.9)
    assert ours.max() < 1e-4 * np.abs(exact).max()


@pytest.mark.parametrize(
    ("model_type", "fields"), [("gemma2", {}), ("granite", {"embedding_multiplier": 3.7})]
)
def test_scaled_embeddings_round_in_bfloat16_as_transformers_do(model_type, fields, tmp_path):
    import torch
    import transformers

    from atom_jax.kernels import Kernels
    from atom_jax.models import Context
    from atom_jax.models.ops import Ops

    # The root of this width is no bfloat16.
    settings = tiny.CONFIGS[model_type] | fields | {"hidden_size": 48}
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    ids = np.arange(48)
    theirs = model(torch.tensor(ids[None]), output_hidden_states=True).hidden_states[0][0]
    embed = tiny.load(tmp_path, dtype="bfloat16").module().embed
    ours = embed(ids, Context(Ops(Kernels()), positions=ids, lengths=ids + 1))
    np.testing.assert_array_equal(np.asarray(ours, np.float32), theirs.detach().float())


@pytest.mark.parametrize(
    "name", ["qwen3.5-moe", "gemma4-small", "gemma4-moe", "gpt-oss", "deepseek-v3", "qwen4-moe"]
)
def test_gradients_are_pytorchs_on_a_mesh_that_copies_heads(name, tmp_path):
    import jax
    import torch
    from reference import make_expected

    ids, model = tiny.prompt_of(name)[0], make_expected.tiny_model(name)
    logprobs = model(torch.tensor([ids])).logits[0, 9:-1].log_softmax(-1)
    logprobs[range(len(ids) - 10), ids[10:]].sum().backward()
    gradients = {
        tensor: np.zeros(value.shape, "f4") if value.grad is None else value.grad.numpy()
        for tensor, value in make_expected.published_parameters(model)
    }
    expected = tiny.load(tiny.write_checkpoint(tmp_path / "theirs", name, gradients))

    params = tiny.load(tiny.write_checkpoint(tmp_path / "ours", name), tensor_parallel_size=4)
    ours = jax.grad(lambda p: atom_jax.score(p, [ids[:10]], [ids[10:]]).logprobs.sum())(params)
    found = dict(jax.tree.leaves_with_path(atom_jax.shard(ours, tensor_parallel_size=1).weights))
    for path, theirs in jax.tree.leaves_with_path(expected.weights):
        if path[-1].key != "gain":  # a buffer in PyTorch
            tolerance = 2e-3 * np.abs(theirs).max() + 1e-4
            np.testing.assert_allclose(found[path], theirs, atol=tolerance, err_msg=str(path))
