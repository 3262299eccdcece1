"""`/v1/completions`, and the older `/generate`."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any, NamedTuple

from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.server import limits, logprobs, protocol
from atom_jax.entrypoints.server.preparer import Preparer
from atom_jax.entrypoints.server.replies import Choice, prompt_fields, reply
from atom_jax.entrypoints.server.service import Service, aside
from atom_jax.entrypoints.server.transport import LINES, Json
from atom_jax.outputs import CompletionOutput, RequestOutput
from atom_jax.requests import SamplingParams
from atom_jax.text.detokenizer import Detokenizer


class _Echo(NamedTuple):
    text: str = ""
    offsets: Sequence[int] = ()

    @classmethod
    def of(cls, state: RequestState, service: Preparer) -> "_Echo":
        (given, ids), decoder = state.prompt, service.decoder
        if decoder is None:
            return cls("", [0] * len(ids))
        # A text comes back as it was sent, so a BOS that was added to it takes up no room.
        bos = service.tokenizer.bos_token_id
        added = given and ids[0] == bos and not given.startswith(service.tokenizer.bos_token)
        skips = state.options.skip_special_tokens and given is None
        text = Detokenizer(decoder, (), SamplingParams(skip_special_tokens=skips))
        offsets = [0, *logprobs.offsets(ids[1:], text)] if added else logprobs.offsets(ids, text)
        text.flush()
        whole = given or text.text
        return cls(whole, [min(offset, len(whole)) for offset in offsets])


class _Choice(Choice):
    request: protocol.Completion

    def __init__(
        self, index: int, request: protocol.Completion, state: RequestState, echo: _Echo
    ) -> None:
        super().__init__(index, request)
        self.echo, self.decoder = echo, state.decoder
        self.retraced = None  # the text again, token by token, for the offsets
        if state.decoder and request.logprobs is not None:
            self.retraced = Detokenizer(state.decoder, state.prompt.token_ids, state.options)

    def describe(self, output: RequestOutput, sample: CompletionOutput) -> Json:
        echoes = self.request.echo and not self.begun
        piece: Json = {"text": self.echo.text * echoes + sample.text[self.characters :]}
        if not self.begun:
            piece |= prompt_fields(self.request, output)
        if sample.logprobs is not None:
            tokens = sample.token_ids[self.tokens :]
            entries: list[Any] = sample.logprobs[self.tokens :]
            offsets = logprobs.offsets(tokens, self.retraced, len(self.echo.text))
            if echoes:
                tokens, offsets = output.prompt_token_ids + tokens, [*self.echo.offsets, *offsets]
                entries = [*(output.prompt_logprobs or ()), *entries]
            decoder = None if self.request.return_tokens_as_token_ids else self.decoder
            piece["logprobs"] = logprobs.for_completions(tokens, entries, offsets, decoder)
        return piece


def prepare(
    service: Preparer, request: protocol.Completion
) -> tuple[list[RequestState], list[_Choice]]:
    prompts, fields = protocol.each_prompt(request.prompt), {"logprobs": request.logprobs}
    if request.echo and request.logprobs is not None:
        tops = request.logprobs, request.prompt_logprobs or 0
        fields["prompt_logprobs"] = -1 if -1 in tops else max(tops)  # -1 is all
    options = service.sampling(request, len(prompts), **fields)
    states, choices = [], list[_Choice]()
    for index, given in enumerate(prompts):
        label = f"Prompt {index}"
        prompt = service.tokenise(given, label, request.add_special_tokens)
        state = service.process(request, prompt, options, label, request.max_tokens)
        echo = _Echo.of(state, service) if request.echo else _Echo()
        choices += [_Choice(index * request.n + i, request, state, echo) for i in range(request.n)]
        states.append(state)
    limits.fit_reply(request, states, request.max_tokens, service.settings)
    return states, choices


async def complete(service: Service, body: Json) -> AsyncGenerator[Any, None]:
    request = await aside(service.parse, protocol.Completion, body)
    with service.place(len(protocol.each_prompt(request.prompt)), request.n):
        states, choices = await aside(prepare, service, request)
        async with contextlib.aclosing(reply(service, request, states, choices)) as parts:
            async for part in parts:
                yield part


async def generate(service: Service, body: Json) -> AsyncGenerator[Any, None]:
    request = await aside(service.parse, protocol.Generate, body)

    def make_job() -> RequestState:
        prompt, options = service.tokenise(request.prompt, "The prompt"), service.sampling(request)
        state = service.process(request, prompt, options, "The prompt", request.max_tokens)
        limits.fit_reply(request, [state], request.max_tokens, service.settings)
        return state

    with service.place(1, request.n):
        state = await aside(make_job)
        if request.stream:
            yield LINES
        async with contextlib.aclosing(service.run([state], request.stream)) as results:
            async for news in results:
                texts = {"text": [request.prompt + sample.text for sample in news[0].outputs]}
                yield [texts] if request.stream else texts
