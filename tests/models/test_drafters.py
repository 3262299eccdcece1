"""EAGLE-3 and DFlash against their makers' code. A wrong drafter would only be slow."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import tiny
import tiny_drafters
from tiny_drafters import ANCHORS, PASSES, TOKENS

import atom_jax
from atom_jax import SamplingParams
from atom_jax.models.drafters import dflash, eagle3, target_features
from atom_jax.runner import Runner

NAMES = list(tiny_drafters.cases())


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    tensors, layers = tiny_drafters.target_tensors(), tiny_drafters.LAYERS
    path = tmp_path_factory.mktemp("target")
    return tiny.load(tiny.write_checkpoint(path, "llama", tensors, num_hidden_layers=layers))


@functools.partial(jax.jit, static_argnums=4)
def dense_logits(drafter, target, tokens, anchors, drafts):
    """`[anchors, drafts, vocab]`. EAGLE-3 is given `tokens` in place of its own drafts."""
    features = target_features(target, tokens[None], drafter.config.feature_layers)
    if drafter.config.method == "dflash":
        return dflash.forward(drafter, target, features, tokens[None], anchors[None], drafts)[0]
    chains = eagle3.forward(drafter, target, features, tokens[None], drafts)
    return chains[:, 0, anchors - 1].swapaxes(0, 1)


@pytest.mark.parametrize("name", NAMES)
def test_the_logits_are_those_of_the_makers_code(target, tmp_path, name):
    drafter = atom_jax.load_drafter(tiny_drafters.write(tmp_path, name), target)
    logits = dense_logits(drafter, target, TOKENS, np.array(ANCHORS), PASSES)
    with np.load(tiny_drafters.FOLDER / "logits.npz") as stored:
        np.testing.assert_allclose(logits, stored[name], atol=1e-3)
    if logits.shape[-1] < tiny.VOCAB:
        np.testing.assert_array_equal(drafter.target_ids, tiny_drafters.KEPT_IDS)


@pytest.fixture
def drafted(monkeypatch):
    """For each row of each step with drafts: its request, its position and its drafts."""
    seen, forward = [], Runner.forward

    def watch(runner, weights, plan):
        step = forward(runner, weights, plan)
        if plan.drafts:
            seen.extend(zip(plan.request_ids, plan.starts, step.drafts(), strict=True))
        return step

    monkeypatch.setattr(Runner, "forward", watch)
    return seen


def check_drafts(llm, drafter, target, drafted, **fields):
    """Every draft of the paged proposer is the dense pass's likeliest token."""
    prompts = tiny.random_prompts(5, 41, 14)
    each = [SamplingParams(max_tokens=n, seed=0, ignore_eos=True, **fields) for n in (21, 12, 17)]
    outputs = llm.generate(prompts, each, use_tqdm=False)
    ids = np.arange(tiny.VOCAB) if drafter.target_ids is None else np.asarray(drafter.target_ids)
    whole = [(request, int(at), drafts) for request, at, drafts in drafted if len(drafts) == PASSES]
    assert len(whole) > 10
    for request, position, drafts in whole:
        known = (prompts[request] + outputs[request].outputs[0].token_ids)[: position + 1]
        tokens = np.pad(known + drafts, (0, 64 - len(known) - PASSES))
        logits = dense_logits(drafter, target, tokens, np.array([position]), PASSES)[0]
        assert drafts == ids[np.argmax(logits, -1)].tolist()
    return outputs


ALWAYS = {"num_speculative_tokens": PASSES, "enable_adaptive_verification": False}
IN_ORDER = {"async_scheduling": False, "reorder_offline": False}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3", "dflash", "dflash-speculators-not-causal"])
def test_the_engine_drafts_what_the_dense_pass_predicts(target, tmp_path, drafted, name):
    folder = tiny_drafters.write(tmp_path, name)
    config = {"model": str(folder), **ALWAYS}
    with tiny.engine(target, speculative_config=config, **IN_ORDER) as llm:
        check_drafts(llm, atom_jax.load_drafter(folder, target), target, drafted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3-speculators", "dflash-speculators"])
def test_drafts_stay_right_after_others_were_accepted(target, tmp_path, drafted, name):
    """Only two tokens may be drawn or drafted, so about half of the drafts stand."""
    layers = tiny_drafters.cases()[name]["config"]["transformer_layer_config"]
    layers["sliding_window"] = 100  # a causal layer's is not exact in the engine
    folder = tiny_drafters.write(tmp_path, name, transformer_layer_config=layers)
    drafter = atom_jax.load_drafter(folder, target)
    drafter = dataclasses.replace(drafter, target_ids=70 + np.arange(len(drafter.target_ids)) % 2)
    config = {"model": drafter, **ALWAYS}
    with tiny.engine(target, speculative_config=config, **IN_ORDER) as llm:
        outputs = check_drafts(llm, drafter, target, drafted, allowed_token_ids=[70, 71])
    assert all(0.1 < output.metrics.speculation.acceptance_rate < 0.9 for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_mesh_drafts_the_same(target, tmp_path, drafted, name):
    folder = tiny_drafters.write(tmp_path, name)
    config = {"model": str(folder), **ALWAYS}
    mesh = {"context": 2, "tensor": 2}
    llm = tiny.engine(target, speculative_config=config, mesh=mesh, **IN_ORDER)
    check_drafts(llm, atom_jax.load_drafter(folder, target), target, drafted)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("eagle3", {"target_hidden_size": 64}, "hidden states of size 64"),
        ("eagle3", {"vocab_size": 999}, "vocabulary of 999"),
        ("eagle3", {"num_hidden_layers": 2}, "num_hidden_layers=2 in place of 1"),
        ("eagle3", {"architectures": ["MedusaModel"]}, "Medusa drafter, which is not supported"),
        ("eagle3-speculators", {"eagle_aux_hidden_state_layer_ids": [1, 3, 30]}, "are 0 to 7"),
        ("eagle3-speculators", {"norm_before_fc": False}, "input_norm.weight.* no use for"),
        ("dflash", {"num_target_layers": 36}, "model of 36 layers"),
        ("dflash", {"dflash_config": {"mask_token_id": None}}, "mask_token_id"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(target, tmp_path, name, changes, message):
    with pytest.raises((ValueError, atom_jax.CheckpointError), match=message):
        atom_jax.load_drafter(tiny_drafters.write(tmp_path, name, **changes), target)


def test_a_method_that_is_not_the_checkpoints_is_refused(target, tmp_path):
    folder = str(tiny_drafters.write(tmp_path, "dflash"))
    for method in ("eagle3", "draft_model"):
        with pytest.raises(ValueError, match=r"is for .*'dflash'"):
            tiny.engine(target, method=method, draft_model=folder, num_speculative_tokens=2)
