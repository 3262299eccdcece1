"""How long a notebook waits: six calls in a process with an empty compile cache, and in a second.

python -m benchmarks.notebook --model benchmarks/configs/qwen3-0.6b

The calls follow each other at once, so nothing compiles in the background between them. `load`
includes the imports that `import atom_jax` puts off.
"""

import argparse
import datetime
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import atom_jax

# By name: the number of prompts, their longest length, and the sampling fields.
CALLS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "one prompt": (1, 12, {"max_tokens": 64}),
    "three prompts": (3, 30, {"max_tokens": 64}),
    "64 prompts": (64, 200, {"max_tokens": 128}),
    "logprobs": (8, 60, {"max_tokens": 32, "logprobs": 5}),
    "300 prompts": (300, 400, {"max_tokens": 256}),
}


def waits(model: str, scale: float) -> dict[str, Any]:
    """Each call's seconds in this process."""
    rng, started = random.Random(0), time.perf_counter()
    params = jax.block_until_ready(atom_jax.load(model, load_format="dummy", use_tqdm=False))
    seconds = {"load": time.perf_counter() - started}
    for name, (count, longest, fields) in CALLS.items():
        sizes = count, longest, fields["max_tokens"]
        count, longest, max_tokens = (max(round(size * scale), 1) for size in sizes)
        lengths = (rng.randint(-(-longest // 2), longest) for _ in range(count))
        prompts = [rng.choices(range(params.config.vocab_size), k=length) for length in lengths]
        fields = fields | {"max_tokens": max_tokens, "ignore_eos": True}
        started = time.perf_counter()
        outputs = atom_jax.generate(params, prompts, use_tqdm=False, **fields)
        seconds[name] = time.perf_counter() - started
        if [len(output.outputs[0].token_ids) for output in outputs] != [max_tokens] * count:
            raise RuntimeError(f"The call {name!r} did not return the tokens asked for.")
    rounded = {name: round(value, 2) for name, value in seconds.items()}
    return {"device": jax.devices()[0].device_kind, "seconds": rounded}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a folder with a config.json")
    add("--scale", type=float, default=1.0, help="shrink counts and lengths, for a quick look")
    add("--out", type=Path, help="write the JSON here instead of to standard output")
    add("--this-process", action="store_true", help="make the calls once, with the usual cache")
    given = parser.parse_args(arguments)
    if given.this_process:
        print(json.dumps(waits(given.model, given.scale)))
        return
    command = [sys.executable, "-m", "benchmarks.notebook", "--this-process"]
    command += ["--model", given.model, "--scale", str(given.scale)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        first, second = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
        )
    report = {
        "date": str(datetime.date.today()),
        "device": first["device"],
        "cpus": os.cpu_count(),
        "versions": {package.__name__: package.__version__ for package in (atom_jax, jax)},
        "model": given.model,
        "processes": {"empty cache": first["seconds"], "second process": second["seconds"]},
    }
    (given.out.write_text if given.out else sys.stdout.write)(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
