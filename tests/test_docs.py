"""The manual's links and navigation, the README's chart, and the examples about new models."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tiny

import atom_jax
from atom_jax.models import Decoder
from atom_jax.models.families import FAMILIES
from benchmarks.report.chart import CHART, stale_chart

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


def test_every_page_is_in_the_navigation():
    config = tomllib.loads((ROOT / "docs/site/zensical.toml").read_text())
    listed = set(re.findall(r"[\w/-]+\.md", str(config["project"]["nav"])))
    assert {page.name for page in ROOT.glob("docs/*.md")} - listed == set()


def test_the_chart_is_stale_when_its_figures_change_and_not_when_its_drawing_does(tmp_path):
    shutil.copytree(ROOT / "benchmarks/results", tmp_path / "benchmarks/results")
    chart = tmp_path / CHART
    chart.parent.mkdir()
    chart.write_text((ROOT / CHART).read_text().replace("<path ", '<path class="other" '))
    assert stale_chart(tmp_path) == {}

    file = tmp_path / "benchmarks/results/h100-qwen3-0.6b.json"
    report = json.loads(file.read_text())
    for engine, rate in {"atom_jax": 777, "vllm": 100}.items():
        report["engines"][engine]["workloads"]["latency"]["tokens_per_s"] = rate
    file.write_text(json.dumps(report))
    redrawn = stale_chart(tmp_path)[chart]
    assert "<!-- 7.77x -->" in redrawn  # Matplotlib's comment before a label that it draws
    chart.write_text(redrawn)
    assert stale_chart(tmp_path) == {}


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
