"""A user's own modules: in a notebook, registered, and edited between calls."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx

import atom_jax
from atom_jax.models import Decoder, DecoderLayer
from atom_jax.models.layers import MLP, Attention, Linear, RMSNorm

TOKENS = np.array(tiny.random_prompts(12))
STRENGTH = 1.0


class BottleneckLayer(DecoderLayer):
    """Adds a branch made of our layers, one of Flax's, and a bare parameter."""

    def __init__(self, config, index, *, rngs):
        super().__init__(config, index, rngs=rngs)
        embed = "embed", config.hidden_size
        self.narrow = Linear(embed, ("mlp", 16), rngs=rngs)
        self.norm = RMSNorm((None, 16), 1e-6, rngs=rngs)
        self.mix = Linear(("mlp", 16), (None, 8), rngs=rngs)
        self.widen = nnx.Linear(8, config.hidden_size, rngs=rngs)
        self.gain = nnx.Param(jnp.float32(20))

    def __call__(self, x, cache, context):
        x, cache = super().__call__(x, cache, context)
        inner = self.mix(self.narrow(x, context), context, norm=self.norm, activation="relu")
        return x + STRENGTH * self.gain[...] * self.widen(inner), cache


class Bottleneck(Decoder):
    layer_class = BottleneckLayer


class NoAttentionLayer(nnx.Module):
    cache_spec = None

    def __init__(self, config, *, rngs):
        self.mlp = MLP(config, rngs=rngs)

    def __call__(self, x, cache, context):
        return x + jnp.tanh(self.mlp(x, context)), cache


class Sparse(Decoder):
    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.layers[0] = NoAttentionLayer(config, rngs=rngs)


def greedy_by_forward(params, prompt, count):
    tokens = np.zeros((1, len(prompt) + count), int)
    tokens[0, : len(prompt)] = prompt
    for at in range(len(prompt), tokens.shape[1]):
        tokens[0, at] = atom_jax.forward(params, tokens)[0, at - 1, : len(tiny.PIECES)].argmax()
    return tokens[0, len(prompt) :].tolist()


def greedy(params, prompt, count):
    options = {"temperature": 0, "ignore_eos": True, "use_tqdm": False}
    return tiny.ids(atom_jax.generate(params, [prompt], max_tokens=count, **options))[0]


@pytest.fixture(scope="module")
def bottleneck(params):
    return atom_jax.with_architecture(params, Bottleneck)


@pytest.mark.parametrize("architecture", [Bottleneck, Sparse])
def test_one_definition_serves_decoding_and_the_differentiable_pass(params, architecture):
    own, prompt = atom_jax.with_architecture(params, architecture), TOKENS[0, :6].tolist()
    expected = greedy_by_forward(own, prompt, 6)
    assert expected != greedy_by_forward(params, prompt, 6)
    assert tiny.ids(tiny.run(tiny.engine(own), [prompt], max_tokens=6)) == [expected]


def test_loaded_weights_are_kept_and_new_ones_are_initialised(params, bottleneck):
    ours, theirs = bottleneck.weights["layers"][1], params.weights["layers"][1]
    assert ours["mlp"]["up"]["kernel"] is theirs["mlp"]["up"]["kernel"]
    assert ours["gain"] == 20
    assert ours["widen"]["kernel"].std() > 0
    assert bottleneck.module().layers[1].widen.kernel.get_value() is ours["widen"]["kernel"]


def test_gradients_reach_the_new_weights(bottleneck):
    gradient = jax.grad(lambda params: atom_jax.forward(params, TOKENS).var())(bottleneck)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradient))


@pytest.mark.slow
def test_own_layers_run_on_a_mesh_and_quantised(bottleneck):
    packed, prompt = atom_jax.quantize(bottleneck, "int8"), TOKENS[0, :6].tolist()
    layer = packed.weights["layers"][0]
    assert isinstance(layer["narrow"]["kernel"], atom_jax.Quantized)
    assert isinstance(layer["widen"]["kernel"], jax.Array)
    llm = tiny.engine(packed, tensor_parallel_size=2)
    assert tiny.ids(tiny.run(llm, [prompt], max_tokens=6)) == [greedy_by_forward(packed, prompt, 6)]


