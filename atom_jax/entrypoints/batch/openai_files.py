"""The task of an OpenAI Batch API file. Each line is answered by the server's own code."""

import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from atom_jax.engine.background import Outputs
from atom_jax.engine.input_processor import InputProcessor
from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.batch.cells import Row
from atom_jax.entrypoints.batch.journal import Answer
from atom_jax.entrypoints.batch.tasks import NO_SEED, Started, row_seeds
from atom_jax.entrypoints.server import chat, completions, protocol, replies
from atom_jax.entrypoints.server.preparer import Preparer, check_outputs
from atom_jax.entrypoints.server.settings import Settings
from atom_jax.entrypoints.server.translated import routes
from atom_jax.entrypoints.server.translated.responses_request import ResponsesRequest
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.outputs import RequestOutput


class _Prepared(NamedTuple):
    """A line's requests to the engine, and what makes its reply of their results."""

    states: list[RequestState]
    reply: Callable[[Outputs], Json]


def _with_choices(kind: Any, prepare: Any, preparer: Preparer, body: Json) -> _Prepared:
    request = preparer.parse(kind, body)
    states, choices = prepare(preparer, request)
    return _Prepared(states, functools.partial(replies.whole, preparer.name, request, choices))


def _response(preparer: Preparer, body: Json) -> _Prepared:
    body.setdefault("max_output_tokens", body.pop("max_tokens", None))  # the job's own cap
    writer = routes.prepare(preparer, preparer.parse(ResponsesRequest, body))
    return _Prepared([writer.chat.state], lambda outputs: writer.whole(outputs[0]))


_ROUTES: dict[str, Callable[[Preparer, Json], _Prepared]] = {
    "/v1/chat/completions": functools.partial(_with_choices, protocol.Chat, chat.prepare),
    "/v1/completions": functools.partial(_with_choices, protocol.Completion, completions.prepare),
    "/v1/responses": _response,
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


def _answer(index: int, row: Row, prepared: _Prepared, outputs: Sequence[RequestOutput]) -> Answer:
    try:
        check_outputs(prepared.states, by_place := dict(enumerate(outputs)))
    except ApiError as error:
        return _refused(index, row, error)
    completions = [completion for output in outputs for completion in output.outputs]
    tokens = sum(len(completion.token_ids) for completion in completions)
    cut = any(completion.finish_reason == "length" for completion in completions)
    return Answer(index, _line(row, 200, prepared.reply(by_place)), tokens, False, cut)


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
            prepared = _ROUTES[url](self._preparer, body)
        except (ApiError, ValueError, TypeError, RecursionError) as error:
            answer = _refused(index, row, error)
            return Started([], lambda _: answer)
        return Started(prepared.states, functools.partial(_answer, index, row, prepared))
