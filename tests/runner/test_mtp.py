"""Qwen3.5's MTP layer as a drafter. transformers has its parts, but does not put them together."""

import ml_dtypes
import numpy as np
import pytest
import tiny
from tiny import mtp_tensors

import atom_jax
from atom_jax.models.drafters import eagle3, target_features

MTP = {"method": "mtp", "num_speculative_tokens": 3, "enable_adaptive_verification": False}
PROMPT = tiny.prompt_of("qwen3.5")[0][:70]


def write(folder, name, **changes):
    return tiny.write_checkpoint(folder, name, tiny.tensors_of(name) | mtp_tensors(name), **changes)


def dense_logits(drafter, params, ids, passes):
    features = target_features(params, np.array([ids]), drafter.config.feature_layers)
    return np.asarray(eagle3.forward(drafter, params, features, np.array([ids]), passes))[:, 0]


@pytest.mark.torch
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
def test_its_logits_are_those_of_transformers_layers_wired_as_in_vllm(name, tmp_path):
    import copy

    import torch
    from reference import make_expected

    model, stored = make_expected.tiny_model(name), mtp_tensors(name)
    # The same class with its layers after the first left out: that layer, and the norm after it.
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.layer_types, config.mlp_only_layers = 1, ["full_attention"], []
    layer = type(model.model)(config).eval()
    own = {n.removeprefix("mtp."): torch.from_numpy(t) for n, t in stored.items()}
    assert layer.load_state_dict(own, strict=False).missing_keys == ["embed_tokens.weight"]

    def normed(x, part):
        return torch.rms_norm(x, [64], 1 + own[f"pre_fc_norm_{part}.weight"], config.rms_norm_eps)

    with torch.no_grad():
        ids = torch.tensor([PROMPT])
        hidden = normed(model.model(ids[:, :-1]).last_hidden_state, "hidden")
        embedded = normed(model.model.embed_tokens(ids[:, 1:]), "embedding")
        joined = torch.cat([embedded, hidden], -1) @ own["fc.weight"].T
        expected = model.lm_head(layer(inputs_embeds=joined).last_hidden_state)[0]

    params = tiny.load(write(tmp_path, name))
    drafter = atom_jax.load_drafter(tmp_path, params, method="mtp")
    np.testing.assert_allclose(
        dense_logits(drafter, params, PROMPT, 1)[0, :-1], expected, atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh"), [("qwen3.5", {}), ("qwen3.5-moe", {"tensor_parallel_size": 4})]
)
def test_the_engine_drafts_what_the_dense_pass_does(name, mesh, tmp_path, monkeypatch):
    from atom_jax.runner import Runner

    drafts, forward = [], Runner.forward

    def watch(runner, weights, plan):
        step = forward(runner, weights, plan)
        if plan.drafts:
            drafts.append(step.drafts()[0])
        return step

    monkeypatch.setattr(Runner, "forward", watch)
    options = {"skip_tokenizer_init": True, "async_scheduling": False, **mesh}
    llm = tiny.engine(write(tmp_path, name), speculative_config=MTP, **options)
    (output,) = tiny.run(llm, [PROMPT], max_tokens=20)
    assert output["token_ids"] == tiny.expected()["greedy"][name]

    params = tiny.load(tmp_path)
    drafter = atom_jax.load_drafter(tmp_path, params, method="mtp")
    ids = PROMPT + output["token_ids"]
    # The first step's chain, each pass of which has read the draft before it.
    chain = dense_logits(drafter, params, ids[:71] + drafts[0], 3)[:, 69].argmax(-1)
    assert drafts[0] == chain.tolist()
    # And the first draft of every later step, which follows the tokens that were kept.
    firsts, position = dense_logits(drafter, params, ids, 1)[0].argmax(-1), 71
    for row in drafts:
        assert row[0] == firsts[position - 2]
        kept = [draft == token for draft, token in zip(row, ids[position:], strict=False)]
        position += [*kept, False].index(False) + 1
    assert len(drafts) > 10


def test_its_tensors_may_be_quantised(tmp_path):
    stored, name = tiny.tensors_of("qwen3.5") | mtp_tensors("qwen3.5"), "mtp.layers.0.mlp.down_proj"
    codes = stored[f"{name}.weight"] = stored[f"{name}.weight"].astype(ml_dtypes.float8_e4m3fn)
    stored[f"{name}.weight_scale_inv"] = np.full((1, 1), 2, "f4")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    params = tiny.load(
        tiny.write_checkpoint(tmp_path, "qwen3.5", stored, quantization_config=settings)
    )
    weights = atom_jax.load_drafter(tmp_path, params, method="mtp").weights
    found = weights["layers"][0]["block"]["mlp"]["down"]["kernel"]
    np.testing.assert_array_equal(found, 2 * codes.astype("f4"))


def test_what_has_no_mtp_layer_is_refused(params, tmp_path):
    with pytest.raises(ValueError, match=r"for Qwen3\.5.*llama"):
        atom_jax.load_drafter(tmp_path, params, method="mtp")
    hybrid = tiny.load(tiny.write_checkpoint(tmp_path, "qwen3.5"))
    with pytest.raises(ValueError, match="Name the checkpoint"):
        tiny.engine(hybrid, speculative_config=MTP)
    with pytest.raises(atom_jax.CheckpointError, match=r"no mtp\.\* tensors"):
        tiny.engine(hybrid, speculative_config=MTP | {"model": str(tmp_path)})
