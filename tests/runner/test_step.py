"""The engine as a GPU runs it: fused programs, several steps a launch, and throttled prefill."""

import dataclasses
import gc
import importlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import atom_jax
from atom_jax import SamplingParams, StructuredOutputsParams
from atom_jax.checkpoints import open_model
from atom_jax.config import parse_options
from atom_jax.engine.hook_inputs import hooks_of
from atom_jax.kernels import OPS, Backend, Kernels
from atom_jax.kernels.linear import ACTIVATIONS
from atom_jax.kernels.paged_attention.layout import is_narrow
from atom_jax.kernels.quantized import FP8
from atom_jax.models import layers
from atom_jax.models.graph import graph_of
from atom_jax.models.ops import Ops
from atom_jax.runner import Runner, buckets, compile_workers, inputs, programs, runner_spec
from atom_jax.runner.hooks import HookInputs
from atom_jax.sampling.metadata import blank_metadata
from atom_jax.scheduler import Plan
from atom_jax.scheduler.cascade import CascadeGroups


def test_one_program_equals_the_parts(llm, fused):
    prompts = tiny.random_prompts(3, 50, 21, shared=20)
    expected, engine = tiny.ids(tiny.run(llm, prompts)), fused()
    pool = engine._engine.executor.runners[0].stages[0].state
    assert tiny.ids(tiny.run(engine, prompts)) == expected
    assert all(array.is_deleted() for array in jax.tree.leaves(pool))
    assert not llm.params.weights["embed"]["tokens"].is_deleted()


def test_grammars_beside_free_text(llm, fused):
    forms = [StructuredOutputsParams(regex="[a-f]{20}"), None, StructuredOutputsParams(regex="x+y")]
    each = [SamplingParams(seed=0, max_tokens=25, structured_outputs=form) for form in forms]
    prompts = tiny.random_prompts(3, 30, 14, shared=32)
    outputs = fused(num_scheduler_steps=4).generate(prompts, each)
    assert tiny.ids(outputs) == tiny.ids(llm.generate(prompts, each))
    assert re.fullmatch("[a-f]{20}", outputs[0].text)


def test_several_steps_a_launch_change_no_token_and_stop_where_told(llm, fused, plans):
    prompts = tiny.random_prompts(3, 30, 14)
    fields = {"seed": 1, "temperature": 1, "top_p": 0.9, "ignore_eos": True}
    stop = tiny.ids(tiny.run(llm, prompts[0], max_tokens=7, **fields))[0][-1]
    each = [SamplingParams(max_tokens=n, stop_token_ids=[stop], **fields) for n in (40, 10, 23)]
    expected = [output.outputs for output in llm.generate(prompts, each)]
    assert expected[0][0].finish_reason == "stop"

    engine = fused(num_scheduler_steps=4)
    assert [output.outputs for output in engine.generate(prompts, each)] == expected
    assert sum(plan.steps == 4 for plan in plans) >= 4
    assert engine._engine.scheduler.replicas[0].state.pool.available == 64


@pytest.mark.parametrize(
    ("model", "given", "for_few", "for_many"),
    [
        ("qwen3-0.6b", {}, 4, 4),
        ("llama-3.1-8b", {"quantization": "fp8"}, 4, 1),
        ("llama-3.1-8b", {}, 1, 1),
        ("qwen3-30b-a3b", {}, 4, 1),
        ("qwen3-30b-a3b", {"num_scheduler_steps": 4}, 4, 4),
    ],
)
def test_short_steps_share_a_launch(model, given, for_few, for_many):
    config = Path(__file__).parents[2] / "benchmarks" / "configs" / model
    loading, parallel, _, options = parse_options(
        {"load_format": "dummy", "dtype": "bfloat16", **given}
    )
    params, _ = open_model(config, loading, parallel, use_tqdm=False)
    spec = runner_spec(params, options, tiny.H100._replace(compute_capability="8.0"))
    steps = {each.rows: each.steps for each in spec.buckets.without_drafts if each.decode_only}
    assert (steps[1], steps[8], steps[16], steps[192]) == (for_few, for_few, for_many, for_many)


