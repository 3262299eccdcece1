"""What a simulated step takes: any function of a `Step`, or the planner's model of a GPU."""

import copy
import dataclasses
from typing import Any

from atom_jax.checks import refuse_unknown
from atom_jax.config import EngineOptions, ParallelOptions, parse_options
from atom_jax.research import candidates
from atom_jax.research.hardware import CARDS, Card, look_up
from atom_jax.research.roofline import Calibration
from atom_jax.research.timing import Sampling, StageTimer, Step

_LEFT_TO_SIMULATE = "max_num_seqs", "max_num_batched_tokens", "block_size"
_OPTIONS = {*candidates.OPTIONS, "sampling_params"}.difference(_LEFT_TO_SIMULATE)
_KEPT = "kv_cache_dtype", "gpu_memory_utilization", "num_scheduler_steps"  # by `under`


class CostModel:
    """A model on one GPU, from its config alone. Called with a `Step`, it predicts seconds.

    Args:
        model: A Hub id, a folder or a `Params`.
        card: One of `CARDS`, or a `Card`.
        options: docs/simulation.md lists them.

    Example:
        cost = CostModel("qwen3-0.6b", "h100", sampling_params=SamplingParams(logprobs=1))
        seconds = cost(Step(decodes=64, context_tokens=64_000))
    """

    def __init__(self, model: candidates.Model, card: str | Card = "h100", **options: Any) -> None:
        refuse_unknown(options, _OPTIONS, "cost model option")
        self._sampling = Sampling.of(options.pop("sampling_params", None))
        loading, *_, self._options = parse_options(options)
        read = candidates.read(model, loading)
        self._model, self.card = read._replace(config=read.config.unpadded), look_up(card, CARDS)
        self._calibration = Calibration()
        self._plan_engine(self._options)

    def under(self, options: EngineOptions) -> "CostModel":
        """This model with the buckets and the pool of an engine that has those options."""
        kept = {name: getattr(self._options, name) for name in _KEPT}
        other = copy.copy(self)
        other._plan_engine(dataclasses.replace(options, **kept))
        return other

    def calibrated(self, fit: Calibration) -> "CostModel":
        """This model with other constants."""
        other = copy.copy(self)
        other._calibrate(fit)
        return other

    def _plan_engine(self, options: EngineOptions) -> None:
        candidate = candidates.candidate_for(self._model, ParallelOptions(), options)
        self.spec = candidate.spec
        share = options.gpu_memory_utilization
        self.num_pages, _ = candidates.pool_of(candidate, self.card.memory_bytes, share)
        self._calibrate(self._calibration)

    def _calibrate(self, fit: Calibration) -> None:
        self._calibration = fit
        self._timer = StageTimer(self.spec, self._model.forms, self.card, self._sampling, fit)

    def __call__(self, step: Step, evicts: bool = False) -> float:
        """A step's seconds: the longer of the host's and the device's, which work side by side.

        A step `evicts` if cached pages have filled the pool.
        """
        return max(self._timer.device_seconds(step), self._timer.host_seconds(step, evicts))

    def arrival_seconds(self, prompt_tokens: int) -> float:
        """The host's time to take a request in."""
        return prompt_tokens * self._calibration.prompt_token_s

    def __repr__(self) -> str:
        return f"CostModel({self._model.name} on {self.card.name})"
