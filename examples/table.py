"""A few-shot template over a DataFrame. With output=, the job could be resumed."""

import sys

import pandas as pd

import atom_jax

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
table = pd.DataFrame({"id": ["0007", "0008", "0009"], "country": ["France", "", "Japan"]})
template = "Italy: Rome\nEgypt: Cairo\n{country}:"
answered = atom_jax.run_batch(
    table, model, template=template, stop="\n", temperature=0, max_tokens=8
)
print(answered.to_string())
