"""Timing a workload on an engine, be it ours or a peer."""

import gc
import statistics
import time
from typing import Any, Protocol

from atom_jax.research.workloads import Workload


class Contender(Protocol):
    """An engine whose throughput can be timed."""

    facts: dict[str, Any]

    def empty_cache(self) -> None: ...

    def run(self, workload: Workload) -> list[int]:
        """Run the workload, and return how many tokens each sequence was given."""


def _is_scored(output: Any) -> bool:
    return len(output.prompt_logprobs or ()) == len(output.prompt_token_ids)


class OfflineLLM:
    """A `Contender` made of our `LLM` or vLLM's, so that the same lines drive both."""

    def __init__(self, llm: Any, sampling_params: type) -> None:
        self.llm, self.sampling_params = llm, sampling_params
        self.facts: dict[str, Any] = {}

    def empty_cache(self) -> None:
        if self.llm.reset_prefix_cache() is False:
            raise RuntimeError("The prefix cache could not be emptied.")

    def run(self, workload: Workload) -> list[int]:
        prompts = [{"prompt_token_ids": prompt} for prompt in workload.prompts]
        fields = {"ignore_eos": True, "detokenize": False, **workload.sampling}
        each = [self.sampling_params(max_tokens=n, **fields) for n in workload.output_lens]
        outputs = self.llm.generate(prompts, each, use_tqdm=False)
        if "prompt_logprobs" in fields and not all(map(_is_scored, outputs)):
            raise RuntimeError("The engine did not score every token of the prompts.")
        return [len(completion.token_ids) for output in outputs for completion in output.outputs]


def seconds_of(engine: Contender, workload: Workload) -> float:
    engine.empty_cache()
    gc.collect()  # or an earlier run's garbage might be collected in this one
    started = time.perf_counter()
    produced = engine.run(workload)
    seconds = time.perf_counter() - started
    if produced != [n for n in workload.output_lens for _ in range(workload.sampling.get("n", 1))]:
        raise RuntimeError("The engine did not return the number of tokens asked for.")
    return seconds


def time_workload(engine: Contender, workload: Workload, repeats: int) -> dict[str, Any]:
    seconds_of(engine, workload.for_warm_up())
    seconds = [seconds_of(engine, workload) for _ in range(repeats)]
    return {
        "tokens": workload.tokens,
        "counts": workload.counts,
        "seconds": [round(value, 4) for value in seconds],
        "tokens_per_s": round(workload.tokens[workload.counts] / statistics.median(seconds), 2),
    }
