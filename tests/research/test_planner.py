"""The planner, against the engine's own compiled step and recorded measurements."""

import collections
import json
import re
import resource
import subprocess
import sys
from xml.etree import ElementTree

import jax
import pytest
import tiny

import atom_jax
from atom_jax.entrypoints.cli import main
from atom_jax.research import Card, collectives, timing
from benchmarks import planner as benchmark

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


@pytest.mark.parametrize(
    "groups", ["{{0,1},{2,3}}", "[2,2]<=[4]", "mesh['a'=2,'b'=2] {'b'}", "mesh['a'=4] {'a':(1)2}"]
)
def test_every_spelling_of_a_collectives_groups(groups):
    line = f"%r = f32[8,3]{{1,0}} reduce-scatter(%x), replica_groups={groups}, "
    line += 'dimensions={0}, metadata={op_name="jit(_step)/mlp/shard_map"}'
    (found,) = collectives.parse(line, "bfloat16", 4, 3)
    assert (*found, found.bytes) == ("reduce-scatter", "mlp", (16, 3), "bfloat16", 2, 1, 96)


def test_calibrated_on_other_shapes_it_predicts_llama_within_15_percent():
    rows = json.loads((RESULTS / "h100-planner.json").read_text())["steps"]
    assert benchmark.calibrate(rows) == pytest.approx(timing.Calibration(), rel=0.02)
    held_out = [row for row in rows if row["shape"] == benchmark.HELD_OUT]
    assert [row["batch"] for row in held_out] == [1, 64, 256, 0]
    for row in held_out:
        step = {name: row[name] for name in ("batch", "context", "prompt_tokens")}
        plan = atom_jax.plan(benchmark.CONFIGS / benchmark.HELD_OUT, **step)
        assert plan.step_seconds * 1e3 == pytest.approx(row["ms"], rel=0.15)
    assert plan.stages[0].weight_bytes == 2 * 8_030_261_248  # the model card's count
    measured = json.loads((RESULTS / "h100-llama-3.1-8b.json").read_text())["engines"]["atom_jax"]
    assert plan.kv_cache_tokens == pytest.approx(measured["kv_cache_tokens"], rel=0.02)


@pytest.mark.slow
def test_ranking_llama_2_70b_from_the_command_line():
    config = benchmark.CONFIGS / "llama-2-70b" / "config.json"
    command = [sys.executable, "-m", "atom_jax", "plan", config, "--devices", "4"]
    rows = subprocess.check_output(command, text=True).splitlines()[3:]
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss < 4 << 20
    assert len(rows) == 12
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
    monkeypatch.setattr(collectives, "_compile_elsewhere", None)
    model = benchmark.CONFIGS / "llama-2-70b"
    flags = ["-pp", "3", "-dp", "2", "--pipeline-layers", "30,30,20", "--card", "A100-80GB"]
    assert main(["plan", str(model), *flags]) == 0
    table = capsys.readouterr().out
    assert re.findall(r"^\d +(\d+-\d+)", table, re.M) == ["0-29", "30-59", "60-79"]
    assert re.search(r"hand-over +hidden +float16\[128, 8192\] +2,097,152", table)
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
        ({"enforce_eager": True}, "Unknown planning option"),
        ({"tensor_parallel_size": 4}, "sizes that work are 1, 2"),
    ],
)
def test_bad_input_is_named(folder, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        atom_jax.plan(folder, **options)
