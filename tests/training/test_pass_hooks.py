"""Captures and interventions of `forward` and `score`: beside PyTorch's hooks and the engine's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file

import atom_jax
from atom_jax import Intervention, SamplingParams
from atom_jax.models import Decoder, DecoderLayer
from atom_jax.models.graph import graph_of
from atom_jax.research import activation_gradients, harvest

TOKENS = np.random.default_rng(0).integers(3, 48, (3, 9))


def close(actual, expected, tolerance=2e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max(), rtol=0)


def every_point(params, *without):
    points = {"embed"}.union(*(layer.hook_points for layer in graph_of(params.config).layers))
    return dict.fromkeys(sorted(points - {*without}), "all")


def scaled(x, token, factor):
    return x * (1 + factor * jnp.cos(jnp.arange(x.size).reshape(x.shape) + token.position))


FAMILIES = map(
    tiny.slow, ["gpt2", "gemma4-small", "deepseek-v3", "qwen4", "gpt-oss", "falcon-alibi"]
)


@pytest.mark.parametrize("name", list(FAMILIES))
def test_the_engine_sees_and_changes_what_forward_does(name, tmp_path):
    params = tiny.load(tiny.write_checkpoint(tmp_path, name))
    capture = every_point(params, "pattern")
    edits = [Intervention(point, "all", scaled, 0.1) for point in capture if point != "experts"]
    whole = every_point(params)  # a pattern's capture takes attention another way
    logits, found = atom_jax.forward(params, TOKENS, capture=whole, interventions=edits)
    options = SamplingParams(temperature=0, max_tokens=1, capture=capture, interventions=edits)
    (output,) = tiny.engine(params).generate(TOKENS[1].tolist(), options)
    assert output["token_ids"] == [logits[1, -1].argmax()]
    assert {site for site in found if site[0] != "pattern"} == set(output.activations)
    for site, rows in output.activations.items():
        close(rows, found[site][1])


def pytorch_hooks(name):
    """Each point's value in transformers, with its gradient, and the metric."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float64, attn_implementation="eager"
    )
    heads, kept, is_gpt2 = model.config.num_attention_heads, {}, name == tiny.GPT2
    layer = (model.base_model.h if is_gpt2 else model.base_model.layers)[2]
    attention = layer.attn if is_gpt2 else layer.attention
    qkv, out = (
        getattr(attention, n)
        for n in (("c_attn", "c_proj") if is_gpt2 else ("query_key_value", "dense"))
    )

    def keep(point, module, pick=lambda inputs, output: output):
        module.register_forward_hook(lambda _, *both: kept.update({point: pick(*both)}))

    keep("embed", model.get_input_embeddings())
    keep("qkv", qkv)
    keep("pattern", attention, lambda inputs, output: output[1])
    keep("z", out, lambda inputs, output: inputs[0])
    keep("attention", out)
    keep("mlp_post", layer.mlp.act)
    keep("mlp", layer.mlp)
    keep(
        "residual", layer, lambda inputs, output: output[0] if isinstance(output, tuple) else output
    )
    metric = model(torch.tensor(TOKENS)).logits[:, -1].log_softmax(-1)[:, 7].sum()

    def by_point(tensors):
        found = {point: x.detach().numpy() for point, x in zip(kept, tensors, strict=True)}
        fused = found.pop("qkv").reshape(
            *TOKENS.shape, *((3, heads) if is_gpt2 else (heads, 3)), -1
        )
        found |= zip("qkv", np.moveaxis(fused, 2 if is_gpt2 else 3, 0), strict=True)
        return found | {"z": found["z"].reshape(found["q"].shape)}

    return (
        metric.item(),
        by_point(kept.values()),
        by_point(torch.autograd.grad(metric, kept.values())),
    )


@pytest.mark.torch
@pytest.mark.parametrize(("name", "tolerance"), [(tiny.GPT2, 2e-4), (tiny.PYTHIA, 2e-2)])
def test_every_point_and_its_gradient_are_pytorchs(name, tolerance):
    """PyTorch runs in float64. Pythia's huge attention scores cost any float32 a few digits."""
    metric, values, gradients = pytorch_hooks(name)
    capture = {point: 0 if point == "embed" else 2 for point in values}
    ours = activation_gradients(
        lambda logits: jax.nn.log_softmax(logits[:, -1])[:, 7].sum(),
        atom_jax.load(name),
        TOKENS,
        capture,
    )
    close(ours.value, metric, tolerance)
    for site in capture.items():
        close(ours.activations[site], values[site[0]], tolerance)
        close(ours.gradients[site], gradients[site[0]], tolerance)


def test_patching_under_jit_vmap_and_grad(params):
    clean, kept = atom_jax.forward(params, TOKENS, capture={"residual": 0})
    others = TOKENS[::-1]

    def metric(share):
        def mix(x, token, share):  # it closes over one array, and is passed another
            return x + share * (kept["residual", 0][token.row, token.position] - x)

        return run(params, [Intervention("residual", 0, mix, share)])[:, -1, 5].sum()

    run = jax.jit(lambda params, edits: atom_jax.forward(params, others, interventions=edits))
    shares = jnp.array([0.0, 1.0, 0.49, 0.51, 0.5])
    values, slopes = jax.vmap(jax.value_and_grad(metric))(shares)
    close(values[:2], [atom_jax.forward(params, others)[:, -1, 5].sum(), clean[:, -1, 5].sum()])
    np.testing.assert_allclose(slopes[4], (values[3] - values[2]) / 0.02, rtol=0.02, atol=1e-3)


