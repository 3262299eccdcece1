"""From the conversations of `LLM.chat` to the prompts and options of `LLM.generate`."""

from collections.abc import Mapping
from typing import Any

from atom_jax.engine.input_processor import Sampling, sampling_for_each
from atom_jax.models import Params
from atom_jax.requests import SamplingParams
from atom_jax.text.chat import render_chat
from atom_jax.text.chat_sampling import stop_in_answer
from atom_jax.text.messages import final_text, names_of, split_conversations
from atom_jax.text.prompts import RenderedChat


def chat_prompts(
    params: Params, messages: Any, sampling: Sampling, template_options: Mapping[str, Any]
) -> tuple[list[RenderedChat], list[SamplingParams]]:
    """Each conversation's prompt, and its options with the stop strings kept to the answer."""
    conversations = split_conversations(messages)
    prompts = [
        render_chat(params.tokenizer, turns, f"Conversation {index}", **template_options)
        for index, turns in enumerate(conversations)
    ]
    given = sampling_for_each(params, sampling, len(prompts))
    each = [
        stop_in_answer(
            options,
            params.tokenizer,
            prompt,
            chat_template=template_options["chat_template"],
            tool_names=names_of(template_options["tools"]),
            prefill=final_text(turns) if template_options["continue_final_message"] else "",
        )
        for options, prompt, turns in zip(given, prompts, conversations, strict=True)
    ]
    return prompts, each
