"""Batch jobs on a real Ray cluster, which a process of its own starts on loopback."""

import json
import os
import subprocess
import sys

import pytest
import serving
import tiny

import atom_jax
from atom_jax.entrypoints.batch import on_ray

EXAMPLE = tiny.ROOT / "examples" / "ray_data.py"
SCRIPT = """
import contextlib, os, runpy, signal, sys
import psutil, ray, ray.data
from ray._private.state import actors
from atom_jax.entrypoints.batch.journal import Journal
from atom_jax.entrypoints.cli import main

example, model, *command = sys.argv[1:]
ray.data.DataContext.get_current().wait_for_min_actors_s = 300
keep = Journal.keep

def killing_a_worker(groups):
    yield next(groups)
    sockets, commands = psutil.Process().net_connections(), []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray's idle workers come and go
            commands.append(" ".join(child.cmdline()))
            sockets += child.net_connections()
    listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, listening
    # Ray's API server is what asks the clouds' metadata services.
    assert commands and not any("dashboard.py" in each for each in commands)
    pids = [a["Pid"] for a in actors().values() if "JobActor" in a["ActorClassName"]]
    os.kill(pids[0], signal.SIGKILL)
    print("killed one of", len(pids))
    yield from groups

Journal.keep = lambda self, groups: keep(self, killing_a_worker(groups))
assert main(command) == 0
sys.argv = [example, model]
runpy.run_path(example, run_name="__main__")
"""


def environment(home):
    """Should Ray's API server ever start, this file keeps it from asking a metadata service."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    return inherited | {"HOME": str(home), "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}


@pytest.mark.slow
def test_two_workers_of_which_one_is_killed_give_one_engines_answers(folder, llm, tmp_path):
    texts = [f"Rivers flow {index}" * (index != 7) for index in range(300)]
    (source := tmp_path / "in.json").write_text(json.dumps(texts))
    output = tmp_path / "out.json"
    flags = "--ray", "--ray-workers=2", "--seed=1", "--max-tokens=8", *serving.TINY_FLAGS
    command = "batch", source, f"--model={folder}", f"--output={output}", *flags
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, EXAMPLE, folder, *command],
        env=environment(tmp_path),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "killed one of 2" in done.stdout
    expected = atom_jax.run_batch({"text": texts}, llm, seed=1, max_tokens=8)
    rows = json.loads(output.read_text())
    assert {name: [row[name] for row in rows] for name in expected} == {
        name: list(cells) for name, cells in expected.items()
    }
    assert done.stdout.count("'finish_reason'") == 3  # the example's rows


def test_workers_take_the_clusters_gpus():
    assert on_ray._pool({"GPU": 7, "CPU": 64}, 2, None) == (3, "GPU")
    assert on_ray._pool({"CPU": 4}, 2, None) == (1, "CPU")
    with pytest.raises(ValueError, match="has 7 GPUs, and an engine takes 2"):
        on_ray._pool({"GPU": 7}, 2, 4)


def test_loaded_weights_cannot_go_to_ray(params):
    with pytest.raises(ValueError, match="Pass a Hub id or a folder"):
        atom_jax.run_batch({"text": ["go"]}, params, ray=True, **tiny.SIZES)
