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


class ThoughtFormat(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # that follows the opener

    @property
    def heading(self) -> str:
        return self.opener + self.label


THINK = ThoughtFormat("<think>", "</think>")
GEMMA_THOUGHT = ThoughtFormat("<|channel>", "<channel|>", label="thought")
HARMONY_THOUGHT = ThoughtFormat(CHANNEL, END, label="analysis")
# By vLLM's names for their parsers.
THOUGHT_FORMATS = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45"), THINK),
    "gemma4": GEMMA_THOUGHT,
    "openai_gptoss": HARMONY_THOUGHT,
}


def thought_format_of(template: str) -> ThoughtFormat | None:
    """The format in which a chat template writes thoughts."""
    if HARMONY_THOUGHT.heading in template:
        return HARMONY_THOUGHT
    return next((form for form in (THINK, GEMMA_THOUGHT) if form.closer in template), None)


class Phase(enum.Enum):
    """The states that a reply passes through, in order. It may begin in any of them."""

    START = enum.auto()  # a thought may open
    THOUGHT_OPENED = enum.auto()  # blanks here belong to the tag
    THOUGHT = enum.auto()
    THOUGHT_CLOSED = enum.auto()  # blanks here belong to the tag
    ANSWER = enum.auto()  # content and calls


def phase_after(
    prompt: str, prefill: str = "", always_thinks: bool = False, thought: ThoughtFormat = THINK
) -> Phase:
    """The phase in which a reasoning model's reply to `prompt` begins.

    `prefill` is the final message, if the prompt ends with it for the model to continue.
    """
    if thought == HARMONY_THOUGHT:  # its template puts a message's content into the final channel
        return Phase.ANSWER if prefill else Phase.START
    # Some templates rewrite a thought that is closed, so it is not looked for in the prompt.
    if thought.closer in prefill:
        answer = prefill.partition(thought.closer)[2]
        return Phase.ANSWER if answer.strip() else Phase.THOUGHT_CLOSED

    prefill = prefill.strip()
    header = prompt.rstrip().removesuffix(prefill).rstrip()  # as the template wrote it
    if header.endswith(thought.heading) or prefill.startswith(thought.heading):
        return Phase.THOUGHT if prefill.removeprefix(thought.heading) else Phase.THOUGHT_OPENED
    if prefill or header.endswith(thought.closer):
        return Phase.ANSWER
    return Phase.THOUGHT_OPENED if always_thinks else Phase.START


@dataclasses.dataclass(frozen=True)
class Markup:
    """What to expect of one reply."""

    phase: Phase = Phase.ANSWER  # in which it begins
    form: ToolFormat | None = None  # `None`: no calls are looked for
    tools: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # each one's schema, by name
    must_call: bool = False
    one_call: bool = False
    open_call: str = ""  # the beginning of a call, with which the prompt ends
    thought: ThoughtFormat = THINK

    @property
    def is_harmony(self) -> bool:
        return self.thought == HARMONY_THOUGHT or self.form == HARMONY

    @property
    def may_think(self) -> bool:
        return self.phase in (Phase.START, Phase.THOUGHT_OPENED, Phase.THOUGHT)

    @property
    def tags(self) -> list[str]:
        """The tags that the parser must see."""
        if self.is_harmony:
            return list(HARMONY_TAGS)
        tags = [self.thought.opener, self.thought.closer] if self.may_think else []
        if self.form:
            tags += [*self.form.delimiters, *self.form.inner_tags]
        return tags
