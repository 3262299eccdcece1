"""Fit `Calibration` to stored measurements, by the least squares of the errors' logarithms.

python -m benchmarks.calibration [FILE ...], from the root of the checkout. It needs no GPU. Any
files are further steps to fit, from `python -m benchmarks.planner measure`.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

import atom_jax
from atom_jax.config import LoadOptions, ParallelOptions
from atom_jax.research import CARDS, CostModel, Step, candidates
from atom_jax.research.gradient_costs import GradientCosts, Sequences, Training
from atom_jax.research.roofline import Calibration, Roofline
from benchmarks import planner, simulation
from benchmarks.planner_cases import CONFIGS, SHAPES, Row
from benchmarks.report.bench import rate_of, read_run


class Sample(NamedTuple):
    """Steps, and the time that they were measured to take."""

    cost: CostModel
    steps: list[tuple[Step, bool]]  # and whether each evicts
    prompt_tokens: int  # that arrived within that time
    seconds: float

    def error(self, fit: Calibration) -> float:
        cost = self.cost.calibrated(fit)
        predicted = sum(CostModel.__call__(cost, *step) for step in self.steps)
        predicted += cost.arrival_seconds(self.prompt_tokens)
        return float(np.log(predicted / self.seconds))


class GradientSample:
    """A gradient, and the time that it was measured to take."""

    def __init__(self, row: Row) -> None:
        config, changes = SHAPES[row["shape"]]
        model = candidates.read(CONFIGS / config, LoadOptions(hf_overrides=changes))
        self._params, self._dtype = model.laid_out(ParallelOptions()), model.dtype
        scored = row["context"] - row["prompt_tokens"]
        self._sequences = Sequences(row["batch"], row["context"], scored)
        self._training = Training(**row["training"], optimizer="sgd")
        self._seconds = row["ms"] / 1e3

    def error(self, fit: Calibration) -> float:
        rates = Roofline(CARDS["h100"], self._dtype, {}, fit)
        work = GradientCosts(self._params, self._sequences, self._training, rates).work()
        return float(np.log(work.seconds / self._seconds))


class _Recorder(CostModel):
    """Keeps the steps that it is asked about."""

    def __init__(self, *given: Any, **options: Any) -> None:
        super().__init__(*given, **options)
        self.steps: list[tuple[Step, bool]] = []

    def __call__(self, step: Step, evicts: bool = False) -> float:
        self.steps.append((step, evicts))
        return super().__call__(step, evicts)


def _of_workloads() -> Iterator[Sample]:
    """All requests arrive at once, so a workload's steps do not depend on the constants."""
    for name in simulation.FITTED:
        for case in simulation.cases(name, kind=_Recorder):
            case.simulate()
            tokens = sum(request.prompt_tokens for request in case.trace)
            yield Sample(case.cost, case.cost.steps, tokens, case.measured_s)


def _of_step(row: Row) -> Sample | GradientSample:
    if "training" in row:
        return GradientSample(row)
    config, changes = SHAPES[row["shape"]]
    sampling = atom_jax.SamplingParams(**row.get("sampling", {}))
    cost = CostModel(CONFIGS / config, hf_overrides=changes, sampling_params=sampling)
    chunks = ((0, row["prompt_tokens"]),) if row["prompt_tokens"] else ()
    step = Step(row["batch"], row["batch"] * row["context"], chunks)
    return Sample(cost, [(step, True)], 0, row["ms"] / 1e3)


def _of_single_steps() -> Sample:
    """A run in which one request goes at the pace of the launches alone."""
    report = read_run(planner.RESULTS / "h100-single-steps.json")
    cost = CostModel(CONFIGS / Path(report["model"]).name, num_scheduler_steps=1)
    return Sample(cost, [(Step(1, 384), False)], 0, 1 / rate_of(report, "latency"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    rows = []
    for name, shapes in planner.FITTED.items():
        steps = json.loads((planner.RESULTS / name).read_text())["steps"]
        rows += [row for row in steps if row["shape"] in shapes]
    for file in parser.parse_args().files:
        rows += json.loads(file.read_text())["steps"]
    samples = [*map(_of_step, rows), *_of_workloads(), _of_single_steps()]
    start = np.array(Calibration())

    def errors(logarithms: np.ndarray) -> list[float]:
        fit = Calibration(*(start * np.exp(logarithms)).tolist())
        return [sample.error(fit) for sample in samples]

    # Errors above a tenth count less than their squares: each measurement is a single reading.
    best = least_squares(errors, 0 * start, loss="soft_l1", f_scale=0.1, ftol=1e-3, diff_step=1e-3)
    print(Calibration(*(float(f"{value:.3g}") for value in start * np.exp(best.x))))
    print("Errors, in percent:", *(f"{100 * np.expm1(error):+.0f}" for error in best.fun))


if __name__ == "__main__":
    main()
