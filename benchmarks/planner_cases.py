"""The models and the steps that benchmarks/planner.py times, and how one process times them."""

import gc
import statistics
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import atom_jax
from atom_jax.config import EngineOptions
from atom_jax.research.gradient_costs import Sequences, Training, lower_gradient
from atom_jax.runner import runner_spec, warmup
from atom_jax.runner.buckets import EFFICIENT_TOKENS, Bucket

CONFIGS = Path(__file__).parent / "configs"

Row = dict[str, Any]  # a step's sizes and options, and its measured "ms"


def _llama(hidden: int, inner: int, layers: int, head_dim: int = 128, **others: Any) -> Any:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    heads = {"num_attention_heads": hidden // head_dim, "head_dim": head_dim}
    return "llama-3.1-8b", sizes | heads | others


# A config, and what to change in it.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in ("qwen2-0.5b", "qwen3-0.6b", "llama-3.1-8b")},
    "smollm2-135m": _llama(
        576, 1536, 30, 64, num_key_value_heads=3, vocab_size=49_152, tie_word_embeddings=True
    ),
    "llama-3.2-1b": _llama(2048, 8192, 16, 64, tie_word_embeddings=True),
    "llama-3072": _llama(3072, 8192, 20),
    "llama-5120": _llama(5120, 17408, 12),
    "tiny": ("one-layer", {}),  # for a CPU
}


class Case(NamedTuple):
    """A step to time: of decodes, of a prompt, or of a gradient."""

    decodes: int = 0
    sampling: dict[str, Any] | None = None
    training: dict[str, Any] | None = None


CASES = {
    **{f"decode-{count}": Case(count) for count in (1, 8, 64, 256)},
    "logprobs": Case(256, {"logprobs": 1}),
    "penalties": Case(256, {"top_p": 0.9, "frequency_penalty": 0.3}),
    "prompt": Case(),
    "gradient": Case(training={"train": "all", "chunk_size": 2048}),
    "lora-gradient": Case(training={"train": "lora", "chunk_size": 2048}),
}
_SEQUENCES = 8, 1024, 512  # of a gradient
_SETTLING, _TIMED = 16, 64  # tokens of each decode
_MOST_DECODES, _PROMPTS_A_STEP, _PROMPTS = 256, 4, 16
_RNG = np.random.default_rng(0)


def _prompts(count: int, length: int) -> list[list[int]]:
    return _RNG.integers(0, 256, (count, length)).tolist()


