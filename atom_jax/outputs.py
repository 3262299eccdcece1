"""What a caller gets back."""

import dataclasses
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclasses.dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, before penalties, temperature and filters."""

    logprob: float
    rank: int  # 1 is the likeliest
    decoded_token: str | None


@dataclasses.dataclass(frozen=True)
class RequestMetrics:
    """Timings of one request, in seconds. Those not known yet are `None`."""

    arrival_time: float  # since the epoch
    time_to_first_token: float | None
    time_per_token: float | None  # mean gap between the later tokens
    latency: float | None  # from arrival to the end


@dataclasses.dataclass
class CompletionOutput:
    """One sample of a prompt."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None  # the stop string or stop token id; after an error, the advice

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclasses.dataclass
class RequestOutput:
    """Everything generated for one prompt so far."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics

    @property
    def text(self) -> str:
        """The first completion's text."""
        return self.outputs[0].text

    def __str__(self) -> str:
        return self.text

    def __getitem__(self, name: str) -> Any:
        """ATOM's results are dicts: `out["text"]`, `out["token_ids"]`, `out["finish_reason"]`."""
        fields = vars(self.outputs[0]) | vars(self)
        if name not in fields:
            raise KeyError(f"{name!r} is not a field of a result; use one of {', '.join(fields)}")
        return fields[name]
