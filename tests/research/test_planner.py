"""The planner, against the engine's own compiled step and recorded measurements."""

import collections
import json
import re
import sys
from xml.etree import ElementTree

import jax
import pytest
import tiny

import atom_jax
from atom_jax.entrypoints.cli import main
from atom_jax.research import Card, collectives, virtual
from benchmarks import planner as benchmark
from benchmarks.batch import output_and_peak
from benchmarks.report.bench import rate_of, read_run

RESULTS = benchmark.CONFIGS.parent / "results"


@pytest.mark.slow
@pytest.mark.parametrize("rules", atom_jax.RULES)
def test_it_lists_the_collectives_of_the_engines_step(awkward, fused, rules):
    sizes = {"max_num_batched_tokens": 16, "block_size": 4}
    llm = fused(awkward, tensor_parallel_size=4, rules=rules, num_gpu_blocks_override=20, **sizes)
    compiled = collections.Counter(collectives.parse(tiny.compiled_step(llm), "float16", 4, 352))
    step = {"batch": 4, "prompt_tokens": 12, "context": 9, "max_num_seqs": 4, "dtype": "float16"}
    (stage,) = atom_jax.plan(awkward, {"tensor": 4}, rules, **step, **sizes).stages
    assert {one._replace(times=1): one.times for one in stage.collectives} == compiled
    own = atom_jax.plan(llm.params, **step, **sizes)
    assert (own.rules, own.stages) == (rules, (stage,))
    held = sum(leaf.addressable_shards[0].data.size for leaf in jax.tree.leaves(llm.params))
    assert stage.weight_bytes == 2 * held
    sizes = {(one.kind, one.part): one.bytes for one in stage.collectives}
    assert sizes["all-gather", "logits"] == 4 * 352 * 4
    if rules != "weight-gathered":
        assert {size for (_, part), size in sizes.items() if part != "logits"} == {16 * 48 * 2}


@pytest.mark.slow
def test_a_split_context_has_the_engines_collectives(folder, fused):
    layout = {"mesh": {"context": 2}, "max_num_batched_tokens": 16}
    llm = fused(folder, num_gpu_blocks_override=64, **layout)
    vocab = llm.params.config.vocab_size
    compiled = collections.Counter(collectives.parse(tiny.compiled_step(llm), "float16", 2, vocab))
    step = {"batch": 4, "prompt_tokens": 12, "context": 9, "max_num_seqs": 4, "dtype": "float16"}
    (stage,) = atom_jax.plan(folder, **step, **layout).stages
    assert {one._replace(times=1): one.times for one in stage.collectives} == compiled
    assert ("all-reduce", "attention", "float32") in {(c.kind, c.part, c.dtype) for c in compiled}


@pytest.mark.parametrize(
    "groups", ["{{0,1},{2,3}}", "[2,2]<=[4]", "mesh['a'=2,'b'=2] {'b'}", "mesh['a'=4] {'a':(1)2}"]
)
def test_every_spelling_of_a_collectives_groups(groups):
    line = f"%r = f32[8,3]{{1,0}} reduce-scatter(%x), replica_groups={groups}, "
    line += 'dimensions={0}, metadata={op_name="jit(_step)/mlp/shard_map"}'
    (found,) = collectives.parse(line, "bfloat16", 4, 3)
    assert (*found, found.bytes) == ("reduce-scatter", "mlp", (16, 3), "bfloat16", 2, 1, 96)


def test_a_collective_counts_once_for_each_turn_of_the_loops_around_it():
    hlo = """HloModule step

%inner (x: f32[4]) -> f32[4] {
  %r = f32[4]{0} all-reduce(%x), replica_groups={{0,1}}, to_apply=%sum
}

%outer (x: f32[4]) -> f32[4] {
  %w = f32[4] while(%x), condition=%c, body=%inner, backend_config={"known_trip_count":{"n":"3"}}
}

ENTRY %main (x: f32[4]) -> f32[4] {
  %g = f32[8]{0} all-gather(%x), replica_groups={{0,1}}
  %w = f32[4] while(%x), condition=%c, body=%outer, backend_config={"known_trip_count":{"n":"5"}}
}"""
    kinds = collections.Counter(one.kind for one in collectives.parse(hlo, "float16", 2, 9))
    assert kinds == {"all-gather": 1, "all-reduce": 15}


