"""Speculation with real acceptance: a Llama and its EAGLE-3 drafter, trained here in a minute.

python -m benchmarks.trained_drafter

Both learn bytes of Python's own library. The prompts are from files that neither has seen, and
acceptance is not forced.
"""

import argparse
import datetime
import functools
import json
import os
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import atom_jax
from atom_jax.models.drafters import DrafterParams, eagle3, target_features

DRAFTS, TRAINED_PASSES, WINDOW = 4, 2, 256
RUNS = [(requests, temperature) for requests in (1, 16) for temperature in (0.0, 0.7)]


def read_library() -> tuple[np.ndarray, np.ndarray]:
    """The bytes to train on, and those of every twentieth file."""
    root = Path(sysconfig.get_path("stdlib"))
    files = [path for pattern in ("*.py", "*/*.py") for path in sorted(root.glob(pattern))]
    texts = [path.read_bytes() for path in files if path.parent.name not in ("test", "encodings")]
    held_out = texts[::20]
    del texts[::20]
    return np.frombuffer(b"".join(texts), np.uint8), np.frombuffer(b"".join(held_out), np.uint8)


def windows(text: np.ndarray, count: int, length: int, rng: np.random.Generator) -> np.ndarray:
    starts = rng.integers(len(text) - length, size=count)
    return text[starts[:, None] + np.arange(length)].astype(np.int32)


def random_models(width: int, layers: int) -> tuple[atom_jax.Params, DrafterParams]:
    config = {"model_type": "llama", "vocab_size": 256, "max_position_embeddings": WINDOW}
    config |= {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config |= {"num_attention_heads": max(width // 128, 4), "num_key_value_heads": 4}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "config.json"
        file.write_text(json.dumps(config))
        target = atom_jax.load(file, load_format="dummy", use_tqdm=False)
        file.write_text(json.dumps(config | {"num_hidden_layers": 1}))
        return target, atom_jax.load_drafter(folder, target, method="eagle3", load_format="dummy")


def target_loss(target: atom_jax.Params, tokens: jax.Array) -> jax.Array:
    logits = atom_jax.forward(target, tokens)[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def drafter_loss(drafter: DrafterParams, tokens: jax.Array, target: atom_jax.Params) -> jax.Array:
    """Each pass is to give the target's own distribution."""
    features = target_features(target, tokens, drafter.config.feature_layers)
    wanted = jax.nn.softmax(atom_jax.forward(target, tokens))
    chain = eagle3.forward(drafter, target, features, tokens, TRAINED_PASSES)
    losses = (
        optax.softmax_cross_entropy(logits[:, :-ahead], wanted[:, ahead:]).mean()
        for ahead, logits in enumerate(chain, 1)
    )
    return sum(losses) / TRAINED_PASSES


def train(
    model: Any,
    loss: Callable[..., jax.Array],
    batch: Callable[[], Any],
    seconds: float,
    *fixed: Any,
) -> tuple[Any, dict[str, float]]:
    """Adam on float32 copies of the weights, for that long. The rate rises, and then falls to 0."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.95))
    dtype = jax.tree.leaves(model)[0].dtype

    def cast(tree: Any, dtype: Any) -> Any:
        return jax.tree.map(lambda weight: jnp.array(weight, dtype), tree)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(exact: Any, state: Any, rate: float, *inputs: Any) -> tuple[Any, Any, jax.Array]:
        value, gradient = jax.value_and_grad(lambda m: loss(cast(m, dtype), *inputs))(exact)
        updates, state = optimizer.update(gradient, state)
        return jax.tree.map(lambda w, u: w - rate * u, exact, updates), state, value

    exact = cast(model, jnp.float32)
    exact, state, value = step(exact, optimizer.init(exact), 0.0, batch(), *fixed)  # compiles
    started, losses = time.perf_counter(), [float(value)]
    while (done := (time.perf_counter() - started) / seconds) < 1:
        rate = 6e-4 * min(done / 0.15, (1 - done) / 0.5, 1)
        exact, state, value = step(exact, state, rate, batch(), *fixed)
        losses.append(float(value))
    facts = {"seconds": seconds, "steps": len(losses), "loss": round(np.mean(losses[-20:]), 3)}
    return cast(exact, dtype), facts


def time_runs(
    target: atom_jax.Params, prompts: np.ndarray, length: int, **options: Any
) -> list[Any]:
    """Each of `RUNS` on all the prompts, that many at a time, after a pass that compiles."""
    results = []
    sizes = {"max_num_seqs": 16, "num_gpu_blocks_override": 1024}
    with atom_jax.LLM(target, **sizes, **options) as llm:
        for requests, temperature in RUNS:
            fields = {"max_tokens": length, "temperature": temperature, "ignore_eos": True}
            sampling, batches = atom_jax.SamplingParams(seed=0, **fields), len(prompts) // requests
            for _ in range(2):
                outputs, started = [], time.perf_counter()
                for batch in np.split(prompts, batches)[:4]:
                    llm.reset_prefix_cache()
                    outputs += llm.generate(batch.tolist(), sampling, use_tqdm=False)
                rate = len(outputs) * length / (time.perf_counter() - started)
            drafted = [out.metrics.speculation for out in outputs if out.metrics.speculation]
            accepted = sum(each.num_accepted_tokens for each in drafted)
            steps = max(sum(each.num_drafts for each in drafted), 1)
            results.append((round(rate, 1), round(1 + accepted / steps, 2)))
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--width", type=int, default=2048)
    add("--layers", type=int, default=12)
    add("--batch", type=int, default=24, help="windows of 256 bytes in a training step (24)")
    add("--seconds", type=float, default=60, help="of training; the target gets two thirds (60)")
    add("--output-len", type=int, default=192)
    add("--out", type=Path, help="write the JSON here instead of to standard output")
    given = parser.parse_args(arguments)

    rng, (text, held_out) = np.random.default_rng(0), read_library()
    batch = functools.partial(windows, text, given.batch, WINDOW, rng)
    target, drafter = random_models(given.width, given.layers)
    target, of_target = train(target, target_loss, batch, given.seconds * 2 / 3)
    drafter, of_drafter = train(drafter, drafter_loss, batch, given.seconds / 3, target)

    job = target, windows(held_out, 64, 64, np.random.default_rng(1)), given.output_len
    config = {"model": drafter, "num_speculative_tokens": DRAFTS}
    both = zip(RUNS, time_runs(*job), time_runs(*job, speculative_config=config), strict=True)
    report = {
        "date": str(datetime.date.today()),
        "device": jax.devices()[0].device_kind,
        "cpus": os.cpu_count(),
        "versions": {package.__name__: package.__version__ for package in (atom_jax, jax)},
        "weights": sum(leaf.size for leaf in jax.tree.leaves(target)),
        "training": {"target": of_target, "drafter": of_drafter},
        "runs": [
            {"requests": requests, "temperature": temperature, "plain": plain}
            | {"speculating": speculating, "acceptance_length": acceptance}
            for (requests, temperature), (plain, _), (speculating, acceptance) in both
        ],
    }
    (given.out.write_text if given.out else sys.stdout.write)(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
