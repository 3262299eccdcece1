"""Each pair that cannot work is refused by name, and docs/combinations.md lists just those."""

import numpy as np
import pairs
import pytest
import subjects
import tiny
from subjects import Ask, Subject

import atom_jax

PROMPT = [5, 6, 7]


def attempt(subject):
    """Use the features together."""
    case, params = subject.case, subject.params
    if "score" in case:
        return atom_jax.score(atom_jax.shard(params, **subjects.sizes_of(case)), [PROMPT], [PROMPT])
    if "merge" in case:
        return atom_jax.merge_lora(params, subject.adapter)
    with tiny.engine(params, **subject.engine_options()) as llm:
        embeds = {"prompt_embeds": np.ones((len(PROMPT), params.config.residual_size))}
        sampling = Ask(case, PROMPT).sampling(subject)
        sampling.max_tokens = 0
        try:
            outputs = llm.generate([PROMPT, embeds], sampling, use_tqdm=False)
        finally:
            assert tiny.is_idle(llm._engine)
        return atom_jax.pack_rollouts(params, outputs)


@pytest.mark.parametrize("pair", pairs.REFUSED_PAIRS, ids="+".join)
def test_a_refusal_names_the_pair_and_the_remedy(pair, folder_of):
    with pytest.raises(ValueError, match=pairs.REFUSED_PAIRS[pair]):
        attempt(Subject(pair, folder_of))


def test_the_page_lists_the_same_pairs():
    lines = (tiny.ROOT / "docs" / "combinations.md").read_text().splitlines()
    rows = [line[2:].split(" | ") for line in lines if line.startswith("| `")]
    assert [f"{one} | {other}" for one, other, _reason, _remedy in rows] == list(pairs.REFUSED)
