"""`SamplingParams`: how to continue a prompt."""

import dataclasses
import enum
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from atom_jax.checks import check_switches, checked_integer, checked_number
from atom_jax.hooks import (
    Intervention,
    Layers,
    LogitsProcessor,
    parse_capture,
    parse_list,
)
from atom_jax.requests.structured_outputs import StructuredOutputsParams

_MOST_BAD_WORDS, _LONGEST_BAD_WORD = 10_000, 256  # each costs time before the request can start
# The least values of the integer fields that may be `None`. -1 means no limit.
_LEAST = {"max_tokens": 0, "prompt_logprob_start": 0, "logprobs": -1, "prompt_logprobs": -1}
_LEAST |= {"thinking_token_budget": -1, "truncate_prompt_tokens": -1}


def _token_ids(name: str, values: Any) -> list[int]:
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise TypeError(f"{name} must be a list of token ids; got {values!r}")
    return [checked_integer(f"Each id in {name}", value, low=0) for value in values]


def _id_from_json(key: Any) -> Any:
    """JSON has only text keys. Any that is no token id is left for `_token_ids` to refuse."""
    return int(key) if isinstance(key, str) and re.fullmatch(r"\d{1,18}", key) else key


def _stop_strings(values: Any) -> list[str]:
    if values is None:
        return []
    stops = [values] if isinstance(values, str) or not isinstance(values, Iterable) else values
    stops = list(stops)
    if not all(isinstance(stop, str) for stop in stops):
        raise TypeError(f"stop must be text or a list of texts (ids go in stop_token_ids): {stops}")
    if "" in stops:
        raise ValueError("stop must not hold an empty string, which would match at once")
    return stops


def _bad_words(values: Any) -> list[str]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    words = list(values) if is_list else []
    if not is_list or not all(isinstance(word, str) for word in words):
        raise TypeError(f"bad_words must be a list of texts; got {values!r:.60}")
    if len(words) > _MOST_BAD_WORDS or not all(0 < len(w) <= _LONGEST_BAD_WORD for w in words):
        raise ValueError(
            f"bad_words takes up to {_MOST_BAD_WORDS} words, of 1 to {_LONGEST_BAD_WORD} characters"
        )
    return words


