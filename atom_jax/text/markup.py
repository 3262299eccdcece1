"""How a model marks up its reasoning and its tool calls, and where in them a prompt leaves off."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"  # Mistral's
GEMMA_QUOTE = '<|"|>'
ARG_KEY, END_ARG_KEY = "<arg_key>", "</arg_key>"  # GLM's
ARG_VALUE, END_ARG_VALUE = "<arg_value>", "</arg_value>"
# DeepSeek's, which have full-width bars.
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR = (
    f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
# Harmony's. A message is `<|start|>role<|channel|>name<|message|>text`, and one of the endings.
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, END_CALL, END_TURN = "<|end|>", "<|call|>", "<|return|>"
HARMONY_TAGS = START, CHANNEL, CONSTRAIN, MESSAGE, END, END_CALL, END_TURN


class Syntax(enum.Enum):
    """What stands between a call's tags."""

    JSON = enum.auto()
    QWEN_XML = enum.auto()
    GLM = enum.auto()
    GEMMA = enum.auto()
    DEEPSEEK_V3 = enum.auto()
    DEEPSEEK_V31 = enum.auto()
    HARMONY = enum.auto()


class ToolFormat(NamedTuple):
    """The tags around a model's tool calls, and the syntax between them."""

    opener: str
    closer: str | None = None
    bare: bool = False  # an answer that begins with a JSON object may be a call, with no opener
    inner_tags: tuple[str, ...] = ()
    syntax: Syntax = Syntax.JSON

    @property
    def delimiters(self) -> tuple[str, ...]:
        """The tags that end a call, whether or not its JSON is complete."""
        outer = (self.opener, self.closer) if self.closer else (self.opener,)
        return outer + tuple(tag for tag in self.inner_tags if tag in (CALL_BEGIN, CALL_END))


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA = ToolFormat("<|python_tag|>", bare=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", inner_tags=(CALL_ID, ARGS))
QWEN_XML = HERMES._replace(syntax=Syntax.QWEN_XML)
GLM = HERMES._replace(
    inner_tags=(ARG_KEY, END_ARG_KEY, ARG_VALUE, END_ARG_VALUE), syntax=Syntax.GLM
)
GEMMA = ToolFormat("<|tool_call>", "<tool_call|>", inner_tags=(GEMMA_QUOTE,), syntax=Syntax.GEMMA)
DEEPSEEK_V3 = ToolFormat(
    CALLS_BEGIN, CALLS_END, inner_tags=(CALL_BEGIN, SEPARATOR, CALL_END), syntax=Syntax.DEEPSEEK_V3
)
DEEPSEEK_V31 = DEEPSEEK_V3._replace(syntax=Syntax.DEEPSEEK_V31)
HARMONY = ToolFormat(CHANNEL, END_CALL, syntax=Syntax.HARMONY)
# By vLLM's names for their parsers.
TOOL_FORMATS = {
    "hermes": HERMES,
    "llama3_json": LLAMA,
    "mistral": MISTRAL,
    "qwen3_xml": QWEN_XML,
    "qwen3_coder": QWEN_XML,
    "glm45": GLM,
    "glm47": GLM,
    "gemma4": GEMMA,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "openai": HARMONY,
}


def tool_format_of(template: str) -> ToolFormat | None:
    """The format in which a chat template writes calls."""
    by_its_marks = (
        ((HERMES.opener, "<function="), QWEN_XML),
        ((HERMES.opener, ARG_KEY), GLM),
        ((HERMES.opener,), HERMES),
        ((LLAMA.opener,), LLAMA),
        ((MISTRAL.opener,), MISTRAL),
        ((GEMMA.opener,), GEMMA),
        ((CALLS_BEGIN, "```json"), DEEPSEEK_V3),
        ((CALLS_BEGIN,), DEEPSEEK_V31),
        ((CHANNEL, END_CALL), HARMONY),
        (("ipython",), LLAMA),
    )
    # Functionary's calls begin as Qwen's do, and stand in Llama's template.
    if "<function=" in template and HERMES.opener not in template:
        return None
    return next((form for marks, form in by_its_marks if all(m in template for m in marks)), None)


class ReasoningFormat(NamedTuple):
    """The tags around a model's reasoning."""

    opener: str
    closer: str
    label: str = ""  # that follows the opener

    @property
    def heading(self) -> str:
        return self.opener + self.label


THINK = ReasoningFormat("<think>", "</think>")
GEMMA_REASONING = ReasoningFormat("<|channel>", "<channel|>", label="thought")
HARMONY_REASONING = ReasoningFormat(CHANNEL, END, label="analysis")
# By vLLM's names for their parsers.
REASONING_FORMATS = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45"), THINK),
    "gemma4": GEMMA_REASONING,
    "openai_gptoss": HARMONY_REASONING,
}


