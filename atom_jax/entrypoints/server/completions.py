"""`/v1/completions`, and the older `/generate`."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any, NamedTuple

from atom_jax.engine.background import Outputs
from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.server import limits, logprobs, protocol
from atom_jax.entrypoints.server.preparer import Preparer
from atom_jax.entrypoints.server.replies import Choice, Prepared, prompt_fields, reply
from atom_jax.entrypoints.server.service import Service, off_loop
from atom_jax.entrypoints.server.transport import LINES, Json
from atom_jax.outputs import CompletionOutput, RequestOutput
from atom_jax.requests import SamplingParams
from atom_jax.text.detokenizer import Detokenizer


class _Echo(NamedTuple):
    """A prompt's text as a reply repeats it, and where each of its tokens begins."""

    text: str = ""
    offsets: Sequence[int] = ()

    @classmethod
    def of(cls, state: RequestState, preparer: Preparer) -> "_Echo":
        (given, ids), decoder = state.prompt, preparer.decoder
        if decoder is None:
            return cls("", [0] * len(ids))
        # A text comes back as it was sent, so a BOS that was added to it takes up no room.
        bos = preparer.tokenizer.bos_token_id
        added = given and ids[0] == bos and not given.startswith(preparer.tokenizer.bos_token)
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

    def describe(self, output: RequestOutput, completion: CompletionOutput) -> Json:
        echoes = self.request.echo and not self.begun
        text = completion.text[self.sent_characters :]
        piece: Json = {"text": self.echo.text + text if echoes else text}
        if not self.begun:
            piece |= prompt_fields(self.request, output)
        if completion.logprobs is not None:
            tokens = completion.token_ids[self.sent_tokens :]
            entries: list[Any] = completion.logprobs[self.sent_tokens :]
            offsets = logprobs.offsets(tokens, self.retraced, len(self.echo.text))
            if echoes:
                tokens, offsets = output.prompt_token_ids + tokens, [*self.echo.offsets, *offsets]
                entries = [*(output.prompt_logprobs or ()), *entries]
            decoder = None if self.request.return_tokens_as_token_ids else self.decoder
            piece["logprobs"] = logprobs.for_completions(tokens, entries, offsets, decoder)
        return piece


def prepare(preparer: Preparer, request: protocol.Completion) -> Prepared:
    prompts, fields = protocol.each_prompt(request.prompt), {"logprobs": request.logprobs}
    if request.echo and request.logprobs is not None:
        tops = request.logprobs, request.prompt_logprobs or 0
        fields["prompt_logprobs"] = -1 if -1 in tops else max(tops)  # -1 is all
    options = preparer.sampling_params(request, len(prompts), **fields)
    states, choices = [], list[Choice]()
    for index, given in enumerate(prompts):
        label = f"Prompt {index}"
        prompt = preparer.tokenise(given, label, request.add_special_tokens)
        state = preparer.process(request, prompt, options, label, request.max_tokens)
        echo = _Echo.of(state, preparer) if request.echo else _Echo()
        choices += [_Choice(index * request.n + i, request, state, echo) for i in range(request.n)]
        states.append(state)
    limits.fit_reply(request, states, request.max_tokens, preparer.settings)
    return states, choices


def complete(service: Service, body: Json) -> AsyncGenerator[Any, None]:
    return reply(service, protocol.Completion, prepare, body)


def _prepare_generate(preparer: Preparer, request: protocol.Generate) -> RequestState:
    prompt = preparer.tokenise(request.prompt, "The prompt")
    options = preparer.sampling_params(request)
    state = preparer.process(request, prompt, options, "The prompt", request.max_tokens)
    limits.fit_reply(request, [state], request.max_tokens, preparer.settings)
    return state


async def generate(service: Service, body: Json) -> AsyncGenerator[Any, None]:
    request = await off_loop(service.parse, protocol.Generate, body)

    def texts_of(outputs: Outputs) -> Json:
        return {"text": [request.prompt + completion.text for completion in outputs[0].outputs]}

    with service.reserve(1, request.n) as room:
        state = await off_loop(_prepare_generate, service, request)
        if not request.stream:
            yield texts_of(await service.finish(room, [state]))
            return
        yield LINES
        async with contextlib.aclosing(service.stream(room, [state])) as results:
            async for news in results:
                yield [texts_of(news)]
