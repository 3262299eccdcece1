"""`OfflineChat`: an engine behind the two calls that retrieval and memory systems make."""

from collections.abc import Sequence
from typing import Any, Self

from atom_jax.engine import LLM
from atom_jax.entrypoints.defaults import for_one_job
from atom_jax.requests import SamplingParams, StructuredOutputsParams
from atom_jax.research.fitting import fewest_devices
from atom_jax.text.grammar import json_definition

Messages = Sequence[dict[str, Any]]
Reply = tuple[str, dict[str, Any], None]

_schemas: dict[str, Any] = {}


def register_schema(name: str, schema: Any) -> None:
    """Name a JSON schema, for the `json_template` of `OfflineChat.batch_infer`.

    Args:
        name: What `json_template` will call it.
        schema: A dict, its text, or a pydantic model.

    Example:
        atom_jax.register_schema("names", {"type": "array", "items": {"type": "string"}})
        chat.batch_infer(conversations, json_template="names")
    """
    if not isinstance(name, str) or not name or name.lstrip().startswith("{"):
        raise ValueError(f"A schema's name must be text, such as 'entities'; got {name!r:.60}")
    json_definition(schema)
    _schemas[name] = schema


def _form(template: Any) -> StructuredOutputsParams | None:
    """The constraint for a `json_template`, which may be a registered schema's name."""
    if isinstance(template, str) and not template.lstrip().startswith("{"):
        if template not in _schemas:
            raise ValueError(
                f"No schema is named {template!r:.60}; there are {sorted(_schemas)}. Add it with "
                "atom_jax.register_schema, or pass the schema itself."
            )
        template = _schemas[template]
    return None if template is None else StructuredOutputsParams(json=template)


class Replies(list[Reply]):
    """What `batch_infer` returns: a list, whose `totals` sums its token counts."""

    @property
    def totals(self) -> dict[str, int]:
        names = "prompt_tokens", "completion_tokens"
        sums = {name: sum(metadata[name] for _, metadata, _ in self) for name in names}
        return sums | {"num_requests": len(self)}


class OfflineChat:
    """Greedy chat with reasoning off. Its `LLM` is the attribute `llm`.

    Args:
        model: As for `LLM`.
        **engine_options: Those of `LLM`. `tensor_parallel_size="auto"` takes the fewest devices
            that hold the model.

    Example:
        with OfflineChat("HuggingFaceTB/SmolLM2-135M-Instruct") as chat:
            text, metadata, _ = chat.infer([{"role": "user", "content": "Name a river."}])
    """

    def __init__(self, model: Any, **engine_options: Any) -> None:
        if engine_options.get("tensor_parallel_size") == "auto":
            del engine_options["tensor_parallel_size"]
            engine_options["tensor_parallel_size"] = fewest_devices(model, engine_options)
        self.llm = LLM(model, **for_one_job(engine_options))

    def infer(self, messages: Messages, max_completion_tokens: int = 2048) -> Reply:
        """Answer one conversation, as `(text, metadata, None)`.

        The metadata has `prompt`, `prompt_tokens`, `completion_tokens` and `finish_reason`.
        """
        (reply,) = self._chat([messages], max_completion_tokens, None, use_tqdm=False)
        return reply

    def batch_infer(
        self, conversations: Sequence[Messages], max_tokens: int = 2048, json_template: Any = None
    ) -> Replies:
        """A list of what `infer` returns, in order. Its `totals` sums the token counts.

        Args:
            conversations: A list of lists of messages.
            max_tokens: The most tokens of each answer.
            json_template: A JSON schema for the answers, or a name given to `register_schema`.
        """
        conversations = list(conversations)
        if conversations and isinstance(conversations[0], dict):
            raise TypeError("batch_infer takes a list of conversations. For one, use infer.")
        return self._chat(conversations, max_tokens, json_template, use_tqdm=True)

    def _chat(self, conversations: Any, max_tokens: int, template: Any, use_tqdm: bool) -> Replies:
        form, replies = _form(template), Replies()
        greedy = SamplingParams(temperature=0, max_tokens=max_tokens, structured_outputs=form)
        variables = {"enable_thinking": False}
        outputs = self.llm.chat(conversations, greedy, use_tqdm, chat_template_kwargs=variables)
        for output in outputs:
            (completion,) = output.outputs
            metadata = {
                "prompt": output.prompt,
                "prompt_tokens": len(output.prompt_token_ids),
                "completion_tokens": len(completion.token_ids),
                "finish_reason": completion.finish_reason,
            }
            replies.append((completion.text, metadata, None))
        return replies

    def close(self) -> None:
        """Close the engine, which frees its memory."""
        self.llm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
