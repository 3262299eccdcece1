"""An ablation's best tiles reach the engine's kernels, only at the shapes that were measured."""

import dataclasses
import json

import jax
import pytest
import tiny

import atom_jax
from atom_jax.entrypoints.cli import main
from atom_jax.kernels import OPS, TUNABLE, Backend, Kernels
from atom_jax.kernels.paged_attention import triton
from atom_jax.kernels.tuning import tiles_as_json
from atom_jax.research import ablation
from atom_jax.research.ablation import ops
from atom_jax.research.ablation.case import Variant
from atom_jax.research.ablation.tuning import best_settings

TILES = triton.Tiles(context=32)


def row(variant, *readings, shape="few long"):
    tiles = None if variant == "usual" else tiles_as_json(TILES)
    setting = {"call": "c", "size": 8, "backend": "triton", "tiles": tiles, "is_default": not tiles}
    figures = {"us": readings[len(readings) // 2], "readings": readings}
    return {"op": "attention", "shape": shape, "variant": variant, "setting": setting} | figures


def test_only_a_clear_gain_in_every_case_of_a_call_is_kept():
    usual = row("usual", 99, 100, 101)
    assert not best_settings([usual, row("noisy", 70, 80, 100), row("once", 50)])
    assert not best_settings([usual, row("wrong", 9, 9) | {"failure": "its error is 1"}])
    rows = [usual, row("fast", 49, 50, 51), row("steady", 79, 80, 81)]
    assert [each["speedup"] for each in best_settings(rows)] == [2]
    times = {"usual": 10, "fast": 11, "steady": 5}
    rows += [row(name, time, time, shape="many short") for name, time in times.items()]
    assert [each["speedup"] for each in best_settings(rows)] == [1.25]


def test_the_reference_is_no_candidate_beside_a_kernel():
    case = ablation.Attention("any", [(1, 9)])
    variants = {name: Variant(OPS["attention"].named(name), {}) for name in ("triton", "xla")}
    assert list(ops._settings(case, variants, jax.eval_shape(case.inputs))) == ["triton"]


@pytest.mark.slow
def test_the_engine_makes_the_calls_that_were_tuned(tmp_path, monkeypatch):
    """A stand-in for the Triton backends notes the tiles that it is given, and runs XLA's."""
    folder, got = tiny.write_checkpoint(tmp_path, "qwen3.5-moe"), set()
    options = tiny.SIZES | {"dtype": "bfloat16", "skip_tokenizer_init": True}
    cases = [case for case in ablation.cases_of(str(folder), **options)]
    calls = {(case.op, case.call(*jax.eval_shape(case.inputs))) for case in cases}
    best = []
    for number, (op, call) in enumerate(sorted(calls)):
        tiles = tiles_as_json(dataclasses.replace(TILES, stages=number))
        best.append({"op": op, "call": call[0], "size": call[1], "backend": "spy", "tiles": tiles})

    def spy_on(op):
        def run(*arrays, tiles, **keywords):
            got.add((best[tiles.stages]["op"], best[tiles.stages]["call"]))
            return op.named("xla").run(*arrays, **keywords)

        return *op.built_in, Backend("spy", run)

    for op in OPS.values():
        monkeypatch.setattr(op, "built_in", spy_on(op))
    (file := tmp_path / "tuned.json").write_text(
        json.dumps({"card": "cpu", "best": best}), "utf-16"
    )
    tiny.run(tiny.engine(folder, **options, kernel_tuning=file), [[5] * 20], max_tokens=2)
    assert got == {(op, call.shape) for op, call in calls}
    assert {op for op, _ in got} == set(TUNABLE)


@pytest.mark.parametrize(
    ("report", "message"),
    [
        ({"card": "NVIDIA L4", "best": []}, "measured on NVIDIA L4, and this device is cpu"),
        ({"card": "cpu"}, "cannot serve as kernel_tuning"),
        ("nowhere.json", "nowhere.json cannot serve"),
    ],
)
def test_a_report_that_does_not_fit_is_refused(params, report, message):
    with pytest.raises(ValueError, match=message):
        atom_jax.LLM(params, kernel_tuning=report)


def test_a_named_backend_and_other_sizes_stay_as_they_are():
    (setting,) = best_settings([row("usual", 9, 9), row("fast", 5, 5)])
    report = {"card": "cpu", "best": [setting]}
    assert Kernels.named(None, {"attention": "xla"}).tuned(report).attention.name == "xla"
    tuned, op = Kernels().tuned(report).attention, OPS["attention"]
    problem = ablation.Attention("any", [(1, 9)]).problem()._replace(device=tiny.H100)
    assert op.choose(tuned, problem, ("c", 8)).run.keywords == {"tiles": TILES}
    assert op.choose(tuned, problem, ("c", 16)) == op.choose("auto", problem)


@pytest.mark.slow
def test_the_command_writes_a_report_that_an_engine_takes(tmp_path, capsys):
    sizes, out = {"max_num_seqs": 1, "max_num_batched_tokens": 1}, str(tmp_path / "tuned.json")
    flags = ["--model", "one-layer", "--options", json.dumps(sizes), "--repeats", "2"]
    assert main(["ablate", "--tune", "--out", out, *flags]) == 0
    assert f"--kernel-tuning {out}" in capsys.readouterr().out
    atom_jax.LLM("one-layer", load_format="dummy", kernel_tuning=out, **sizes).close()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tune --parts draw", "'draw' cannot be tuned"),
        ("--tune --parts experts", "never runs experts"),
        ("--tune --no-tiles", "Leave out --switches and --no-tiles"),
        ("--options {}", "--options is for --tune"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(tmp_path, capsys, flags, message):
    out = str(tmp_path / "tuned.json")
    assert main(["ablate", "--model", "one-layer", "--out", out, *flags.split()]) == 1
    assert message in capsys.readouterr().err
