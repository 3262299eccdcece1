"""What has come of a request so far: the tokens, text and logprobs of each of its sequences."""

import itertools
import logging
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence

from atom_jax.engine.activations import CapturedRows
from atom_jax.outputs import (
    CompletionOutput,
    DraftOutcomes,
    FinishReason,
    Logprob,
    RequestMetrics,
    RequestOutput,
    SpeculationMetrics,
)
from atom_jax.requests import Request
from atom_jax.runner import RowLogprobs
from atom_jax.sampling.draw import Logprobs
from atom_jax.text.detokenizer import Decoder, Detokenizer
from atom_jax.text.grammar import Grammar
from atom_jax.text.grammar.checking import Allowance, TextChecker
from atom_jax.text.grammar.matcher import Matcher, StopRules
from atom_jax.text.prompts import Prompt
from atom_jax.text.token_rules import Place, TokenRules

logger = logging.getLogger("atom_jax")

NOT_FINITE = (
    "The model's logits were not finite. In float16 that is overflow: use dtype='bfloat16' or "
    "'float32'. Otherwise look for NaN or infinity in the weights, or from your own functions."
)

# Each token's text, for logprobs. Decoding it takes longer than all else that is done for it.
_TOKEN_NAMES = weakref.WeakKeyDictionary[Decoder, dict[int, str]]()


def _failure_of(error: BaseException) -> str:
    """What to tell a request whose text handling raised `error`. An interrupt is raised again.

    Callers catch `BaseException` because that is what a panic in a Rust library raises.
    """
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise error
    return f"Handling this request's text failed with {type(error).__name__}: {error!s:.300}"


