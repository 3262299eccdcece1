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