@pytest.mark.parametrize("fields", [{"logprobs": 2}, {"presence_penalty": 2, "min_tokens": 6}])
def test_several_steps_a_plan_with_the_later_sampling_stages(llm, fused, plans, fields):
    prompts = tiny.random_prompts(3, 5, 2, shared=32)
    each = [SamplingParams(max_tokens=n, seed=n, ignore_eos=True, **fields) for n in (14, 9)]
    each.insert(1, SamplingParams(max_tokens=7, seed=0, ignore_eos=True))
    expected = [output.outputs[0] for output in llm.generate(prompts, each)]
    engine = fused(num_scheduler_steps=4, reorder_offline=False)
    plans.clear()
    for output, wanted in zip(engine.generate(prompts, each), expected, strict=True):
        assert output.outputs[0].token_ids == wanted.token_ids
        assert output.outputs[0].cumulative_logprob == pytest.approx(wanted.cumulative_logprob)
    assert any(plan.steps == 4 and len(set(plan.reserved)) > 1 for plan in plans)


def test_the_rows_left_in_a_later_step_share_what_all_between_them_did():
    rows = np.arange(5)
    plan = Plan(rows, rows, rows, rows + 90, rows * 0 + 1, np.array([1, 2, 1, 2, 2]), steps=2)
    later = plan._replace(shared_lens=np.array([0, 64, 16, 48, 32])).one_step(1)
    assert (later.slots.tolist(), later.starts.tolist()) == ([1, 3, 4], [92, 94, 95])
    assert later.shared_lens.tolist() == [0, 16, 32]


@pytest.mark.slow
def test_several_steps_a_launch_in_a_large_batch_whose_rows_end_at_different_times(
    llm, fused, plans
):
    prompts = tiny.random_prompts(*[1] * 30, shared=16)
    each = [SamplingParams(max_tokens=5 + i % 11, seed=i, ignore_eos=True) for i in range(30)]
    expected = tiny.ids(llm.generate(prompts, each))
    plans.clear()
    engine = fused(num_scheduler_steps=4, max_num_seqs=24, reorder_offline=False)
    assert tiny.ids(engine.generate(prompts, each)) == expected
    large = [plan for plan in plans if plan.steps == 4 and plan.num_rows > 16]
    assert any(len(set(plan.reserved)) > 1 for plan in large)
    assert tiny.is_idle(engine._engine)


def test_a_row_that_fails_in_a_launch_keeps_its_earlier_tokens(params, fused):
    chain = tiny.scripted(params, ["ok", "▁go", "▁south", "▁flow"])
    chain.weights["embed"]["tokens"][tiny.ID["▁flow"]] = np.nan
    (output,) = tiny.run(fused(chain, num_scheduler_steps=4), [[tiny.ID["ok"]]])
    assert (output.text, output["finish_reason"]) == (" go south flow", "error")


def test_prompts_with_slack_ride_in_small_steps(llm, fused, plans, monkeypatch):
    monkeypatch.setattr(buckets, "MEMORY_BOUND_TOKENS", 8)
    prompts = tiny.random_prompts(30, 30, 30, 32)
    each = [SamplingParams(max_tokens=n, temperature=0, ignore_eos=True) for n in (5, 20, 30, 50)]
    expected = tiny.ids(llm.generate(prompts, each))

    def steps(sampling, **options):
        plans.clear()
        outputs = fused(**options).generate(prompts, sampling)
        assert sampling is not each or tiny.ids(outputs) == expected
        return [plan.num_tokens for plan in plans]

    throttled, first_come = steps(each), steps(each, reorder_offline=False)
    assert (len(throttled), throttled[0], max(throttled[1:])) == (50, 32, 8)
    assert len(first_come) > 50
    assert first_come[:3] == [32] * 3
    assert steps(each[1])[:3] == [32] * 3  # equal lengths leave no slack


def test_a_step_that_would_be_mostly_padding_is_cut(fused, plans, monkeypatch):
    monkeypatch.setattr(buckets, "MEMORY_BOUND_TOKENS", 8)
    for length in (18, 30):
        tiny.run(fused(), tiny.random_prompts(length), max_tokens=1)
    assert [plan.num_tokens for plan in plans] == [16, 2, 30]


