"""`simulate` beside the times that `atom-jax bench` recorded on a GPU, and its own speed.

python -m benchmarks.simulation [--trace FILE] [--out FILE.json], from the root of the checkout.
It needs no GPU.
"""

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import atom_jax
from atom_jax.research import CostModel, Run, TraceRequest, read_trace
from atom_jax.research.workloads import make_workload

ROOT = Path(__file__).parent
_FAMILIES = "qwen3.5-9b", "gemma-4-12b", "qwen3-30b-a3b", "glm-4.7-flash"
# Reports of `atom-jax bench`, by their paths among the results. A path starts with its card.
REPORTS = (
    *(f"h100-{model}" for model in ("llama-3.1-8b", "qwen3-0.6b", "qwen2-0.5b")),
    "h100-sweep-llama-3.1-8b",
    "h100-sweep-qwen3-0.6b",
    *(f"h100-families/{model}" for model in _FAMILIES),
    "h200-families/gpt-oss-20b",
)
# By benchmarks/calibration.py. Qwen2's run is left out: both engines were slow on its host.
FITTED = "h100-qwen3-0.6b", "h100-sweep-qwen3-0.6b"


class Case(NamedTuple):
    """A workload that was timed on a GPU."""

    model: str
    workload: str
    trace: list[TraceRequest]
    cost: CostModel
    pages: int
    measured_s: float

    def simulate(self) -> Run:
        options = {"reorder_offline": True, "num_gpu_blocks_override": self.pages}
        return atom_jax.simulate(self.trace, "fcfs", self.cost, **options)


def cases(name: str, only: str | None = None, kind: type[CostModel] = CostModel) -> Iterator[Case]:
    """The workloads of one of `REPORTS`. The simulator does not know prompt logprobs."""
    report = json.loads((ROOT / "results" / f"{name}.json").read_text())
    measured, model = report["engines"]["atom_jax"], Path(report["model"]).name
    card, *_ = name.split("-")
    for workload, result in measured["workloads"].items():
        if only in (None, workload) and workload != "scoring":
            work = make_workload(workload, report["vocab_size"])
            pairs = zip(work.prompts, work.output_lens, strict=True)
            samples = work.sampling.get("n", 1)
            trace = [TraceRequest(0, *pair) for pair in pairs for _ in range(samples)]
            sampling = atom_jax.SamplingParams(**work.sampling)
            cost = kind(ROOT / "configs" / model, card, sampling_params=sampling)
            pages = measured["kv_cache_tokens"] // 16
            yield Case(model, workload, trace, cost, pages, statistics.median(result["seconds"]))


def chat_trace(count: int) -> list[TraceRequest]:
    """About the rate and the mean lengths of Azure's conversation trace of 2023."""
    rng, now, trace = random.Random(0), 0.0, []
    for _ in range(count):
        now += rng.expovariate(5.5)
        lengths = (math.ceil(median * rng.lognormvariate(0, 0.7)) for median in (900, 165))
        trace.append(TraceRequest(now, *lengths))
    return trace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="time this file, not 20,000 random requests")
    parser.add_argument("--out", type=Path, help="write the JSON here")
    given = parser.parse_args()
    runs = []
    for name in REPORTS:
        for case in cases(name):
            predicted = case.simulate().seconds
            run = {"report": name, "model": case.model, "workload": case.workload}
            run |= {"fitted": name in FITTED, "measured_s": case.measured_s}
            runs.append(run | {"predicted_s": round(predicted, 4)})
            print(*runs[-1].values(), f"{predicted / case.measured_s - 1:+.1%}", sep=" | ")
    started = time.process_time()
    trace = read_trace(given.trace) if given.trace else chat_trace(20_000)
    print(atom_jax.simulate(trace, "fcfs", CostModel(ROOT / "configs" / "llama-3.1-8b")))
    seconds = round(time.process_time() - started, 1)
    print(f"Simulated in {seconds} s.")
    if given.out:
        report = {"runs": runs, "speed": {"requests": len(trace), "seconds": seconds}}
        given.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
