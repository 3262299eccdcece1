"""The `Request` that the scheduler holds, and the adapter that it may name."""

import dataclasses
from typing import Any, NamedTuple

from atom_jax.hooks import (
    RequestHooks,
)
from atom_jax.requests.sampling_params import SamplingParams


@dataclasses.dataclass(frozen=True, eq=False)
class LoRARequest:
    """An adapter for a request, as vLLM names one.

    Attributes:
        lora_name, lora_int_id: For your own use. An adapter is identified by its contents.
        lora_path: A folder in PEFT's format, a Hub id, or an `Adapter`.

    Example:
        llm = LLM(model, enable_lora=True, max_loras=4)
        llm.generate(prompts, lora_request=LoRARequest("sql", 1, "sql-adapter"))
    """

    lora_name: str
    lora_int_id: int
    lora_path: Any


@dataclasses.dataclass(frozen=True)
class RequestAdapter:
    """An engine's own copy of an adapter."""

    id: int  # no other copy ever has it
    value: Any = dataclasses.field(compare=False, repr=False)  # an `Adapter` of NumPy arrays


class Request(NamedTuple):
    """One sequence of one prompt. A prompt with `n=4` becomes four of these."""

    id: int  # increases with arrival
    prompt: tuple[int, ...]
    max_tokens: int
    stop_token_ids: frozenset[int] = frozenset()  # end-of-sequence ids included
    scores_prompt: bool = False  # needs the prompt's logits, which the prefix cache lacks
    scores_from: int = 0  # the first position whose logits it needs
    captures_prompt: bool = False  # needs the activations of the whole prompt
    single_step: bool = False  # the host must see each token before the next is drawn
    reorderable: bool = False  # only its batch's end matters, so its prefill may be throttled
    priority: int = 0  # for the policy
    cache_salt: bytes = b""  # pages are shared only where this is equal
    sampling: SamplingParams = SamplingParams()  # the scheduler only carries these three
    key: tuple[int, int] = (0, 0)  # addresses the request's random draws
    hooks: RequestHooks | None = None
    adapter: RequestAdapter | None = None  # the scheduler reads only its id

    @property
    def adapter_id(self) -> int:
        """That of its adapter, or 0 for the base model."""
        return 0 if self.adapter is None else self.adapter.id
