"""Cache specs: how layers share a pool, and that pages behind a sliding window are freed."""

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import atom_jax
from atom_jax import scheduler
from atom_jax.cache import PagedKV, cache_layout
from atom_jax.requests import Request

GEMMA_3_4B = [PagedKV(4, 256, None if layer % 6 == 5 else 1024) for layer in range(34)]
SPECS = st.none() | st.builds(
    PagedKV, st.sampled_from([1, 2]), st.just(8), st.sampled_from([None, 4, 9, 500])
)


@given(st.lists(SPECS, min_size=1, max_size=24), st.data())
def test_no_two_layers_share_pages_and_none_loses_what_it_reads(specs, data):
    cut = data.draw(st.integers(0, len(specs)))
    stages = [range(cut), range(cut, len(specs))]
    layout = cache_layout(specs, stages, context_length=100)
    for stage, arrays in zip(stages, layout.arrays, strict=True):
        cached = [layer for layer in stage if specs[layer] is not None]
        assert len({layout.places[layer] for layer in cached}) == len(cached)
        for layer in cached:
            place, spec = layout.places[layer], specs[layer]
            assert arrays[place.array].shape(3, 16) == spec.shape(3, 16)
            assert layout.windows[place.group] in (None, spec.window)
    assert list(layout.windows) == sorted(layout.windows, key=lambda window: window or 0)


def test_alike_layers_have_one_group_and_so_do_a_few_windowed_among_many():
    full, windowed = PagedKV(2, 8), PagedKV(2, 8, 16)
    assert cache_layout([windowed] * 4, [range(4)], 1000).windows == (16,)
    assert cache_layout([windowed] * 4, [range(4)], 16).windows == (None,)
    assert cache_layout([windowed] + [full] * 27, [range(28)], 1000).windows == (None,)


def test_gemma_3_holds_over_three_times_the_long_requests():
    """The same bytes, with and without freeing. A pool of 60 GB is about that of an H100."""

    def most_running(specs):
        layout = cache_layout(specs, [range(34)], 131_072)
        page_bytes = 16 * len(layout.windows) * len(layout.arrays[0]) * 2 * 4 * 256 * 2
        config = scheduler.SchedulerConfig(
            num_pages=60 * 10**9 // page_bytes, windows=layout.windows, enable_prefix_caching=False
        )
        state = scheduler.new_state(config)
        for index in range(256):
            state = scheduler.add(state, Request(index, (index,) * 8000, max_tokens=1000))
        while (after := scheduler.schedule(state))[1].chunks:
            state, _ = scheduler.commit(*after, np.zeros(after[1].num_rows, int))
        return state.num_running

    assert most_running(GEMMA_3_4B) >= 3 * most_running([PagedKV(4, 256)] * 34) > 100


@pytest.mark.slow
def test_a_windowed_model_generates_far_past_what_its_pool_holds(tmp_path):
    params = tiny.load(tiny.write_checkpoint(tmp_path, "mistral-window"))
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 3}
    llm = tiny.engine(params, **sizes)
    assert (llm.kv_cache_tokens, llm.max_model_len) == (48, 4096)
    (output,) = tiny.run(llm, [tiny.prompt_of("mistral-window")[0][:70]], max_tokens=400)
    tokens = output["token_ids"]
    assert tokens[:20] == tiny.expected()["greedy"]["mistral-window"]
    logits = atom_jax.forward(params, np.array([output.prompt_token_ids + tokens]))
    assert logits[0, 69:-1].argmax(-1).tolist() == tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"num_scheduler_steps": 3}, {"pipeline_parallel_size": 2}],
    ids=str,
)
def test_kinds_of_layer_share_a_tight_pool_with_prefix_caching(tmp_path, options):
    name = "qwen2-some-layers"
    params = tiny.load(tiny.write_checkpoint(tmp_path, name))
    prompt, expected = tiny.prompt_of(name)[0][:70], tiny.expected()["greedy"][name]
    llm = tiny.engine(params, block_size=4, num_gpu_blocks_override=18, **options)
    if (
        "pipeline_parallel_size" not in options
    ):  # there each stage has one kind, and nothing to gain
        assert llm.max_model_len > 90 > llm.kv_cache_tokens
    else:
        llm = tiny.engine(params, block_size=4, num_gpu_blocks_override=26, **options)
    outputs = tiny.run(llm, [prompt, prompt + expected[:3], prompt], max_tokens=17)
    assert tiny.ids(outputs) == [expected[:17], expected[3:], expected[:17]]
    assert llm._engine.outputs.totals["cached"]
    assert llm._engine.outputs.totals["preempted"]
    assert tiny.is_idle(llm._engine)
