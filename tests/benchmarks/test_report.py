"""The script that writes the docs' tables from the benchmarks' results."""

import json
import shutil

import pytest

from benchmarks.report.__main__ import ROOT, main
from benchmarks.report.tables import TABLES

PAGES = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
HEADLINE = "Before.\n\n<!-- report: headline -->\nold figures\n<!-- /report -->\n\nAfter.\n"


@pytest.fixture
def root(tmp_path):
    """A checkout with the real results, and a README whose table is stale."""
    results = "benchmarks/results"
    shutil.copytree(ROOT / results, tmp_path / results, ignore=shutil.ignore_patterns("*.png"))
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text(HEADLINE)
    return tmp_path


def write_rates(root, model, scale=1.0, **engines):
    """The part of `atom-jax bench`'s JSON that the headline reads."""
    names = "offline", "latency", "few-shot", "long-prompts"
    report = {"scale": scale, "engines": {}}
    for engine, rates in engines.items():
        workloads = {name: {"tokens_per_s": rate} for name, rate in zip(names, rates, strict=True)}
        report["engines"][engine] = {"workloads": workloads}
    (root / f"benchmarks/results/h100-{model}.json").write_text(json.dumps(report))


def test_the_pages_say_what_the_results_say():
    assert main(["--check"]) == 0


@pytest.mark.parametrize("name", [name for name in TABLES if f"report: {name} " in PAGES])
def test_each_table_of_the_pages_has_even_rows(name):
    text = TABLES[name](ROOT / "benchmarks/results")
    tables = [block for block in text.split("\n\n") if block.startswith("|")]
    widths = {len({line.count("|") for line in each.splitlines()}) for each in tables}
    assert widths == (set() if name == "highlights" else {1})


def test_new_results_replace_the_region_and_nothing_else(root, capsys):
    write_rates(root, "qwen3-0.6b", atom_jax=[300, 50, 200, 99], vllm=[200, 20, 300, 100])
    write_rates(root, "llama-3.1-8b", atom_jax=[10, 7, 90, 1], vllm=[8, 7, 9, 4])
    assert main(["--check"], root) == 1
    assert "README.md is stale" in capsys.readouterr().err
    assert (root / "README.md").read_text() == HEADLINE

    assert main([], root) == 0
    by_hand = """
| | Qwen3-0.6B | Llama-3.1-8B |
|---|---:|---:|
| A batch of 256 requests | 1.50x | 1.25x |
| One request | 2.50x | 1.00x |
| A batch with a shared few-shot prefix | 0.67x | 10.00x |
| Prompts of 16,000 tokens | 0.99x | 0.25x |
"""
    assert (root / "README.md").read_text() == HEADLINE.replace("old figures", by_hand)
    assert main(["--check"], root) == 0


def write_run(file, model, speculative_config=None, **engines):
    """`atom-jax bench`'s JSON, from each engine's rates by workload. Every limit is 1,000."""
    options = {"speculative_config": speculative_config} if speculative_config else {}
    report = {"model": f"configs/{model}", "options": options, "scale": 1, "repeats": 1, "cpus": 2}
    report["engines"] = {
        engine: {
            "device": "A GPU",
            "dtype": "bfloat16",
            "versions": {},
            "workloads": {
                name: {"tokens_per_s": rate, "limit_tokens_per_s": 1000, "seconds": [1]}
                for name, rate in rates.items()
            },
        }
        for engine, rates in engines.items()
    }
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(report))


def test_the_sweep_and_scoring_show_the_limit_and_vllm_where_it_ran(tmp_path):
    ours = {"batch-24": 700, "batch-4": 660, "scoring": 900}
    write_run(tmp_path / "h100-sweep-qwen3-0.6b.json", "qwen3-0.6b", atom_jax=ours)
    ours, vllm = {"batch-24": 800, "scoring": 600}, {"batch-24": 640, "scoring": 400}
    write_run(tmp_path / "h100-llama-3.1-8b.json", "llama-3.1-8b", atom_jax=ours, vllm=vllm)
    assert TABLES["sweep"](tmp_path).splitlines()[-2:] == [
        "| 4 | 660 | 66% | | | | |",
        "| 24 | 700 | 70% | 800 | 80% | 640 | **1.25** |",
    ]
    assert TABLES["scoring"](tmp_path).splitlines()[-2:] == [
        "| Qwen3-0.6B | 900 | 90% | | |",
        "| Llama-3.1-8B | 600 | 60% | 400 | **1.50** |",
    ]


