"""Plans of training steps, against what XLA compiles for the whole model."""

import collections
import math
import re

import jax
import optax
import pytest

import atom_jax
from atom_jax.research import collectives, virtual
from atom_jax.research.gradient_costs import Sequences, Training, lower_gradient

LLAMA = "llama-3.1-8b"
SIZES = {"num_hidden_layers": 3, "hidden_size": 256, "intermediate_size": 3584, "vocab_size": 1024}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
SMALL = {"dtype": "float32", "hf_overrides": SIZES | {"bos_token_id": 1, "eos_token_id": 2}}
FSDP = {**atom_jax.RULES["megatron"], "embed": "fsdp", "tokens": "fsdp"}


def compiled_gradient(layout, sequences, training):
    params = atom_jax.load(LLAMA, load_format="dummy", skip_tokenizer_init=True, **SMALL, **layout)
    return lower_gradient(params, sequences, Training(**training)).compile(virtual.UNCOMBINED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "training"),
    [
        ({"mesh": {"data": 2, "fsdp": 2, "tensor": 2}, "rules": FSDP}, {"remat": False}),
        ({"mesh": {"tensor": 2}, "rules": "sequence-parallel"}, {"train": "lora"}),
        ({"mesh": {"context": 2}}, {"remat": False}),
    ],
    ids=["fsdp", "lora", "context"],
)
def test_memory_and_collectives_are_those_of_the_compiled_gradient(layout, training):
    training = {"train": "all", "chunk_size": 200} | training
    plan = atom_jax.plan(LLAMA, batch=64, context=32, **SMALL, **layout, **training)
    compiled = compiled_gradient(layout, Sequences(64, 32, 31), training)
    devices = math.prod(layout["mesh"].values())
    found = collectives.parse(compiled.as_text(), "float32", devices, SIZES["vocab_size"])
    planned = {one._replace(times=1): one.times for one in plan.collectives}
    assert planned == collections.Counter(found)
    sizes = compiled.memory_analysis()
    assert plan.memory.weights == pytest.approx(sizes.argument_size_in_bytes, rel=0.01)
    assert plan.memory.gradients == pytest.approx(sizes.output_size_in_bytes, rel=0.01)
    # docs/planner.md says why only these activations are comparable.
    if not training.get("remat", True) and "context" not in layout["mesh"]:
        assert plan.memory.activations == pytest.approx(sizes.temp_size_in_bytes, rel=0.25)


@pytest.mark.slow
def test_the_operations_are_those_that_xla_counts():
    training = {"train": "all", "remat": True}
    plan = atom_jax.plan(LLAMA, batch=2, context=16, **SMALL, **training)
    counted = compiled_gradient({}, Sequences(2, 16, 15), training).cost_analysis()["flops"]
    assert plan.work.flops == pytest.approx(counted, rel=0.05)


def test_an_optimizers_state_is_what_optax_makes(params):
    def state_bytes(optimizer, trained):
        return sum(leaf.nbytes for leaf in jax.tree.leaves(optimizer.init(trained)))

    trained = {"all": params, "lora": atom_jax.init_lora(params)}
    for train, name, optimizer in [
        ("all", "adamw", optax.adamw(1)),
        ("all", "momentum", optax.sgd(1, 0.9)),
        ("lora", "lion", optax.lion(1)),
        ("lora", None, optax.adam(1, mu_dtype="bfloat16")),
    ]:
        plan = atom_jax.plan(params, train=train, optimizer=name or optimizer)
        assert plan.memory.optimizer == pytest.approx(state_bytes(optimizer, trained[train]), abs=4)


def test_llama_needs_16_bytes_a_weight_and_6_operations_a_token_for_each():
    weights, embeddings = 8_030_261_248, 128_256 * 4096  # by the model card
    plan = atom_jax.plan(LLAMA, train="all", master_weights=True, batch=64, context=128)
    assert sum(plan.memory) - plan.memory.activations == 16 * weights
    assert plan.work.model_flops == pytest.approx(6 * (weights - embeddings) * 64 * 128, rel=0.01)
    assert re.search(r"It does not fit\.\nPredicted step: .* an MFU of", repr(plan))
    assert atom_jax.plan(LLAMA, train="lora", quantization="nf4", card="rtx-4090").fits
