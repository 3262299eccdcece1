"""What has come of a request so far: its sequences, its prompt's logprobs and its times."""

import itertools
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence

from atom_jax.engine.activations import CapturedRows
from atom_jax.engine.sequence_state import SequenceState
from atom_jax.outputs import (
    DraftOutcomes,
    Logprob,
    RequestMetrics,
    RequestOutput,
    SpeculationMetrics,
)
from atom_jax.requests import Request
from atom_jax.runner import RowLogprobs
from atom_jax.sampling.draw import Logprobs
from atom_jax.text.detokenizer import Decoder
from atom_jax.text.grammar import Grammar
from atom_jax.text.grammar.checking import Allowance
from atom_jax.text.prompts import Prompt
from atom_jax.text.token_rules import TokenRules

# Each token's text, for logprobs. Decoding it takes longer than all else that is done for it.
_TOKEN_NAMES = weakref.WeakKeyDictionary[Decoder, dict[int, str]]()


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
            for sequence in self.sequences:
                sequence.note_failure(error)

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