def test_the_published_predictions_are_todays_and_within_15_percent_of_the_first_measurements():
    published = json.loads((RESULTS / "cpu-planner.json").read_text())["steps"]
    measured = json.loads((RESULTS / "h100-planner.json").read_text())["steps"]
    rows = [row for row in published if row["file"] == "h100-planner.json"]
    assert [row["ms"] for row in rows] == [row["ms"] for row in measured]
    for row in rows:
        assert benchmark.predicted(row)["predicted_ms"] == row["predicted_ms"]
        assert row["predicted_ms"] == pytest.approx(row["ms"], rel=0.15)


def test_a_small_model_runs_at_the_hosts_pace_unless_steps_share_a_launch():
    model, step = benchmark.CONFIGS / "qwen3-0.6b", {"batch": 1, "context": 384}
    for file, steps in ("h100-qwen3-0.6b.json", None), ("h100-single-steps.json", 1):
        measured = rate_of(read_run(RESULTS / file), "latency")
        plan = atom_jax.plan(model, **step, num_scheduler_steps=steps)
        assert plan.tokens_per_second == pytest.approx(measured, rel=0.15)
        assert ("at the host's pace" in repr(plan)) == bool(steps)


@pytest.mark.slow
def test_the_benchmark_measures_and_then_predicts(tmp_path):
    out, cases = tmp_path / "steps.json", ["--cases", "decode-64", "prompt"]
    benchmark.main(["measure", "--models", "tiny", *cases, "--scale", "0.03125", "--out", str(out)])
    assert "predicted" not in out.read_text()
    benchmark.main(["predict", str(out), "--out", str(out)])
    steps = json.loads(out.read_text())["steps"]
    assert [(step["batch"], step["prompt_tokens"]) for step in steps] == [(2, 0), (0, 64)]
    assert all(step["ms"] > 0 and step["predicted_ms"] > 0 for step in steps)


def test_it_predicts_llamas_weights_and_pool():
    plan = atom_jax.plan(benchmark.CONFIGS / "llama-3.1-8b")
    assert plan.stages[0].weight_bytes == 2 * 8_030_261_248  # the model card's count
    measured = json.loads((RESULTS / "h100-llama-3.1-8b.json").read_text())["engines"]["atom_jax"]
    assert plan.kv_cache_tokens == pytest.approx(measured["kv_cache_tokens"], rel=0.02)


@pytest.mark.slow
def test_ranking_llama_2_70b_from_the_command_line():
    config = benchmark.CONFIGS / "llama-2-70b" / "config.json"
    command = [sys.executable, "-m", "atom_jax", "plan", config, "--devices", "4"]
    lines, peak = output_and_peak(command)
    assert peak < 4 << 30
    rows = lines[3:]
    assert len(rows) == 18
    assert re.match(r"tensor 4, megatron rules +32\.12", rows[0])
    assert any(re.match(r"data 4 +128\.48 .*does not fit", row) for row in rows[6:])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek-v3"])
def test_each_kind_of_layer_has_its_own_collectives(name, tmp_path, fused):
    folder, sizes = tiny.write_checkpoint(tmp_path, name), {"max_num_batched_tokens": 16}
    llm = fused(tiny.load(folder), tensor_parallel_size=2, num_gpu_blocks_override=64, **sizes)
    vocab = llm.params.config.vocab_size + llm.params.config.vocab_padding
    compiled = collections.Counter(collectives.parse(tiny.compiled_step(llm), "float16", 2, vocab))
    step = {"batch": 4, "prompt_tokens": 12, "context": 9, "max_num_seqs": 4, "dtype": "float16"}
    (stage,) = atom_jax.plan(folder, {"tensor": 2}, **step, **sizes).stages
    assert {one._replace(times=1): one.times for one in stage.collectives} == compiled


