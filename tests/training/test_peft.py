"""Adapters against PEFT: its files, its logits and its gradients."""

import jax
import numpy as np
import pytest
import tiny
from test_packing import groups

import atom_jax

pytestmark = pytest.mark.torch

PATTERNS = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"1\.mlp\.up_proj": 40}}
LATENTS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
CASES = {
    "llama": {"target_modules": "all-linear", "use_rslora": True, **PATTERNS},
    "gpt2": {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True},
    "gpt-neox": {"target_modules": ["query_key_value"], "layers_to_transform": [1]},
    "phi3": {"target_modules": "all-linear"},
    "qwen3.5": {"target_modules": "all-linear"},
    "gemma4-small": {"target_modules": "all-linear"},
    "deepseek-v3": {"target_modules": LATENTS},
}


def peft_logprobs(model, prompts, completions):
    import torch

    rows = []
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        rows.append(logits.log_softmax(-1)[range(len(completion)), completion])
    return torch.cat(rows)


@pytest.mark.parametrize("name", CASES)
def test_an_adapter_of_pefts_gives_its_logprobs_and_gradients_and_goes_back(name, tmp_path):
    import peft
    import torch
    from reference import make_expected

    torch.manual_seed(0)
    config = peft.LoraConfig(r=5, lora_alpha=3, init_lora_weights=False, **CASES[name])
    model = peft.get_peft_model(make_expected.tiny_model(name), config)
    model.save_pretrained(tmp_path / "theirs")
    expected = peft_logprobs(model, *groups())
    expected.sum().backward()

    params = tiny.load(tiny.write_checkpoint(tmp_path / "base", name))
    adapter = atom_jax.load_lora(params, tmp_path / "theirs")

    def total(adapter):
        logprobs, mask = atom_jax.score(params, *groups(), adapter=adapter)
        return logprobs.sum(), logprobs[mask]

    gradient, logprobs = jax.grad(total, has_aux=True)(adapter)
    np.testing.assert_allclose(logprobs, expected.detach(), atol=1e-3)
    for module, factors in gradient.weights.items():
        theirs = model.base_model.model.get_submodule(adapter.prefix + module)
        for factor, layers in (("a", theirs.lora_A), ("b", theirs.lora_B)):
            wanted = layers["default"].weight.grad.numpy()
            np.testing.assert_allclose(factors[factor], wanted, atol=2e-3 * np.abs(wanted).max())

    atom_jax.save_lora(adapter, tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(make_expected.tiny_model(name), tmp_path / "ours")
    np.testing.assert_allclose(
        peft_logprobs(again, *groups()).detach(), expected.detach(), atol=1e-4
    )
    if name in ("llama", "gemma4-small"):
        prompt, request = groups()[0][0], atom_jax.LoRARequest("theirs", 1, tmp_path / "theirs")
        tokens = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            max_new_tokens=8,
            min_new_tokens=8,
            do_sample=False,
        )
        greedy = atom_jax.SamplingParams(temperature=0, max_tokens=8, min_tokens=8)
        (output,) = tiny.engine(params, enable_lora=True).generate(
            [prompt], greedy, lora_request=request
        )
        assert output["token_ids"] == tokens[0, len(prompt) :].tolist()
        merged = atom_jax.score(atom_jax.merge_lora(params, adapter), *groups())
        np.testing.assert_allclose(merged.logprobs[merged.mask], expected.detach(), atol=1e-3)


def test_a_new_adapter_has_the_modules_that_peft_would_give_it(params, tmp_path):
    import peft
    from reference import make_expected

    config = peft.LoraConfig(r=4, target_modules="all-linear")
    peft.get_peft_model(make_expected.tiny_model("llama"), config).save_pretrained(tmp_path)
    theirs, ours = atom_jax.load_lora(params, tmp_path), atom_jax.init_lora(params, 4, alpha=8)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.shape == b.shape
        assert np.abs(a).max() == pytest.approx(np.abs(b).max(), rel=0.1)
