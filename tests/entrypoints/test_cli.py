"""`atom-jax generate`, `chat` and `bench`."""

import io
import json
import sys

import pytest
import tiny

from atom_jax.config.parsing import OWN_NAMES
from atom_jax.entrypoints import flags
from atom_jax.entrypoints.cli import main
from atom_jax.research.workloads import STANDARD, make_workload

SIZES = ["--max-num-seqs", "4", "--max_num_batched_tokens", "32", "--num-gpu-blocks-override=64"]
GREEDY = [*SIZES, "--temperature", "0", "--max_tokens", "9", "--ignore-eos"]


def test_generate(folder, llm, capsys, monkeypatch):
    go, ok = (output.text for output in tiny.run(llm, ["go", "ok"], max_tokens=9))
    assert main(["generate", str(folder), "go", "ok", *GREEDY]) == 0
    assert capsys.readouterr().out == f"go{go}\n\nok{ok}\n"
    assert main(["generate", str(folder), *GREEDY, "go"]) == 0
    assert capsys.readouterr().out == f"go{go}\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("go\n"))
    assert main(["generate", str(folder), *GREEDY]) == 0
    assert capsys.readouterr().out == f"go{go}\n"


def test_chat_remembers_until_cleared(folder, capsys, monkeypatch, plans, params):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"one\ntwo\n{'x' * 600}\n/clear\nthree\n"))
    assert main(["chat", str(folder), "--system", "Be brief", *GREEDY]) == 0
    prompts = [params.tokenizer.decode(a.tokens) for plan in plans for a in plan.admitted]
    assert [
        [word in prompt for word in ("brief", "one", "two", "three")] for prompt in prompts
    ] == [
        [True, True, False, False],
        [True, True, True, False],
        [True, False, False, True],
    ]
    assert "Type /clear" in capsys.readouterr().err


def test_errors_are_one_line(folder, capsys):
    assert main(["generate", str(folder), "go", "--top-p", "7"]) == 1
    assert capsys.readouterr().err == "atom-jax: top_p must be a number from 0 to 1; got 7.0\n"
    assert main(["bench", "--model", str(folder)]) == 1
    assert "--scale" in capsys.readouterr().err


def test_every_option_is_a_flag():
    assert set(OWN_NAMES) - set(flags.ENGINE) == {"seed"}


def test_the_standard_workloads():
    sizes = {name: tuple(make_workload(name, 128256).tokens.values()) for name in STANDARD}
    assert sizes["offline"] == sizes["offline-top-p"] == (142_827, 133_966)
    assert (sizes["latency"], sizes["prefill"]) == ((128, 512), (64 * 2048, 64))
    assert sizes["few-shot"][1] == 1024 * 100


@pytest.mark.parametrize("peers", [[], pytest.param(["transformers"], marks=pytest.mark.torch)])
@pytest.mark.slow
def test_bench(folder, capfd, peers):
    flags = [*SIZES, "--level", "0", "--scale", "0.02", "--repeats", "2"]
    names = (*STANDARD, "batch-100") if peers else (*STANDARD, "batch-100", "scoring")
    flags += ["--workload", *names, *(["--peer", *peers] if peers else [])]
    assert main(["bench", "--model", str(folder / "config.json"), *flags]) == 0
    report = json.loads(capfd.readouterr().out)
    assert list(report["engines"]) == ["atom_jax", *peers]
    for engine in report["engines"].values():
        assert tuple(engine["workloads"]) == names
        for result in engine["workloads"].values():
            rate = result["tokens"][result["counts"]] / (sum(result["seconds"]) / 2)
            assert result["tokens_per_s"] == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [
        ("serve model", "uvicorn", "serve"),
        ("batch in.csv --model m --column c --output out.parquet", "pyarrow.parquet", "tables"),
    ],
)
def test_a_missing_extra_is_named(command, module, extra, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("c\nHello\n")
    monkeypatch.setitem(sys.modules, module, None)
    assert main(command.split()) == 1
    assert f"pip install '.[{extra}]'" in capsys.readouterr().err
