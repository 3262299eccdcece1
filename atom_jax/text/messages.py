"""Chat messages in every form that callers pass, checked and put into one form."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Message = dict[str, Any]
# Clients send earlier reasoning under one of these names, and each template reads its own.
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"


def split_conversations(messages: Any) -> list[Any]:
    """One conversation or many, as a list."""
    if isinstance(messages, str | Mapping) or not hasattr(messages, "__iter__"):
        raise TypeError(
            "messages must be a list such as [{'role': 'user', 'content': 'Hello'}], "
            "or a list of such lists."
        )
    items = list(messages)
    return [items] if items and isinstance(items[0], Mapping) else items


def without_arrays(value: Any, in_array: bool = False) -> Any:
    """Nested data as it was before pandas read it from Parquet, which gives lists as arrays.

    In an array, a dict was a struct. It has `None` for each field that only other rows have, and
    that turned those rows' integers into floats.
    """
    if isinstance(value, np.ndarray):
        return without_arrays(value.tolist(), in_array=True)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return [without_arrays(item, in_array) for item in value]
    if not isinstance(value, Mapping):
        return value
    fields: dict[str, Any] = {}
    for name, field in value.items():
        if in_array and isinstance(field, float) and field.is_integer():
            fields[name] = int(field)
        elif not in_array or field is not None:
            fields[name] = without_arrays(field, in_array)
        elif name == "content" and "role" in value:  # a message may lack text, but not the key
            fields[name] = None
    return fields


def normalise(conversation: Any, label: str) -> list[Message]:
    """Messages whose content is text, and that have `tool_calls` only if they make a call."""
    stays_whole = isinstance(conversation, str | Mapping | np.ndarray)
    if hasattr(conversation, "__len__") and not stays_whole:
        conversation = list(conversation)
    messages = without_arrays(conversation)
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"{label} must be a list of at least one message.")
    return [_message(given, f"{label}, message {index},") for index, given in enumerate(messages)]


def final_text(conversation: Any) -> str:
    """The content of a valid conversation's last message."""
    return normalise(conversation, "The chat")[-1]["content"]


def names_of(tools: Any) -> frozenset[str]:
    """The names of tools, which transformers takes as schemas or as Python functions."""
    return frozenset(
        function_of(tool).get("name") if isinstance(tool, Mapping) else tool.__name__
        for tool in without_arrays(tools) or ()
    )


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Templates ask whether a field is defined, and clients send null for those that are not."""
    return {name: value for name, value in fields.items() if value is not None}


def _message(given: Any, label: str) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise TypeError(f"{label} must be a dict with a 'role' and a 'content'.")
    if "content" not in given and not given.get("tool_calls"):
        raise ValueError(f"{label} has no 'content'; its keys are {list(given)}.")
    message = _without_nulls(given) | {"content": _text_of(given.get("content"), label)}
    if message["role"] == "developer":  # OpenAI's newer name, which templates do not know
        message["role"] = "system"
    stated = [message[name] for name in _REASONING_FIELDS if isinstance(message.get(name), str)]
    if stated:
        message = dict.fromkeys(_REASONING_FIELDS, stated[0]) | message
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise TypeError(f"{label} must have a list of dicts as its 'tool_calls'.")
        message["tool_calls"] = [_call(call, label) for call in calls]
    return message


def _text_of(content: Any, label: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, Sequence):
        raise TypeError(f"{label} has the content {content!r:.60}; use text or a list of parts.")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(
                f"{label} has a part of type {kind!r:.60}. Only text is supported: "
                "{'type': 'text', 'text': ...}."
            )
        texts.append(part["text"])
    return "\n".join(texts)


def function_of(entry: Mapping[str, Any]) -> Any:
    """The name and the rest of a call or a tool. Some datasets leave out the level around them."""
    return entry.get("function", entry)


def with_function(call: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    """A copy of a call, with another name or other arguments."""
    function = {**function_of(call), **changes}
    return {**call, "function": function} if "function" in call else function


def _call(given: Any, label: str) -> dict[str, Any]:
    call = _without_nulls(given) if isinstance(given, Mapping) else {}
    function = function_of(call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise TypeError(
            f"{label} has {given!r:.60} in its 'tool_calls'. A call is "
            "{'type': 'function', 'function': {'name': ..., 'arguments': ...}}."
        )
    return call if function.get("arguments") else with_function(call, arguments={})
