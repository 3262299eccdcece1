"""`embed`, `classify`, `reward` and `score`: a prompt's last hidden states, pooled.

The engine runs the prompt as any other, and captures the rows that the pooling reads.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from atom_jax.checks import check_choice
from atom_jax.compiling import power_of_two
from atom_jax.engine.input_processor import InputProcessor, tokens_to_keep
from atom_jax.engine.prompt_embeds import embeds_of
from atom_jax.engine.request_state import RequestState
from atom_jax.kernels import Kernels
from atom_jax.models import Context, Params
from atom_jax.models.graph import ModuleGraph, Weights, graph_of
from atom_jax.models.ops import Ops
from atom_jax.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from atom_jax.requests import PoolingParams, RequestAdapter, SamplingParams
from atom_jax.startup import quick_garbage_collection
from atom_jax.text.chat import chat_text
from atom_jax.text.prompts import Prompt, RenderedChat, given_salt, in_batches, split_prompts

Task = Literal["embed", "classify", "reward", "token_embed", "token_classify"]

_POOLED_AT_ONCE = 1 << 16  # tokens
_SITE = "residual", -1
_TYPES = "LAST", "MEAN", "WEIGHTED_MEAN", "CLS"


class PoolingCalls(abc.ABC):
    """The calls of `LLM` that pool."""

    @abc.abstractmethod
    def _inputs(self) -> InputProcessor: ...

    @abc.abstractmethod
    def _run(self, requests: list[RequestState], use_tqdm: bool) -> list[RequestOutput]: ...

    def embed(
        self, prompts: Any, pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput]:
        """Each prompt's embedding.

        The keywords are those of `generate`: `use_tqdm`, `lora_request` and `tokenization_kwargs`.
        Here `truncate_prompt_tokens` keeps a prompt's beginning.

        Example:
            (out,) = llm.embed("Rivers flow to the sea.")
            vector = out.outputs.embedding
        """
        return self._pool("embed", prompts, pooling_params, **options)

    def classify(
        self, prompts: Any, pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput]:
        """Each prompt's probability of each label, in `outputs.probs`. See `embed`."""
        return self._pool("classify", prompts, pooling_params, **options)

    def reward(self, prompts: Any, **options: Any) -> list[PoolingRequestOutput]:
        """A classifier's logits for each prompt, in `outputs.data`. See `embed`."""
        return self._pool("reward", prompts, None, **options)

    def encode(
        self,
        prompts: Any,
        pooling_params: PoolingParams | None = None,
        *,
        pooling_task: Task = "embed",
        **options: Any,
    ) -> list[PoolingRequestOutput]:
        """A task by its name. `token_embed` and `token_classify` give a row for each token."""
        check_choice("pooling_task", pooling_task, get_args(Task))
        return self._pool(pooling_task, prompts, pooling_params, **options)

    def score(
        self, queries: str | Sequence[str], documents: str | Sequence[str], /, **options: Any
    ) -> list[PoolingRequestOutput]:
        """The cosine of each document's embedding with its query's, in `outputs.score`.

        This is vLLM's call. For the logprobs of given tokens, see `atom_jax.score`.

        Args:
            queries: One for all documents, or one for each.
            **options: Those of `embed`.

        Example:
            best = max(out.outputs.score for out in llm.score("Where do rivers end?", passages))
        """
        if self._inputs().params.config.pooling.num_labels:
            raise ValueError(
                "score compares embeddings, and this model is a classifier. Write each pair into "
                "the model's own prompt, and call classify."
            )
        queries, documents = split_prompts(queries), split_prompts(documents)
        if len(queries) not in (1, len(documents)):
            raise ValueError(
                f"There are {len(queries)} queries and {len(documents)} documents. Pass one query "
                "for all, or one each."
            )
        found = self.embed([*queries, *documents], PoolingParams(normalize=True), **options)
        of_queries, of_documents = found[: len(queries)], found[len(queries) :]
        return [
            PoolingRequestOutput(
                document.request_id,
                PoolingOutput(query.outputs.data[None] @ document.outputs.data),
                query.prompt_token_ids + document.prompt_token_ids,
            )
            for query, document in zip(itertools.cycle(of_queries), of_documents, strict=False)
        ]

    @quick_garbage_collection()
    def _pool(
        self,
        task: Task,
        prompts: Any,
        options: PoolingParams | None,
        *,
        use_tqdm: bool = True,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput]:
        if not isinstance(options, PoolingParams | None):
            raise TypeError(f"pooling_params must be a PoolingParams; got {options!r:.60}")
        inputs = self._inputs()
        params, pooler = inputs.params, Pooler(inputs.params, task, options or PoolingParams())
        cut = inputs.truncation(tokens_to_keep(tokenization_kwargs), generates=False)
        prompts, results = split_prompts(prompts), list[PoolingRequestOutput]()
        adapters = inputs.adapters_for(lora_request, len(prompts))
        salts = [given_salt(prompt, f"Prompt {index}") for index, prompt in enumerate(prompts)]
        embeds = list(map(embeds_of, prompts))
        limits = params.tokenizer, params.config.vocab_size, inputs.max_model_len, _POOLED_AT_ONCE
        texts = map(pooler.formatted, prompts)
        # All are checked first. They run in batches, since a mean holds every token's row.
        for batch in list(in_batches(texts, *limits, cut and cut._replace(side="right"))):
            requests = [
                pooler.request(inputs, prompt, f"Prompt {n}", adapters[n], salts[n], embeds[n])
                for n, prompt in enumerate(batch, len(results))
            ]
            results += map(pooler.output, self._run(requests, use_tqdm))
        return results


