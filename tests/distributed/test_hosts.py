"""Two real processes on loopback run one model."""

import contextlib
import json
import os
import subprocess
import sys

import jax
import numpy as np
import openai
import pytest
import serving
import tiny

import atom_jax

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

ENV = os.environ | {"PYTHONPATH": str(tiny.TESTS), "JAX_PLATFORMS": "cpu"}
PROMPTS = tiny.random_prompts(3, 40, 11, shared=20)


def flags_before_rank(address):
    engine = [*serving.TINY_FLAGS, "--enforce-eager", "-tp", 2]
    return [*engine, "--nnodes", 2, "--coordinator-address", address, "--node-rank"]


@contextlib.contextmanager
def host(tmp_path, rank, *arguments, **env):
    with (log := tmp_path / f"{rank}.log").open("w") as file:
        command = [sys.executable, *map(str, arguments)]
        child = subprocess.Popen(command, stdout=file, stderr=file, env=ENV | env)
        child.log = log.read_text
        try:
            yield child
        finally:
            child.kill()
            child.wait()


@pytest.mark.parametrize("killed", [0, 1])
def test_a_server_on_two_hosts_and_the_loss_of_one(folder, llm, tmp_path, address, killed):
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    drafts["enable_adaptive_verification"] = False
    speculation = [] if killed else ["--speculative-config", json.dumps(drafts)]
    flags = ["serve", folder, *speculation, *flags_before_rank(address)]
    with (
        host(tmp_path, 1, "-m", "on_loopback", *flags, 1) as second,
        serving.process("on_loopback", *flags, 0, env=ENV, may_fail=True) as server,
    ):
        fields = {"model": str(folder), "temperature": 0, "extra_body": {"ignore_eos": True}}
        complete = server.client.completions.create
        with complete(prompt="go", max_tokens=500, stream=True, **fields) as left:
            next(left)  # an abort reaches the other host too
        texts = [choice.text for choice in complete(prompt=PROMPTS, **fields).choices]
        assert texts == [output.text for output in tiny.run(llm, PROMPTS)]

        stream = complete(prompt="go", max_tokens=500, stream=True, **fields)
        next(stream)
        hosts = [server.process, second]
        hosts.pop(killed).kill()
        if killed:
            with pytest.raises(openai.APIError, match=r"(?i)engine"):
                list(stream)
        assert hosts[0].wait(timeout=60) == 1
        assert f"Host {killed} was lost" in (server.log.read_text() if killed else second.log())


def test_a_batch_job_on_two_hosts(folder, llm, tmp_path, address):
    texts = [f"Rivers flow {index}" for index in range(12)]
    (source := tmp_path / "in.json").write_text(json.dumps(texts))
    output = tmp_path / "out.json"
    flags = ["batch", source, "--model", folder, "-o", output, "--seed=1", "--max-tokens=4"]
    flags += flags_before_rank(address)
    with (
        host(tmp_path, 0, "-m", "on_loopback", *flags, 0) as first,
        host(tmp_path, 1, "-m", "on_loopback", *flags, 1) as second,
    ):
        expected = atom_jax.run_batch({"text": texts}, llm, seed=1, max_tokens=4, use_tqdm=False)
        assert first.wait(timeout=200) == 0, first.log()
        assert second.wait(timeout=60) == 0, second.log()
    assert [row["output"] for row in json.loads(output.read_text())] == expected["output"]


SCRIPT = """
import contextlib, json, os, signal, sys, time
import on_loopback, jax, pydantic, pytest, tiny
import atom_jax
from atom_jax.distributed import transport

folder, rank, address = sys.argv[1], int(sys.argv[2]), os.environ["JAX_COORDINATOR_ADDRESS"]
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
prompts = tiny.random_prompts(3, 40, 11, shared=20)
form = atom_jax.StructuredOutputsParams(json=pydantic.create_model("Local", a=bool))
with pytest.raises(ValueError, match="Host 1 differs from the first in max_num_seqs"):
    tiny.engine(folder, data_parallel_size=2, max_num_seqs=2 + rank)

results = []
for model, mesh in ((folder, {"pipeline": 2, "tensor": 2}), (atom_jax.load(folder), {"data": 2})):
    with tiny.engine(model, mesh=mesh) as llm:
        with pytest.raises(ValueError, match="Prompt 0 is empty"):
            tiny.run(llm, [[]] if rank == 0 else prompts)
        outputs = tiny.run(llm, prompts, prompt_logprobs=0)
        (formed,) = tiny.run(llm, "go", structured_outputs=form, max_tokens=40)
        results.append([tiny.ids(outputs), tiny.scores(outputs[1]), formed.text])
        assert rank or all(each.state.last_ticket for each in llm._engine.scheduler.replicas)
        llm.update_params(jax.tree.map(lambda weight: -weight, tiny.load(folder)))
        results[-1].append(tiny.ids(tiny.run(llm, prompts)))
        with pytest.raises(ValueError, match="cannot reach other hosts"):
            tiny.run(llm, prompts, capture={"mlp": 0})
split = atom_jax.load(folder, tensor_parallel_size=2, quantization="int8")
atom_jax.save(split, f"{sys.argv[3]}/orbax")
atom_jax.save(split, f"{sys.argv[3]}/hf", format="hf")
stages = atom_jax.load(f"{sys.argv[3]}/orbax", mesh={"pipeline": 2, "tensor": 2})
whole = tiny.load(folder, quantization="int8")
for ours, expected in zip(*map(jax.tree.leaves, (stages, whole))):
    assert all((s.data == jax.device_get(expected)[s.index]).all() for s in ours.addressable_shards)
with pytest.raises(ValueError, match="pipeline across hosts"):
    atom_jax.save(stages, f"{sys.argv[3]}/stages")
with pytest.raises(ValueError, match="first host") if rank else contextlib.nullcontext():
    atom_jax.save(whole, f"{sys.argv[3]}/alone")
print("RESULTS", json.dumps(results), flush=True)
llm = tiny.engine(folder, data_parallel_size=2)
transport.SILENCE_SECONDS = 6
time.sleep(4 * rank)  # one more heartbeat, after which the first host's wait is the short one
os.kill(os.getpid(), signal.SIGSTOP) if rank else tiny.run(llm, prompts)
"""


def test_one_script_on_every_host_of_a_running_runtime(folder, llm, tmp_path, address):
    env = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_CPU_DEVICES": "2"}
    with (
        host(tmp_path, 0, "-c", SCRIPT, folder, 0, tmp_path, **env) as first,
        host(tmp_path, 1, "-c", SCRIPT, folder, 1, tmp_path, **env) as second,
    ):
        outputs = tiny.run(llm, PROMPTS, prompt_logprobs=0)
        llm.update_params(jax.tree.map(lambda weight: -weight, llm.params))
        assert first.wait(timeout=400) == 1
        assert "Host 1 was lost: it was silent for 6 s" in first.log(), first.log() + second.log()
        for child in (first, second):
            results = json.loads(child.log().partition("RESULTS")[2].splitlines()[0])
            for tokens, scores, formed, updated in results:
                assert tokens == tiny.ids(outputs) != updated == tiny.ids(tiny.run(llm, PROMPTS))
                assert scores == pytest.approx(tiny.scores(outputs[1]), abs=1e-3)
                assert json.loads(formed).keys() == {"a"}
    expected = atom_jax.dequantize(tiny.load(folder, quantization="int8"))
    for saved in ("orbax", "hf", "alone"):
        ours = atom_jax.dequantize(tiny.load(tmp_path / saved))
        jax.tree.map(np.testing.assert_array_equal, ours, expected)
