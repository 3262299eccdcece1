"""`score` against transformers, the sampler and PyTorch's gradients."""

import copy
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from scipy.special import log_softmax
from tokenizers.processors import TemplateProcessing

import atom_jax

PROMPTS = tiny.random_prompts(1, 9, 20)
COMPLETIONS = tiny.random_prompts(7, 0, 11, seed=1)


def total(params, **options):
    return atom_jax.score(params, PROMPTS, COMPLETIONS, **options).logprobs.sum()


def assert_close(ours, theirs, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * max(np.abs(b).max(), 1), rtol=0)


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_logprobs_match_transformers(params, temperature):
    ids, positions = tiny.prompt_of("llama")
    scores = atom_jax.score(params, [ids[:1]], [ids[1:]], temperature=temperature, chunk_size=32)
    expected = log_softmax(tiny.expected_logits("llama") / temperature, axis=-1)
    expected = expected[range(len(positions)), np.take(ids, positions + 1)]
    np.testing.assert_allclose(scores.logprobs[0, positions], expected, atol=1e-3, rtol=0)


def test_the_sampler_agrees(params, llm):
    each = [atom_jax.SamplingParams(max_tokens=n, logprobs=0, seed=n) for n in (40, 3, 17)]
    samples = [out.outputs[0] for out in llm.generate(PROMPTS, each, use_tqdm=False)]
    logprobs, mask = atom_jax.score(params, PROMPTS, [sample.token_ids for sample in samples])
    assert isinstance(logprobs, jax.Array)
    assert mask.sum(1).tolist() == [len(sample.token_ids) for sample in samples]
    assert not logprobs[~mask].any()
    drawn = [e[t].logprob for s in samples for e, t in zip(s.logprobs, s.token_ids, strict=True)]
    np.testing.assert_allclose(logprobs[mask], drawn, atol=1e-4, rtol=0)


def test_a_text_is_tokenised_as_it_would_be_after_its_prompt(params):
    tokens, starts, mask = atom_jax.pack(params, ["Rivers", "go"], [" flow south", "ok"])
    pieces = [["<s>", "▁Rivers", "▁flow", "▁south"], ["<s>", "▁go", "ok", "<unk>"]]
    assert tokens[:, :4].tolist() == [[tiny.ID[piece] for piece in row] for row in pieces]
    assert (starts.tolist(), mask.tolist()) == ([2, 2], [[True, True], [True, False]])
    assert atom_jax.score(params, "go", "ok").logprobs.shape == (1, 1)
    assert atom_jax.score(params, "go", "").logprobs.shape == (1, 0)


def test_a_tokenizer_that_appends_eos_adds_nothing_to_a_completion(params):
    tokenizer = copy.deepcopy(params.tokenizer)
    ends = [("<s>", 1), ("</s>", 2)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", None, ends)
    tokens, (start,), mask = atom_jax.pack(replace(params, tokenizer=tokenizer), "go", "ok")
    assert tokens[0, :start].tolist() == tokenizer.encode("go")
    assert tokens[0, start : start + mask.sum()].tolist() == [tiny.ID["ok"]]


def test_the_packed_form_is_compiled_once_under_jit(params):
    step = jax.jit(lambda params, packed: atom_jax.score_packed(params, packed).logprobs)
    first, second = (
        atom_jax.pack(params, PROMPTS[::order], COMPLETIONS, length=32, width=12)
        for order in (1, -1)
    )
    assert_close(step(params, first)[:, :11], atom_jax.score(params, PROMPTS, COMPLETIONS)[0])
    with tiny.compilations() as compiled:
        step(params, second)
    assert not compiled
    beyond = first._replace(starts=np.array([0, 1, 30], np.int32))
    assert np.isnan(step(params, beyond)).sum(1).tolist() == [1, 0, 9]


@pytest.mark.slow
def test_gradients_are_the_same_rematerialised_and_on_a_mesh(params):
    plain = jax.grad(total)(params)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(plain))
    assert_close(jax.grad(total)(params, remat=True, chunk_size=5), plain)
    sharded = atom_jax.shard(params, tensor_parallel_size=2)
    gradient = jax.grad(total)(sharded)
    assert_close(gradient, plain)
    kernel = gradient.weights["layers"][0]["mlp"]["down"]["kernel"]
    assert kernel.addressable_shards[0].data.size == kernel.size // 2


def test_neither_pass_holds_every_tokens_logits_and_remat_keeps_less(params):
    packed = jnp.zeros((7, 128), int), jnp.ones(7, int), jnp.ones((7, 127), bool)

    def loss(params, **options):
        return atom_jax.score_packed(params, packed, **options).logprobs.sum()

    def largest_logits(chunk_size):
        text = str(jax.make_jaxpr(jax.grad(lambda p: loss(p, chunk_size=chunk_size)))(params))
        shapes = re.findall(rf"f32\[([\d,]+),{tiny.VOCAB}\]", text)
        return max(np.prod(list(map(int, shape.split(",")))) for shape in shapes)

    def kept(remat):
        backward = jax.eval_shape(lambda p: jax.vjp(lambda p: loss(p, remat=remat), p)[1], params)
        return sum(leaf.size for leaf in jax.tree.leaves(backward))

    assert largest_logits(64) <= 64 < 7 * 127 == largest_logits(4096)
    assert kept(True) < kept(False) / 5


@pytest.mark.torch
@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "mixtral", "falcon-alibi"])
def test_gradients_match_pytorch(name, tmp_path):
    import torch
    from reference import make_expected

    pairs = [
        ([t % 48 for t in p], [t % 48 for t in c])
        for p, c in zip(PROMPTS, COMPLETIONS, strict=True)
    ]
    model = make_expected.tiny_model(name)
    for prompt, completion in pairs[::2]:
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        logits.log_softmax(-1)[range(len(completion)), completion].sum().backward()
    # Saved as weights, PyTorch's gradients are laid out by the loader as ours are.
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(tmp_path / "gradients")

    params = tiny.load(tiny.write_checkpoint(tmp_path / "model", name))
    ours = jax.grad(lambda p: atom_jax.score(p, *zip(*pairs, strict=True)).logprobs.sum())(params)
    assert_close(ours, tiny.load(tmp_path / "gradients"))


@pytest.mark.parametrize(
    ("prompts", "completions", "options", "message"),
    [
        (["go", "go"], ["ok"], {}, "2 prompts and 1 completions"),
        ([[]], ["ok"], {}, "Prompt 0 is empty"),
        (["go"], [[5, 999]], {}, "Completion 0.*999"),
        ([[5] * 500], [[5] * 13], {}, "513 tokens with its prompt, but the model's context is 512"),
        (["go"], ["ok"], {"temperature": 0}, "temperature must be above 0"),
        (["go"], ["ok"], {"chunk_size": 0}, "chunk_size must be a positive"),
    ],
)
def test_bad_input_is_named(params, prompts, completions, options, message):
    with pytest.raises(ValueError, match=message):
        atom_jax.score(params, prompts, completions, **options)
