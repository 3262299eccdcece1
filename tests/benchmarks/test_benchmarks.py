"""The benchmarks, small, as a user runs them."""

import json

import jax
import numpy as np
import pytest
import tiny

import atom_jax
from atom_jax.entrypoints.cli import main
from atom_jax.kernels import OPS
from atom_jax.kernels.paged_attention import xla
from atom_jax.research import ablation
from atom_jax.research.ablation import timing
from benchmarks import (
    gradient,
    grpo,
    notebook,
    perplexity,
    serving,
    streaming,
    trained_drafter,
    workbench,
)


@pytest.fixture(autouse=True)
def only_built_in_backends(monkeypatch):
    for op in OPS.values():
        monkeypatch.setattr(op, "backends", {backend.name: backend for backend in op.built_in})


@pytest.mark.slow
def test_the_command_writes_its_report_and_plots(tmp_path):
    assert main(["ablate", "--repeats", "2", "--out", str(tmp_path / "cpu.json")]) == 0
    report = json.loads((tmp_path / "cpu.json").read_text())
    assert {"card", "versions", "commit", "ceilings"} <= set(report)
    assert {row["op"] for row in report["ops"] if row["us"] > 0} == set(OPS)
    assert len({row["switch"] for row in report["end_to_end"] if row["tokens_per_s"] > 0}) == 8
    assert {path.stem for path in tmp_path.glob("*.png")} == {
        f"cpu-{part}" for part in (*ablation.PARTS, "roofline")
    }
    assert {len(row["readings"]) for row in report["ops"] + report["end_to_end"]} == {2}


def test_two_reports_differ_clearly_only_if_their_readings_lie_apart(tmp_path, capsys):
    def report(times, rates):
        op = {"op": "linear", "shape": "s", "variant": "xla", "us": times[1], "readings": times}
        run = {"switch": "defaults", "workload": "w", "tokens_per_s": rates[1], "readings": rates}
        return {"ops": [op, op | {"variant": "mine", "failure": "no"}], "end_to_end": [run]}

    before, after = report([9, 10, 11], [90, 100, 110]), report([4, 5, 6], [105, 106, 120])
    assert ablation.compare(before, after) == [
        ("linear | s | xla", pytest.approx(2), True),
        ("defaults | w", pytest.approx(1.06), False),
    ]
    assert ablation.compare(before, after | {"ops": []}).unmatched == ("linear | s | xla",)
    files = [tmp_path / "before.json", tmp_path / "after.json"]
    files[0].write_text(json.dumps(before), "utf-16")  # as PowerShell saves it
    files[1].write_text("{}")
    assert main(["ablate", "--compare", *map(str, files)]) == 1
    assert "after.json has no measurements" in capsys.readouterr().err


def test_a_kernels_wait_and_the_copies_between_kernels_do_not_count():
    spans_us = [(1, 10, 410), (2, 11, 414), (1, 500, 900), (2, 850, 906)]  # two runs, and a gap
    spans_us += [(3, 0, 9), (4, 480, 490)]
    events = " ".join(
        f"events {{metadata_id: {name} offset_ps: {start}000000 duration_ps: {end - start}000000}}"
        for name, start, end in spans_us
    )
    names = " ".join(
        f'event_metadata {{key: {key} value {{id: {key} name: "{name}"}}}}'
        for key, name in enumerate(["attend", "merge", "MemcpyD2D", "Memset 3"], 1)
    )
    profile = jax.profiler.ProfileData.from_text_proto(
        f'planes {{name: "/device:GPU:0" lines {{name: "Stream #14(Compute)" {events}}} {names}}}'
        f'planes {{name: "/host:CPU" lines {{name: "Stream of the host" {events}}} {names}}}'
    )
    seconds, by_kernel = timing.kernel_times(profile, runs=2)
    assert by_kernel == pytest.approx({"attend": 400e-6, "merge": 5e-6})
    assert seconds == pytest.approx(405e-6)


def test_a_profile_without_kernels_gives_no_time(monkeypatch):
    monkeypatch.setattr(timing, "on_gpu", lambda: True)
    with pytest.raises(RuntimeError, match="saw no GPU kernel"):
        timing.device_clock(jax.numpy.negative, 1.0)


