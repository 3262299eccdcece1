"""A reply as the events of OpenAI's Responses API. Each block is an item of `output`."""

import itertools
import time
import uuid
from typing import Any, NamedTuple

from atom_jax.entrypoints.server.translated.blocks import Block, BlockWriter, PreparedChat
from atom_jax.entrypoints.server.translated.responses_request import ResponsesRequest
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.outputs import RequestOutput
from atom_jax.text.cursor import Kind

_ARGUMENTS = "function_call_arguments"
_ID_PREFIXES = {Kind.REASONING: "rs", Kind.CONTENT: "msg", Kind.CALL: "fc"}


class _PartNames(NamedTuple):
    """What the API calls the one part that holds an item's text."""

    type: str
    text_event: str
    part_event: str = "content_part"
    field: str = "content"  # of the item


_TEXT = _PartNames("output_text", "output_text")
_REASONING = _PartNames("reasoning_text", "reasoning_text")
# Some clients read reasoning only here, and ask for it.
_SUMMARY = _PartNames("summary_text", "reasoning_summary_text", "reasoning_summary_part", "summary")


def _logprobs_field(block: Block, entries: list[Json]) -> Json:
    return {"logprobs": list(entries)} if block.kind is Kind.CONTENT else {}


class ResponsesWriter(BlockWriter):
    def __init__(self, chat: PreparedChat, request: ResponsesRequest) -> None:
        super().__init__(chat)
        self._key, self._numbers = uuid.uuid4().hex, itertools.count()
        reasoning = _SUMMARY if request.reasoning.summary else _REASONING
        self._names = {Kind.CONTENT: _TEXT, Kind.REASONING: reasoning}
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
        names = self._names[block.kind]
        item[names.field] = []
        return [
            self._event("output_item.added", output_index=block.index, item=item),
            self._block_event(f"{names.part_event}.added", block, part=self._part(block)),
        ]

    def on_text(self, block: Block, text: str, entries: list[Json]) -> list[Json]:
        name = _ARGUMENTS if block.kind is Kind.CALL else self._names[block.kind].text_event
        logprobs = _logprobs_field(block, entries)
        return [self._block_event(f"{name}.delta", block, delta=text, **logprobs)]

    def on_close(self, block: Block) -> list[Json]:
        if block.kind is Kind.CALL:
            call = {"name": block.name, "arguments": block.text}
            events = [self._block_event(f"{_ARGUMENTS}.done", block, **call)]
        else:
            names, logprobs = self._names[block.kind], _logprobs_field(block, block.logprobs)
            events = [
                self._block_event(f"{names.text_event}.done", block, text=block.text, **logprobs),
                self._block_event(f"{names.part_event}.done", block, part=self._part(block)),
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
        number = next(self._numbers)
        events.append(details | error.body | {"type": "error", "sequence_number": number})
        return [*events, self._event("failed", response=self._response | failed)]

    def result(self, output: RequestOutput) -> Json:
        (completion,) = output.outputs
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if completion.finish_reason != "stop":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        prompt, made = len(output.prompt_token_ids), len(completion.token_ids)
        cache = {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0}
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": cache,
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": self.num_reasoning_tokens},
            "total_tokens": prompt + made,
        }
        items = list(map(self._item, self.blocks))
        return self._response | ending | {"output": items, "usage": usage}

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _block_event(self, name: str, block: Block, /, **fields: Any) -> Json:
        if block.kind is not Kind.CALL:
            fields[f"{self._names[block.kind].field}_index"] = 0
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}{block.index}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind is Kind.CALL:
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        parts = {self._names[block.kind].field: [self._part(block)]}
        if block.kind is Kind.REASONING:
            return {"type": "reasoning", **item, "summary": [], **parts}
        return {"type": "message", **item, "role": "assistant", **parts}

    def _part(self, block: Block) -> Json:
        part = {"type": self._names[block.kind].type, "text": block.text}
        notes: Json = {"annotations": []} if block.kind is Kind.CONTENT else {}
        return part | notes | _logprobs_field(block, block.logprobs)