class RequestOutputKind(enum.Enum):
    """What each result of a streamed request holds.

    Attributes:
        CUMULATIVE: All that has been generated.
        DELTA: What is new since the last result.
        FINAL_ONLY: All of it, in a single result at the end.

    Example:
        options = SamplingParams(output_kind=RequestOutputKind.DELTA)
    """

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """How to continue a prompt. The fields are vLLM's; docs/sampling.md describes each.

    Args:
        n: Completions of each prompt.
        temperature: 0 is greedy.
        seed: Makes the completions repeatable.
        max_tokens: `None` is the rest of the context, and 0 only scores the prompt.
        stop: A string or a list of them. The first to appear in full ends the text.
        logprobs: How many of the likeliest tokens to report beside each one drawn; -1 is all.
        bad_words: Words that the output may not hold.
        thinking_token_budget: The most tokens that a reasoning model may think for.
        structured_outputs: A JSON schema, regex, choice or grammar that the text must follow.
        capture: The activations to return, as in `{"residual": [0, 10]}`.
        interventions: Edits to the activations, which run inside the step.

    Example:
        options = SamplingParams(temperature=0.7, max_tokens=64, stop=".", seed=0)
        atom_jax.generate(params, "Rivers flow", options)
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_strings: dataclasses.InitVar[str | Sequence[str] | None] = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprob_start: int | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: dataclasses.InitVar[StructuredOutputsParams | None] = None
    capture: Mapping[str, Layers] | None = None
    interventions: Sequence[Intervention] | None = None
    logits_processors: Sequence[LogitsProcessor] | None = None
    bad_words: Sequence[str] | None = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    output_kind: RequestOutputKind | None = None  # `None` is cumulative
    spaces_between_special_tokens: bool | None = None  # `None` is `True`

    def __post_init__(
        self,
        stop_strings: str | Sequence[str] | None,
        guided_decoding: StructuredOutputsParams | None,
    ) -> None:
        self.n = checked_integer("n", self.n, low=1)
        self.temperature = checked_number("temperature", self.temperature, low=0)
        self.top_p = checked_number("top_p", self.top_p, 0, 1)
        self.top_k = checked_integer("top_k", self.top_k, low=-1)
        self.min_p = checked_number("min_p", self.min_p, 0, 1)
        self.presence_penalty = checked_number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checked_number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checked_number(
            "repetition_penalty", self.repetition_penalty, 1e-6, 1e6
        )
        self.min_tokens = checked_integer("min_tokens", self.min_tokens, low=0)
        if self.top_p == 0:
            raise ValueError("top_p must be above 0; for greedy decoding use temperature=0")
        if self.seed is not None:
            self.seed = checked_integer("seed", self.seed)
        if self.seed == -1:  # vLLM's way to say that there is none
            self.seed = None
        for name, low in _LEAST.items():
            if getattr(self, name) is not None:
                setattr(self, name, checked_integer(name, getattr(self, name), low))
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        if self.truncate_prompt_tokens == 0:
            raise ValueError("truncate_prompt_tokens must be at least 1, or -1 for the context")
        if self.bad_words is not None:
            self.bad_words = _bad_words(self.bad_words)
        if self.output_kind is not None:
            self.output_kind = RequestOutputKind(self.output_kind)
        if self.spaces_between_special_tokens is not None:
            check_switches(spaces_between_special_tokens=self.spaces_between_special_tokens)
        if self.prompt_logprob_start is not None and self.prompt_logprobs is None:
            raise ValueError(
                "prompt_logprob_start needs prompt_logprobs; 0 gives only each token's"
            )
        check_switches(
            ignore_eos=self.ignore_eos,
            include_stop_str_in_output=self.include_stop_str_in_output,
            detokenize=self.detokenize,
            skip_special_tokens=self.skip_special_tokens,
        )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}): "
                "raise max_tokens"
            )

        self.stop = _stop_strings(self.stop) + _stop_strings(stop_strings)
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True; or use stop_token_ids")
        given = self.stop_token_ids
        self.stop_token_ids = [] if given is None else _token_ids("stop_token_ids", given)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise ValueError("allowed_token_ids is empty; pass None to allow every token")
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise TypeError("logit_bias must be a dict from token id to bias")
            keys = [_id_from_json(key) for key in self.logit_bias]
            biases = [checked_number("Each logit_bias", bias) for bias in self.logit_bias.values()]
            self.logit_bias = dict(zip(_token_ids("logit_bias", keys), biases, strict=True))

        if guided_decoding is not None:
            if self.structured_outputs not in (None, guided_decoding):
                raise ValueError("The output's form is given twice. Keep structured_outputs only.")
            self.structured_outputs = guided_decoding
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise TypeError(
                "structured_outputs must be a StructuredOutputsParams, such as "
                f"StructuredOutputsParams(json=schema); got {self.structured_outputs!r:.60}"
            )

        if self.capture is not None:
            self.capture = parse_capture(self.capture)
        for name, kind in (("interventions", Intervention), ("logits_processors", LogitsProcessor)):
            if getattr(self, name) is not None:
                setattr(self, name, parse_list(name, getattr(self, name), kind))

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """The same as calling the class, but `None` is a field's default. `max_tokens` keeps it."""
        return cls(**{n: v for n, v in fields.items() if v is not None or n == "max_tokens"})

    @property
    def needs_masks(self) -> bool:
        """Whether the host says which tokens may come next, so that it must see each one first."""
        has_budget = self.thinking_token_budget is not None
        return bool(self.structured_outputs or self.bad_words or has_budget)

    def clone(self) -> "SamplingParams":
        """An independent copy, validated again in case a field was assigned."""
        return dataclasses.replace(self)
