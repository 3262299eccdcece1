"""What a caller asks for: `SamplingParams`, and the `Request` that the scheduler holds."""

import dataclasses
import enum
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from atom_jax.checks import check_counts, check_switches, is_integer
from atom_jax.hooks import (
    Intervention,
    Layers,
    LogitsProcessor,
    RequestHooks,
    parse_capture,
    parse_list,
)

_MOST_BAD_WORDS, _LONGEST_BAD_WORD = 10_000, 256  # each costs time before the request can start
# The least values of the integer fields that may be `None`. -1 means no limit.
_LEAST = {"max_tokens": 0, "prompt_logprob_start": 0, "logprobs": -1, "prompt_logprobs": -1}
_LEAST |= {"thinking_token_budget": -1, "truncate_prompt_tokens": -1}


def _integer(name: str, value: Any, low: float = -math.inf) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer; got {value!r:.60}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}; got {value}")
    return int(value)


def _number(name: str, value: Any, low: float = -1e30, high: float = 1e30) -> float:
    """The default bounds keep a value finite in float32."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}; got {value}")
    return float(value)


def _token_ids(name: str, values: Any) -> list[int]:
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise TypeError(f"{name} must be a list of token ids; got {values!r}")
    return [_integer(f"Each id in {name}", value, low=0) for value in values]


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

    CUMULATIVE = 0  # all that has been generated
    DELTA = 1  # what is new since the last result
    FINAL_ONLY = 2  # all of it, and only the last result is given


@dataclasses.dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that the output must take: exactly one of the first five fields.

    Attributes:
        json: A JSON schema as a dict, as text, or as a pydantic model.
        regex: A pattern in Rust's syntax, which the whole text must match.
        choice: The texts to choose among.
        grammar: llguidance's Lark, or GBNF.
        json_object: `True` allows any JSON object.
        whitespace_pattern: A regex for the whitespace between JSON's tokens.
        disable_any_whitespace: Allow no such whitespace.

    Example:
        verdict = StructuredOutputsParams(choice=["yes", "no"])
        atom_jax.generate(params, "Is water wet?", SamplingParams(structured_outputs=verdict))
    """

    json: Any = None  # a JSON schema as a dict, as text, or as a pydantic model
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False

    def __post_init__(self) -> None:
        forms = self.json, self.regex, self.choice, self.grammar, self.json_object or None
        if sum(form is not None for form in forms) != 1:
            raise ValueError("Pass exactly one of json, regex, choice, grammar and json_object.")
        for name in ("regex", "grammar", "whitespace_pattern"):
            text = getattr(self, name)
            if not isinstance(text, str | None):
                raise TypeError(f"{name} must be text; got {text!r:.60}")
            if text and (half := re.search("[\ud800-\udfff]", text)):
                raise ValueError(f"{name} has a lone surrogate, {half[0]!r}. Remove it.")
        if self.choice is not None:
            listed = isinstance(self.choice, Iterable) and not isinstance(self.choice, str)
            object.__setattr__(self, "choice", list(self.choice) if listed else [])
            if not self.choice or not all(isinstance(text, str) for text in self.choice):
                raise ValueError("choice must be a list of at least one string.")
        spacings = bool(self.whitespace_pattern) + bool(self.disable_any_whitespace)
        if spacings > (self.json is not None or bool(self.json_object)):
            raise ValueError(
                "Pass one of whitespace_pattern and disable_any_whitespace, and for JSON only."
            )


class GuidedDecodingParams(StructuredOutputsParams):
    """`StructuredOutputsParams`, under its older name."""


