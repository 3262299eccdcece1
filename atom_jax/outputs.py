"""What a caller gets back."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from atom_jax import display

FinishReason = Literal["stop", "length", "abort", "error"]
# How often a sequence had this many drafts in a step, of which that many were accepted.
DraftOutcomes = Counter[tuple[int, int]]

_SHOWN = 20  # completions in a notebook


@dataclasses.dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, before penalties, temperature and filters.

    Attributes:
        logprob: The natural logarithm of its probability.
        rank: Its place among all tokens. 1 is the likeliest.
        decoded_token: Its text.
    """

    logprob: float
    rank: int  # 1 is the likeliest
    decoded_token: str | None


@dataclasses.dataclass(frozen=True)
class SpeculationMetrics:
    """How speculative decoding fared, under vLLM's names."""

    num_drafts: int  # the times that a sequence had draft tokens verified
    num_draft_tokens: int
    num_accepted_tokens: int
    num_accepted_tokens_per_pos: tuple[int, ...]

    @classmethod
    def of(cls, outcomes: DraftOutcomes) -> "SpeculationMetrics":
        by_position = [0] * max((drafts for drafts, _ in outcomes), default=0)
        for (_, accepted), times in outcomes.items():
            for position in range(accepted):
                by_position[position] += times
        draft_tokens = sum(drafts * times for (drafts, _), times in outcomes.items())
        return cls(outcomes.total(), draft_tokens, sum(by_position), tuple(by_position))

    @property
    def acceptance_rate(self) -> float:
        """The share of the draft tokens that were accepted."""
        return self.num_accepted_tokens / max(self.num_draft_tokens, 1)

    @property
    def acceptance_length(self) -> float:
        """The mean tokens that a step with drafts gave: the accepted ones, and one more."""
        return 1 + self.num_accepted_tokens / max(self.num_drafts, 1)


@dataclasses.dataclass(frozen=True)
class RequestMetrics:
    """Timings of one request, in seconds. Those not known yet are `None`.

    Attributes:
        arrival_time: When it arrived, since the epoch.
        time_to_first_token, latency: From arrival to the first token, and to the end.
        time_per_token: The mean gap between the later tokens.
        queued_time: From arrival until it was first scheduled.
        prefill_time, decode_time: From then to the first token, and from that to the latest.
        speculation: Its drafts' counts, if any step had drafts. See docs/speculation.md#acceptance.
    """

    arrival_time: float  # since the epoch
    time_to_first_token: float | None
    time_per_token: float | None  # mean gap between the later tokens
    latency: float | None  # from arrival to the end
    speculation: SpeculationMetrics | None = None  # if any of its steps had drafts
    queued_time: float | None = None  # from arrival until it was first scheduled
    prefill_time: float | None = None  # from then to the first token
    decode_time: float | None = None  # from the first token to the latest

    # The same as vLLM has them. Its times are on another clock, so only their differences match.

    @property
    def first_token_latency(self) -> float | None:
        return self.time_to_first_token

    @property
    def queued_ts(self) -> float:
        return self.arrival_time

    @property
    def scheduled_ts(self) -> float | None:
        return self._after(self.queued_time)

    @property
    def first_token_ts(self) -> float | None:
        return self._after(self.time_to_first_token)

    @property
    def last_token_ts(self) -> float | None:
        return self._after(self.time_to_first_token, self.decode_time)

    def _after(self, *spans: float | None) -> float | None:
        return None if None in spans else self.arrival_time + sum(filter(None, spans))


@dataclasses.dataclass
class CompletionOutput:
    """One of a prompt's `n` completions.

    Attributes:
        index: Which of the `n` it is.
        text, token_ids: What was generated.
        logprobs: If asked for, a dict for each token, from token id to `Logprob`.
        token_logprobs, cumulative_logprob: With `logprobs`, each generated token's, and their sum.
        finish_reason: "stop", "length", "abort" or "error"; `None` until it ends.
        stop_reason: The stop string or stop token id. After an error, the advice.
        activations: What `capture` asked for, by point and layer. See docs/probes.md#captures.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None  # the stop string or stop token id; after an error, the advice
    # By point and layer, a NumPy array with a row for each token but the last, the prompt's too.
    activations: dict[tuple[str, int], Any] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    # With `logprobs`, that of each of `token_ids` alone.
    token_logprobs: list[float] | None = dataclasses.field(default=None, repr=False, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclasses.dataclass
class RequestOutput:
    """Everything generated for one prompt so far.

    Attributes:
        prompt, prompt_token_ids: The prompt's text, if it had one, and its tokens.
        prompt_logprobs: If asked for, a dict for each prompt token but the first.
        outputs: A `CompletionOutput` for each of the `n` completions.
        finished: Whether all of them have ended.
        num_cached_tokens: The prompt's tokens that were found in the prefix cache.
        metrics: The request's timings.

    Example:
        (out,) = llm.generate("Rivers flow", SamplingParams(n=2))
        texts = [completion.text for completion in out.outputs]
    """

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
    has_prompt_embeds: bool = False  # `prompt_token_ids` are then zeros

    @property
    def text(self) -> str:
        """The first completion's text."""
        return self.outputs[0].text

    @property
    def activations(self) -> dict[tuple[str, int], Any] | None:
        """The first completion's captured activations."""
        return self.outputs[0].activations

    def _repr_html_(self) -> str:
        return _table([self])

    def __str__(self) -> str:
        return self.text

    def __getitem__(self, name: str) -> Any:
        """ATOM's results are dicts: `out["text"]`, `out["token_ids"]`, `out["finish_reason"]`."""
        fields = vars(self.outputs[0]) | vars(self)
        if name not in fields:
            raise KeyError(f"{name!r} is not a field of a result; use one of {', '.join(fields)}")
        return fields[name]


@dataclasses.dataclass(frozen=True, eq=False)
class PoolingOutput:
    """A prompt's pooled vector, as the NumPy array `data`, and as a list under vLLM's names."""

    data: Float[np.ndarray, "*tokens size"]

    @property
    def embedding(self) -> list[float]:
        """`data` as a list. `probs` is the same."""
        return list(map(float, self.data))

    probs = embedding

    @property
    def score(self) -> float:
        """The one number that `LLM.score` gives."""
        return self.data.item()


@dataclasses.dataclass(frozen=True)
class PoolingRequestOutput:
    """What `embed`, `classify` or `reward` gives for one prompt."""

    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int]
    finished: bool = True


@dataclasses.dataclass
class BeamSearchSequence:
    """One beam. As in vLLM, its `tokens` and `text` begin with the prompt."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]  # the candidates for each generated token
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: FinishReason | None = None


@dataclasses.dataclass
class BeamSearchOutput:
    """What `beam_search` gives for one prompt."""

    sequences: list[BeamSearchSequence]  # the best first


class RequestOutputs(list[RequestOutput]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        return _table(self)


def _table(outputs: Sequence[RequestOutput]) -> str:
    each = [(i, out, completion) for i, out in enumerate(outputs) for completion in out.outputs]
    rows = [
        (
            f"{index}.{completion.index}" if len(out.outputs) > 1 else index,
            display.shortened(out.prompt or str(out.prompt_token_ids), 160),
            display.shortened(completion.text or str(completion.token_ids), 2000),
            f"{len(out.prompt_token_ids)} + {len(completion.token_ids)}",
            out.num_cached_tokens,
            completion.finish_reason or "running",
        )
        for index, out, completion in each[:_SHOWN]
    ]
    header = "", "Prompt", "Completion", "Tokens", "Cached", "Finish"
    return display.table("", header, rows, len(each) - len(rows))
