"""The bodies of requests: OpenAI's fields and vLLM's extra ones. The engine checks ranges."""

from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from atom_jax.checks import refuse_unknown
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.requests import GuidedDecodingRequest, StructuredOutputsParams

# Fields that clients send unasked, each with the one value at which it asks for nothing.
_NEUTRAL = {
    "best_of": 1,
    "suffix": "",
    "echo": False,
    "store": False,
    "modalities": ["text"],
    "service_tier": "auto",
    "use_beam_search": False,
    "length_penalty": 1,
    "bad_words": [],
    "spaces_between_special_tokens": True,
}
# The caller's own labels, which in OpenAI's API too have no bearing on the reply.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")


class Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")


class Body(Part):
    model: str | None = None

    @classmethod
    def parse(cls, body: Json) -> Self:
        """A null stands for the default."""
        given = {name: value for name, value in body.items() if value is not None}
        for name in [name for name in given if name not in cls.model_fields]:
            if name == "chat_template":
                raise ApiError("A request cannot bring a template. Use --chat-template.", name)
            if name in _NEUTRAL and given[name] != _NEUTRAL[name]:
                raise ApiError(f"{name} is not supported. Leave it out.", name)
            try:
                refuse_unknown([name[:100]], [*cls.model_fields, *_NEUTRAL, *_LABELS], "field")
            except TypeError as error:
                raise ApiError(str(error), name[:100]) from None
            del given[name]
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            where = ".".join(map(str, first["loc"]))
            raise ApiError(f"{where}: {first['msg']}.", where) from None


class StreamOptions(Part):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class JsonSchema(Part):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    schema_: Json | None = Field(None, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Sampled(Body):
    """What all the routes that generate have in common."""

    stream: bool = False
    priority: int = 0
    n: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop: Any = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Json | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def output_form(self) -> StructuredOutputsParams | None:
        fields = {k: v for k, v in self if k.startswith("guided_") and v is not None}
        others = {k: v for k, v in (self.structured_outputs or {}).items() if v is not None}
        refuse_unknown(
            others, StructuredOutputsParams.__dataclass_fields__, "structured_outputs field"
        )
        forms = [fields, others, {}]
        if self.response_format and self.response_format.type == "json_object":
            forms[2] = {"json_object": True}
        elif self.response_format and self.response_format.type == "json_schema":
            given = self.response_format.json_schema
            if given is None or given.schema_ is None:
                raise ApiError("response_format.json_schema needs a `schema`.", "response_format")
            forms[2] = {"json": given.schema_}
        named = [(name.removeprefix("guided_"), v) for form in forms for name, v in form.items()]
        if len(dict(named)) < len(named):
            raise ApiError("The output's form is given twice. Keep one of them.")
        return GuidedDecodingRequest(**dict(named)) if named else None


class Generate(Sampled):
    prompt: str


class OpenAI(Sampled):
    stream_options: StreamOptions | None = None
    prompt_logprobs: int | None = None
    prompt_logprob_start: int | None = None
    return_token_ids: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=1)


class Completion(OpenAI):
    prompt: Any
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class Function(Part):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class Conversation(Body):
    messages: list[Json]
    tools: list[Tool] = Field(default_factory=list)
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None  # unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False


class Chat(OpenAI, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Tool | Literal["none", "auto", "required"] | None = None
    parallel_tool_calls: bool = True


class Embeddings(Body):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    add_special_tokens: bool = True

    @property
    def inputs(self) -> list[Any]:
        return each_prompt(self.input)


def each_prompt(given: str | list[Any]) -> list[Any]:
    """One prompt or many, as a list. A list that begins with an integer is one."""
    several = isinstance(given, list) and not (given and isinstance(given[0], int))
    return list(given) if several else [given]


class TokenizeText(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation):
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: list[int]
