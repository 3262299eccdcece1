"""How a model marks up its reasoning and its tool calls, and where in them a prompt leaves off."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

THINK, END_THINK = "<think>", "</think>"
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"


class ToolFormat(NamedTuple):
    opener: str
    closer: str | None = None
    bare: bool = False  # an answer that begins with a JSON object may be a call, with no opener
    inner_tags: tuple[str, ...] = ()

    @property
    def delimiters(self) -> tuple[str, ...]:
        """The tags that end a call, whether or not its JSON is complete."""
        return (self.opener, self.closer) if self.closer else (self.opener,)


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA = ToolFormat("<|python_tag|>", bare=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", inner_tags=(CALL_ID, ARGS))
TOOL_FORMATS = {"hermes": HERMES, "llama3_json": LLAMA, "mistral": MISTRAL}


def tool_format_of(template: str) -> ToolFormat | None:
    if "<function=" in template:  # Qwen3-Coder's XML, inside Hermes's tags
        return None
    found = (form for form in TOOL_FORMATS.values() if form.opener in template)
    return next(found, LLAMA if "ipython" in template else None)


class Phase(enum.Enum):
    """The states that a reply passes through, in order. It may begin in any of them."""

    START = enum.auto()  # a thought may open
    THOUGHT_OPENED = enum.auto()  # blanks here belong to the tag
    THOUGHT = enum.auto()
    THOUGHT_CLOSED = enum.auto()  # blanks here belong to the tag
    ANSWER = enum.auto()  # content and calls


def phase_after(prompt: str, prefill: str = "", always_thinks: bool = False) -> Phase:
    """The phase in which a reasoning model's reply to `prompt` begins.

    `prefill` is the final message, if the prompt ends with it for the model to continue.
    """
    # Some templates rewrite a thought that is closed, so it is not looked for in the prompt.
    if END_THINK in prefill:
        answer = prefill.partition(END_THINK)[2]
        return Phase.ANSWER if answer.strip() else Phase.THOUGHT_CLOSED

    prefill = prefill.strip()
    header = prompt.rstrip().removesuffix(prefill).rstrip()  # as the template wrote it
    if header.endswith(THINK) or prefill.startswith(THINK):
        return Phase.THOUGHT if prefill.removeprefix(THINK) else Phase.THOUGHT_OPENED
    if prefill or header.endswith(END_THINK):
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

    @property
    def may_think(self) -> bool:
        return self.phase in (Phase.START, Phase.THOUGHT_OPENED, Phase.THOUGHT)

    @property
    def tags(self) -> list[str]:
        """The tags that the parser must see."""
        tags = [THINK, END_THINK] if self.may_think else []
        if self.form:
            tags += [*self.form.delimiters, *self.form.inner_tags]
        return tags