def test_a_changed_global_takes_effect_at_the_next_call(params, bottleneck, monkeypatch):
    plain = atom_jax.forward(params, TOKENS)
    assert not np.allclose(atom_jax.forward(bottleneck, TOKENS), plain, atol=0.1)
    with tiny.compilations() as seen:
        atom_jax.forward(bottleneck, TOKENS)
    assert not seen
    monkeypatch.setitem(globals(), "STRENGTH", 0.0)
    np.testing.assert_allclose(atom_jax.forward(bottleneck, TOKENS), plain, atol=1e-5)


@pytest.mark.slow
def test_an_edited_built_in_layer_takes_effect_at_the_next_call(params, monkeypatch):
    # Another config, so that the other tests keep their programs.
    own = dataclasses.replace(params, config=dataclasses.replace(params.config, context_length=99))
    prompt = tiny.random_prompts(20)[0]  # longer than a page, so a stale prefix would be found
    llm, before = tiny.engine(own), greedy(own, prompt, 4)
    assert tiny.ids(tiny.run(llm, [prompt], max_tokens=4)) == [before]

    doubled = jax.tree.map_with_path(lambda p, w: 2 * w if "scale" in str(p) else w, params)
    expected, call = greedy_by_forward(doubled, prompt, 4), RMSNorm.__call__
    assert expected != before
    monkeypatch.setattr(RMSNorm, "__call__", lambda self, x: 2 * call(self, x))
    assert greedy(own, prompt, 4) == expected
    assert tiny.ids(tiny.run(llm, [prompt], max_tokens=4)) == [expected]


def test_a_registered_module_is_saved_and_loaded(params, bottleneck, tmp_path):
    atom_jax.register_model("bottleneck", Bottleneck)
    fields = {"rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": False}
    for form in ("hf", "orbax"):
        overrides = {"model_type": "bottleneck", **fields}
        atom_jax.save(bottleneck, tmp_path / form, format=form, hf_overrides=overrides)
        loaded = tiny.load(tmp_path / form)
        assert loaded.config.architecture is Bottleneck
        jax.tree.map(np.testing.assert_array_equal, loaded.weights, bottleneck.weights)


def with_layer(params, **attributes):
    layer = type("Faulty", (DecoderLayer,), attributes)
    return atom_jax.with_architecture(params, type("Model", (Decoder,), {"layer_class": layer}))


def test_a_module_that_breaks_the_contract_is_told_how(params):
    def keeps_an_array(self, config, index, *, rngs):
        self.attention, self.table = Attention(config, index, rngs=rngs), jnp.ones(3)

    def drops_the_cache(self, x, cache, context):
        return self.attention(x, cache, context)[0], cache

    with pytest.raises(TypeError, match=r"Faulty\.table is state that is no nnx\.Param"):
        with_layer(params, __init__=keeps_an_array)
    with pytest.raises(TypeError, match="Faulty needs a cache_spec"):
        with_layer(params, cache_spec="pages")
    with pytest.raises(TypeError, match=r"must return \(x, cache\)"):
        atom_jax.forward(with_layer(params, __call__=lambda self, x, cache, context: x), TOKENS)
    with pytest.raises(TypeError, match="did not return an updated cache"):
        tiny.run(tiny.engine(with_layer(params, __call__=drops_the_cache)), [[1, 2]])
    with pytest.raises(TypeError, match="NNX module class"):
        atom_jax.with_architecture(params, params.module())
    with pytest.raises(TypeError, match=r"Whole\.__call__ would never be called"):
        atom_jax.with_architecture(params, type("Whole", (Decoder,), {"__call__": lambda x: x}))


def test_a_layer_that_would_read_what_its_cache_does_not_keep_is_refused(params):
    def twice(self, x, cache, context):
        return self.attention(*self.attention(x, cache, context), context)

    short = dataclasses.replace(params.module().layers[0].cache_spec, window=4)
    for members, cause in [
        ({"__call__": twice}, "attends 2 times"),
        ({"cache_spec": None}, "its cache_spec is None"),
        ({"cache_spec": short}, "window=None, but its cache_spec keeps only 4"),
    ]:
        with pytest.raises(TypeError, match=cause):
            atom_jax.forward(with_layer(params, **members), TOKENS)