def test_the_largest_steps_keep_only_row_ends_and_so_score_no_prompt(
    llm, fused, plans, monkeypatch
):
    monkeypatch.setattr(buckets, "EFFICIENT_TOKENS", 16)
    prompts = tiny.random_prompts(9, 40, 21)
    for fields, largest in [({}, 32), ({"prompt_logprobs": 0}, 16)]:
        expected = tiny.run(llm, prompts, max_tokens=3, **fields)
        plans.clear()
        engine = fused()
        outputs = tiny.run(engine, prompts, max_tokens=3, **fields)
        assert tiny.ids(outputs) == tiny.ids(expected)
        assert max(plan.num_tokens for plan in plans) == largest
        assert any(b.row_ends_only for b in engine._engine.executor.runners[0].buckets_met) == (
            largest == 32
        )
    np.testing.assert_allclose(tiny.scores(outputs[1]), tiny.scores(expected[1]), atol=1e-4)


def test_more_steps_are_narrow_with_fp8_pages(fused):
    def narrow_sizes(**options):
        (runner,) = fused(max_num_batched_tokens=2048, **options)._engine.executor.runners
        general = [b for b in runner.spec.buckets.without_drafts if not b.decode_only]
        return [{b.tokens for b in general if b.narrow == narrow} for narrow in (True, False)]

    assert narrow_sizes() == [{128, 256}, {1, 16, 128, 256, 512, 2048}]
    assert narrow_sizes(kv_cache_dtype="fp8") == [{1, 16, 128, 256, 512}, {128, 256, 512, 2048}]


@pytest.mark.slow
def test_a_step_is_narrow_unless_many_queries_read_the_same_pages(params, fused, monkeypatch):
    seen, step = [], Runner.run_model
    monkeypatch.setattr(Runner, "run_model", lambda *a: (seen.append(a[2].narrow), step(*a))[1])
    monkeypatch.setattr(buckets, "_DECODE_ROWS", ())
    sizes = {"max_num_seqs": 32, "num_gpu_blocks_override": 256}
    for shared, narrow in [(0, True), (64, False)]:
        prompts = tiny.random_prompts(*[2] * 20, shared=shared)
        seen.clear()
        outputs = tiny.run(fused(**sizes), prompts, max_tokens=9)
        assert seen[5:7] == [narrow] * 2  # all are decoding by then
        assert tiny.ids(outputs[:2]) == tiny.ids(
            tiny.run(tiny.engine(params), prompts[:2], max_tokens=9)
        )
    assert not is_narrow(np.array([1, 200]), np.array([500, 4000]), shared_tokens=0, group=2)


def test_decodes_get_a_bucket_of_their_own_unless_long_or_shared(fused):
    (runner,) = fused(max_num_seqs=256, max_num_batched_tokens=512)._engine.executor.runners
    sizes = dataclasses.replace(runner.spec.buckets, kv_heads=8)

    def bucket(lengths, shared=0):
        rows, ones = np.arange(len(lengths)), np.ones(len(lengths), int)
        plan = Plan(rows, rows, rows, np.array(lengths), ones, ones)
        found = sizes.for_plan(plan._replace(shared_lens=(rows > 0) * shared), plain_draws=True)
        assert found in sizes.without_drafts
        return found.tokens, found.decode_only

    padded = [bucket([600] * rows)[0] for rows in (1, 2, 9, 17, 33, 65, 97, 129, 193)]
    assert padded == [1, 8, 16, 32, 64, 96, 128, 192, 256]
    assert bucket([600] * 24) == bucket([600] * 24, shared=16) == (32, True)
    assert bucket([600] * 24, shared=512) == bucket([30_000] + [600] * 23) == (128, False)


def test_an_interrupt_before_all_prompts_are_queued_spares_other_requests(fused, monkeypatch):
    engine, thresholds = fused(), gc.get_threshold()
    engine.add_request("mine", [5, 6], SamplingParams(max_tokens=3, ignore_eos=True))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "forward", interrupt)
        tiny.run(engine, tiny.random_prompts(40, 40))
    assert gc.get_threshold() == thresholds
    (*_, last) = (output for _ in range(9) for output in engine.step())
    assert (last["finish_reason"], len(last["token_ids"])) == ("length", 3)


