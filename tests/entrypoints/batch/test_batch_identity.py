"""How a batch job knows weights that are in memory."""

import copy
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tokenizers import normalizers

import atom_jax
from atom_jax.entrypoints.batch import identity
from atom_jax.models import Decoder, DecoderLayer

CHECKSUMS = {
    "bfloat16": 2798286824,
    "float32": 1604017102,
    "int8": 429262687,
    "float8_e4m3fn": 2514219547,
}


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_checksum_that_progress_files_store_keeps_its_values(where):
    """They are sums of the package mmh3's hashes of no bytes, seeded by each element and place."""
    numbers = np.arange(-99, 101).reshape(8, 25)
    found = {name: int(identity.checksum(jnp.asarray(numbers, name))) for name in CHECKSUMS}
    assert found == CHECKSUMS


@pytest.mark.parametrize("scheme", [None, "int4", "nf4", "fp8"])
def test_params_are_known_by_every_weight_and_its_place(params, scheme):
    model = atom_jax.quantize(params, scheme) if scheme else params
    leaves, tree = jax.tree.flatten(model)
    variants = [leaves]
    for index, leaf in enumerate(leaves):
        flipped = np.array(leaf)
        flipped.reshape(-1).view(np.uint8)[-1] ^= 1
        changed = [flipped, np.roll(leaf, 1)] if (leaf != leaf.ravel()[0]).any() else [flipped]
        variants += [[*leaves[:index], each, *leaves[index + 1 :]] for each in changed]
    names = [identity.of_model(tree.unflatten(each), {})["model"] for each in variants]
    assert len(set(names)) == len(variants)
    assert identity.of_model(jax.tree.map(np.array, model), {})["model"] == names[0]


def test_sampling_defaults_are_part_of_a_job(folder, tmp_path):
    def facts(**options):
        return identity.stored(identity.of_model(folder, options))

    found = [
        facts(),
        facts(generation_config="vllm"),
        facts(override_generation_config={"top_k": 2}),
    ]
    for text in ("{}", '{"top_k": 2}'):
        (tmp_path / "generation_config.json").write_text(text)
        found.append(facts(generation_config=tmp_path))
    assert len(set(map(str, found))) == 5
    with pytest.raises(ValueError, match="function in hf_overrides"):
        facts(hf_overrides=lambda config: config)


def test_every_edit_of_a_loaded_model_is_noticed(params):
    config, replace = params.config, dataclasses.replace
    lowering = copy.deepcopy(params.tokenizer)
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()

    def scaled_by(factor):
        class Layer(DecoderLayer):
            def __call__(self, x, cache, context):
                return super().__call__(factor * x, cache, context)

        return type("Scaled", (Decoder,), {"layer_class": Layer})

    configs = [
        replace(config, norm_eps=0.5),
        replace(config, rope=None),
        replace(config, architecture=scaled_by(2)),
        replace(config, architecture=scaled_by(3)),
        replace(config, rope=replace(config.rope, magnitude=2.0)),
        replace(config, layers=(config.layers[0]._replace(window=4), *config.layers[1:])),
    ]
    models = [params, *(replace(params, config=each) for each in configs)]
    models.append(replace(params, generation=replace(params.generation, eos_token_ids=(9,))))
    models.append(replace(params, tokenizer=lowering))
    assert len({str(identity.details_of(model)) for model in models}) == len(models)


def test_a_field_that_is_added_with_a_default_changes_nothing(params):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class LaterConfig(type(params.config)):
        new_switch: bool = False

    class Layer(NamedTuple):
        scale: float

    class LaterLayer(NamedTuple):
        scale: float
        new_size: int = 1

    def details(kind, layer, **fields):
        config = kind(**vars(params.config) | fields)
        object.__setattr__(config, "layers", (layer,))
        return identity._described(config)

    today = details(type(params.config), Layer(0.5))
    assert details(LaterConfig, LaterLayer(0.5)) == today
    assert details(LaterConfig, LaterLayer(0.5, 2)) != today
    assert details(LaterConfig, LaterLayer(0.5), new_switch=True) != today
