"""The calls that rebuild a request from its prompt keep the prompt's embeddings."""

import dataclasses

import numpy as np
import tiny

from atom_jax import BeamSearchParams

(PROMPT,) = tiny.random_prompts(9)


def both_forms(params):
    return [PROMPT, {"prompt_embeds": np.asarray(params.weights["embed"]["tokens"])[PROMPT]}]


def test_beam_search(params, llm):
    by_ids, by_embeds = llm.beam_search(both_forms(params), BeamSearchParams(2, 3))
    for expected, found in zip(by_ids.sequences, by_embeds.sequences, strict=True):
        generated = expected.tokens[len(PROMPT) :]
        assert found.tokens == [0] * len(PROMPT) + generated
        assert found.text == params.tokenizer.decode(generated, skip_special_tokens=True)


def test_pooling_takes_no_placeholder_for_padding(params):
    pooling = params.config.pooling._replace(pad_token_id=0)
    config = dataclasses.replace(params.config, pooling=pooling)
    llm = tiny.engine(dataclasses.replace(params, config=config))
    for cut in ({}, {"truncate_prompt_tokens": 4}):
        by_ids, by_embeds = llm.embed(both_forms(params), tokenization_kwargs=cut, use_tqdm=False)
        np.testing.assert_allclose(by_embeds.outputs.data, by_ids.outputs.data, atol=1e-5)
