"""The workloads: random token ids from a fixed seed, so every engine gets the same ones."""

import random
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

STANDARD = ("offline", "offline-top-p", "latency", "prefill", "few-shot")
GENERAL = ("rollouts", "chat", "long-prompts", "scoring")
SMALL = ("small-batch", "small-single")  # sized for a CPU
NAMED = STANDARD + GENERAL + SMALL
# Sizes between the powers of two show what padding to a bucket costs.
SWEEP = tuple(f"batch-{size}" for size in (2, 4, 8, 16, 24, 48, 64, 96, 128, 160, 256))


class Workload(NamedTuple):
    prompts: list[list[int]]
    output_lens: list[int]
    sampling: dict[str, Any]
    counts: str = "output"  # which tokens the throughput counts

    @property
    def tokens(self) -> dict[str, int]:
        output = sum(self.output_lens) * self.sampling.get("n", 1)
        return {"prompt": sum(map(len, self.prompts)), "output": output}

    @property
    def longest(self) -> int:
        return max(len(p) + n for p, n in zip(self.prompts, self.output_lens, strict=True))

    def for_warm_up(self) -> "Workload":
        return self._replace(output_lens=[max(1, length // 32) for length in self.output_lens])


def batch_size_of(name: str) -> int | None:
    """24 for the workload `batch-24`, and `None` for one that is no part of a sweep."""
    match = re.fullmatch("batch-([1-9][0-9]*)", name)
    return int(match[1]) if match else None


def expand_names(given: Iterable[str]) -> list[str]:
    """The workloads that a user asked for, with `sweep` spelt out."""
    names = [name for each in given for name in (SWEEP if each == "sweep" else [each])]
    for name in names:
        if name not in NAMED and not batch_size_of(name):
            raise ValueError(
                f"There is no workload {name!r}. Choose from {', '.join(NAMED)}, sweep, "
                "or batch-N for N requests."
            )
    return list(dict.fromkeys(names))


def make_workload(name: str, vocab_size: int, scale: float = 1.0) -> Workload:
    """Build the named workload. `scale` shrinks the number of prompts and every length."""
    rng = random.Random(0)

    def size(full: int) -> int:
        return max(1, round(full * scale))

    def tokens(length: int) -> list[int]:
        return [rng.randint(0, min(10000, vocab_size - 1)) for _ in range(size(length))]

    def with_prefix(count: int, shared: int, own: tuple[int, int]) -> list[list[int]]:
        prefix = tokens(shared)
        return [prefix + tokens(rng.randint(*own)) for _ in range(size(count))]

    greedy = {"temperature": 0.0}
    sampling: dict[str, Any]
    if batch_size := batch_size_of(name):
        prompts = [tokens(500) for _ in range(size(batch_size))]
        return Workload(prompts, [size(256)] * len(prompts), greedy)
    if name == "scoring":
        prompts = [tokens(1000) for _ in range(size(48))]
        return Workload(prompts, [1] * len(prompts), greedy | {"prompt_logprobs": 1}, "prompt")
    if name == "latency":
        return Workload([tokens(128)], [size(512)], greedy)
    if name == "prefill":
        return Workload([tokens(2048) for _ in range(size(64))], [1] * size(64), greedy, "prompt")
    if name == "few-shot":
        sampling = {"temperature": 0.2, "min_p": 0.15, "top_p": 0.85}
        return Workload(with_prefix(1024, 2048, (32, 128)), [size(100)] * size(1024), sampling)
    if name == "rollouts":
        prompts = [tokens(rng.randint(200, 600)) for _ in range(size(32))]
        sampling = {"n": 8, "temperature": 1.0, "logprobs": 1}
        return Workload(prompts, [size(256)] * len(prompts), sampling)
    if name == "chat":

        def skewed(median: int, longest: int) -> int:
            return min(max(round(median * rng.lognormvariate(0, 1)), 4), longest)

        prompts = [tokens(skewed(120, 2500)) for _ in range(size(400))]
        sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 50}
        sampling |= {"frequency_penalty": 0.3, "repetition_penalty": 1.1}
        return Workload(prompts, [size(skewed(80, 600)) for _ in prompts], sampling)
    if name == "long-prompts":
        return Workload([tokens(16_000) for _ in range(size(4))], [size(64)] * size(4), greedy)
    if name in SMALL:
        prompts = with_prefix(24 if name == "small-batch" else 1, 200, (40, 100))
        return Workload(prompts, [size(32)] * len(prompts), greedy)
    top_p = {"offline": 1.0, "offline-top-p": 0.9}[name]
    prompts = [tokens(rng.randint(100, 1024)) for _ in range(size(256))]
    lengths = [size(rng.randint(100, 1024)) for _ in prompts]
    return Workload(prompts, lengths, {"temperature": 0.6, "top_p": top_p})
