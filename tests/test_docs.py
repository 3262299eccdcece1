"""The manual's links, and the examples on its page about new models."""

import re
from pathlib import Path

import numpy as np
import pytest
import tiny

import atom_jax
from atom_jax.models import Decoder
from atom_jax.models.families import FAMILIES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []


@pytest.mark.slow
def test_the_examples_of_new_models_run(folder, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "new-models.md").read_text()
    source = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(FAMILIES, "phi3", FAMILIES["phi3"])  # the page replaces it
    exec(source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder)), names := {})
    assert FAMILIES["phi3"].configure is names["configure"]

    class Averaged(Decoder):
        layer_class = names["Averaging"]

    params = atom_jax.with_architecture(names["params"], Averaged)
    llm = tiny.engine(params, max_num_batched_tokens=7, num_gpu_blocks_override=32)
    prompt = list(range(5, 25))
    (tokens,) = tiny.ids(tiny.run(llm, [prompt], max_tokens=8))
    logits = atom_jax.forward(params, np.array([prompt + tokens]))
    assert logits[0, 19:-1].argmax(-1).tolist() == tokens