class RequestState:
    """A caller's request: one prompt, and a sequence for each of its `n` completions."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        requests: Sequence[Request],
        decoder: Decoder | None,
        grammar: Grammar | None = None,
        rules: TokenRules | None = None,
        has_prompt_embeds: bool = False,
    ) -> None:
        self.request_id, self.prompt = request_id, prompt
        self.has_prompt_embeds = has_prompt_embeds  # the prompt's ids then only hold their places
        self.options = requests[0].sampling
        self.decoder = decoder  # None if no text is wanted
        self.grammar, self.rules = grammar, rules
        self.check_allowance = Allowance()  # for checking stop strings against the grammar
        self._prompt_token_ids: list[int] | None = None  # one list for all its snapshots
        self._token_names = {} if decoder is None else _TOKEN_NAMES.setdefault(decoder, {})
        self.sequences = [SequenceState(self, request) for request in requests]
        for sequence in self.sequences if self.options.capture else ():
            sequence.activations = CapturedRows(sequence.request, self.sequences[0].activations)
        # A position's logits score the token after it.
        unscored = requests[0].scores_from + 1
        self.prompt_logprobs: list[dict[int, Logprob] | None] = [None] * unscored
        self.num_cached_tokens: int | None = None
        self.drafts: DraftOutcomes = Counter()
        self.arrival_time, self._started = time.time(), time.perf_counter()
        self._scheduled_at: float | None = None
        self._first_token_at: float | None = None
        self._last_token_at = self._last_update_at = self._started

    @property
    def finished(self) -> bool:
        # Asked after every token, and the first test nearly always settles it.
        return bool(self.sequences[-1].finish_reason) and all(
            s.finish_reason for s in self.sequences
        )

    def note_scheduled(self, now: float) -> None:
        self._scheduled_at = self._scheduled_at or now

    def note_update(self, now: float) -> None:
        self._last_update_at = now

    def note_token(self, now: float) -> None:
        self._last_token_at = self._last_update_at = now
        if self._first_token_at is None:
            self._first_token_at = now

    def logprob_entry(self, token: int, row: RowLogprobs, top: int) -> dict[int, Logprob]:
        """One position's logprobs: the token's own first, then those of the `top` likeliest."""
        found = {token: Logprob(row.chosen, row.rank, self._name_of(token))}
        for rank, other in enumerate(row.top_ids[:top], 1):
            found[other] = Logprob(row.top[rank - 1], rank, self._name_of(other))
        return found

    def _name_of(self, token: int) -> str | None:
        if self.decoder is not None and token not in self._token_names:
            self._token_names[token] = self.decoder.text_of([token])
        return self._token_names.get(token)

    def prompt_entries(self, position: int, found: Logprobs) -> list[dict[int, Logprob]]:
        """`logprob_entry` for many positions. Going by column takes half the time."""
        tokens = self.prompt.token_ids[position : position + len(found.chosen)]
        own = map(Logprob, found.chosen.tolist(), found.rank.tolist(), self._names_of(tokens))
        entries = [{token: logprob} for token, logprob in zip(tokens, own, strict=True)]
        for column in range(self.options.prompt_logprobs or 0):
            ids, values = found.top_ids[:, column].tolist(), found.top[:, column].tolist()
            others = map(Logprob, values, itertools.repeat(column + 1), self._names_of(ids))
            for entry, other, logprob in zip(entries, ids, others, strict=True):
                entry[other] = logprob
        return entries

    def _names_of(self, tokens: Sequence[int]) -> Iterator[str | None]:
        if self.decoder is not None:
            for token in set(tokens).difference(self._token_names):
                self._token_names[token] = self.decoder.text_of([token])
        return map(self._token_names.get, tokens)

    def score_prompt(self, position: int, found: Logprobs) -> None:
        """Keep prompt logprobs. A preempted prompt is scored again, so some may be replaced."""
        try:
            entries = self.prompt_entries(position, found)
            self.prompt_logprobs[position : position + len(entries)] = entries
        except BaseException as error:
            cause = _failure_of(error)
            for sequence in self.sequences:
                sequence.note_failure(cause)

    def metrics(self) -> RequestMetrics:
        scheduled, first, last = self._scheduled_at, self._first_token_at, self._last_token_at
        gaps = max(len(sequence.token_ids) for sequence in self.sequences) - 1
        return RequestMetrics(
            arrival_time=self.arrival_time,
            time_to_first_token=None if first is None else first - self._started,
            time_per_token=(last - first) / gaps if first is not None and gaps > 0 else None,
            latency=self._last_update_at - self._started if self.finished else None,
            speculation=SpeculationMetrics.of(self.drafts) if self.drafts else None,
            queued_time=None if scheduled is None else scheduled - self._started,
            prefill_time=None if first is None or scheduled is None else first - scheduled,
            decode_time=None if first is None else last - first,
        )

    def output(self) -> RequestOutput:
        """The request's result so far, which later steps do not change."""
        self._prompt_token_ids = self._prompt_token_ids or list(self.prompt.token_ids)
        scored = self.options.prompt_logprobs is not None
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt.text,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=list(self.prompt_logprobs) if scored else None,
            outputs=[sequence.output(index) for index, sequence in enumerate(self.sequences)],
            finished=self.finished,
            num_cached_tokens=self.num_cached_tokens or 0,
            metrics=self.metrics(),
            has_prompt_embeds=self.has_prompt_embeds,
        )


