"""What streaming and a JSON schema cost: the `offline` workload through `AsyncLLMEngine`.

python -m benchmarks.streaming --model benchmarks/configs/llama-3.1-8b
"""

import argparse
import asyncio
import datetime
import json
import os
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import tokenizers
import transformers

import atom_jax
from atom_jax.research.throughput import OfflineLLM, time_workload
from atom_jax.research.workloads import Workload, make_workload

_FIELDS = {"name": "string", "age": "integer", "city": "string", "active": "boolean"}
_PERSON = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _FIELDS.items()},
    "required": list(_FIELDS),
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _PERSON, "minItems": 1000}  # too long to finish


def write_tokenizer(folder: str, vocab_size: int) -> None:
    """Byte-level BPE, trained on Python's own sources, which hold prose, code and quotes."""
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    eos = vocab_size - 1
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=eos, initial_alphabet=alphabet, max_token_length=32, show_progress=False
    )
    texts = (path.read_text("utf-8", "ignore") for path in files)
    tokenizer.train_from_iterator(texts, trainer)
    words = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens([f"<|{index}|>" for index in range(words, vocab_size)])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=f"<|{eos}|>"
    )
    wrapped.save_pretrained(folder)


class Offline(OfflineLLM):
    """`LLM.generate` as `atom-jax bench` calls it, so without text."""

    def __init__(self, params: atom_jax.Params, options: dict[str, Any]) -> None:
        super().__init__(atom_jax.LLM(params, **options), atom_jax.SamplingParams)


class Streaming:
    """A task for each prompt, which takes the new text from every result."""

    def __init__(self, params: atom_jax.Params, options: dict[str, Any]) -> None:
        self.engine = atom_jax.AsyncLLMEngine(params, **options)
        self.form: atom_jax.StructuredOutputsParams | None = None
        self.facts: dict[str, Any] = {}

    def empty_cache(self) -> None:
        if not asyncio.run(self.engine.reset_prefix_cache()):
            raise RuntimeError("The prefix cache could not be emptied.")

    def run(self, workload: Workload) -> list[int]:
        pieces: list[str] = []

        async def read(prompt: list[int], length: int) -> int:
            fields = {"ignore_eos": True, "structured_outputs": self.form, **workload.sampling}
            sampling, seen = atom_jax.SamplingParams(max_tokens=length, **fields), 0
            async for output in self.engine.generate(prompt, sampling):
                pieces.append(output.text[seen:])
                seen = len(output.text)
            objects.append(output.text.count('"active"'))
            return len(output.outputs[0].token_ids)

        async def read_all() -> list[int]:
            return await asyncio.gather(*map(read, workload.prompts, workload.output_lens))

        objects: list[int] = []
        lengths = asyncio.run(read_all())
        self.facts = {"results_read": len(pieces), "characters": sum(map(len, pieces))}
        self.facts |= {"objects": sum(objects)} if self.form else {}
        return lengths


def measure(model: str, scale: float, repeats: int, **options: Any) -> Iterator[dict[str, Any]]:
    """The report so far, after each run."""
    size = transformers.AutoConfig.from_pretrained(model).vocab_size
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(folder, size)
        loading = {"tokenizer": folder, "hf_overrides": {"eos_token_id": size - 1}}
        params = atom_jax.load(model, load_format="dummy", use_tqdm=False, **loading)
    workload, runs = make_workload("offline", size, scale), dict[str, Any]()
    options = {"max_model_len": min(4096, params.config.context_length)} | options
    report = {
        "date": str(datetime.date.today()),
        "device": jax.devices()[0].device_kind,
        "cpus": os.cpu_count(),
        "versions": {package.__name__: package.__version__ for package in (atom_jax, jax)},
        "model": model,
        "tokenizer_words": params.tokenizer.vocab_size,
        "scale": scale,
        "runs": runs,
    }

    def time(name: str, engine: Any) -> dict[str, Any]:
        runs[name] = time_workload(engine, workload, repeats) | getattr(engine, "facts", {})
        print(f"{name}: {runs[name]['tokens_per_s']:,.0f} tokens/s", flush=True)
        return report

    for order, reorder in (("first come", False), ("reordered", True)):
        streaming = Streaming(params, options | {"reorder_offline": reorder})
        yield time(f"streamed, {order}", streaming)
        if not reorder:
            streaming.form = atom_jax.StructuredOutputsParams(json=SCHEMA)
            yield time(f"streamed with a schema, {order}", streaming)
        streaming.engine.shutdown()
        offline = Offline(params, options | {"reorder_offline": reorder})
        with offline.llm:
            yield time(f"generate, {order}", offline)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder with a config.json")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink counts and lengths")
    parser.add_argument("--repeats", type=int, default=1, help="the median counts")
    parser.add_argument("--out", type=Path, help="write the JSON here")
    given = parser.parse_args()
    for report in measure(given.model, given.scale, given.repeats):
        if given.out:
            given.out.write_text(json.dumps(report, indent=2) + "\n")
