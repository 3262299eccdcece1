"""What a simulated step takes: any function of a `Step`, or the planner's model of a card."""

import copy
import dataclasses
from typing import Any

from atom_jax.checks import refuse_unknown
from atom_jax.config import EngineOptions, ParallelOptions, parse_options
from atom_jax.research import candidates
from atom_jax.research.hardware import CARDS, Card, look_up
from atom_jax.research.roofline import Calibration
from atom_jax.research.timing import Sampling, StageTimer, Step

_SCHEDULERS = "max_num_seqs", "max_num_batched_tokens", "block_size"  # `simulate` takes these
_OPTIONS = {*candidates.OPTIONS, "sampling_params"}.difference(_SCHEDULERS)
_KEPT = "kv_cache_dtype", "gpu_memory_utilization", "num_scheduler_steps"


class CostModel:
    """A model on one card, from its config alone. Called with a `Step`, it predicts seconds.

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
        self._fit(self._options)

    def under(self, options: EngineOptions) -> "CostModel":
        """This model with the buckets and the pool of an engine that has those options."""
        other = copy.copy(self)
        other._fit(dataclasses.replace(options, **{n: getattr(self._options, n) for n in _KEPT}))
        return other

    def calibrated(self, fit: Calibration) -> "CostModel":
        """This model with other constants."""
        other = copy.copy(self)
        other._calibrate(fit)
        return other

    def _fit(self, options: EngineOptions) -> None:
        option = candidates.candidate(self._model, ParallelOptions(), options)
        self.spec = option.spec
        share = options.gpu_memory_utilization
        self.num_pages, _ = candidates.pool_of(option, self.card.memory_bytes, share)
        self._calibrate(self._calibration)

    def _calibrate(self, fit: Calibration) -> None:
        self._calibration = fit
        self._timer = StageTimer(self.spec, self._model.forms, self.card, self._sampling, fit)

    def __call__(self, step: Step, evicts: bool = False) -> float:
        """The host and the device work side by side, so the slower of them sets the pace.

        A step `evicts` if cached pages have filled the pool.
        """
        return max(self._timer.device_seconds(step), self._timer.host_seconds(step, evicts))

    def arrival_seconds(self, prompt_tokens: int) -> float:
        """The host's time to take a request in."""
        return prompt_tokens * self._calibration.prompt_token_s

    def __repr__(self) -> str:
        return f"CostModel({self._model.name} on {self.card.name})"