@given(st.lists(st.tuples(st.integers(0, 5), st.lists(st.integers(0, 2), max_size=4))), st.data())
def test_neighbours_are_told_exactly_what_they_share(admissions, data):
    prefixes, pages = CascadeGroups(6), {}
    for slot, held in admissions:
        pages[slot] = tuple(held)
        prefixes.enter(slot, pages[slot])
    slots = np.array([slot for slot in pages if data.draw(st.booleans())], int)
    plan = prefixes.arrange(Plan(slots, slots, slots + 1, slots, slots, slots), page_size=1)
    shared = np.zeros_like(slots) if plan.shared_lens is None else plan.shared_lens
    assert sorted(plan.slots) == sorted(slots)
    np.testing.assert_array_equal(plan.tickets, plan.slots + 1)
    lists = [pages[slot] for slot in plan.slots]
    for before, ours, count in zip([(), *lists], lists, shared, strict=False):
        assert before[:count] == ours[:count]
    distinct = {held[:end] for held in lists for end in range(1, len(held) + 1)}
    assert sum(map(len, lists)) - shared.sum() == len(distinct)


@pytest.mark.slow
def test_every_triton_kernel_in_one_engine(folder, fused):
    hints = []

    def attend(queries, pages, batch, **options):
        jax.debug.callback(hints.append, batch.shared_lens)
        triton = importlib.import_module("atom_jax.kernels.paged_attention.triton")
        return triton.attend(queries, pages, batch, tiles=triton.Tiles(context=16), **options)

    with_triton = {name: op for name, op in OPS.items() if "triton" in op.backends}
    for name, op in with_triton.items():
        run = attend if name == "attention" else op.named("triton").run
        atom_jax.register_backend(name, "interpreted", run)
    sizes = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 1}
    params = tiny.load(folder, load_format="dummy", hf_overrides=sizes)
    prompts = tiny.random_prompts(3, 9, shared=36)
    prompts.insert(1, [7, 8])
    ours, expected = (
        tiny.run(fused(params, kernel_backends=backends), prompts, max_tokens=4, logprobs=0)
        for backends in (dict.fromkeys(with_triton, "interpreted"), {})
    )
    assert tiny.ids(ours) == tiny.ids(expected)
    totals = [[output.outputs[0].cumulative_logprob for output in run] for run in (ours, expected)]
    np.testing.assert_allclose(*totals, atol=1e-4)
    assert max(hint.max() for hint in hints) == 32


@pytest.mark.slow
def test_stored_programs_are_used_unless_damaged_or_the_model_was_edited(
    folder, fused, tmp_path, monkeypatch, caplog, no_compile_cache
):
    sizes = {"max_num_batched_tokens": 1, "num_scheduler_steps": 2, "enforce_eager": False}

    def start():
        jax.clear_caches()
        with tiny.compilations() as lowered:
            tokens = tiny.ids(tiny.run(fused(folder, **sizes), [5, 6, 7], logprobs=None))
        return tokens, any("_step" in name for name in lowered)

    monkeypatch.setattr("atom_jax.runner.store.folder", lambda: tmp_path)
    expected = tiny.ids(tiny.run(tiny.engine(folder), [5, 6, 7]))
    assert [start(), start()] == [(expected, True), (expected, False)]

    (stored,) = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:-99])
    assert start() == (expected, True)
    assert "compiled again" in caplog.text

    monkeypatch.setattr(layers.MLP, "__call__", lambda self, x, *_, **__: x)
    try:
        tokens, compiled = start()
    finally:
        jax.clear_caches()
    assert compiled
    assert tokens != expected


@pytest.mark.slow
def test_workers_compile_the_steps_unless_the_code_was_edited(folder, fused, monkeypatch, caplog):
    def start():
        jax.clear_caches()
        caplog.clear()
        engine = fused(folder, max_num_batched_tokens=1, num_scheduler_steps=2, enforce_eager=False)
        return tiny.ids(tiny.run(engine, [5, 6, 7], logprobs=None))

    caplog.set_level("DEBUG", "atom_jax")
    monkeypatch.setattr(compile_workers, "num_workers", lambda buckets: 1)
    expected = tiny.ids(tiny.run(tiny.engine(folder), [5, 6, 7]))
    with monkeypatch.context() as patch:  # only the workers can trace this program
        patch.setattr(programs, "lax", None)
        assert start() == expected
    assert "without workers" not in caplog.text

    monkeypatch.setitem(ACTIVATIONS, "silu", jax.nn.tanh)
    try:
        assert start() != expected
    finally:
        jax.clear_caches()
    assert "has changed the code" in caplog.text