def reasoning_format_of(template: str) -> ReasoningFormat | None:
    """The format in which a chat template writes reasoning."""
    if HARMONY_REASONING.heading in template:
        return HARMONY_REASONING
    return next((form for form in (THINK, GEMMA_REASONING) if form.closer in template), None)


class Phase(enum.Enum):
    """The states that a reply passes through, in order. It may begin in any of them."""

    START = enum.auto()  # reasoning may open
    REASONING_OPENED = enum.auto()  # blanks here belong to the tag
    REASONING = enum.auto()
    REASONING_CLOSED = enum.auto()  # blanks here belong to the tag
    ANSWER = enum.auto()  # content and calls


def phase_after(
    prompt: str, prefill: str = "", always_reasons: bool = False, tags: ReasoningFormat = THINK
) -> Phase:
    """The phase in which a reasoning model's reply to `prompt` begins.

    `prefill` is the final message, if the prompt ends with it for the model to continue.
    """
    if tags == HARMONY_REASONING:  # its template puts a message's content into the final channel
        return Phase.ANSWER if prefill else Phase.START
    # Some templates rewrite reasoning that is closed, so it is not looked for in the prompt.
    if tags.closer in prefill:
        answer = prefill.partition(tags.closer)[2]
        return Phase.ANSWER if answer.strip() else Phase.REASONING_CLOSED

    prefill = prefill.strip()
    header = prompt.rstrip().removesuffix(prefill).rstrip()  # as the template wrote it
    if header.endswith(tags.heading) or prefill.startswith(tags.heading):
        return Phase.REASONING if prefill.removeprefix(tags.heading) else Phase.REASONING_OPENED
    if prefill or header.endswith(tags.closer):
        return Phase.ANSWER
    return Phase.REASONING_OPENED if always_reasons else Phase.START


@dataclasses.dataclass(frozen=True)
class Markup:
    """What to expect of one reply."""

    phase: Phase = Phase.ANSWER  # in which it begins
    tool_format: ToolFormat | None = None  # `None`: no calls are looked for
    tools: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # each one's schema, by name
    must_call: bool = False
    one_call: bool = False  # any further calls are left out
    open_call: str = ""  # the beginning of a call, with which the prompt ends
    reasoning_format: ReasoningFormat = THINK

    @property
    def is_harmony(self) -> bool:
        return self.reasoning_format == HARMONY_REASONING or self.tool_format == HARMONY

    @property
    def may_reason(self) -> bool:
        return self.phase in (Phase.START, Phase.REASONING_OPENED, Phase.REASONING)

    @property
    def tags(self) -> list[str]:
        """The tags that the parser must see."""
        if self.is_harmony:
            return list(HARMONY_TAGS)
        tags = []
        if self.may_reason:
            tags += [self.reasoning_format.opener, self.reasoning_format.closer]
        if self.tool_format:
            tags += [*self.tool_format.delimiters, *self.tool_format.inner_tags]
        return tags
