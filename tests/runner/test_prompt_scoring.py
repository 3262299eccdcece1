"""Prompt logprobs, whose slices run across the prompts of a step."""

import jax
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import atom_jax
from atom_jax import SamplingParams
from atom_jax.runner import Runner, RunnerSpec, scoring


@pytest.mark.parametrize("tops", [(0, 1, None, 1), (3, 0, None, 1)])
def test_prompts_that_share_slices_get_their_own_scores(params, llm, tops, monkeypatch):
    launched, score = [], Runner.score
    monkeypatch.setattr(RunnerSpec, "scored_rows", 8)
    monkeypatch.setattr(Runner, "score", lambda *a: (launched.append(len(a[3])), score(*a))[1])
    prompts = tiny.random_prompts(6, 13, 4, 7)
    each = [SamplingParams(max_tokens=1, prompt_logprobs=top) for top in tops]
    outputs = llm.generate(prompts, each, use_tqdm=False)
    assert launched == [8, 8, 7]

    padded = np.array([prompt + [0] * (13 - len(prompt)) for prompt in prompts])
    expected = np.asarray(jax.nn.log_softmax(atom_jax.forward(params, padded)))
    for prompt, top, output, rows in zip(prompts, tops, outputs, expected, strict=True):
        if top is None:
            assert output.prompt_logprobs is None
            continue
        entries = output.prompt_logprobs[1:]
        for token, entry, row in zip(prompt[1:], entries, rows[: len(entries)], strict=True):
            order = np.argsort(-row).tolist()
            assert list(entry) == list(dict.fromkeys([token, *order[:top]]))
            for other, found in entry.items():
                assert found.logprob == pytest.approx(row[other], abs=1e-4)
                assert found.rank == order.index(other) + 1


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9)), min_size=1), st.integers(1, 7))
def test_slices_hold_each_target_once_beside_its_source(gaps_and_lengths, height):
    runs, source = [], 0
    for gap, length in gaps_and_lengths:
        source += gap
        runs.append(scoring.ScoredRun(0, 1, source, tuple(range(source, source + length)), 0))
        source += length
    sources, targets = zip(*scoring.in_slices(runs, height), strict=True)
    wanted = [target for run in runs for target in run.targets]
    assert np.concatenate(sources).tolist() == np.concatenate(targets).tolist() == wanted
    assert all(len(each) == height for each in targets[:-1])
