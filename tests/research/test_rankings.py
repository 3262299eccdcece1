"""Which strategies a ranking tries, its frontier and its plot."""

import pytest
from matplotlib.figure import Figure

import atom_jax
from atom_jax.config import LoadOptions
from atom_jax.entrypoints.cli import main
from atom_jax.research import candidates, virtual
from atom_jax.research.strategies import strategies

LLAMA = "llama-3.1-8b"
WIDE = {**atom_jax.RULES["megatron"], "mlp": ("wide", "tensor")}


@pytest.fixture
def no_collectives(monkeypatch):
    monkeypatch.setattr(virtual, "_compiled", {})
    monkeypatch.setattr(virtual, "_compile_elsewhere", lambda programs: [[]] * len(programs))


def tried(devices, rules, training=False):
    config = candidates.read(LLAMA, LoadOptions()).config
    return [
        (name, {axis: size for axis, size in parallel.mesh.items() if size > 1})
        for name, parallel in strategies(config, devices, rules, training)
    ]


def test_own_rules_add_the_meshes_on_which_they_differ_from_the_built_in_ones():
    built_in, with_own = tried(4, None), tried(4, {"mine": WIDE})
    assert with_own[: len(built_in)] == built_in
    assert {name for name, _ in with_own[len(built_in) :]} == {"mine"}
    meshes = [mesh for _, mesh in with_own[len(built_in) :]]
    assert {"wide": 4} in meshes
    assert {"wide": 2, "tensor": 2} in meshes
    assert all("wide" in mesh for mesh in meshes)
    assert tried(4, dict(atom_jax.RULES["megatron"])) == built_in
    assert tried(2, WIDE)[-1] == ("own", {"wide": 2})
    assert tried(2, [WIDE, {"mlp": "x"}])[-2:] == [("own 1", {"wide": 2}), ("own 2", {"x": 2})]


def test_training_tries_fsdp_and_no_pipeline():
    found = tried(4, None, training=True)
    assert ("fsdp", {"fsdp": 2, "tensor": 2}) in found
    assert not any("pipeline" in mesh for _, mesh in found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": {"mpl": "x"}}, "nearest known one is 'mlp'"),
        ({"rules": "megatron"}, "tries the built-in rules anyway"),
        ({"rules": {"odd": {"heads": "x"}}}, "No mesh of 3 devices suits the rules 'odd'.*divide"),
        ({"rules": {"mlp": None}}, "name no mesh axis"),
        ({"rules": {"mlp": 2}}, "must be the name of a mesh axis"),
        ({"batch": []}, "batch is empty"),
        ({"batch": [1, -1]}, "batch must be"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        atom_jax.rank_plans(LLAMA, 3, **options)


def test_a_plans_options_give_that_plan_again(no_collectives):
    (own,) = (p for p in atom_jax.rank_plans(LLAMA, 2, rules=WIDE) if p.rules == "own")
    assert own.strategy == "wide 2, own rules"
    assert atom_jax.plan(LLAMA, **own.options) == own


def test_a_split_context_holds_and_hastens_one_long_request(no_collectives):
    ranking = atom_jax.rank_plans(LLAMA, 2, batch=1, context=131_072)
    plans = {plan.strategy: plan for plan in ranking}
    split, whole = plans["context 2, megatron rules"], plans["data 2"]
    assert split.stages[0].weight_bytes == whole.stages[0].weight_bytes
    assert split.kv_cache_tokens == pytest.approx(2 * whole.kv_cache_tokens, rel=0.02)
    half_the_keys = 131_072 * 32 * 2 * 8 * 128 * 2 / 2  # in bytes, read at about 3 TB/s
    assert whole.step_seconds - split.step_seconds == pytest.approx(half_the_keys / 3e12, rel=0.15)


def test_the_frontier_is_what_nothing_beats_and_the_plot_shows_every_plan(no_collectives):
    ranking = atom_jax.rank_plans("qwen2-0.5b", 2, batch=[1, 64, 4096], context=8192)
    points = {(p.step_seconds, p.tokens_per_second) for p in ranking if p.fits}
    assert not ranking[-1].fits
    best = {a for a in points if not any(b != a and b[0] <= a[0] and b[1] >= a[1] for b in points)}
    assert {(p.step_seconds, p.tokens_per_second) for p in ranking.frontier} == best
    *lines, frontier = ranking.plot(Figure().subplots()).lines
    assert {line.get_label() for line in lines} == {p.strategy for p in ranking if p.fits}
    for drawn, expected in (lines, points), ([frontier], best):
        found = {tuple(point) for line in drawn for point in line.get_xydata()}
        assert found == {(seconds * 1e3, rate) for seconds, rate in expected}


def test_the_command_prints_the_frontier_and_draws(no_collectives, tmp_path, capsys):
    flags = ["--devices", "1", "--train", "lora", "--batch", "1,8", "--plot", tmp_path / "a.png"]
    assert main(["plan", "qwen2-0.5b", *map(str, flags)]) == 0
    assert "1 to 8 sequences" in capsys.readouterr().out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
