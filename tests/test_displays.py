"""What a notebook shows, read back by an HTML parser, by Matplotlib and by the profiler."""

import gzip
import html.parser
import json

import jax
import numpy as np
import pytest
import tiny
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import atom_jax
from atom_jax import SamplingParams

HOSTILE = "</td><script>alert('&amp;')</script> $x$"


class Page(html.parser.HTMLParser):
    def __init__(self, value):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(value._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_prompts_and_completions_stay_text(llm):
    outputs = tiny.run(llm, [HOSTILE] * 23, max_tokens=1)
    outputs[0].outputs[0].text = f"<img src=x>{HOSTILE}"
    for value in (outputs, outputs[0]):
        page = Page(value)
        assert page.tags == {"div", "b", "table", "tr", "th", "td"}
        assert {HOSTILE, outputs[0].text} <= set(page.texts)
    assert "and 3 more" in Page(outputs).texts


def test_params_show_each_weight_and_its_split(params):
    texts = Page(atom_jax.shard(atom_jax.quantize(params, "int8"), tensor_parallel_size=2)).texts
    at = texts.index("layers.*.mlp.down.kernel")
    assert texts[at + 1 : at + 6] == ["[48, 80]", "embed, mlp", "int8", "-, tensor", "2"]
    assert jax.tree.map(np.shape, params)._repr_html_() is None


def test_a_state_shows_who_holds_which_pages(llm):
    with atom_jax.record(llm) as recording:
        tiny.run(llm, tiny.random_prompts(*[2] * 5, shared=16))
    texts = Page(recording.replay(0).state).texts
    assert texts[0] == "State(4 running, 1 waiting, 59 of 64 pages available)"
    assert texts[5:13] == ["0", "decode", "18 of 34", "0* 1", "1", "decode", "18 of 34", "0* 2"]
    assert "waiting" in texts


def test_plots_draw_the_runs_own_numbers():
    trace = [(0, 20, 4), (1, 40, 2)]
    run = atom_jax.simulate(
        trace, "fcfs", lambda step: 1, max_num_seqs=1, num_gpu_blocks_override=8
    )
    assert "Time to first token" in Page(run).texts
    figure = Figure()
    timeline, pool = figure.subplots(2)
    phases = run.plot_timeline(timeline).collections
    names = {to_hex(line.get_color()): line.get_label() for line in timeline.lines}
    spans = {
        names[to_hex(phase.get_color()[0])]: [line[:, 0].tolist() for line in phase.get_segments()]
        for phase in phases
    }
    assert spans == {
        "waiting": [[0, 0], [1, 4]],
        "prefill": [[0, 1], [4, 5]],
        "decoding": [[1, 4], [5, 6]],
    }
    used, cached = (
        area.get_paths()[0].vertices[:, 1].max() for area in run.plot_kv(pool).collections
    )
    assert (used, cached, pool.lines[0].get_ydata()[0]) == (48, 64, 128)
    figure.draw_without_rendering()


@pytest.mark.slow
def test_a_profile_has_the_loops_phases_and_the_models_scopes(fused, tmp_path):
    llm = fused()
    llm.generate("go", SamplingParams(max_tokens=2), use_tqdm=False)
    with atom_jax.profile(tmp_path / "new"):
        llm.generate("go", SamplingParams(max_tokens=2), use_tqdm=False)
    with gzip.open(next(tmp_path.rglob("perfetto_trace.json.gz"))) as file:
        names = {event.get("name") for event in json.load(file)["traceEvents"]}
    assert {"schedule and launch", "wait and commit"} <= names
    programs = next(tmp_path.rglob("*.xplane.pb")).read_bytes()
    assert all(scope in programs for scope in (b"layer_1/", b"/attention/", b"/mlp/", b"/draw/"))