@dataclasses.dataclass(frozen=True)
class Pooler:
    """One call's task, checked against the model."""

    params: Params
    task: Task
    options: PoolingParams

    @property
    def _embeds(self) -> bool:
        return self.task in ("embed", "token_embed")

    @property
    def _by_token(self) -> bool:
        return self.task.startswith("token_")

    def __post_init__(self) -> None:
        config, dimensions = self.params.config, self.options.dimensions
        if not self._embeds and not config.pooling.num_labels:
            raise ValueError(
                f"{self.task} needs the head of a ...ForSequenceClassification checkpoint, which "
                "this model lacks. Use embed."
            )
        if config.pooling.pooling_type not in _TYPES:
            raise ValueError(
                f"This model pools by {config.pooling.pooling_type!r}, which is not supported. To "
                f"use one of {', '.join(_TYPES)}, pass "
                "hf_overrides={'pooler_config': {'pooling_type': ...}}."
            )
        size = config.embedding_size or config.hidden_size
        if dimensions is not None and (not self._embeds or dimensions > size):
            raise ValueError(f"dimensions is for embed, and at most {size}; got {dimensions}.")

    def formatted(self, given: Any) -> Any:
        """A text as the checkpoint wants it, with its prompt or in its chat template."""
        pooling = self.params.config.pooling
        if (embeds := embeds_of(given)) is not None:
            return [0] * len(embeds)  # for its length
        if isinstance(given, Mapping) and given.keys() - {"cache_salt"} == {"prompt"}:
            given = given["prompt"]
        if not isinstance(given, str) or not given:
            return given
        if not pooling.as_chat:
            return pooling.prompt + given
        messages = [{"role": "user", "content": given}]
        text = chat_text(self.params.tokenizer, messages, "The text", add_generation_prompt=False)
        return RenderedChat(text)

    def rows_of(self, prompt: Prompt, has_embeds: bool = False) -> range:
        """The positions that are pooled. As in transformers, a classifier passes over padding."""
        pooling, ids = self.params.config.pooling, prompt.token_ids
        if self._by_token:
            return range(len(ids))
        if pooling.pooling_type != "LAST":
            return range(1 if pooling.pooling_type == "CLS" else len(ids))
        padding = None if has_embeds else pooling.pad_token_id
        last = next((n for n in reversed(range(len(ids))) if ids[n] != padding), 0)
        return range(last, last + 1)

    def request(
        self,
        inputs: InputProcessor,
        prompt: Prompt,
        label: str,
        adapter: RequestAdapter | None,
        salt: str | None = None,
        embeds: Any = None,
    ) -> RequestState:
        options = SamplingParams(max_tokens=0, capture=dict([_SITE]), detokenize=False)
        given = {"prompt_token_ids": prompt.token_ids, "cache_salt": salt}
        if embeds is not None:  # `prompt` may have been truncated
            given = {"prompt_embeds": embeds[: len(prompt.token_ids)], "cache_salt": salt}
        state = inputs.process(given, options, label, adapter=adapter)
        assert state.sequences[0].activations is not None
        state.sequences[0].activations.skip(self.rows_of(prompt, state.has_prompt_embeds).start)
        return state

    def output(self, output: RequestOutput) -> PoolingRequestOutput:
        pooling, prompt = self.params.config.pooling, Prompt(None, tuple(output.prompt_token_ids))
        count = len(self.rows_of(prompt, output.has_prompt_embeds))
        rows = (output.activations or {})[_SITE][:count]
        padded = np.pad(rows, ((0, power_of_two(count) - count), (0, 0)))
        head = graph_of(self.params.config).head
        given = self.params.weights["head"], padded.astype(self.params.dtype)
        found = np.asarray(_through_head(*given, head=head, scores=not self._embeds))[:count]
        weights = np.arange(1, count + 1) if pooling.pooling_type == "WEIGHTED_MEAN" else None
        if self._by_token:
            pooled = np.stack([self._finished(row) for row in found.astype(np.float64)])
        else:
            pooled = self._finished(np.average(found.astype(np.float64), 0, weights))
        if not np.isfinite(pooled).all():
            raise FloatingPointError("The pooled output is not finite. Use a wider dtype.")
        data = PoolingOutput(pooled.astype(np.float32))
        return PoolingRequestOutput(output.request_id, data, output.prompt_token_ids)

    def _finished(self, x: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
        pooling, options = self.params.config.pooling, self.options
        if self._embeds:
            x = x[: options.dimensions]
            asked = options.use_activation if options.normalize is None else options.normalize
            normalizes = pooling.normalize if asked is None else asked
            return x / max(float(np.linalg.norm(x)), 1e-12) if normalizes else x
        if self.task == "reward" or pooling.activation is None or options.use_activation is False:
            return x
        total = np.logaddexp.reduce(x) if pooling.activation == "softmax" else np.logaddexp(x, 0)
        return np.exp(x - total)


@functools.partial(jax.jit, static_argnames=("head", "scores"))
def _through_head(
    weights: Weights, x: Float[Array, "rows embed"], *, head: ModuleGraph, scores: bool
) -> Float[Array, "rows size"]:
    """The final hidden states, or the classifier's logits for them."""
    context = Context(Ops(Kernels(differentiable=True)), positions=None, lengths=None)  # type: ignore[arg-type]
    module = head.bind(weights)
    if not hasattr(module, "final_states"):
        raise TypeError(f"To pool, {type(module).__name__} needs LMHead's method final_states.")
    x = module.final_states(x, context)
    return module.score(x, context, out_dtype=jnp.dtype("float32")) if scores else jnp.float32(x)
