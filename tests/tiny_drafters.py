"""Tiny EAGLE-3 and DFlash checkpoints, and their target. See reference/make_drafters.py."""

import json

import numpy as np
import tiny
from safetensors.numpy import save_file

LAYERS, PASSES, DRAFT_VOCAB = 8, 3, 200
TARGET = tiny.CONFIGS["llama"] | {"num_hidden_layers": LAYERS}
TOKENS = np.random.RandomState(0).randint(3, 250, 24)
ANCHORS = [1, 9, 17]  # of DFlash's blocks; for EAGLE-3, of its chains' first tokens
KEPT_IDS = np.sort(np.random.RandomState(1).permutation(tiny.VOCAB)[:DRAFT_VOCAB])
FOLDER = tiny.REFERENCE / "drafters"


def target_tensors():
    """Small matrices, so that eight layers leave something of the embeddings."""
    shapes = {}
    for name, shape in tiny.expected()["tensors"]["llama"].items():
        for layer in range(LAYERS) if "layers.0" in name else ():
            shapes[name.replace("layers.0", f"layers.{layer}")] = shape
        shapes |= {} if "layers." in name else {name: shape}
    tensors = {name: tiny.seeded_tensor(name, shape) for name, shape in shapes.items()}
    return {name: value * 0.4 if "proj" in name else value for name, value in tensors.items()}


def tensor(name, shape):
    if name == "d2t":
        return KEPT_IDS - np.arange(DRAFT_VOCAB)
    if name == "t2d":
        return np.isin(np.arange(tiny.VOCAB), KEPT_IDS)
    return tiny.seeded_tensor(f"drafter.{name}", shape)


def cases():
    """Each drafter's config.json and the shapes of its tensors, as its makers save them."""
    return json.loads((FOLDER / "cases.json").read_text())


def write(folder, name, **changes):
    case = cases()[name]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(case["config"] | changes))
    tensors = {each: tensor(each, shape) for each, shape in case["tensors"].items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
