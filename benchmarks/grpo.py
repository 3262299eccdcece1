"""Where the time of a whole GRPO step goes: LoRA on random weights, on one device.

python -m benchmarks.grpo --model benchmarks/configs/llama-3.1-8b --out grpo.json

The gradient is summed over the prompts, one group at a time. A short step comes first, to compile.
"""

import argparse
import contextlib
import datetime
import functools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import atom_jax
from atom_jax.training import Packed

OPTIMISER = optax.adam(1e-5)

Result = dict[str, Any]


class Sizes(NamedTuple):
    """A step's batch."""

    prompts: int = 16
    prompt_tokens: int = 512
    samples: int = 8
    sample_tokens: int = 2048


@functools.partial(jax.jit, donate_argnums=0, compiler_options=atom_jax.COMPILER_OPTIONS)
def add_gradient(
    total: atom_jax.Adapter,
    adapter: atom_jax.Adapter,
    params: atom_jax.Params,
    packed: Packed,
    old_logprobs: jax.Array,
    advantages: jax.Array,
) -> atom_jax.Adapter:
    def loss(adapter: atom_jax.Adapter) -> jax.Array:
        logprobs, mask = atom_jax.score_packed(
            params, packed, adapter=adapter, remat=True, chunk_size=2048
        )
        ratios = jnp.exp(logprobs - old_logprobs)
        objective = jnp.minimum(ratios * advantages, ratios.clip(0.8, 1.2) * advantages)
        return -(objective * mask).mean()

    return jax.tree.map(jnp.add, total, jax.grad(loss)(adapter))


@jax.jit
def optimise(adapter: atom_jax.Adapter, moments: Any, gradient: atom_jax.Adapter) -> tuple:
    changes, moments = OPTIMISER.update(gradient, moments)
    return optax.apply_updates(adapter, changes), moments


def timed_step(llm: atom_jax.LLM, adapter: atom_jax.Adapter, sizes: Sizes, draws: int) -> Result:
    """The seconds of each part of a step whose samples stop after `draws` tokens."""
    params, rng, seconds = llm.params, np.random.default_rng(draws), {}
    prompts = rng.integers(params.config.vocab_size, size=sizes[:2]).tolist()
    advantages = np.float32(rng.standard_normal((sizes.prompts, sizes.samples, 1)))
    sampling = atom_jax.SamplingParams(
        n=sizes.samples, max_tokens=draws, logprobs=0, ignore_eos=True, detokenize=False
    )
    shape = {"length": sizes.prompt_tokens + sizes.sample_tokens, "width": sizes.sample_tokens}
    # A sample computes up to a page of its prompt again.
    shape["num_tokens"] = sizes.prompt_tokens + sizes.samples * (sizes.sample_tokens + 16)
    moments, gradient = OPTIMISER.init(adapter), jax.tree.map(jnp.zeros_like, adapter)

    @contextlib.contextmanager
    def timing(part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[part] = round(time.perf_counter() - started, 3)

    with timing("sample"):
        outputs = llm.generate(prompts, sampling, use_tqdm=False, lora_request=adapter)
    with timing("pack"):
        groups = [atom_jax.pack_rollouts(params, [output], **shape) for output in outputs]
    with timing("sleep"):
        llm.sleep()
    with timing("gradient"):
        for (packed, logprobs, _), by_sample in zip(groups, advantages, strict=True):
            gradient = add_gradient(gradient, adapter, params, packed, logprobs, by_sample)
        jax.block_until_ready(gradient)
    with timing("optimiser"):
        jax.block_until_ready(optimise(adapter, moments, gradient))
    with timing("wake_up"):
        llm.wake_up()
    if not 0 < (norm := float(optax.tree.norm(gradient))) < np.inf:
        raise RuntimeError(f"The gradient's norm is {norm}.")
    return seconds


def measure(params: atom_jax.Params, sizes: Sizes, **options: Any) -> Result:
    adapter, device = atom_jax.init_lora(params, rank=16), jax.devices()[0]
    options = {"max_model_len": min(4096, params.config.context_length)} | options
    with atom_jax.LLM(params, enable_lora=True, **options) as llm:
        timed_step(llm, adapter, sizes._replace(prompts=1), draws=2)
        seconds = timed_step(llm, adapter, sizes, sizes.sample_tokens)
    return {
        "date": str(datetime.date.today()),
        "device": device.device_kind,
        "versions": {package.__name__: package.__version__ for package in (atom_jax, jax)},
        "sizes": sizes._asdict(),
        "seconds": seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder with a config.json")
    parser.add_argument("--out", type=Path, help="write the JSON here")
    given = parser.parse_args()
    loading = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
    report = {"model": given.model} | measure(atom_jax.load(given.model, **loading), Sizes())
    print(text := json.dumps(report, indent=2))
    if given.out:
        given.out.write_text(text + "\n")
