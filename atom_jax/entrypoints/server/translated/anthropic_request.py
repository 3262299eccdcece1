"""A request of Anthropic's Messages API, and the chat request that it stands for."""

from typing import Annotated, ClassVar, Literal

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
from atom_jax.entrypoints.server.transport import ApiError, Json

# Claude Code's first system block. It differs in each request, so no prefix would be found again.
_BILLING = "x-anthropic-billing-header"
_KEEP_REASONING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_OWN_TOOLS = "Describe each tool with a name and an input_schema, and run it yourself."


# Content blocks are plain models, which pass over other fields, such as `cache_control`.
class Text(BaseModel):
    type: Literal["text"]
    text: str


Texts = Annotated[Items[Typed[Text]], text_as_list("text")]


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts | None = None
    is_error: bool | None = None


ContentBlock = Typed[Text | ThinkingBlock | ToolUse | ToolResult]


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[ContentBlock], text_as_list("text")]

    def add_to(self, transcript: Transcript) -> None:
        # Templates want results straight after their calls, so they go before a user's text.
        for block in sorted(self.content, key=lambda block: not isinstance(block, ToolResult)):
            if isinstance(block, ToolResult):
                mark = ["Error:"] if block.is_error else []  # no template has a field for it
                texts = [part.text for part in block.content or ()]
                transcript.add_result(block.tool_use_id, mark + texts)
            elif isinstance(block, ToolUse):
                transcript.add_call(block.id, block.name, block.input)
            elif isinstance(block, ThinkingBlock):
                transcript.add_reasoning(block.thinking)
            else:
                transcript.add_text(self.role, block.text)


class Tool(Part):
    moot = ("cache_control",)
    unsupported: ClassVar = {
        "type": Unsupported(f"There are no built-in tools. {_OWN_TOOLS}", ("custom",)),
        **UNSUPPORTED_IN_TOOLS,
        "input_examples": Unsupported("Put the examples in the description.", ([],)),
    }

    name: protocol.FunctionName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    eager_input_streaming: bool = False

    def as_chat(self) -> Json:
        return chat_tool(
            self.name,
            description=self.description,
            parameters=self.input_schema,
            strict=self.strict,
        )


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: protocol.FunctionName | None = None
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> Json | str:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise ApiError("A tool_choice of the type 'tool' needs a name.", "tool_choice")
        return chat_tool(self.name)


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"  # the reasoning is given whole


class OutputFormat(Part):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Part):
    effort: protocol.Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(TranslatedRequest):
    # Anthropic's clients must name a cap, and name one that suits a far longer context.
    cap_must_fit = False
    moot = (*protocol.Body.moot, "cache_control", "speed", "inference_geo", "diagnostics")
    unsupported: ClassVar = {
        **protocol.Body.unsupported,
        "container": Unsupported(f"This server runs no code. {_OWN_TOOLS}"),
        "mcp_servers": Unsupported(f"This server calls no other. {_OWN_TOOLS}", ([],)),
        "context_management": Unsupported(
            "Shorten `messages` yourself.", ({}, {"edits": []}, _KEEP_REASONING)
        ),
    }

    messages: Items[Message]
    system: Texts = Field(default_factory=list)
    max_tokens: int | None = None
    stop_sequences: Items[str] | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where output_config.format was in the beta

    def chat_fields(self) -> Json:
        fields = self._conversation() | self._thinking()
        if form := self.output_config.format or self.output_format:
            fields["response_format"] = {"type": form.type, "json_schema": {"schema": form.schema_}}
        return fields | {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
        }

    def _conversation(self) -> Json:
        transcript = Transcript()
        for block in self.system:
            if block.text and not block.text.startswith(_BILLING):
                transcript.add_text("system", block.text)
        for message in self.messages:
            message.add_to(transcript)
        messages = transcript.messages()
        if not messages or messages[-1]["role"] != "assistant":
            return {"messages": messages}
        # A final message of the assistant's is the beginning of the reply.
        if "tool_calls" in messages[-1]:
            raise ApiError("The last message has a tool_use. Add its tool_result.", "messages")
        if not messages[-1]["content"]:
            return {"messages": messages[:-1]}
        return {"messages": messages, "continue_final_message": True}

    def _thinking(self) -> Json:
        effort, thinking = self.output_config.effort, self.thinking
        if thinking is None:  # the model's own default
            return {"reasoning_effort": effort}
        if thinking.type == "disabled":
            return {"reasoning_effort": "none"}
        return {
            "reasoning_effort": effort,
            "thinking_token_budget": thinking.budget_tokens,
            "chat_template_kwargs": {"enable_thinking": True} | self.chat_template_kwargs,
            "include_reasoning": self.include_reasoning and thinking.display != "omitted",
        }