def test_a_step_needs_room_for_recurrent_states_and_none_behind_windows():
    hybrid = atom_jax.plan(benchmark.CONFIGS / "qwen3.5-9b", batch=10)
    # 24 layers have 32 float32 matrices of 128 by 128; a token has 8 layers of 4 heads of 256.
    state_in_tokens = (24 * 32 * 128 * 128 * 4) / (8 * 2 * 4 * 256 * 2)
    assert 1 < hybrid.needed_tokens / (10 * (1024 + state_in_tokens)) < 1.15  # with their slots
    # Half of gpt-oss's layers keep 128 tokens.
    windowed = atom_jax.plan(benchmark.CONFIGS / "gpt-oss-20b", batch=10)
    assert 1 < windowed.needed_tokens / (10 * (1024 + 128) / 2) < 1.05


def test_pipelines_and_replicas_need_no_compilation(capsys, monkeypatch):
    monkeypatch.setattr(virtual, "_compile_elsewhere", None)
    model = benchmark.CONFIGS / "llama-2-70b"
    flags = ["-pp", "3", "-dp", "2", "--pipeline-layers", "30,30,20", "--card", "A100-80GB"]
    assert main(["plan", str(model), *flags]) == 0
    table = capsys.readouterr().out
    assert re.findall(r"^\d +(\d+-\d+)", table, re.M) == ["0-29", "30-59", "60-79"]
    assert re.search(r"hand-over +hidden +float16\[64, 8192\] +1,048,576", table)
    assert "tokens a replica" in table
    assert "the weights leave no room" in repr(atom_jax.plan(model))
    assert "the step needs 2,097,152" in repr(atom_jax.plan(model, {"pipeline": 2}, batch=2048))


def test_the_pictures_keep_names_as_text(folder):
    card = Card("<script>&", 1 << 34, 1e12, 1e14)
    plan = atom_jax.plan(
        folder,
        {"<b>": 3, "pipeline": 2},
        {"replicas": "<b>", "layers": "pipeline"},
        card=card,
        context=9,
    )
    for shown, boxes in [(plan, 6 * 4), (atom_jax.research.Ranking([plan]), 3)]:
        page = ElementTree.fromstring(shown._repr_html_())
        assert page.find("pre").text == repr(shown)
        assert len(page.findall(".//{*}rect")) == 3 + boxes
        assert not page.findall(".//{*}script") + page.findall(".//{*}b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"card": "v100"}, "choose one of h100"),
        ({"card": Card("none", 1, 0, 1)}, "above 0"),
        ({"interconnect": "usb"}, "choose one of nvlink4"),
        ({"batch": 0}, "step is empty"),
        ({"batch": -1}, "batch must be"),
        ({"context": 513}, "above the model's 512"),
        ({"max_num_seqs": 8}, "needs max_num_seqs=256"),
        ({"remat": False}, "remat is for a training step"),
        ({"sampling_params": {"logprobs": 1}}, "must be a SamplingParams"),
        ({"train": True}, "train must be one of all, lora"),
        ({"train": "all", "block_size": 8}, "block_size is for an engine's step"),
        ({"train": "all", "lora_rank": 8}, "lora_rank is for train='lora'"),
        ({"train": "all", "optimizer": "adagrad"}, "must be one of adamw"),
        ({"train": "all", "prompt_tokens": 512}, "No token is scored"),
        ({"train": "all", "pipeline_parallel_size": 2}, "has no pipeline"),
        ({"train": "all", "quantization": "fp8"}, "Pass train='lora'"),
        ({"enforce_eager": True}, "Unknown planning option"),
        ({"tensor_parallel_size": 4}, "sizes that work are 1, 2"),
    ],
)
def test_bad_input_is_named(folder, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        atom_jax.plan(folder, **options)