class GuidedDecodingRequest(StructuredOutputsParams):
    """`StructuredOutputsParams`, with `guided_` before each field."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{name.removeprefix("guided_"): value for name, value in fields.items()})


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
        self.n = _integer("n", self.n, low=1)
        self.temperature = _number("temperature", self.temperature, low=0)
        self.top_p = _number("top_p", self.top_p, 0, 1)
        self.top_k = _integer("top_k", self.top_k, low=-1)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        self.min_tokens = _integer("min_tokens", self.min_tokens, low=0)
        if self.top_p == 0:
            raise ValueError("top_p must be above 0; for greedy decoding use temperature=0")
        if self.seed is not None:
            self.seed = _integer("seed", self.seed)
        if self.seed == -1:  # vLLM's way to say that there is none
            self.seed = None
        for name, low in _LEAST.items():
            if getattr(self, name) is not None:
                setattr(self, name, _integer(name, getattr(self, name), low))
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
        for name in (
            "ignore_eos",
            "include_stop_str_in_output",
            "detokenize",
            "skip_special_tokens",
        ):
            check_switches(**{name: getattr(self, name)})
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
            biases = [_number("Each logit_bias", bias) for bias in self.logit_bias.values()]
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


@dataclasses.dataclass(frozen=True)
class BeamSearchParams:
    """The options of `beam_search`.

    Attributes:
        beam_width: How many sequences are kept at each step, and returned.
        temperature: As in vLLM it changes nothing: beams are ranked by the model's own logprobs.
        length_penalty: A beam's score is its logprob divided by its length to this power.
        include_stop_str_in_output: No effect, since a beam search has no stop strings.

    Example:
        (out,) = llm.beam_search(["Rivers flow"], BeamSearchParams(beam_width=4, max_tokens=20))
    """

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        _integer("beam_width", self.beam_width, low=1)
        _integer("max_tokens", self.max_tokens, low=1)
        _number("temperature", self.temperature, low=0)
        _number("length_penalty", self.length_penalty, -20, 20)
        check_switches(ignore_eos=self.ignore_eos, skip_special_tokens=self.skip_special_tokens)


@dataclasses.dataclass(frozen=True)
class PoolingParams:
    """The options of `embed` and `classify`.

    Attributes:
        dimensions: Keep only the first so many numbers, as a Matryoshka model allows.
        normalize: Whether to scale the result to length 1. By default the checkpoint decides.
        use_activation: `False` gives a classifier's logits. For `embed` it is `normalize`.
    """

    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None

    def __post_init__(self) -> None:
        check_counts(dimensions=self.dimensions)
        for name in ("normalize", "use_activation"):
            if getattr(self, name) is not None:
                check_switches(**{name: getattr(self, name)})


@dataclasses.dataclass(frozen=True, eq=False)
class LoRARequest:
    """An adapter for a request, as vLLM names one.

    Attributes:
        lora_name, lora_int_id: For your own use. An adapter is identified by its contents.
        lora_path: A folder in PEFT's format, a Hub id, or an `Adapter`.

    Example:
        llm = LLM(model, enable_lora=True, max_loras=4)
        llm.generate(prompts, lora_request=LoRARequest("sql", 1, "sql-adapter"))
    """

    lora_name: str
    lora_int_id: int
    lora_path: Any


@dataclasses.dataclass(frozen=True)
class RequestAdapter:
    """An engine's own copy of an adapter."""

    id: int  # no other copy ever has it
    value: Any = dataclasses.field(compare=False, repr=False)  # an `Adapter` of NumPy arrays


class Request(NamedTuple):
    """One sample of one prompt. A prompt with `n=4` becomes four of these."""

    id: int  # increases with arrival
    prompt: tuple[int, ...]
    max_tokens: int
    stop_token_ids: frozenset[int] = frozenset()  # end-of-sequence ids included
    scores_prompt: bool = False  # needs the prompt's logits, which the prefix cache lacks
    scores_from: int = 0  # the first position whose logits it needs
    captures_prompt: bool = False  # needs the activations of the whole prompt
    single_step: bool = False  # the host must see each token before the next is drawn
    reorderable: bool = False  # only its batch's end matters, so its prefill may be throttled
    priority: int = 0  # for the policy
    cache_salt: bytes = b""  # pages are shared only where this is equal
    sampling: SamplingParams = SamplingParams()  # the scheduler only carries these three
    key: tuple[int, int] = (0, 0)  # addresses the request's random draws
    hooks: RequestHooks | None = None
    adapter: RequestAdapter | None = None  # the scheduler reads only its id

    @property
    def adapter_id(self) -> int:
        """That of its adapter, or 0 for the base model."""
        return 0 if self.adapter is None else self.adapter.id