def test_forced_acceptance_is_named_beside_each_figure_or_refused(tmp_path):
    forced = {"method": "eagle3", "num_speculative_tokens": 4}
    forced |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
    model, plain = "llama-3.1-8b", tmp_path / "h100-baseline-llama-3.1-8b.json"
    write_run(plain, model, atom_jax={"batch-24": 400})
    ours, vllm = {"latency": 300, "batch-24": 600}, {"latency": 200, "batch-24": 500}
    write_run(tmp_path / "h100-speculation/eagle3.json", model, forced, atom_jax=ours, vllm=vllm)
    label = "| Llama-3.1-8B, eagle3, 4 drafts, acceptance forced to 3.0 |"
    assert TABLES["speculation"](tmp_path).splitlines()[-2:] == [
        f"{label} `latency` | 300 | | 200 | **1.50** |",
        f"{label} `batch-24` | 600 | **1.50** | 500 | **1.20** |",
    ]
    write_run(plain, model, forced, atom_jax=ours)
    with pytest.raises(ValueError, match="acceptance forced"):
        TABLES["speculation"](tmp_path)
    write_run(tmp_path / "h100-sweep-llama-3.1-8b.json", model, forced, atom_jax=ours)
    with pytest.raises(ValueError, match="acceptance forced"):
        TABLES["sweep"](tmp_path)


def test_the_tables_of_serving_and_of_the_notebook(tmp_path):
    machine = {"device": "A GPU", "cpus": 2, "versions": {"jax": "1"}}
    runs = {
        "32": {"generate": {"output_tokens_per_s": 2000}, "http": {"output_tokens_per_s": 1800}}
    }
    serving = machine | {"tokenizer_words": 9, "repeats": 1, "runs": runs}
    (tmp_path / "h200-serving.json").write_text(json.dumps(serving))
    assert TABLES["serving"](tmp_path).endswith("| 32 | 2,000 | 1,800 | **90%** |")
    processes = {"cold": {"load": 5, "one prompt": 2.5}, "warm": {"load": 3, "one prompt": 1}}
    (tmp_path / "h200-notebook.json").write_text(json.dumps(machine | {"processes": processes}))
    assert TABLES["notebook"](tmp_path).endswith("| 2.5 | 1.0 |\n| In all | **7.5** | **4.0** |")


def test_a_kernel_that_failed_shows_no_time(root):
    file = root / "benchmarks/results/h200-kernels.json"
    report = json.loads(file.read_text())
    shape = "8 pairs, 2,048 to 768, gated"
    report["ops"] = [row for row in report["ops"] if row["shape"] != shape]
    report["ops"].append({"op": "experts", "shape": shape, "variant": "mosaic", "failure": "wrong"})
    file.write_text(json.dumps(report))
    assert "| 8 | Failed |" in TABLES["experts"](file.parent)


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ("<!-- report: cpu -->\nProse that must not be lost.\n" + HEADLINE, "cpu has no end"),
        (HEADLINE.replace("report: headline", "report:headline"), "has no start"),
        (HEADLINE.replace("headline", "headlines"), "there is no table headlines"),
    ],
)
def test_a_wrong_marker_is_named_and_no_page_is_written(root, capsys, page, message):
    (root / "docs/page.md").write_text(page)
    assert main([], root) == 2
    error = capsys.readouterr().err
    assert "page.md" in error
    assert message in error
    assert (root / "docs/page.md").read_text() == page
    assert (root / "README.md").read_text() == HEADLINE


def test_results_that_cannot_fill_a_table_are_refused(root, capsys):
    file, rates = root / "benchmarks/results/h100-qwen3-0.6b.json", [1, 1, 1, 1]

    def refusal():
        assert main([], root) == 2
        return capsys.readouterr().err

    write_rates(root, "qwen3-0.6b", atom_jax=rates)
    assert "lack 'vllm'" in refusal()
    write_rates(root, "qwen3-0.6b", scale=0.1, atom_jax=rates, vllm=rates)
    assert "without --scale" in refusal()
    file.write_text("")
    assert f"{file} is not JSON" in refusal()
    file.unlink()
    assert f"{file} is missing" in refusal()
