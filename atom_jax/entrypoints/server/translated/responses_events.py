"""A reply as the events of OpenAI's Responses API. Each block is an item of `output`."""

import itertools
import time
import uuid
from typing import Any

from atom_jax.entrypoints.server.translated.blocks import Block, BlockWriter, PreparedChat
from atom_jax.entrypoints.server.translated.responses_request import ResponsesRequest
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.outputs import RequestOutput
from atom_jax.text.cursor import Kind

_ID_PREFIXES = {Kind.THOUGHT: "rs", Kind.CONTENT: "msg", Kind.CALL: "fc"}
_TEXT_EVENTS = {
    Kind.THOUGHT: "reasoning_text",
    Kind.CONTENT: "output_text",
    Kind.CALL: "function_call_arguments",
}


def _part(block: Block) -> Json:
    """The one content part of a thought or a text."""
    part: Json = {"type": _TEXT_EVENTS[block.kind], "text": block.text}
    if block.kind is Kind.CONTENT:
        part |= {"annotations": [], "logprobs": list(block.logprobs)}
    return part


class ResponsesWriter(BlockWriter):
    def __init__(self, chat: PreparedChat, request: ResponsesRequest) -> None:
        super().__init__(chat)
        self._key, self._numbers = uuid.uuid4().hex, itertools.count()
        self._response: Json = {
            "id": request.request_id or f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": chat.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            "store": False,
            "background": False,
            "truncation": "disabled",
            "temperature": chat.state.options.temperature,
            "top_p": chat.state.options.top_p,
            **request.repeated_fields(),
        }

    def on_start(self, output: RequestOutput | None = None) -> list[Json]:
        return [self._event(name, response=self._response) for name in ("created", "in_progress")]

    def on_open(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind is Kind.CALL:
            return [self._event("output_item.added", output_index=block.index, item=item)]
        return [
            self._event("output_item.added", output_index=block.index, item=item | {"content": []}),
            self._block_event("content_part.added", block, part=_part(block)),
        ]

    def on_text(self, block: Block, text: str, entries: list[Json]) -> list[Json]:
        scores = {"logprobs": entries} if block.kind is Kind.CONTENT else {}
        return [self._block_event(f"{_TEXT_EVENTS[block.kind]}.delta", block, delta=text, **scores)]

    def on_close(self, block: Block) -> list[Json]:
        done = f"{_TEXT_EVENTS[block.kind]}.done"
        if block.kind is Kind.CALL:
            events = [self._block_event(done, block, name=block.name, arguments=block.text)]
        else:
            scores = {"logprobs": block.logprobs} if block.kind is Kind.CONTENT else {}
            events = [
                self._block_event(done, block, text=block.text, **scores),
                self._block_event("content_part.done", block, part=_part(block)),
            ]
        item = self._item(block)
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def on_end(self, output: RequestOutput) -> list[Json]:
        response = self.result(output)
        return [self._event(response["status"], response=response)]

    def on_error(self, error: ApiError) -> list[Json]:
        events = [] if self.has_begun else self.on_start()
        details = error.body["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": details["message"]}}
        # The specification has the details at the top, and the SDK raises for those in `error`.
        events.append(details | error.body | self._event("error") | {"type": "error"})
        return [*events, self._event("failed", response=self._response | failed)]

    def result(self, output: RequestOutput) -> Json:
        (sample,) = output.outputs
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if sample.finish_reason != "stop":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        prompt, made = len(output.prompt_token_ids), len(sample.token_ids)
        cache = {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0}
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": cache,
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": self.num_thought_tokens},
            "total_tokens": prompt + made,
        }
        items = list(map(self._item, self.blocks))
        return self._response | ending | {"output": items, "usage": usage}

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _block_event(self, name: str, block: Block, /, **fields: Any) -> Json:
        if block.kind is not Kind.CALL:
            fields["content_index"] = 0
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}{block.index}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind is Kind.CALL:
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind is Kind.THOUGHT:
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
