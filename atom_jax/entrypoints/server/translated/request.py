"""What the requests of both APIs share on their way to becoming a chat request."""

import abc
from collections.abc import Iterable
from typing import Any, ClassVar

import pydantic
from pydantic import Field

from atom_jax.entrypoints.server import protocol
from atom_jax.entrypoints.server.fields import Unsupported
from atom_jax.entrypoints.server.transport import Json

# Fields that a tool may have in both APIs.
UNSUPPORTED_IN_TOOLS = {
    "allowed_callers": Unsupported("Only the model calls tools; leave it out.", (["direct"],)),
    "defer_loading": Unsupported("Send only the tools that the model should see.", (False,)),
}


def text_as_list(kind: str) -> pydantic.BeforeValidator:
    """For a list of parts, which may also be given as the text of a single one of this type."""

    def as_list(given: Any) -> Any:
        return [{"type": kind, "text": given}] if isinstance(given, str) else given

    return pydantic.BeforeValidator(as_list)


class Transcript:
    """Chat messages, built from parts. Parts in a row that have one role share a message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def add_text(self, role: str, text: str) -> None:
        self._message_of(role)["content"].append(text)

    def add_reasoning(self, text: str) -> None:
        self._message_of("assistant").setdefault("reasoning", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        function = {"name": name, "arguments": arguments}
        calls = self._message_of("assistant").setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str | None, texts: Iterable[str]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": list(texts)})

    def messages(self) -> list[Json]:
        def joined(message: Json) -> Json:
            names = message.keys() & {"content", "reasoning"}
            return message | {name: "\n".join(filter(None, message[name])) for name in names}

        return list(map(joined, self._messages))

    def _message_of(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def chat_tool(name: str, **fields: Any) -> Json:
    """A tool, or the choice of one, as chat spells it."""
    return {"type": "function", "function": {"name": name, **fields}}


class TranslatedRequest(protocol.SamplingFields, abc.ABC):
    """A request of another API. It takes chat's sampling fields beside its own."""

    cap_must_fit: ClassVar[bool] = True  # as `chat.process` takes it

    chat_template_kwargs: Json = Field(default_factory=dict)
    include_reasoning: bool = True

    @abc.abstractmethod
    def chat_fields(self) -> Json:
        """The API's own fields, as those of a chat request."""

    @property
    def logprob_copies(self) -> int:
        """How often the reply gives each token's logprobs."""
        return 1

    def as_chat(self) -> protocol.Chat:
        shared = {name: getattr(self, name) for name in TranslatedRequest.model_fields}
        own = {name: value for name, value in self.chat_fields().items() if value is not None}
        return protocol.Chat.parse(shared | own)
