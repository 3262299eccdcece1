"""A model's perplexity under each scheme. docs/quantization.md has the method."""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import atom_jax
from atom_jax.kernels import OPS

_ROUNDING = "fp8-anywhere"  # so that a CPU too can round the inputs
# By label: the arguments of `quantize`, and the engine's options.
SCHEMES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "plain": ({}, {}),
    "int8": ({"scheme": "int8"}, {}),
    "fp8": ({"scheme": "fp8"}, {"kernel_backends": {"linear": "xla"}}),
    "fp8, inputs rounded too": ({"scheme": "fp8"}, {"kernel_backends": {"linear": _ROUNDING}}),
    "fp8 cache": ({}, {"kv_cache_dtype": "fp8"}),
    "int4": ({"scheme": "int4"}, {}),
    "int4, groups of 32": ({"scheme": "int4", "group_size": 32}, {}),
    "nf4": ({"scheme": "nf4"}, {}),
    "fp4": ({"scheme": "fp4"}, {}),
}


def measure(model: str, text: str, windows: int, length: int) -> Iterator[dict[str, Any]]:
    """Through the engine, on the text's first windows, each with no context before it."""
    plain = atom_jax.load(model, use_tqdm=False)
    ids = plain.tokenizer.encode(text, verbose=False)
    if len(ids) < windows * length:
        raise ValueError(f"The text has {len(ids)} tokens. Lower --windows or --length.")
    prompts = [ids[start : start + length] for start in range(0, windows * length, length)]
    atom_jax.register_backend("linear", _ROUNDING, OPS["linear"].named("fp8").run)
    scoring = atom_jax.SamplingParams(max_tokens=0, prompt_logprobs=0)
    for label, (scheme, options) in SCHEMES.items():
        params = atom_jax.quantize(plain, **scheme) if scheme else plain
        with atom_jax.LLM(params, max_model_len=length + 1, enforce_eager=True, **options) as llm:
            outputs = llm.generate(prompts, scoring, use_tqdm=False)
        total = sum(
            entry[token].logprob
            for output in outputs
            for entry, token in zip(
                output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True
            )
        )
        layers = sum(leaf.nbytes for leaf in jax.tree.leaves(params.weights["layers"]))
        perplexity = math.exp(-total / windows / (length - 1))
        yield {"scheme": label, "perplexity": round(perplexity, 3), "layer_bytes": layers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--out", type=Path, help="write the JSON here")
    given = parser.parse_args()
    rows: list[dict[str, Any]] = []
    report = {"model": given.model, "windows": given.windows, "length": given.length}
    for row in measure(given.model, given.text.read_text("utf-8"), given.windows, given.length):
        print(json.dumps(row), flush=True)
        rows.append(row)
        if given.out:
            given.out.write_text(json.dumps(report | {"schemes": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