def test_score_has_the_hooks_of_forward_though_its_rows_share_a_prompt(params):
    rows = np.hstack([np.tile(np.arange(3, 23), (2, 1)), TOKENS[:2, :3]])
    hooks = {
        "capture": {"pattern": -1, "z": 0},
        "interventions": [Intervention("pattern", 0, lambda x, token: x.at[token.row].set(0))],
    }
    logits, expected = atom_jax.forward(params, rows, **hooks)
    scores, found = atom_jax.score(params, rows[:, :20], rows[:, 20:], remat=True, **hooks)
    wanted = np.take_along_axis(jax.nn.log_softmax(logits[:, 19:-1]), rows[:, 20:, None], -1)
    close(scores.logprobs, wanted[..., 0])
    jax.tree.map(close, found, expected)
    assert found["pattern", -1].shape == (2, params.config.num_heads, 23, 23)
    assert [np.flatnonzero(~row.any((0, 2))).tolist() for row in found["z", 0]] == [[0], [1]]


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"tensor_parallel_size": 2}, {"data_parallel_size": 2}], ids=str)
def test_a_mesh_shows_the_heads_of_one_device(sizes, tmp_path):
    params = tiny.load(tiny.write_checkpoint(tmp_path, "falcon-one-kv-head"))  # a mesh copies it
    edits = [Intervention(point, 0, scaled, 0.3) for point in ("k", "pattern", "mlp_post")]
    edits += [Intervention("v", 1, lambda x, token: x * token.row)]
    hooks = {"capture": every_point(params), "interventions": edits}
    sharded = atom_jax.forward(atom_jax.shard(params, **sizes), TOKENS, **hooks)
    jax.tree.map(close, sharded, atom_jax.forward(params, TOKENS, **hooks))


def test_a_users_layer_adds_a_point_of_any_shape(params):
    class Gated(DecoderLayer):
        hook_points = ("gate",)

        def __call__(self, x, cache, context):
            y, cache = super().__call__(x, cache, context)
            return x + context.hooks("gate", jnp.ones(len(x)))[:, None] * (y - x), cache

    model = atom_jax.with_architecture(params, type("Model", (Decoder,), {"layer_class": Gated}))
    shut = [Intervention("gate", -1, lambda x, token: 0 * x)]
    (output,) = atom_jax.generate(
        model, [5, 6], max_tokens=1, capture={"residual": "all", "gate": "all"}, interventions=shut
    )
    close(output.activations["residual", 1], output.activations["residual", 0])
    assert [output.activations["gate", n].tolist() for n in (0, 1)] == [[1, 1], [0, 0]]


def test_embeddings_stand_for_their_tokens(params, llm):
    table = np.asarray(params.weights["embed"]["tokens"])
    close(atom_jax.forward(params, inputs_embeds=table[TOKENS]), atom_jax.forward(params, TOKENS))
    prompts = tiny.random_prompts(40, 40, 3)
    given = [{"prompt_embeds": table[prompt]} for prompt in prompts]
    assert tiny.ids(tiny.run(llm, given, prompt_logprobs=None)) == tiny.ids(tiny.run(llm, prompts))
    with pytest.raises(ValueError, match=r"prompt_embeds must be \[tokens, 48\]"):
        llm.generate({"prompt_embeds": table[:3, :5]})
    with pytest.raises(ValueError, match=r"never holds a 'pattern'\. Use atom_jax\.forward"):
        llm.generate([5], SamplingParams(capture={"pattern": 0}))


def test_a_harvest_reads_no_further_than_its_shard(params, llm, tmp_path):
    written = []

    def prompts():
        for row in TOKENS:
            written.append(len(list(tmp_path.iterdir())))
            yield row.tolist()

    files = harvest(llm, prompts(), {"z": -1}, tmp_path, shard_tokens=10)
    assert written == [0, 0, 1]
    shards = [load_file(file) for file in files]
    whole = {name: np.stack([shard[name] for shard in shards]) for name in shards[0]}
    close(whole["z.-1"], atom_jax.forward(params, TOKENS, capture={"z": -1})[1]["z", -1])
    np.testing.assert_array_equal(whole["token_ids"], TOKENS)
    np.testing.assert_array_equal([whole["prompts"], whole["positions"]], np.indices(TOKENS.shape))
    with pytest.raises(FileExistsError, match="is not empty"):
        harvest(llm, [[5]], {"z": 0}, tmp_path)
    huge = atom_jax.LLM(jax.tree.map(lambda x: 1e6 * x, params), **tiny.SIZES)
    with pytest.raises(ValueError, match="too large for float16"):
        harvest(huge, [[5]], {"embed": 0}, tmp_path / "more", dtype="float16")
