"""A reply as the events of Anthropic's Messages API. Each block is a block of `content`."""

import contextlib
import json
import uuid

from atom_jax.entrypoints.server.translated.anthropic_request import MessagesRequest
from atom_jax.entrypoints.server.translated.blocks import Block, BlockWriter, PreparedChat
from atom_jax.entrypoints.server.transport import ApiError, Json, encode
from atom_jax.outputs import RequestOutput
from atom_jax.text.cursor import Kind

_SIGNATURE = "unsigned"  # nothing checks it, but clients drop a block that has none
# What a block's first event has in place of the fields that deltas bring.
_YET_TO_COME: dict[Kind, Json] = {Kind.CALL: {"input": {}}, Kind.REASONING: {"signature": ""}}


def _input_of(call: Block) -> Json:
    """A call's arguments. They must be an object, so any others are wrapped in one."""
    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.loads(call.text, strict=False)  # models do write newlines in strings
        encode(arguments)  # refuses NaN
        if isinstance(arguments, dict):
            return arguments
    return {"INVALID_JSON": call.text}


def _content(block: Block) -> Json:
    if block.kind is Kind.CALL:
        call = {"id": block.call_id, "name": block.name, "input": _input_of(block)}
        return {"type": "tool_use", **call}
    if block.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _delta(block: Block, kind: str, **fields: str) -> Json:
    delta = {"type": f"{kind}_delta", **fields}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(output: RequestOutput, output_tokens: int) -> Json:
    """Anthropic's `input_tokens` leaves out those that were found in the cache."""
    return {
        "input_tokens": len(output.prompt_token_ids) - output.num_cached_tokens,
        "cache_read_input_tokens": output.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }


class MessagesWriter(BlockWriter):
    """A call's input is sent once it is whole and known to be JSON, unless its tool is eager."""

    def __init__(self, chat: PreparedChat, request: MessagesRequest) -> None:
        super().__init__(chat)
        self._eager = {tool.name for tool in request.tools if tool.eager_input_streaming}
        self._message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": chat.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def on_start(self, output: RequestOutput) -> list[Json]:
        return [{"type": "message_start", "message": self._message | {"usage": _usage(output, 0)}}]

    def on_open(self, block: Block) -> list[Json]:
        content = _content(block) | _YET_TO_COME.get(block.kind, {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def on_text(self, block: Block, text: str, entries: list[Json]) -> list[Json]:
        if block.kind is Kind.REASONING:
            return [_delta(block, "thinking", thinking=text)]
        if block.kind is Kind.CONTENT:
            return [_delta(block, "text", text=text)]
        return [_delta(block, "input_json", partial_json=text)] if block.name in self._eager else []

    def on_close(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind is Kind.REASONING:
            return [_delta(block, "signature", signature=_SIGNATURE), stop]
        if block.kind is Kind.CALL and block.name not in self._eager:
            return [_delta(block, "input_json", partial_json=json.dumps(_input_of(block))), stop]
        return [stop]

    def on_end(self, output: RequestOutput) -> list[Json]:
        message = self.result(output)
        ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        last = {"type": "message_delta", "delta": ending, "usage": message["usage"]}
        return [last, {"type": "message_stop"}]

    def on_error(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body]

    def result(self, output: RequestOutput) -> Json:
        (completion,) = output.outputs
        reason = self._stop_reason(output)
        return self._message | {
            "content": list(map(_content, self.blocks)),
            "stop_reason": reason,
            "stop_sequence": completion.stop_reason if reason == "stop_sequence" else None,
            "usage": _usage(output, len(completion.token_ids)),
        }

    def _stop_reason(self, output: RequestOutput) -> str:
        (completion,), cap = output.outputs, self.chat.state.options.max_tokens
        if self.reader.awaits_tools(completion):
            return "tool_use"
        if completion.finish_reason == "stop":
            return "stop_sequence" if isinstance(completion.stop_reason, str) else "end_turn"
        is_capped = len(completion.token_ids) == cap
        return "max_tokens" if is_capped else "model_context_window_exceeded"
