"""A request of OpenAI's Responses API, and the chat request that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import BaseModel, Field

from atom_jax.entrypoints.server import protocol
from atom_jax.entrypoints.server.fields import Items, Part, Typed, Unsupported
from atom_jax.entrypoints.server.translated.request import (
    UNSUPPORTED_IN_TOOLS,
    Transcript,
    TranslatedRequest,
    chat_tool,
    text_as_list,
)
from atom_jax.entrypoints.server.transport import ApiError, Json, encode

STATELESS = (
    "This server stores no responses and no conversations. Keep each response's `output`, and "
    "send the whole conversation as `input`."
)


# The items of `input` are plain models, which pass over other fields: clients send earlier output
# back with its ids and statuses, and with notes of their own.
class Text(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Refusal(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Content = Annotated[Items[Typed[Text | Refusal]], text_as_list("text")]


class Message(BaseModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content

    def add_to(self, transcript: Transcript) -> None:
        role = "system" if self.role == "developer" else self.role
        for part in self.content:
            transcript.add_text(role, part.text)


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Content | None = None
    summary: Content | None = None

    def add_to(self, transcript: Transcript) -> None:
        for part in self.content or self.summary or ():
            transcript.add_reasoning(part.text)


class FunctionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, self.name, self.arguments)


class FunctionCallOutput(BaseModel):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Content

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, (part.text for part in self.output))


def _with_type(item: Any) -> Any:
    """A message may leave out its type, and so may a reference to a stored item."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
    if kind == "item_reference":
        raise ValueError(f"An item cannot be given by its id. {STATELESS}")
    return item | {"type": kind}


Item = Annotated[
    Typed[Message | ReasoningItem | FunctionCall | FunctionCallOutput],
    pydantic.BeforeValidator(_with_type),
]


class FunctionTool(protocol.Function):
    moot = ("output_schema",)  # of what the client's own function returns
    unsupported: ClassVar = UNSUPPORTED_IN_TOOLS

    type: Literal["function"]

    def as_chat(self) -> Json:
        return chat_tool(**{name: value for name, value in self if name != "type"})


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Typed[FunctionTool]]

    def as_chat(self) -> Json:
        tools = [tool.as_chat() for tool in self.tools]
        return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}


class TextFormat(protocol.JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Part):
    unsupported: ClassVar = {"verbosity": protocol.VERBOSITY}

    format: Typed[TextFormat] = TextFormat(type="text")


class Reasoning(Part):
    unsupported: ClassVar = {
        "context": Unsupported("The chat template decides which reasoning it shows.", ("auto",)),
        "generate_summary": Unsupported("Use summary."),
        "mode": Unsupported("Use effort.", ("standard",)),
    }

    effort: protocol.Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # it is all the reasoning


class ResponsesRequest(TranslatedRequest):
    moot = (*protocol.Body.moot, "max_tool_calls")  # it counts built-in tools only
    unsupported: ClassVar = {
        **protocol.Body.unsupported,
        "previous_response_id": Unsupported(STATELESS),
        "conversation": Unsupported(STATELESS),
        "background": Unsupported("Wait for the response, or stream it.", (False,)),
        "prompt": Unsupported("This server stores no prompts. Send instructions and input."),
        "context_management": Unsupported("Shorten `input` yourself.", ([],)),
        "truncation": Unsupported("Drop the oldest items of `input` yourself.", ("disabled",)),
        "max_tokens": Unsupported("Use max_output_tokens."),
        "messages": Unsupported("Use input, or /v1/chat/completions."),
        "response_format": Unsupported("Use text.format."),
    }

    input: Items[Item] = Field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Items[Typed[FunctionTool]] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Typed[FunctionTool | AllowedTools] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = Field(default_factory=list)  # all but logprobs are moot
    top_logprobs: int = 0
    stream_options: protocol.StreamOptions | None = None
    request_id: str | None = Field(None, max_length=256)
    # The response repeats it, so it has OpenAI's limits.
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = (
        Field(default_factory=dict, max_length=16)
    )

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _text_as_message(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @property
    def logprob_copies(self) -> int:
        # A stream has them in a delta, and again as the text, part, item and response are done.
        return 5 if self.stream else 1

    def chat_fields(self) -> Json:
        transcript, form, choice = Transcript(), self.text.format, self.tool_choice
        if self.instructions:
            transcript.add_text("system", self.instructions)
        for item in self.input:
            item.add_to(transcript)
        if form.type == "json_schema" and form.schema_ is None:
            raise ApiError("text.format needs a `schema`.", "text.format.schema")
        return {
            "messages": transcript.messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.as_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": {"type": form.type, "json_schema": {"schema": form.schema_}},
            "reasoning_effort": self.reasoning.effort,
            "logprobs": "message.output_text.logprobs" in self.include or self.top_logprobs != 0,
            "top_logprobs": self.top_logprobs,
        }

    def repeated_fields(self) -> Json:
        """The fields that a response repeats."""
        names = {"instructions", "max_output_tokens", "metadata", "reasoning", "text"}
        names |= {"tools", "tool_choice", "parallel_tool_calls", "top_logprobs"}
        fields = self.model_dump(include=names, by_alias=True, exclude_none=True)
        try:
            encode(fields)
        except ValueError:
            raise ApiError("A schema has NaN or Infinity, which is not JSON. Remove it.") from None
        return {"instructions": None, "max_output_tokens": None} | fields
