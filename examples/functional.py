"""The engine as a function of its weights."""

import sys

import jax

import atom_jax

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
params = atom_jax.load(model)
for scale in (1.0, 0.9):
    scaled = jax.tree.map(lambda weight, scale=scale: scale * weight, params)
    (output,) = atom_jax.generate(scaled, "The capital of France is", temperature=0)
    print(scale, repr(output.text))