class SequenceState:
    """One completion of a request. A fault in handling its text ends it alone, with `error`."""

    def __init__(self, parent: RequestState, request: Request) -> None:
        self.parent = parent
        self.request = request  # what the scheduler knows of it
        self.token_ids: list[int] = []
        self.logprobs: list[dict[int, Logprob]] = []
        self._token_logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None
        self.activations: CapturedRows | None = None
        self._num_whole = 0  # tokens that `advance` saw through to its end
        self._matcher: Matcher | None = None
        self._failure: str | None = None
        self._text = ""  # as last reported
        self.roll_back()

    def roll_back(self) -> None:
        """Drop a token that an interrupt left half accepted; it will be drawn again."""
        self.drop_matcher()
        self._place: Place | None = None
        del self.token_ids[self._num_whole :], self.logprobs[self._num_whole :]
        self.stop_reason: int | str | None = None
        del self._token_logprobs[self._num_whole :]
        self._total = sum(self._token_logprobs)
        self.detokenizer: Detokenizer | None = None
        try:
            self._restart_detokenizer()
        except BaseException as error:
            self.note_failure(error)

    def _restart_detokenizer(self) -> None:
        parent = self.parent
        if parent.decoder is not None:
            is_valid = (
                TextChecker(parent.grammar, parent.check_allowance).accepts
                if parent.grammar
                else None
            )
            self.detokenizer = Detokenizer(
                parent.decoder, self.request.prompt, parent.options, is_valid
            )
            for token in self.token_ids:
                self.detokenizer.push(token, may_stop=False)

    def matcher(self) -> Matcher:
        """The sequence's place in its grammar. It is large, so it is made when first needed."""
        if self._matcher is None:
            assert self.parent.grammar is not None
            options, stop_tokens = self.parent.options, self.request.stop_token_ids
            wanted = frozenset(options.stop_token_ids or ()) if options.ignore_eos else stop_tokens
            stops = StopRules(stop_tokens, wanted, options.min_tokens)
            self._matcher = Matcher(self.parent.grammar, self.token_ids, stops)
        return self._matcher

    def place(self) -> Place:
        """The sequence's place in its request's `rules`."""
        rules = self.parent.rules
        assert rules is not None
        place = self._place or rules.start
        self._place = rules.after(place, self.token_ids[place.generated :])
        return self._place

    def drop_matcher(self) -> None:
        if self._matcher is not None:
            self._matcher.dropped = True
            self._matcher = None

    def note_failure(self, cause: str | BaseException) -> None:
        """The sequence will end with `error` and this cause, at its next token at the latest."""
        message = cause if isinstance(cause, str) else _failure_of(cause)
        self._failure = self._failure or message

    def advance(self, token: int, row: RowLogprobs | None, reason: FinishReason | None) -> None:
        """Accept a token. `reason` is the scheduler's; a stop string comes before it."""
        stop = None
        try:
            if self._failure is None:
                stop = self._append(token, row, reason)
        except BaseException as error:
            self.note_failure(error)
        if self._failure is not None:
            self.end("error")
        elif stop is not None:
            self._finish("stop", stop)
        elif reason:
            asked_for = token in (self.parent.options.stop_token_ids or ())
            self._finish(reason, token if asked_for else None)
        else:
            self._num_whole += 1

    def _append(
        self, token: int, row: RowLogprobs | None, reason: FinishReason | None
    ) -> str | None:
        """Returns the stop string that the token completes, if any."""
        options, stop = self.parent.options, None
        if options.logprobs is not None and row is not None:
            self.logprobs.append(self.parent.logprob_entry(token, row, options.logprobs))
            self._token_logprobs.append(self.logprobs[-1][token].logprob)
            self._total += self._token_logprobs[-1]
        self.token_ids.append(token)
        if self.detokenizer is not None:
            may_stop = len(self.token_ids) > options.min_tokens
            if reason != "stop" or options.include_stop_str_in_output:
                stop = self.detokenizer.push(token, may_stop=may_stop)
            if reason and stop is None:
                stop = self.detokenizer.flush(may_stop=may_stop, cut_short=reason != "stop")
        return stop

    def end(self, reason: FinishReason) -> None:
        """Finish without a further token."""
        if reason == "abort" or (reason != "error" and self._failure is None):
            self._finish(reason, None)
        else:
            cause = self._failure or self._why_no_token()
            logger.warning("Request %s failed. %s", self.parent.request_id, cause)
            self._finish("error", cause)

    def _why_no_token(self) -> str:
        if self._matcher is None and self.parent.rules is None:
            return NOT_FINITE
        if self._matcher is None:
            return (
                "bad_words or thinking_token_budget left no token that the other options allow: "
                f"loosen them. Or else: {NOT_FINITE}"
            )
        cause = self._matcher.error or "the other options ban all that it allows"
        return f"The grammar left no token ({cause:.300}): simplify them. Or else: {NOT_FINITE}"

    def _finish(self, reason: FinishReason, stop_reason: int | str | None) -> None:
        self.stop_reason, self.finish_reason = stop_reason, reason
        self.drop_matcher()

    def output(self, index: int) -> CompletionOutput:
        try:
            if (detokenizer := self.detokenizer) is not None:
                self._text = detokenizer.text if self.finish_reason else detokenizer.settled_text
        except BaseException as error:
            self.note_failure(error)
        has_logprobs = self.parent.options.logprobs is not None
        return CompletionOutput(
            index=index,
            text=self._text,
            token_ids=list(self.token_ids),
            cumulative_logprob=self._total if has_logprobs else None,
            logprobs=list(self.logprobs) if has_logprobs else None,
            token_logprobs=list(self._token_logprobs) if has_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            activations=self.activations.output(len(self.token_ids)) if self.activations else None,
        )