@pytest.mark.slow
def test_each_scheme_has_stored_programs_of_its_own(
    params, fused, tmp_path, monkeypatch, no_compile_cache
):
    def tokens(scheme):
        llm = fused(
            atom_jax.quantize(params, scheme), max_num_batched_tokens=1, enforce_eager=False
        )
        return tiny.ids(tiny.run(llm, [5, 6, 7], logprobs=None))

    monkeypatch.setattr("atom_jax.runner.store.folder", lambda: tmp_path)
    assert tokens("nf4") == tokens("nf4") != tokens("fp4")
    assert len(list(tmp_path.iterdir())) == 2


POINTS = "embed", "q", "z", "attention", "router", "experts", "mlp", "residual"


def steering_and_capture(params, tokens):
    """At every point of the first layer."""
    steering = [atom_jax.Intervention(point, 0, lambda x, token, k: x * k, 2) for point in POINTS]
    options = SamplingParams(interventions=steering, capture=dict.fromkeys(POINTS, 0))
    hook_set = hooks_of(options, graph_of(params.config), params.dtype, "").hook_set
    tables = ((np.zeros(4, np.int32),),) * len(POINTS)
    return HookInputs(np.zeros((len(POINTS), tokens), np.int32), tables, hook_set)


@pytest.mark.parametrize(
    ("tokens", "rules", "packed"),
    [
        (1, None, False),
        (16, None, False),
        (1, "megatron", False),
        (16, "sequence-parallel", False),
        (16, "megatron", "mixtral"),
        (16, "megatron", "llama"),
    ],
)
@pytest.mark.parametrize("attention", ["triton", pytest.param("mosaic", marks=pytest.mark.mosaic)])
def test_the_step_lowers_for_cuda(folder, fused, attention, tokens, rules, packed, real_triton):
    """The interpreters accept much that the compilers do not."""
    sizes = {"head_dim": 64, "num_hidden_layers": 1, "num_attention_heads": 8}
    sizes |= {} if packed == "mixtral" else {"attention_bias": True}
    mesh = {"rules": rules, "tensor_parallel_size": 4} if rules else {}
    if packed:
        sizes |= {"model_type": packed, "hidden_size": 256, "intermediate_size": 512}
        mesh |= {"quantization": "int4", "enable_expert_parallel": packed == "mixtral"}
    params = tiny.load(folder, dtype="float16", load_format="dummy", hf_overrides=sizes, **mesh)
    (runner,) = fused(params, kv_cache_dtype="fp8" if packed else "auto")._engine.executor.runners
    (stage,), bucket = runner.stages, runner.spec.buckets.for_tokens(tokens)
    names = dict.fromkeys(OPS, "triton") | {"attention": attention, "linear": attention}
    del names["flash_attention"]  # the differentiable pass's
    kernels = Kernels(**{op: Backend(name, OPS[op].named(name).run) for op, name in names.items()})
    gpu, split = tiny.an_h100(), stage.layout.split
    if rules:
        gpu = split.mesh.update(abstract_device=gpu.abstract_device)
        split = dataclasses.replace(split, mesh=gpu)
    model = stage.model._replace(ops=Ops(kernels, split))
    step = inputs.with_metadata(inputs.blank_step(bucket, 1), blank_metadata(bucket.rows, 4))
    floats = {"uint8": FP8, "uint16": np.float16}  # a CPU keeps them as bits
    pool = jax.tree.map(lambda x: x.view(floats.get(x.dtype.name, x.dtype)), stage.state)
    arrays = params.weights, pool, None, stage.last_tokens, None, step
    hooks = {"hooks": steering_and_capture(params, tokens)} if packed == "mixtral" else {}
    with jax.sharding.use_abstract_mesh(gpu):
        traced = programs.fused(True).step.trace(*arrays, model=model, bucket=bucket, **hooks)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "xla.gpu.triton" in text
    assert len(traced.out_info[-1]) == len(POINTS) * bool(hooks)
    matmuls = {False: 0, "mixtral": 2, "llama": 3}[packed]  # of shapes that differ
    assert text.count("@mosaic_gpu") == (2 + matmuls) * (attention == "mosaic")
    assert ("mhlo.num_partitions = 4" in text) == bool(rules)
