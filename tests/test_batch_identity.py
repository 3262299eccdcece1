"""How a batch job knows weights that are in memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import atom_jax
from atom_jax.entrypoints.batch import identity

CHECKSUMS = {
    "bfloat16": 2798286824,
    "float32": 1604017102,
    "int8": 429262687,
    "float8_e4m3fn": 2514219547,
}


@pytest.mark.parametrize("where", ["cpu", pytest.param("card", marks=pytest.mark.gpu)])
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
