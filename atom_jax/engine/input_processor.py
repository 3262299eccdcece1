"""From what a caller passes to checked requests. Everything is refused here, before any work."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from atom_jax.checks import is_integer, one_for_each, refuse_unknown
from atom_jax.config import EngineOptions
from atom_jax.engine import prompt_embeds
from atom_jax.engine.adapters import AdapterCache
from atom_jax.engine.hook_inputs import cache_salt, hooks_of, one_call, unite_hook_sets
from atom_jax.engine.request_state import RequestState
from atom_jax.models import Params
from atom_jax.requests import (
    GuidedDecodingRequest,
    Request,
    RequestAdapter,
    SamplingParams,
    StructuredOutputsParams,
)
from atom_jax.runner import RunnerSpec
from atom_jax.sampling.metadata import request_key
from atom_jax.text.detokenizer import Decoder
from atom_jax.text.grammar import Grammar, compile_grammar
from atom_jax.text.prompts import Prompt, Truncation, given_salt, parse_prompt, split_prompts
from atom_jax.text.token_rules import BadWords, TokenRules, thinking_budget

Sampling = SamplingParams | Sequence[SamplingParams] | None


def default_sampling(params: Params) -> SamplingParams:
    """The sampling values of the checkpoint's generation_config.json."""
    fields: dict[str, Any] = dict(params.generation.sampling)
    return SamplingParams(**fields)


def sampling_for_each(params: Params, given: Any, count: int) -> list[SamplingParams]:
    """A private, validated copy of the `SamplingParams` of each of `count` prompts."""
    if given is None:
        given = default_sampling(params)
    if isinstance(given, SamplingParams):
        return [given.clone()] * count
    each = one_for_each(given, count, "sampling_params")
    if wrong := [item for item in each if not isinstance(item, SamplingParams)]:
        raise TypeError(
            "sampling_params must be an atom_jax.SamplingParams, or a list with one for each "
            f"prompt; got {wrong[0]!r:.60}"
        )
    return [item.clone() for item in each]