class Bench:
    """One model with random weights. Its programs compile in threads, and need no pool for that."""

    def __init__(self, shape: str, names: list[str], scale: float) -> None:
        config, changes = SHAPES[shape]
        self._params = params = atom_jax.load(
            CONFIGS / config,
            load_format="dummy",
            hf_overrides=changes,
            skip_tokenizer_init=True,
            use_tqdm=False,
        )
        self._scale, self._llm = scale, None
        self._step_tokens = self._scaled(EFFICIENT_TOKENS)
        # The prompts of a step leave room for every decode, so all their steps are in one bucket.
        self._prompt_tokens = self._step_tokens - self._scaled(_MOST_DECODES)
        longest = self._prompt_tokens // _PROMPTS_A_STEP + _MOST_DECODES
        self._options: dict[str, Any] = {
            "max_model_len": min(4096, params.config.context_length),
            "max_num_seqs": self._scaled(_MOST_DECODES),
            "max_num_batched_tokens": self._step_tokens,
            "num_gpu_blocks_override": max(self._scaled(_MOST_DECODES) * longest, 8192) // 16,
        }
        self._spec = runner_spec(params, EngineOptions(**self._options))
        self._steps: dict[Any, Future[Any]] = {}
        self._gradients: dict[str, Future[Any]] = {}
        with warmup.compile_threads() as threads:
            for name in names:  # these take the longest to compile
                if training := CASES[name].training:
                    lowered = lower_gradient(params, self._sequences, Training(**training))
                    self._gradients[name] = threads.submit(lowered.compile)

            def take(key: Any, traced: Any) -> None:
                if key not in self._steps:
                    self._steps[key] = threads.submit(traced.lower().compile)

            tracer = warmup.Tracer(self._spec, self._options["num_gpu_blocks_override"], 0, take)
            for case in (CASES[name] for name in names if name not in self._gradients):
                for bucket in self._buckets(case):
                    later = {"adjusts_logits": True, "logprobs": 1} if case.sampling else {}
                    warmup.dummy_step(tracer, [params.weights], bucket, **later)

    def _scaled(self, size: int) -> int:
        return max(round(size * self._scale), 1)

    @property
    def _sequences(self) -> Sequences:
        count, *lengths = _SEQUENCES
        return Sequences(count, *map(self._scaled, lengths))

    def _buckets(self, case: Case) -> list[Bucket]:
        """Those that a case is likely to meet. Any other is compiled when it is met."""
        buckets, rows = self._spec.buckets, self._scaled(case.decodes)
        if not self._spec.fused:  # a CPU's programs are single layers
            return []
        met = [buckets.for_tokens(self._step_tokens)]
        if case.decodes:
            bucket = buckets.for_decodes(rows)
            several = bucket._replace(steps=buckets.steps_for(rows))
            narrow = bucket._replace(narrow=bucket._replace(narrow=True) in buckets.without_drafts)
            met.append(several if bucket.decode_only else narrow)
        return met

    def measure(self, name: str) -> Row:
        case = CASES[name]
        if case.training:
            return self._gradient(name, case.training)
        if self._llm is None:
            self._llm = atom_jax.LLM(self._params, enforce_eager=True, **self._options)
            (runner,) = self._llm._engine.executor.runners
            runner.compiled = {key: future.result() for key, future in self._steps.items()}
            gc.freeze()  # a collection would take as long as many steps
        return self._decode(self._llm, case) if case.decodes else self._prefill(self._llm)

    def _decode(self, llm: atom_jax.LLM, case: Case) -> Row:
        """The median time between a sequence's tokens, once all of them are decoding."""
        engine, batch = llm._engine, self._scaled(case.decodes)
        fields = {"max_tokens": 999, "ignore_eos": True, "detokenize": False}
        sampling = atom_jax.SamplingParams(**fields, **case.sampling or {})
        length = self._prompt_tokens // min(batch, _PROMPTS_A_STEP)
        for index, prompt in enumerate(_prompts(batch, length)):
            if index and not index % _PROMPTS_A_STEP:
                engine.step()
            llm.add_request(str(index), prompt, sampling)

        def generated() -> Any:
            lengths = engine.scheduler.replicas[0].state.lengths
            return lengths.generated[lengths.ticket > 0]

        marks = []
        while len(counts := generated()) < batch or counts.min() < _SETTLING + _TIMED:
            if len(counts) == batch and counts.min() >= _SETTLING:
                marks.append((time.perf_counter(), counts.mean()))
            engine.step()
        llm.abort_request(map(str, range(batch)))
        times, tokens = np.array(marks).T
        sizes = {"batch": batch, "context": round(length + tokens.mean()), "prompt_tokens": 0}
        seconds = np.median(np.diff(times) / np.diff(tokens))
        return sizes | {"sampling": case.sampling or {}, "ms": seconds * 1e3}

    def _prefill(self, llm: atom_jax.LLM) -> Row:
        """Likewise, with one whole prompt in each step, once cached pages have filled the pool."""
        pool = llm._engine.scheduler.replicas[0].state.pool
        filling = (pool.available - pool.evictable) * self._spec.page_size // self._step_tokens
        sampling = atom_jax.SamplingParams(max_tokens=1, detokenize=False)
        for index, prompt in enumerate(_prompts(filling + _PROMPTS, self._step_tokens)):
            llm.add_request(f"prompt {index}", prompt, sampling)
        times = []
        while llm.has_unfinished_requests():
            llm.step()
            times.append(time.perf_counter())
        sizes = {"batch": 0, "context": 0, "prompt_tokens": self._step_tokens}
        return sizes | {"ms": np.median(np.diff(times[filling:])) * 1e3}

    def _gradient(self, name: str, training: dict[str, Any]) -> Row:
        """The median of three calls after a first, and the memory that XLA gave the program."""
        program, params = self._gradients[name].result(), self._params
        count, length, scored = self._sequences
        starts, mask = np.full(count, length - scored, np.int32), np.ones((count, scored), bool)
        packed = atom_jax.research.Packed(np.int32(_prompts(count, length)), starts, mask)
        given = params, None
        if rank := Training(**training).rank:
            given = atom_jax.init_lora(params, rank), params
        seconds = []
        for _ in range(4):
            started = time.perf_counter()
            jax.block_until_ready(program(*given, packed))
            seconds.append(time.perf_counter() - started)
        sizes = program.memory_analysis()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        row = {"batch": count, "context": length, "prompt_tokens": length - scored}
        return row | {
            "training": training,
            "bytes": held,
            "ms": statistics.median(seconds[1:]) * 1e3,
        }
