"""From a request's body to checked requests, for the server and for OpenAI batch files."""

import dataclasses
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from atom_jax.engine.background import Outputs
from atom_jax.engine.input_processor import InputProcessor
from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.server import limits, protocol
from atom_jax.entrypoints.server.settings import Settings
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.requests import LoRARequest, SamplingParams
from atom_jax.text.chat import chat_text
from atom_jax.text.markup import (
    HARMONY,
    HARMONY_REASONING,
    REASONING_FORMATS,
    TOOL_FORMATS,
    reasoning_format_of,
    tool_format_of,
)
from atom_jax.text.prompts import Prompt, Truncation, encode, parse_prompt

B = TypeVar("B", bound=protocol.Body)

_SAMPLING_FIELDS = {f.name for f in dataclasses.fields(SamplingParams)} - {"logprobs"}
# gpt-oss knows only low, medium and high.
_HARMONY_EFFORTS: dict[protocol.Effort, protocol.Effort] = {
    "none": "low",
    "minimal": "low",
    "xhigh": "high",
    "max": "high",
}


def check_outputs(states: Sequence[RequestState], outputs: Outputs) -> None:
    """Raise for a sequence that failed. Under a grammar, that is the client's fault."""
    for index, output in outputs.items():
        for completion in output.outputs:
            if completion.finish_reason == "error":
                status = 400 if states[index].grammar else 500
                raise ApiError(str(completion.stop_reason), status=status)


