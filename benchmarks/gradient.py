"""The gradient of a policy loss over a group of rollouts, beside PyTorch's.

python -m benchmarks.gradient --model benchmarks/configs/llama-3.1-8b --out gradient.json

Both have random bfloat16 weights, recompute each layer, and take the logits in chunks. Each runs in
a process of its own. A rate counts the prompt once for each completion.
"""

import argparse
import datetime
import functools
import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# Completions, the prompt's tokens, and each completion's. A peak is of all the shapes so far.
SHAPES = (8, 512, 512), (8, 2048, 512), (8, 512, 3584), (1, 512, 15872)
CHUNK = 2048  # tokens whose logits exist at a time

Result = dict[str, Any]


class Trainer(NamedTuple):
    """One library's model."""

    facts: Result
    prepare: Callable[[np.ndarray, int], Callable[[], object]]  # from tokens and a prompt's length
    peak_bytes: Callable[[], int]


def in_atom_jax(model: str) -> Trainer:
    import jax

    import atom_jax

    params = atom_jax.load(model, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True)
    device = jax.devices()[0]

    @functools.partial(jax.jit, compiler_options=atom_jax.COMPILER_OPTIONS)
    @jax.grad
    def gradient(params: atom_jax.Params, packed: Any) -> jax.Array:
        return atom_jax.score_packed(params, packed, remat=True, chunk_size=CHUNK).logprobs.mean()

    def prepare(tokens: np.ndarray, prompt: int) -> Callable[[], object]:
        pairs = tokens[:, :prompt].tolist(), tokens[:, prompt:].tolist()
        packed = atom_jax.pack(params, *pairs, length=tokens.shape[1])
        return lambda: jax.block_until_ready(gradient(params, packed))

    facts = {"device": device.device_kind, "versions": {"jax": jax.__version__}}
    return Trainer(
        facts, prepare, lambda: (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
    )


def in_pytorch(model: str) -> Trainer:
    import torch
    import transformers
    from torch.utils.checkpoint import checkpoint

    on_gpu, config = torch.cuda.is_available(), transformers.AutoConfig.from_pretrained(model)
    with torch.device("cuda" if on_gpu else "cpu"):
        net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    net.gradient_checkpointing_enable()

    def chunk_loss(hidden: Any, targets: Any) -> Any:
        logits = net.lm_head(hidden).float()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    def prepare(tokens: np.ndarray, prompt: int) -> Callable[[], object]:
        ids = torch.tensor(tokens, device=net.device)

        def step() -> None:
            net.zero_grad()
            hidden = net.base_model(ids, use_cache=False).last_hidden_state[:, prompt - 1 : -1]
            chunks = (each.flatten(0, 1).split(CHUNK) for each in (hidden, ids[:, prompt:]))
            pairs = zip(*chunks, strict=True)
            sum(checkpoint(chunk_loss, *pair, use_reentrant=False) for pair in pairs).backward()
            if on_gpu:
                torch.cuda.synchronize()

        return step

    facts = {"versions": {each.__name__: each.__version__ for each in (torch, transformers)}}
    return Trainer(facts, prepare, torch.cuda.max_memory_allocated if on_gpu else lambda: 0)


LIBRARIES = {"atom_jax": in_atom_jax, "pytorch": in_pytorch}


def _seconds(step: Callable[[], object]) -> float:
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


def _time_shapes(trainer: Trainer, vocab_size: int, scale: float) -> Iterator[tuple[str, Result]]:
    for completions, *lengths in SHAPES:
        prompt, length = (max(round(each * scale), 1) for each in lengths)
        tokens = np.random.default_rng(0).integers(vocab_size, size=(completions, prompt + length))
        tokens[:, :prompt] = tokens[0, :prompt]
        step = trainer.prepare(tokens, prompt)
        first, *later = (_seconds(step) for _ in range(3))
        result = {
            "first_call_s": round(first, 1),
            "tokens_per_s": round(tokens.size / np.mean(later), 1),
            "peak_gb": round(trainer.peak_bytes() / 1e9, 1),
        }
        yield f"{completions} x ({prompt:,} + {length:,})", result


def measure(library: str, model: str, scale: float) -> Result:
    vocab_size = json.loads(Path(model, "config.json").read_text())["vocab_size"]
    trainer, shapes = LIBRARIES[library](model), {}
    for name, result in _time_shapes(trainer, vocab_size, scale):
        print(library, name, json.dumps(result), flush=True)
        shapes[name] = result
    return trainer.facts | {"shapes": shapes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder with a config.json")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the lengths")
    parser.add_argument("--out", type=Path, help="write the JSON here")
    given = parser.parse_args()
    report = {"date": str(datetime.date.today()), "model": given.model, "scale": given.scale}
    for library in given.libraries:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            report[library] = process.submit(measure, library, given.model, given.scale).result()
        if given.out:
            given.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
