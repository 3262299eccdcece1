"""What every route needs of the engine: checked jobs, a place in the queue, and their results."""

import asyncio
import contextlib
import dataclasses
import inspect
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any, TypeVar

from atom_jax.engine.background import EngineThread, Outputs, Stream
from atom_jax.engine.job import Job
from atom_jax.entrypoints.server import limits, protocol
from atom_jax.entrypoints.server.settings import Settings
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.requests import SamplingParams
from atom_jax.text.chat import chat_text
from atom_jax.text.markup import END_THINK, TOOL_FORMATS, tool_format_of
from atom_jax.text.prompts import Prompt, check_text, encode, parse_prompt

T = TypeVar("T")
B = TypeVar("B", bound=protocol.Body)

_SAMPLING_FIELDS = {f.name for f in dataclasses.fields(SamplingParams)} - {"logprobs"}


async def aside(work: Callable[..., T], *arguments: Any) -> T:
    """Run slow checks on another thread. What they refuse is the client's fault."""
    try:
        return await asyncio.to_thread(work, *arguments)
    except (ValueError, TypeError) as refusal:
        raise ApiError(str(refusal)) from None
    except RecursionError:
        raise ApiError("The request is nested too deeply. Flatten it.") from None


class Service:
    def __init__(self, thread: EngineThread, settings: Settings) -> None:
        self.thread, self.settings, self.intake = thread, settings, thread.intake
        self.name, self.tokenizer = settings.served_model_name[0], self.intake.params.tokenizer
        self.decoder = self.intake.decoder
        self.intake.index_vocabulary()
        thread.results_per_second = settings.max_chunks_per_second
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        self.added_tokens = {token.content: index for index, token in added.items()}
        self.special_tokens = {token.content for token in added.values() if token.special}
        self.queued = 0  # samples
        self.defaults: Json = {}
        if settings.generation_config == "auto":
            self.defaults = dict(self.intake.params.generation.sampling)

        template = str(settings.chat_template or getattr(self.tokenizer, "chat_template", ""))
        self.tool_format = TOOL_FORMATS.get(settings.tool_call_parser) or tool_format_of(template)
        if settings.enable_auto_tool_choice and self.tool_format is None:
            raise ValueError(
                "--enable-auto-tool-choice needs the format of the model's calls, which its chat "
                "template does not show. Name it with --tool-call-parser."
            )
        parser = settings.reasoning_parser
        self.splits_reasoning = END_THINK in template if parser == "auto" else parser != "none"

    def parse(self, kind: type[B], body: Json) -> B:
        limits.check_lengths(body)
        limits.check_schemas(body, self.settings)
        request = kind.parse(body)
        self.check_model(request.model or self.name)
        return request

    def check_model(self, name: str) -> None:
        if name not in self.settings.served_model_name:
            message = f"The model {name!r:.200} is not served here. Use {self.name!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    @contextlib.contextmanager
    def place(self, prompts: int, n: int) -> Iterator[None]:
        """Hold room in the queue, from before the prompts are tokenised until the reply is sent."""
        samples = limits.count_samples(prompts, n, self.settings)
        if not self.thread.alive:
            raise self.thread.dead_error()
        if self.queued + samples > self.settings.max_queue:
            message = f"The queue holds {self.settings.max_queue} samples and is full. Try again."
            raise ApiError(message, status=429, code="queue_full")
        self.queued += samples
        try:
            yield
        finally:
            self.queued -= samples

    def sampling(
        self, request: protocol.Sampled, prompts: int = 1, **fields: Any
    ) -> SamplingParams:
        """`fields` come first, then the request's, then the checkpoint's."""
        given = {k: v for k, v in request if k in _SAMPLING_FIELDS and v is not None}
        given["structured_outputs"] = request.output_form()
        options = SamplingParams(**self.defaults | given | fields)
        limits.check_sampling(options, prompts)
        return options

    def tokenise(self, given: Any, label: str, add_special_tokens: bool = True) -> Prompt:
        if isinstance(given, str) and given and self.tokenizer is not None:
            limits.check_text_length(given, self.intake.max_model_len, label)
            check_text(given, label)
            return Prompt(
                given, encode(self.tokenizer, given, add_special_tokens=add_special_tokens)
            )
        if not isinstance(given, str | list):
            raise TypeError(f"{label} must be a string or a list of token ids; got {given!r:.60}")
        return parse_prompt(given, self.tokenizer, self.intake.params.config.vocab_size, label)

    def render(self, request: protocol.Conversation) -> Prompt:
        options: Json = {
            "chat_template": self.settings.chat_template,
            "tools": [tool.model_dump(exclude_none=True) for tool in request.tools] or None,
            "continue_final_message": request.continue_final_message,
            "add_generation_prompt": request.add_generation_prompt,
        }
        if request.add_generation_prompt is None:
            options["add_generation_prompt"] = not request.continue_final_message
        if self.tokenizer is not None:
            reserved = {"self", "label", "tokenizer", "messages", "conversations"}
            reserved.update(inspect.signature(self.tokenizer.apply_chat_template).parameters)
            if taken := sorted(reserved.intersection(request.chat_template_kwargs)):
                message = f"chat_template_kwargs is for the template's variables, not {taken[0]!r}."
                raise ApiError(message, "chat_template_kwargs")
        options |= request.chat_template_kwargs
        text = chat_text(self.tokenizer, request.messages, "The chat", **options)
        return self.tokenise(text, "The chat", request.add_special_tokens)

    def job(
        self,
        request: protocol.Sampled,
        prompt: Prompt,
        options: SamplingParams,
        label: str,
        cap: int | None,
    ) -> Job:
        """`cap` is the client's own `max_tokens`, which must fit."""
        keep = request.truncate_prompt_tokens if isinstance(request, protocol.OpenAI) else None
        if keep is not None and len(prompt.token_ids) > keep:
            prompt = Prompt(None, prompt.token_ids[-keep:])
        length, limit = len(prompt.token_ids), self.intake.max_model_len
        if length + (1 if cap is None else cap) > limit:
            raise ApiError(
                f"This model's maximum context length is {limit} tokens. {label} has {length}, and "
                f"{'at least 1' if cap is None else cap} more were asked for. Shorten one of them.",
                code="context_length_exceeded",
            )
        return self.intake.job(prompt, options, label, priority=request.priority)

    async def run(self, jobs: Sequence[Job], streamed: bool) -> AsyncGenerator[Outputs, None]:
        results = self.thread.results(Stream(final_only=not streamed), jobs)
        async with contextlib.aclosing(results):
            async for news in results:
                for place, output in news.items():
                    for sample in output.outputs:
                        if sample.finish_reason == "error":
                            status = 400 if jobs[place].grammar else 500
                            raise ApiError(str(sample.stop_reason), status=status)
                yield news