class Preparer:
    """What is known of the served model, and the steps that turn a body into engine requests."""

    def __init__(self, inputs: InputProcessor, settings: Settings) -> None:
        self.settings, self.inputs = settings, inputs
        self.name, self.tokenizer = settings.served_model_name[0], self.inputs.params.tokenizer
        self.decoder = self.inputs.decoder
        paths = settings.adapter_paths
        wanted = [LoRARequest(name, number, paths[name]) for number, name in enumerate(paths, 1)]
        self.adapters = dict(zip(paths, inputs.adapters_for(wanted, len(wanted)), strict=True))
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        self.added_tokens = {token.content: index for index, token in added.items()}
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.defaults: Json = dict(self.inputs.params.generation.sampling)

        template = str(settings.chat_template or getattr(self.tokenizer, "chat_template", ""))
        self.tool_format = TOOL_FORMATS.get(settings.tool_call_parser) or tool_format_of(template)
        if settings.enable_auto_tool_choice and self.tool_format is None:
            raise ValueError(
                "--enable-auto-tool-choice needs the format of the model's calls, which its chat "
                "template does not show. Name it with --tool-call-parser."
            )
        parser, shown = settings.reasoning_parser, reasoning_format_of(template)
        self.reasoning_format = shown if parser == "auto" else REASONING_FORMATS.get(parser)
        if self.tool_format == HARMONY:  # its calls cannot be told from its reasoning otherwise
            self.reasoning_format = HARMONY_REASONING
        self.can_reason = bool(self.reasoning_format or shown or inputs.options.reasoning_config)
        self._check_variables(settings.default_chat_template_kwargs)

    def parse(self, kind: type[B], body: Json) -> B:
        limits.check_lengths(body)
        limits.check_schemas(body, self.settings)
        request = kind.parse(body)
        self.check_model(request.model or self.name)
        return request

    def check_model(self, name: str) -> None:
        if name not in self.settings.served_model_name and name not in self.adapters:
            message = f"The model {name!r:.200} is not served here. Use {self.name!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    def name_for(self, request: protocol.Body) -> str:
        """The model that a reply names: the request's adapter, or else the base."""
        return request.model if request.model in self.adapters else self.name

    def sampling_params(
        self, request: protocol.Sampled, prompts: int = 1, **fields: Any
    ) -> SamplingParams:
        """The request's `SamplingParams`: `fields` first, then its own, then the checkpoint's."""
        given = {k: v for k, v in request if k in _SAMPLING_FIELDS and v is not None}
        given["structured_outputs"] = request.output_form()
        options = SamplingParams(**self.defaults | given | fields)
        limits.check_sampling(options, prompts, self.settings)
        return options

    def tokenise(self, given: Any, label: str, add_special_tokens: bool = True) -> Prompt:
        if isinstance(given, str) and given and self.tokenizer is not None:
            limits.check_prompt_text(self.tokenizer, given, self.inputs.max_model_len, label)
            ids = encode(self.tokenizer, given, add_special_tokens=add_special_tokens)
            return Prompt(given, ids)
        if not isinstance(given, str | list):
            raise TypeError(f"{label} must be a string or a list of token ids; got {given!r:.60}")
        return parse_prompt(given, self.tokenizer, self.inputs.params.config.vocab_size, label)

    def render(self, request: protocol.Conversation) -> Prompt:
        """A conversation's prompt, through the chat template."""
        options: Json = {
            "chat_template": self.settings.chat_template,
            "tools": [tool.model_dump(exclude_none=True) for tool in request.tools] or None,
            "continue_final_message": request.continue_final_message,
            "add_generation_prompt": request.add_generation_prompt,
        }
        if request.add_generation_prompt is None:
            options["add_generation_prompt"] = not request.continue_final_message
        self._check_variables(request.chat_template_kwargs)
        options |= self.settings.default_chat_template_kwargs
        if effort := request.reasoning_effort:  # a template reads one of these, if it can reason
            if self.reasoning_format == HARMONY_REASONING:
                effort = _HARMONY_EFFORTS.get(effort, effort)
            options |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        options |= request.chat_template_kwargs
        text = chat_text(self.tokenizer, request.messages, "The chat", **options)
        return self.tokenise(text, "The chat", request.add_special_tokens)

    def _check_variables(self, variables: Iterable[str]) -> None:
        """Refuse template variables that would be taken for arguments of the code that renders."""
        if self.tokenizer is None:
            return
        reserved = {"self", "label", "tokenizer", "messages", "conversations"}
        reserved.update(inspect.signature(self.tokenizer.apply_chat_template).parameters)
        if taken := sorted(reserved.intersection(variables)):
            message = f"chat_template_kwargs is for the template's variables, not {taken[0]!r}."
            raise ValueError(message)

    def _truncated(self, prompt: Prompt, request: protocol.OpenAI, cap: int | None) -> Prompt:
        keep = request.truncate_prompt_tokens
        if keep == -1:  # as much as leaves room for the reply
            keep = max(self.inputs.max_model_len - (1 if cap is None else cap), 1)
        if keep is None or len(prompt.token_ids) <= keep:
            return prompt
        # From the text, a BOS that the tokenizer adds can be told apart, and is kept.
        given = prompt.text if prompt.text and request.add_special_tokens else prompt.token_ids
        size, cut = self.inputs.params.config.vocab_size, Truncation(keep, request.truncation_side)
        kept = parse_prompt(given, self.tokenizer, size, "The prompt", truncation=cut)
        return Prompt(None, kept.token_ids)

    def process(
        self,
        request: protocol.Sampled,
        prompt: Prompt,
        options: SamplingParams,
        label: str,
        cap: int | None,
    ) -> RequestState:
        """Make a prompt's engine request. `cap`, the client's own `max_tokens`, must fit."""
        if isinstance(request, protocol.OpenAI):
            prompt = self._truncated(prompt, request, cap)
        length, limit = len(prompt.token_ids), self.inputs.max_model_len
        if length + (1 if cap is None else cap) > limit:
            raise ApiError(
                f"This model's maximum context length is {limit} tokens. {label} has {length}, and "
                f"{'at least 1' if cap is None else cap} more were asked for. Shorten one of them.",
                code="context_length_exceeded",
            )
        adapter = self.adapters.get(request.model or "")
        given = {"prompt": prompt.text, "prompt_token_ids": prompt.token_ids}
        given["cache_salt"] = request.cache_salt
        return self.inputs.process(given, options, label, None, request.priority, adapter)
