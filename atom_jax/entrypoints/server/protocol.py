"""The bodies of requests: OpenAI's fields and vLLM's extra ones. The engine checks ranges."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from atom_jax.checks import refuse_unknown
from atom_jax.entrypoints.server.fields import Items, Part, Typed, Unsupported
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.requests import GuidedDecodingRequest, StructuredOutputsParams

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
FunctionName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]

VERBOSITY = Unsupported("Ask for a shorter or longer answer in the system prompt.", ("medium",))
_TEXT_ONLY = "Replies are text; leave it out."
_NO_BEAMS = "The server has no beam search; sample with n instead."


class Body(Part):
    """The top level of any request."""

    moot: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "safety_identifier", "store"),  # for the provider's records
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),  # all is cached
        *("service_tier", "prediction", "guided_decoding_backend"),  # they change only the speed
    )
    unsupported: ClassVar = {
        "audio": Unsupported(_TEXT_ONLY),
        "best_of": Unsupported("Ask for n completions with logprobs, and pick one.", (1,)),
        "chat_template": Unsupported("A request cannot bring a template. Use --chat-template."),
        "documents": Unsupported("Pass them in chat_template_kwargs, or in a message.", ([],)),
        "echo": Unsupported("Only /v1/completions echoes its prompt.", (False,)),
        "length_penalty": Unsupported(_NO_BEAMS, (1,)),
        "modalities": Unsupported(_TEXT_ONLY, (["text"],)),
        "moderation": Unsupported("Check the texts with a classifier of your own."),
        "suffix": Unsupported("Write the model's fill-in-the-middle tags in the prompt.", ("",)),
        "use_beam_search": Unsupported(_NO_BEAMS, (False,)),
        "verbosity": VERBOSITY,
        "web_search_options": Unsupported("Offer a function in tools, and search yourself."),
    }

    model: str | None = None


class StreamOptions(Part):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class JsonSchema(Part):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    schema_: Json | None = Field(default=None, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_structured_outputs(self) -> Json:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else {}
        if self.json_schema is None or self.json_schema.schema_ is None:
            raise ApiError("response_format.json_schema needs a `schema`.", "response_format")
        return {"json": self.json_schema.schema_}


class SamplingFields(Body):
    """The fields that every API here takes under the same names."""

    stream: bool = False
    priority: int = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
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
    bad_words: Items[str] | None = None
    thinking_token_budget: int | None = None
    spaces_between_special_tokens: bool | None = None
    structured_outputs: Json | None = None


class Sampled(SamplingFields):
    """What completions, chat and `/generate` have in common."""

    n: int = 1
    max_tokens: int | None = None
    response_format: Typed[ResponseFormat] | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def output_form(self) -> StructuredOutputsParams | None:
        """The output's constraint, from whichever of its three spellings the request uses."""
        guided = {k: v for k, v in self if k.startswith("guided_") and v is not None}
        structured = {k: v for k, v in (self.structured_outputs or {}).items() if v is not None}
        known = StructuredOutputsParams.__dataclass_fields__
        refuse_unknown(structured, known, "structured_outputs field")
        forms = [guided, structured]
        if self.response_format:
            forms.append(self.response_format.as_structured_outputs())
        named = [(name.removeprefix("guided_"), v) for form in forms for name, v in form.items()]
        if len(dict(named)) < len(named):
            raise ApiError("The output's form is given twice. Keep one of them.")
        return GuidedDecodingRequest(**dict(named)) if named else None


class Generate(Sampled):
    prompt: str


class OpenAI(Sampled):
    """What completions and chat have in common."""

    request_id: str | None = Field(None, max_length=256)  # every chunk repeats it
    stream_options: StreamOptions | None = None
    prompt_logprobs: int | None = None
    prompt_logprob_start: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    add_special_tokens: bool = False

    @property
    def num_prompts(self) -> int:
        return 1


class Completion(OpenAI):
    prompt: Any
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def num_prompts(self) -> int:
        return len(each_prompt(self.prompt))


class Function(Part):
    name: FunctionName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: Items[Typed[Tool]]


class AllowedToolsChoice(Part):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Conversation(Body):
    """The fields that a chat's prompt is rendered from."""

    messages: Items[Json]
    tools: Items[Typed[Tool]] = Field(default_factory=list)
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None  # unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False


class Chat(OpenAI, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | Typed[Tool | AllowedToolsChoice] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    # OpenAI's older spelling of tools and tool_choice, in which a reply has one call at most.
    functions: Items[Function] = Field(default_factory=list)
    function_call: Literal["none", "auto"] | Function | None = None

    @pydantic.model_validator(mode="after")
    def _functions_as_tools(self) -> Self:
        if self.tools and (self.functions or self.function_call):
            raise ValueError("functions and function_call cannot go with tools. Use tools alone.")
        if self.functions:
            self.tools = [Tool(type="function", function=each) for each in self.functions]
            self.parallel_tool_calls = False
        if isinstance(self.function_call, Function):
            self.tool_choice = Tool(type="function", function=self.function_call)
        elif self.function_call:
            self.tool_choice = self.function_call
        if any(message.get("function_call") for message in self.messages):
            self.messages = list(map(_with_tool_calls, self.messages))
        return self


def _with_tool_calls(message: Json) -> Json:
    """A message in the older spelling of calls and their results, as templates know them."""
    call_id = "function0"  # the older spelling has none, and some templates demand one
    if call := message.get("function_call"):
        calls = [{"id": call_id, "type": "function", "function": call}]
        return message | {"function_call": None, "tool_calls": calls}
    if message.get("role") == "function":
        return message | {"role": "tool", "tool_call_id": call_id}
    return message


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
