"""The task of an OpenAI Batch API file. Each line is answered by the server's own code."""

import functools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from atom_jax.engine.input_processor import InputProcessor
from atom_jax.entrypoints.batch.cells import Row
from atom_jax.entrypoints.batch.journal import Answer
from atom_jax.entrypoints.batch.tasks import NO_SEED, Started, row_seeds
from atom_jax.entrypoints.server import chat, completions, protocol, replies
from atom_jax.entrypoints.server.preparer import Preparer, check_outputs
from atom_jax.entrypoints.server.settings import Settings
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.outputs import RequestOutput

_ROUTES: dict[str, Any] = {
    "/v1/chat/completions": (protocol.Chat, chat.prepare),
    "/v1/completions": (protocol.Completion, completions.prepare),
}


def _line(row: Row, status: int, body: Json) -> Row:
    response = {"status_code": status, "request_id": f"req_{uuid.uuid4().hex}", "body": body}
    fault = body.get("error")
    return {
        "id": f"batch_req_{uuid.uuid4().hex}",
        "custom_id": row.get("custom_id"),
        "response": response,
        "error": fault and {"code": fault["code"] or fault["type"], "message": fault["message"]},
    }


def _refused(index: int, row: Row, error: Exception) -> Answer:
    refusal = error if isinstance(error, ApiError) else ApiError(str(error))
    return Answer(index, _line(row, refusal.status, refusal.body), failed=True)


class Replying:
    columns = "custom_id", "method", "url", "body"

    def __init__(self, name: str, fields: Mapping[str, Any]) -> None:
        if unknown := [field for field in fields if field not in protocol.Sampled.model_fields]:
            raise ValueError(f"In an OpenAI batch, {unknown[0]} belongs in each line's body.")
        self._name, self._fields, self._seed = name, fields, row_seeds(fields.get("seed"))
        self.added = dict[str, Any]()

    def bind(self, inputs: InputProcessor) -> None:
        settings = Settings(served_model_name=[self._name], max_schema_bytes=1 << 30)
        self._preparer = Preparer(inputs, settings)

    def start(self, index: int, row: Row) -> Started:
        try:
            url, body = row.get("url"), row.get("body")
            if row.get("method", "POST") != "POST" or url not in _ROUTES:
                raise ApiError(f"A line must POST to {' or '.join(_ROUTES)}.", "url")
            if not isinstance(body, dict) or body.get("stream") or body.get("stream_options"):
                raise ApiError("The body must be a JSON object that asks for no stream.", "body")
            given = {name: value for name, value in body.items() if value is not None}
            if given.get("seed") == NO_SEED:
                del given["seed"]
            body = {**self._fields, "seed": self._seed(index), **given, "model": self._name}
            kind, prepare = _ROUTES[url]
            request = self._preparer.parse(kind, body)
            states, choices = prepare(self._preparer, request)
        except (ApiError, ValueError, TypeError, RecursionError) as error:
            answer = _refused(index, row, error)
            return Started([], lambda _: answer)
        return Started(states, functools.partial(self._end, index, row, request, states, choices))

    def _end(
        self,
        index: int,
        row: Row,
        request: protocol.OpenAI,
        states: Sequence[Any],
        choices: Sequence[replies.Choice],
        outputs: Sequence[RequestOutput],
    ) -> Answer:
        try:
            check_outputs(states, by_place := dict(enumerate(outputs)))
        except ApiError as error:
            return _refused(index, row, error)
        body = replies.whole(self._name, request, choices, by_place)
        cut = any(choice["finish_reason"] == "length" for choice in body["choices"])
        return Answer(index, _line(row, 200, body), body["usage"]["completion_tokens"], False, cut)
