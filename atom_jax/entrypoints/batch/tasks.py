"""What is done with a row: its requests for the engine, and the cells made of their results."""

import copy
import dataclasses
import functools
import inspect
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from atom_jax.checks import refuse_unknown
from atom_jax.config import OPTION_NAMES
from atom_jax.engine.input_processor import InputProcessor
from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.batch.cells import Added, Row, key_of, listed, plain
from atom_jax.entrypoints.batch.journal import Answer
from atom_jax.entrypoints.batch.prompting import Prompter, Prompting
from atom_jax.outputs import Logprob, RequestOutput
from atom_jax.requests import SamplingParams, StructuredOutputsParams
from atom_jax.text.chat_sampling import stop_in_answer
from atom_jax.text.prompts import RenderedChat

MAX_TOKENS = 512  # unless the checkpoint has a cap of its own
NO_SEED = -1  # as in vLLM


class Started(NamedTuple):
    requests: Sequence[RequestState]  # none for a row that is refused
    finish: Callable[[Sequence[RequestOutput]], Answer]


class Task(Protocol):
    @property
    def columns(self) -> Sequence[str]:
        """The columns that the task reads."""

    @property
    def added(self) -> Added: ...

    def bind(self, inputs: InputProcessor) -> None:
        """Meet the engine, and refuse what would fail in every row."""

    def start(self, index: int, row: Row) -> Started: ...


def split_options(
    options: Mapping[str, Any], sampling_params: SamplingParams | None, json_schema: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Checked sampling fields, and engine options. `seed` is the first kind."""
    names = inspect.signature(SamplingParams).parameters
    refuse_unknown(options, [*names, *OPTION_NAMES], "option")
    if not isinstance(sampling_params, SamplingParams | None):
        raise TypeError(f"sampling_params must be one SamplingParams; got {sampling_params!r:.60}")
    fields = dict(vars(sampling_params)) if sampling_params else {}
    fields |= {name: value for name, value in options.items() if name in names}
    if json_schema is not None:
        if fields.get("structured_outputs") or fields.get("guided_decoding"):
            raise ValueError("The output's form is given twice. Keep json_schema only.")
        fields["structured_outputs"] = StructuredOutputsParams(json=json_schema)
    if dataclasses.replace(SamplingParams(max_tokens=MAX_TOKENS), **fields).capture:
        raise ValueError("A table has no column for captures. Use LLM.generate.")
    return fields, {name: value for name, value in options.items() if name not in names}


def row_seeds(seed: int | None) -> Callable[[int], int]:
    """A function from a row's index to its seed.

    Without a seed, a resumed job must not repeat the draws of its first rows.
    """
    job_seed = secrets.randbits(63) if seed is None or seed == NO_SEED else int(seed)
    return functools.partial(int.__add__, job_seed << 32)


def _logprobs(entries: Sequence[Mapping[int, Logprob] | None] | None) -> str:
    def described(entry: Mapping[int, Logprob]) -> list[Row]:
        return [{"id": i, "token": x.decoded_token, "logprob": x.logprob} for i, x in entry.items()]

    return json.dumps(plain([entry and described(entry) for entry in entries or ()]))


class Completing:
    """The task of a table."""

    def __init__(
        self, prompting: Prompting, fields: Mapping[str, Any], columns: Sequence[str], prefix: str
    ) -> None:
        self._prompter, self._fields = Prompter(prompting, columns), fields
        self.columns, self._seed = self._prompter.columns, row_seeds(fields.get("seed"))
        self._several, self._prefix = fields.get("n", 1) > 1, prefix
        self._as_text = fields.get("detokenize", True)

        def each(kind: Any) -> Any:
            return [kind] if self._several else kind

        added = {"output": each(str if self._as_text else [int]), "finish_reason": each(str)}
        added |= {"prompt_tokens": int, "completion_tokens": int, "error": str}
        for name, kind in (("logprobs", each(str)), ("prompt_logprobs", str)):
            added |= {name: kind} if fields.get(name) is not None else {}
        self._names = list(added)
        self.added = {prefix + name: kind for name, kind in added.items()}
        if taken := [name for name in columns if key_of(name) in map(key_of, self.added)]:
            raise ValueError(
                f"The input has {listed(taken)} already. Keep both with a prefix for the new "
                "columns, such as --prefix new_."
            )

    def bind(self, inputs: InputProcessor) -> None:
        defaults: dict[str, Any] = {
            "max_tokens": MAX_TOKENS,
            **dict(inputs.params.generation.sampling),
        }
        self._inputs = inputs
        self._sampling = SamplingParams(**defaults | dict(self._fields))
        if inputs.params.tokenizer is None and self._as_text:
            raise ValueError("With no tokenizer there is no text. Pass --no-detokenize.")
        example = dict.fromkeys(self.columns, "a" if inputs.params.tokenizer else [0])
        self._request(0, example, "Every row")

    def _request(self, index: int, row: Row, label: str) -> RequestState:
        sampling = copy.copy(self._sampling)
        sampling.seed = self._seed(index)
        tokenizer = self._inputs.params.tokenizer
        prompt = self._prompter(row, tokenizer, self._inputs.max_model_len, label)
        if isinstance(prompt, RenderedChat):
            sampling = stop_in_answer(sampling, tokenizer, prompt)
        return self._inputs.process(prompt, sampling, label, str(index))

    def start(self, index: int, row: Row) -> Started:
        try:
            return Started(
                [self._request(index, row, "The row")], functools.partial(self._end, index)
            )
        except (ValueError, TypeError, RecursionError) as refusal:
            cells = {
                "finish_reason": ["error"] if self._several else "error",
                "error": str(refusal),
            }
            return Started([], lambda _: Answer(index, self._named(cells), failed=True))

    def _named(self, cells: Row) -> Row:
        return {self._prefix + name: cells.get(name) for name in self._names}

    def _end(self, index: int, outputs: Sequence[RequestOutput]) -> Answer:
        (output,) = outputs
        completions, cells = output.outputs, dict[str, Any]()
        reasons = [completion.finish_reason for completion in completions]
        each: dict[str, list[Any]] = {"finish_reason": reasons}
        each["output"] = [c.text if self._as_text else c.token_ids for c in completions]
        if "logprobs" in self._names:
            each["logprobs"] = [_logprobs(completion.logprobs) for completion in completions]
        if "prompt_logprobs" in self._names:
            cells["prompt_logprobs"] = _logprobs(output.prompt_logprobs)
        cells |= {name: values if self._several else values[0] for name, values in each.items()}
        tokens = sum(len(completion.token_ids) for completion in completions)
        cells |= {"prompt_tokens": len(output.prompt_token_ids), "completion_tokens": tokens}
        errors = (c.stop_reason for c in completions if c.finish_reason == "error")
        cells["error"] = next(errors, None)
        return Answer(index, self._named(cells), tokens, "error" in reasons, "length" in reasons)