def request_ids_of(given: str | Iterable[str]) -> list[Any]:
    """The ids that an abort names: one, or several."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if several else [given]


def tokens_to_keep(tokenization_kwargs: Mapping[str, Any] | None) -> int | None:
    """`truncate_prompt_tokens`, where vLLM's calls now take it."""
    given = dict(tokenization_kwargs or {})
    refuse_unknown(given, ["truncate_prompt_tokens"], "key of tokenization_kwargs")
    return SamplingParams(**given).truncate_prompt_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputProcessor:
    """Tokenises and checks requests for one engine. Any thread may use it."""

    params: Params
    spec: RunnerSpec
    options: EngineOptions
    max_model_len: int
    adapters: AdapterCache
    request_numbers: Iterator[int]  # they name requests, and seed those that have no seed

    @functools.cached_property
    def decoder(self) -> Decoder | None:
        return None if self.params.tokenizer is None else Decoder(self.params.tokenizer)

    @functools.cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        params, size = self.params, self.params.config.vocab_size
        named = (*params.generation.eos_token_ids, getattr(params.tokenizer, "eos_token_id", None))
        return tuple(sorted({t for t in named if t is not None and 0 <= t < size}))

    def _grammar(self, options: SamplingParams, label: str) -> Grammar | None:
        if options.structured_outputs is None:
            return None
        vocabulary = self.params.tokenizer, self.params.config.vocab_size, self.eos_token_ids
        try:
            return compile_grammar(options.structured_outputs, *vocabulary)
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None

    @functools.cached_property
    def _bad_words(self) -> Callable[[tuple[str, ...]], BadWords]:
        """Tokenises a list of words once for all the requests that have it."""
        tokenizer, size = self.params.tokenizer, self.params.config.vocab_size
        return functools.lru_cache(16)(lambda words: BadWords(words, tokenizer, size))

    def _token_rules(
        self, options: SamplingParams, prompt: Prompt, label: str
    ) -> TokenRules | None:
        if not options.bad_words and options.thinking_token_budget is None:
            return None
        if (tokenizer := self.params.tokenizer) is None:
            raise ValueError(f"{label}: bad_words and thinking_token_budget need a tokenizer.")
        size, tags = self.params.config.vocab_size, self.options.reasoning_config
        try:
            bad_words = self._bad_words(tuple(options.bad_words)) if options.bad_words else None
            budget = thinking_budget(options, tokenizer, size, tags)
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None
        return TokenRules(bad_words, budget, prompt.token_ids, self.eos_token_ids)

    def index_vocabulary(self) -> None:
        """Do now what the first grammar would stall every thread for."""
        with contextlib.suppress(ValueError):  # a request with a grammar is told of it
            form = StructuredOutputsParams(json_object=True)
            self._grammar(SamplingParams(structured_outputs=form), "")

    def process_batch(
        self,
        prompts: Any,
        sampling: Any,
        guided: Any = None,
        priority: Any = None,
        lora: Any = None,
        keep: int | None = None,
    ) -> list[RequestState]:
        """The requests of one `generate` call, from its arguments."""
        prompts = split_prompts(prompts)
        each = sampling_for_each(self.params, sampling, len(prompts))
        if guided is not None:
            guided = GuidedDecodingRequest(**guided) if isinstance(guided, Mapping) else guided
            each = [dataclasses.replace(options, guided_decoding=guided) for options in each]
        if keep is not None:
            each = [dataclasses.replace(options, truncate_prompt_tokens=keep) for options in each]
        ranks = one_for_each(0 if priority is None else priority, len(prompts), "priority")
        adapters = self.adapters_for(lora, len(prompts))
        with one_call():
            requests = [
                self.process(
                    prompt, options, f"Prompt {index}", None, ranks[index], adapters[index]
                )
                for index, (prompt, options) in enumerate(zip(prompts, each, strict=True))
            ]
        unite_hook_sets(requests)
        return requests

    def process_named(
        self, name: str, prompt: Any, options: SamplingParams, priority: int, lora_request: Any
    ) -> RequestState:
        """The request of one `add_request` call, or of one stream."""
        (adapter,) = self.adapters_for([lora_request], 1)
        return self.process(prompt, options, f"Request {name!r}", name, priority, adapter)

    def adapters_for(self, lora_request: Any, count: int) -> list[RequestAdapter | None]:
        """The engine's copy of the adapter of each of `count` prompts, for `process`."""
        lora_requests = one_for_each(lora_request, count, "lora_request")
        if not self.spec.max_loras and any(each is not None for each in lora_requests):
            raise ValueError(
                "This engine has no room for adapters. Start it with enable_lora=True."
            )
        adapters = self.adapters.get_each(lora_requests)
        for adapter in set(filter(None, adapters)):
            if (rank := adapter.value.rank) > self.spec.max_lora_rank:
                raise ValueError(
                    f"The adapter's rank is {rank}, above max_lora_rank "
                    f"({self.spec.max_lora_rank}). Start the engine with max_lora_rank={rank}."
                )
        return adapters

    def process(
        self,
        given: Any,
        options: SamplingParams,
        label: str,
        name: str | None = None,
        priority: int = 0,
        adapter: RequestAdapter | None = None,
    ) -> RequestState:
        """Check and tokenise one request. Errors begin with `label`; `name` is its `request_id`."""
        tokenizer, vocab_size = self.params.tokenizer, self.params.config.vocab_size
        has_embeds = prompt_embeds.embeds_of(given) is not None
        given, options = prompt_embeds.as_tokens(given, options, self.spec.graph, label)
        truncation = self.truncation(options.truncate_prompt_tokens, options.max_tokens != 0)
        prompt = parse_prompt(given, tokenizer, vocab_size, label, self.max_model_len, truncation)
        if options.logprobs == -1:
            options = dataclasses.replace(options, logprobs=vocab_size)
        if options.prompt_logprobs == -1:
            options = dataclasses.replace(options, prompt_logprobs=vocab_size)
        max_tokens = self._max_tokens(len(prompt.token_ids), options, label)
        if not self.params.config.pooling.generates and (
            max_tokens or options.prompt_logprobs is not None
        ):
            raise ValueError(
                f"{label}: this checkpoint has no language model's head, so it gives no tokens. "
                "Use embed, classify or reward."
            )
        stop_ids = frozenset(options.stop_token_ids or ())
        if not options.ignore_eos or options.structured_outputs:  # a grammar may allow no more
            stop_ids = stop_ids.union(self.eos_token_ids)
        self._check_options(options, stop_ids, label)
        scores_from = options.prompt_logprob_start or 0
        if scores_from >= len(prompt.token_ids):
            raise ValueError(
                f"{label} has {len(prompt.token_ids)} tokens, so prompt_logprob_start="
                f"{scores_from} lies past its end. Pass the position before the first to score."
            )
        decoder = self.decoder if options.detokenize else None
        grammar = self._grammar(options, label)
        rules = self._token_rules(options, prompt, label)
        self._check_priority(priority, label)
        hooks = hooks_of(options, self.spec.graph, self.spec.dtype, label)
        if hooks and len(self.spec.layout.hosts) > 1:
            raise ValueError(
                f"{label}: captures, interventions and logits processors cannot reach other hosts. "
                "Run the model on one."
            )
        salt = cache_salt(hooks, given_salt(given, label))
        single_step = bool(hooks) or options.needs_masks

        number = next(self.request_numbers)
        address = (int(self.options.seed), number) if options.seed is None else (options.seed,)
        requests = [
            Request(
                id=0,  # the engine numbers it on arrival
                prompt=prompt.token_ids,
                max_tokens=max_tokens,
                stop_token_ids=stop_ids,
                scores_prompt=options.prompt_logprobs is not None and index == 0,
                scores_from=scores_from,
                captures_prompt=bool(options.capture) and index == 0,
                single_step=single_step,
                priority=int(priority),
                cache_salt=salt,
                sampling=options,
                key=request_key(address, index),
                hooks=hooks,
                adapter=adapter,
            )
            for index in range(options.n)
        ]
        name = str(number) if name is None else name
        return RequestState(name, prompt, requests, decoder, grammar, rules, has_embeds)

    def truncation(self, keep: int | None, generates: bool) -> Truncation | None:
        """What `truncate_prompt_tokens` means here. -1 leaves room to generate one token."""
        if keep is None:
            return None
        return Truncation(self.max_model_len - generates if keep == -1 else keep)

    def _check_priority(self, priority: Any, label: str) -> None:
        if not is_integer(priority):
            raise TypeError(f"{label}: priority must be an integer; got {priority!r:.60}")
        policy = self.options.scheduling_policy
        if priority and not (policy == "priority" or callable(policy)):
            raise ValueError(
                f"{label} has a priority, which this engine would not heed. Start it with "
                "scheduling_policy='priority'."
            )

    def _max_tokens(self, length: int, options: SamplingParams, label: str) -> int:
        room = self.max_model_len - length
        if room < 0:
            raise ValueError(
                f"{label} has {length} tokens, more than max_model_len ({self.max_model_len}). "
                "Shorten it, or raise max_model_len if the model and the memory allow."
            )
        if room == 0 and options.max_tokens != 0:
            raise ValueError(
                f"{label} has {length} tokens, which fills max_model_len and leaves no room to "
                "generate. Shorten it, or pass max_tokens=0 to score it only."
            )
        return room if options.max_tokens is None else min(options.max_tokens, room)

    def _check_options(self, options: SamplingParams, stop_ids: frozenset[int], label: str) -> None:
        for name, limit in (
            ("stop_token_ids", self.params.config.vocab_size),
            ("allowed_token_ids", self.spec.sampled_vocab_size),
            ("logit_bias", self.spec.sampled_vocab_size),
        ):
            if (largest := max(getattr(options, name) or [0])) >= limit:
                raise ValueError(
                    f"{label}: {name} has the id {largest}, but ids run from 0 to {limit - 1}."
                )
        for name in ("logprobs", "prompt_logprobs"):
            if (wanted := getattr(options, name) or 0) > self.spec.max_logprobs:
                raise ValueError(
                    f"{label}: {name}={wanted} is above the limit of {self.spec.max_logprobs}. "
                    "Lower it, or raise the engine's max_logprobs, for which -1 is no limit."
                )
        if options.stop and self.params.tokenizer is None:
            raise ValueError(f"{label}: stop strings need a tokenizer. Use stop_token_ids.")
        allowed = options.allowed_token_ids
        if options.min_tokens and allowed and stop_ids.issuperset(allowed):
            raise ValueError(
                f"{label}: every one of allowed_token_ids is a stop token, so min_tokens cannot "
                "be met. Allow another token, or drop min_tokens."
            )
