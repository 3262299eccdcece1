"""`harvest`: a data set's activations, written to disk a shard at a time."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from atom_jax.checks import check_counts
from atom_jax.engine import LLM
from atom_jax.hooks import Layers
from atom_jax.outputs import RequestOutput
from atom_jax.progress import progress_bar
from atom_jax.requests import SamplingParams
from atom_jax.text.prompts import in_batches

_DTYPES = "float32", "float16"


def harvest(
    llm: LLM,
    prompts: Iterable[Any],
    capture: Mapping[str, Layers],
    folder: str | os.PathLike[str],
    *,
    shard_tokens: int = 65_536,
    dtype: str = "float32",
    use_tqdm: bool = True,
) -> list[Path]:
    """Write the prompts' activations to safetensors files, and return the files' paths.

    Only one file's rows are in memory at a time. A file has a row for each token, in tensors such
    as `residual.10`, and in `token_ids`, `positions` and `prompts` (its prompt's index).

    Args:
        llm: The engine that runs the prompts.
        prompts: Texts or token lists. It may be a generator, and is read only as far as needed.
        capture: From hook point to layers.
        folder: Where the files go. It must be new or empty.
        shard_tokens: The most tokens in a file, unless one prompt has more.
        dtype: "float32" or "float16".

    Example:
        files = harvest(llm, (row["text"] for row in data), {"residual": 10}, "activations")
    """
    check_counts(shard_tokens=shard_tokens)
    if not isinstance(llm, LLM):
        raise TypeError(f"harvest needs an engine, as from atom_jax.LLM(params); got {llm!r:.60}")
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}; got {dtype!r}.")
    if isinstance(prompts, str | Mapping) or not capture:
        raise ValueError("harvest needs a sequence of prompts, and at least one point to capture.")
    folder, files, done = Path(folder).expanduser(), list[Path](), 0
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose another folder, or empty it.")
    folder.mkdir(parents=True, exist_ok=True)

    limits = llm.params.tokenizer, llm.params.config.vocab_size, llm.max_model_len
    options = SamplingParams(max_tokens=0, capture=capture, detokenize=False)
    with progress_bar("Harvesting", 0, unit="token", show=use_tqdm) as bar:
        for batch in in_batches(prompts, *limits, shard_tokens):
            files.append(folder / f"shard-{len(files):05}.safetensors")
            _write(_tensors(llm.generate(batch, options, use_tqdm=False), done, dtype), files[-1])
            done += len(batch)
            bar.update(sum(len(prompt.token_ids) for prompt in batch))
    return files


def _tensors(outputs: list[RequestOutput], first_prompt: int, dtype: str) -> dict[str, np.ndarray]:
    lengths = [len(output.prompt_token_ids) for output in outputs]
    tensors = {
        "token_ids": np.concatenate([output.prompt_token_ids for output in outputs]),
        "positions": np.concatenate([np.arange(length) for length in lengths]),
        "prompts": first_prompt + np.arange(len(outputs)).repeat(lengths),
    }
    captured = [output.activations or {} for output in outputs]
    for (point, layer), like in captured[0].items():
        rows = [each[point, layer] for each in captured]
        try:
            with np.errstate(over="raise"):
                stored = dtype if like.dtype.kind == "f" else like.dtype
                tensors[f"{point}.{layer}"] = np.concatenate(rows, dtype=stored)
        except FloatingPointError:
            raise ValueError(
                f"{point!r} of layer {layer} is too large for {dtype}. Use dtype='float32'."
            ) from None
    return tensors


def _write(tensors: dict[str, np.ndarray], file: Path) -> None:
    """Write the file by a rename, so that one under its final name is always whole."""
    partial = file.with_suffix(".partial")
    save_file(tensors, partial)
    partial.replace(file)