@pytest.mark.slow
def test_a_users_backend_is_timed_only_if_it_is_right():
    def unscaled(queries, pages, batch, *, scale, window):
        return xla.attend(queries, pages, batch, scale=1, window=window)

    atom_jax.register_backend("attention", r"mine $\x$", xla.attend)
    atom_jax.register_backend("attention", "wrong", unscaled)
    atom_jax.register_backend("attention", "broken", lambda: None)
    atom_jax.register_backend("draw", "unfiltered", lambda x, rows, num_tokens: x.argmin(1))
    cases = [ablation.Attention("two", [(1, 70), (1, 9)], kv_heads=1, head_dim=16)]
    cases[0].calls = 1
    report = ablation.run(
        ["attention", "draw"], cases=[*cases, ablation.Draw("k", 4, 300, top_k=9)]
    )
    rows = {row["variant"]: row for row in report["ops"]}
    assert {name for name, row in rows.items() if "us" in row} == {"xla", r"mine $\x$"}
    assert "against the reference" in rows["wrong"]["failure"]
    assert "against the reference" in rows["unfiltered"]["failure"]
    assert "TypeError" in rows["broken"]["failure"]
    ablation.plot(report)["attention"].draw_without_rendering()


@pytest.mark.slow
def test_the_streaming_benchmark(folder):
    *_, report = streaming.measure(str(folder), 0.02, 1, **tiny.SIZES)
    assert [run["tokens_per_s"] > 0 for run in report["runs"].values()] == [True] * 5
    constrained = report["runs"]["streamed with a schema, first come"]
    assert constrained["characters"] >= constrained["tokens"]["output"] / 4


@pytest.mark.slow
def test_the_serving_benchmark(folder, tmp_path):
    lengths = ["--streams", "2", "--rounds", "1", "--input-len", "5", "--output-len", "6"]
    given = ["--model", str(folder), "--options", json.dumps(tiny.SIZES), *lengths]
    serving.main([*given, "--out", str(tmp_path / "out.json")])
    (run,) = json.loads((tmp_path / "out.json").read_text())["runs"].values()
    assert [side["output_tokens"] for side in run.values()] == [12, 12]


@pytest.mark.slow
def test_the_notebook_benchmark(folder):
    assert list(notebook.waits(str(folder), 0.01)["seconds"]) == ["load", *notebook.CALLS]


@pytest.mark.slow
def test_a_drafter_can_be_trained():
    text, _ = trained_drafter.read_library()
    batch = trained_drafter.windows(text, 2, 32, np.random.default_rng(0))
    target, drafter = trained_drafter.random_models(width=32, layers=5)
    before = jax.jit(trained_drafter.drafter_loss)(drafter, batch, target)
    _, facts = trained_drafter.train(
        drafter, trained_drafter.drafter_loss, lambda: batch, 1, target
    )
    assert facts["loss"] < before


@pytest.mark.slow
def test_the_workbench_benchmark(params):
    *_, report = workbench.measure(params, workbench.PARTS, 0.02, **tiny.SIZES)
    assert [run["share_of_plain"] > 0 for run in report["probes"].values()] == [True] * 3
    assert len(report["update"]["ms"]) == 10
    assert report["adapters"]["share_of_base"] > 0
    assert report["gap"]["largest"] < 1e-4 < -report["gap"]["mean_logprob"]
    json.dumps(report)


@pytest.mark.slow
def test_the_grpo_benchmark(params):
    report = grpo.measure(params, grpo.Sizes(2, 20, 2, 4), **tiny.SIZES)
    assert list(report["seconds"])[::3] == ["sample", "gradient"]


@pytest.mark.torch
@pytest.mark.parametrize("library", gradient.LIBRARIES)
def test_the_gradient_benchmark(library, folder, monkeypatch):
    monkeypatch.setattr(gradient, "SHAPES", [(2, 32, 16)])
    assert gradient.measure(library, str(folder), 0.5)["shapes"]["2 x (16 + 8)"]["tokens_per_s"] > 0


@pytest.mark.slow
def test_the_perplexity_benchmark(folder, params, monkeypatch):
    names = "plain", "fp8, inputs rounded too"
    monkeypatch.setattr(perplexity, "SCHEMES", {name: perplexity.SCHEMES[name] for name in names})
    text = "Rivers flow south. " * 9
    plain, packed = perplexity.measure(str(folder), text, 1, 24)
    ids = np.array(params.tokenizer.encode(text)[:24])
    logprobs = jax.nn.log_softmax(atom_jax.forward(params, ids[None]))[0, np.arange(23), ids[1:]]
    assert plain["perplexity"] == pytest.approx(np.exp(-logprobs.mean()), rel=1e-3)
    assert packed["perplexity"] != plain["perplexity"]
    assert packed["layer_bytes"] < plain["layer_bytes"] / 3


def test_a_plot_has_room_for_a_switch_that_beats_the_defaults():
    rates = {"defaults": 10, "mine": 50}
    runs = [{"switch": s, "workload": "offline", "tokens_per_s": r} for s, r in rates.items()]
    figure = ablation.plot({"card": "c", "model": "m", "end_to_end": runs})["end-to-end"]
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert max(label.get_window_extent().x1 for label in axes.texts) < axes.bbox.x1
