"""Sampling parameters that tell the detokenizer how a chat reply is marked up."""

import dataclasses

from atom_jax.config import Tokenizer
from atom_jax.requests import SamplingParams
from atom_jax.text.markup import Markup, phase_after, reasoning_format_of, tool_format_of
from atom_jax.text.prompts import RenderedChat


@dataclasses.dataclass(kw_only=True)
class ChatSamplingParams(SamplingParams):
    """`SamplingParams` with a reply's markup, so that stop strings apply only to the answer."""

    markup: Markup = dataclasses.field(default_factory=Markup)
    # Special tokens to leave out of the text, where `skip_special_tokens` would take tags too.
    skipped_token_ids: frozenset[int] = frozenset()


def stop_in_answer(
    options: SamplingParams,
    tokenizer: Tokenizer,
    prompt: RenderedChat,
    *,
    chat_template: str | None = None,
    tool_names: frozenset[str] = frozenset(),
    prefill: str = "",
) -> SamplingParams:
    """`options`, with its stop strings kept out of the reply's reasoning and tool calls.

    This is for a chat whose reply is returned as raw text. `prefill` is the final message, if the
    model is to continue it.
    """
    if not options.stop or options.structured_outputs:  # a grammar allows nothing but the answer
        return options
    template = str(chat_template or tokenizer.chat_template)
    markup = Markup()
    tags = reasoning_format_of(template)
    if tags and _survives_decoding(tags.closer, tokenizer, options):
        markup = Markup(phase_after(prompt.text, prefill, tags=tags), reasoning_format=tags)
    if tool_names and (calls := tool_format_of(template)):
        markup = dataclasses.replace(markup, tool_format=calls, tools=dict.fromkeys(tool_names))
    return ChatSamplingParams(**vars(options), markup=markup)


def _survives_decoding(tag: str, tokenizer: Tokenizer, options: SamplingParams) -> bool:
    """Whether a parser will see the tag. One that is a special token may be skipped."""
    ids = tokenizer.encode(tag, add_special_tokens=False)
    return tag in tokenizer.decode(ids, skip_special_tokens=options.skip_special_tokens)
