"""`embed`, `classify` and `reward`: a prompt's last hidden states, pooled.

The engine runs the prompt as any other, and captures the rows that the pooling reads.
"""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from atom_jax.engine.input_processor import InputProcessor
from atom_jax.engine.request_state import RequestState
from atom_jax.kernels import Kernels
from atom_jax.models import Context, Params
from atom_jax.models.graph import ModuleGraph, Weights, graph_of
from atom_jax.models.ops import Ops
from atom_jax.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from atom_jax.requests import PoolingParams, RequestAdapter, SamplingParams
from atom_jax.text.chat import chat_text
from atom_jax.text.prompts import Prompt, RenderedChat

Task = Literal["embed", "classify", "reward"]

_SITE = "residual", -1
_TYPES = "LAST", "MEAN", "WEIGHTED_MEAN", "CLS"


@dataclasses.dataclass(frozen=True)
class Pooler:
    """One call's task, checked against the model."""

    params: Params
    task: Task
    options: PoolingParams

    def __post_init__(self) -> None:
        config, dimensions = self.params.config, self.options.dimensions
        if self.task != "embed" and not config.pooling.num_labels:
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
        if dimensions is not None and (self.task != "embed" or dimensions > size):
            raise ValueError(f"dimensions is for embed, and at most {size}; got {dimensions}.")

    def formatted(self, given: Any) -> Any:
        """A text as the checkpoint wants it, with its prompt or in its chat template."""
        pooling = self.params.config.pooling
        if not isinstance(given, str) or not given:
            return given
        if not pooling.as_chat:
            return pooling.prompt + given
        messages = [{"role": "user", "content": given}]
        text = chat_text(self.params.tokenizer, messages, "The text", add_generation_prompt=False)
        return RenderedChat(text)

    def rows_of(self, prompt: Prompt) -> range:
        """The positions that are pooled. As in transformers, a classifier passes over padding."""
        pooling, ids = self.params.config.pooling, prompt.token_ids
        if pooling.pooling_type != "LAST":
            return range(1 if pooling.pooling_type == "CLS" else len(ids))
        last = next((n for n in reversed(range(len(ids))) if ids[n] != pooling.pad_token_id), 0)
        return range(last, last + 1)

    def request(
        self, inputs: InputProcessor, prompt: Prompt, label: str, adapter: RequestAdapter | None
    ) -> RequestState:
        options = SamplingParams(max_tokens=0, capture=dict([_SITE]), detokenize=False)
        state = inputs.process(prompt, options, label, adapter=adapter)
        assert state.sequences[0].activations is not None
        state.sequences[0].activations.skip(self.rows_of(prompt).start)
        return state

    def output(self, output: RequestOutput) -> PoolingRequestOutput:
        pooling, prompt = self.params.config.pooling, Prompt(None, tuple(output.prompt_token_ids))
        count = len(self.rows_of(prompt))
        rows = (output.activations or {})[_SITE][:count]
        padded = np.pad(rows, ((0, (1 << (count - 1).bit_length()) - count), (0, 0)))
        head = graph_of(self.params.config).head
        given = self.params.weights["head"], padded.astype(self.params.dtype)
        found = np.asarray(_through_head(*given, head=head, scores=self.task != "embed"))[:count]
        weights = np.arange(1, count + 1) if pooling.pooling_type == "WEIGHTED_MEAN" else None
        pooled = self._finished(np.average(found.astype(np.float64), 0, weights))
        if not np.isfinite(pooled).all():
            raise FloatingPointError("The pooled output is not finite. Use a wider dtype.")
        data = PoolingOutput(pooled.astype(np.float32))
        return PoolingRequestOutput(output.request_id, data, output.prompt_token_ids)

    def _finished(self, x: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
        pooling, options = self.params.config.pooling, self.options
        if self.task == "embed":
            x = x[: options.dimensions]
            normalizes = pooling.normalize if options.normalize is None else options.normalize
            return x / max(float(np.linalg.norm(x)), 1e-12) if normalizes else x
        if self.task == "reward" or pooling.activation is None:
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
