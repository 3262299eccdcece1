"""What has come of one prompt so far: its samples' tokens, text and logprobs."""

import time
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Int

from atom_jax.engine.activations import Activations
from atom_jax.outputs import CompletionOutput, FinishReason, Logprob, RequestMetrics, RequestOutput
from atom_jax.requests import Request
from atom_jax.runner import RowLogprobs
from atom_jax.text.detokenizer import Decoder, Detokenizer
from atom_jax.text.grammar import Grammar, Matcher, next_masks
from atom_jax.text.prompts import Prompt

NOT_FINITE = (
    "The model's logits were not finite. In float16 that is overflow: use dtype='bfloat16' or "
    "'float32'. Otherwise look for NaN or infinity in the weights, or from your own functions."
)


class Job:
    """A caller's request. Whenever it changes, it is put in `updates` for its owner to find."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        requests: Sequence[Request],
        decoder: Decoder | None,
        grammar: Grammar | None = None,
    ) -> None:
        self.request_id, self.prompt = request_id, prompt
        self.options = requests[0].sampling
        self.decoder = decoder  # None if no text is wanted
        self.grammar = grammar
        self._prompt_token_ids: list[int] | None = None  # one list for all its snapshots
        self.updates: dict[Job, None] = {}
        self.samples = [Sample(self, request) for request in requests]
        for sample in self.samples if self.options.capture else ():
            sample.activations = Activations(sample.request, self.samples[0].activations)
        self.prompt_logprobs: list[dict[int, Logprob] | None] = [None]
        self.num_cached_tokens: int | None = None
        self.arrival_time, self._started = time.time(), time.perf_counter()
        self._first_token_at: float | None = None
        self._last_update_at = self._started

    @property
    def finished(self) -> bool:
        # Asked after every token, and the first test nearly always settles it.
        return bool(self.samples[-1].finish_reason) and all(s.finish_reason for s in self.samples)

    def touch(self, now: float, *, has_token: bool) -> None:
        self.updates[self] = None
        self._last_update_at = now
        if has_token and self._first_token_at is None:
            self._first_token_at = now

    def logprob_entry(self, token: int, row: RowLogprobs, top: int) -> dict[int, Logprob]:
        """The token itself first, then the `top` likeliest."""
        decoder = self.decoder
        found = {
            token: Logprob(row.chosen, row.rank, decoder.text_of([token]) if decoder else None)
        }
        for rank, other in enumerate(row.top_ids[:top], 1):
            found[other] = Logprob(
                row.top[rank - 1], rank, decoder.text_of([other]) if decoder else None
            )
        return found

    def score_prompt(self, position: int, rows: list[RowLogprobs]) -> None:
        """A preempted prompt is scored again, so entries may be replaced."""
        ids, top = self.prompt.token_ids, self.options.prompt_logprobs or 0
        self.prompt_logprobs[position : position + len(rows)] = [
            self.logprob_entry(ids[at], row, top) for at, row in enumerate(rows, position)
        ]

    def output(self) -> RequestOutput:
        """A snapshot, which later steps do not change."""
        first, last, finished = self._first_token_at, self._last_update_at, self.finished
        gaps = max(len(sample.token_ids) for sample in self.samples) - 1
        metrics = RequestMetrics(
            arrival_time=self.arrival_time,
            time_to_first_token=None if first is None else first - self._started,
            time_per_token=(last - first) / gaps if first is not None and gaps > 0 else None,
            latency=last - self._started if finished else None,
        )
        self._prompt_token_ids = self._prompt_token_ids or list(self.prompt.token_ids)
        scored = self.options.prompt_logprobs is not None
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt.text,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=list(self.prompt_logprobs) if scored else None,
            outputs=[sample.output(index) for index, sample in enumerate(self.samples)],
            finished=finished,
            num_cached_tokens=self.num_cached_tokens or 0,
            metrics=metrics,
        )


class Sample:
    """One of a job's `n` completions."""

    def __init__(self, job: Job, request: Request) -> None:
        self.job, self.request = job, request
        self.token_ids: list[int] = []
        self.logprobs: list[dict[int, Logprob]] = []
        self.finish_reason: FinishReason | None = None
        self.activations: Activations | None = None
        self._num_whole = 0  # tokens that `advance` saw through to its end
        self.roll_back()

    def roll_back(self) -> None:
        """Drop a token that an interrupt left half accepted; it will be drawn again."""
        del self.token_ids[self._num_whole :], self.logprobs[self._num_whole :]
        self.stop_reason: int | str | None = None
        self.matcher: Matcher | None = None  # made when first needed, since it is large
        self._total = sum(e[t].logprob for e, t in zip(self.logprobs, self.token_ids, strict=False))
        self.detokenizer, job = None, self.job
        if job.decoder is not None:
            is_valid = job.grammar.accepts if job.grammar else None
            self.detokenizer = Detokenizer(job.decoder, self.request.prompt, job.options, is_valid)
            for token in self.token_ids:
                self.detokenizer.push(token, may_stop=False)

    def advance(self, token: int, row: RowLogprobs | None, reason: FinishReason | None) -> None:
        """Accept a token. `reason` is the scheduler's; a stop string comes before it."""
        options, stop = self.job.options, None
        if options.logprobs is not None and row is not None:
            self.logprobs.append(self.job.logprob_entry(token, row, options.logprobs))
            self._total += self.logprobs[-1][token].logprob
        self.token_ids.append(token)
        if self.detokenizer is not None:
            may_stop = len(self.token_ids) > options.min_tokens
            if reason != "stop" or options.include_stop_str_in_output:
                stop = self.detokenizer.push(token, may_stop=may_stop)
            if reason and stop is None:
                stop = self.detokenizer.flush(may_stop=may_stop)
        if stop is not None:
            self.stop_reason, self.finish_reason = stop, "stop"
        elif reason:
            asked_for = token in (options.stop_token_ids or ())
            self.stop_reason, self.finish_reason = token if asked_for else None, reason
        else:
            self._num_whole += 1
            return
        self.matcher = None

    def end(self, reason: FinishReason) -> None:
        """Finish without a further token."""
        advice = NOT_FINITE
        if self.matcher is not None:
            cause = self.matcher.state.get_error() or "the other options ban all that it allows"
            advice = f"The grammar left no token ({cause:.300}): simplify them. Or else: {advice}"
        self.stop_reason, self.finish_reason = advice if reason == "error" else None, reason
        self.matcher = None

    def output(self, index: int) -> CompletionOutput:
        text, logprobs, total = "", None, None
        if self.detokenizer is not None:
            text = self.detokenizer.text if self.finish_reason else self.detokenizer.settled_text
        if self.job.options.logprobs is not None:
            logprobs, total = list(self.logprobs), self._total
        captured = self.activations.output(len(self.token_ids)) if self.activations else None
        reasons = self.finish_reason, self.stop_reason
        return CompletionOutput(
            index, text, list(self.token_ids), total, logprobs, *reasons, captured
        )


def grammar_masks(samples: Mapping[int, Sample], rows: int) -> Int[np.ndarray, "rows words"]:
    """The tokens that each of these rows may draw next."""
    matchers = []
    for row, sample in samples.items():
        assert sample.job.grammar is not None
        sample.matcher = sample.matcher or Matcher(sample.job.grammar, sample.token_ids)
        matchers.append((sample.matcher, row))
    masks = next_masks(matchers, rows)
    for matcher, row in matchers:
        request = samples[row].request
        options, may_end = request.sampling, request.stop_token_ids
        if len(matcher.tokens) < options.min_tokens:
            may_end = frozenset()
        elif options.ignore_eos:
            may_end = frozenset(options.stop_token_ids or ())
        matcher.settle_stops(masks[row], request.stop_token_ids, may_end)
    return masks
