"""Each example on a tiny model. The one for Ray runs in test_ray.py."""

import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import serving

FOLDER = Path(__file__).parents[1] / "examples"
PRINTS = {
    "async_streaming": r"a .*\(done\)",
    "atom_offline": r"ended by (length|stop)\n.*ended by (length|stop)",
    "functional": r"1\.0 .*\n0\.9 ",
    "offline_chat": r"""\['"(yes|no)"', '"\1"'\].*'num_requests': 2""",
    "step_by_step": r"short length .*\nlong abort",
    "structured_output": r'Choice:\s+(red|green|blue)\nJSON: \{\s*"answer"\s*:\s*(true|false)',
    "table": r"0007 +France.*\n.*0008.*is blank.*\n.*0009 +Japan",
    "vllm_offline": r"(' -> .* \(-\d+\.\d\)\n.*){4}Answer:",
}


def run(name, argument, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, str(argument)])
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out


def test_every_example_has_a_test():
    others = "grpo", "ray_data", "server_clients"
    assert {path.stem for path in FOLDER.glob("*.py")} == {*PRINTS, *others}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRINTS)
def test_an_example(name, folder, monkeypatch, capsys):
    assert re.search(PRINTS[name], run(name, folder, monkeypatch, capsys))


@pytest.mark.slow
def test_grpo_resumes_to_the_same_bits(folder, tmp_path):
    example = runpy.run_path(str(FOLDER / "grpo.py"))["main"]
    example.__globals__["reward"] = lambda sample, answer: np.mean(
        sample.token_ids
    )  # it cannot add

    def train(name, steps):
        sizes = "--prompts", "1", "--samples", "4", "--max-tokens", "4", "--steps", str(steps)
        return example(["--model", str(folder), "--checkpoints", str(tmp_path / name), *sizes])

    whole, stopped, resumed = train("whole", 3), train("parts", 1), train("parts", 3)
    assert jax.tree.all(jax.tree.map(np.array_equal, whole, resumed))
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, whole, stopped)))


def test_the_servers_clients(params, monkeypatch, capsys):
    with serving.on_a_thread(params) as server:
        printed = run("server_clients", server.url, monkeypatch, capsys)
    assert re.search(r'"text":\["Rivers flow.*\n.*Rivers flow.*\nvllm:generation_tokens', printed)
