"""From a committed step to its requests: tokens, text, logprobs and captured activations."""

import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from atom_jax.engine.metrics import FinishedRequests
from atom_jax.engine.request_state import RequestState
from atom_jax.engine.sequence_state import SequenceState
from atom_jax.outputs import DraftOutcomes, FinishReason
from atom_jax.runner import RowLogprobs, StepOutput
from atom_jax.scheduler import Events, Plan


class OutputProcessor:
    """An engine's unfinished sequences, and which requests have changed since it was last asked."""

    def __init__(self) -> None:
        self.sequences: dict[int, SequenceState] = {}  # by the scheduler's request id
        self.totals: Counter[str] = Counter()  # tokens: prompt, cached, generated; and preempted
        self.drafts: DraftOutcomes = Counter()
        self.finished = FinishedRequests()
        self._changed: dict[RequestState, None] = {}  # a set that keeps its order

    def take_changed(self) -> list[RequestState]:
        changed, self._changed = list(self._changed), {}
        return changed

    def note_scheduled(self, plan: Plan) -> None:
        """End the time in the queue of the sequences that a plan admits."""
        for admission in plan.admitted:
            if sequence := self.sequences.get(admission.request.id):
                sequence.parent.note_scheduled(time.perf_counter())

    def process(
        self, plan: Plan, output: StepOutput, events: Events
    ) -> list[tuple[int, FinishReason]]:
        """Pass on a step's results. Returns the sequences that ended unknown to the scheduler."""
        self._note_admissions(plan)
        if output.captured:
            self._keep_activations(plan, output, events)
        if plan.drafts:
            self._note_drafts(plan, output, events)
        for scored in output.prompt_logprobs:
            if sequence := self.sequences.get(scored.request_id):
                sequence.parent.score_prompt(scored.position, scored.logprobs)

        now, stopped = time.perf_counter(), []
        for row, request_id, tokens in zip(
            events.rows, events.request_ids, events.tokens, strict=True
        ):
            sequence, reason = self.sequences[request_id], events.finished.get(request_id)
            self._changed[sequence.parent] = None
            sequence.parent.note_token(now)
            self._append(sequence, tokens, output.logprobs[row] if output.logprobs else (), reason)
            if sequence.finish_reason:
                del self.sequences[request_id]
                self._count_if_finished(sequence.parent)
                if reason is None:
                    stopped.append((request_id, sequence.finish_reason))
        for request_id, reason in events.finished.items():
            if sequence := self.sequences.get(request_id):  # no token came with its end
                self.end(sequence, reason)
        return stopped

    def _append(
        self,
        sequence: SequenceState,
        tokens: list[int],
        logprobs: Sequence[RowLogprobs],
        reason: FinishReason | None,
    ) -> None:
        """The scheduler's `reason` belongs to the last token, unless it is an error after that."""
        for count, token in enumerate(tokens, 1):
            ends = count == len(tokens) and reason != "error"
            sequence.advance(
                token,
                logprobs[count - 1] if count <= len(logprobs) else None,
                reason if ends else None,
            )
            self.totals["generated"] += 1
            if sequence.finish_reason:
                return

    def end(self, sequence: SequenceState, reason: FinishReason) -> bool:
        """Finish a sequence without a further token. Returns whether the engine held it."""
        if not sequence.finish_reason:
            self._changed[sequence.parent] = None
            sequence.parent.note_update(time.perf_counter())
            sequence.end(reason)
            self._count_if_finished(sequence.parent)
        if held := self.sequences.get(sequence.request.id) is sequence:
            del self.sequences[sequence.request.id]
        return held

    def _count_if_finished(self, request: RequestState) -> None:
        if request.finished:
            self.finished.add(request)

    def roll_back(self) -> list[SequenceState]:
        """After an interrupt: the unfinished sequences in order, less any half-accepted token."""
        unfinished = (each for each in self.sequences.values() if not each.finish_reason)
        self.sequences = dict(sorted({each.request.id: each for each in unfinished}.items()))
        for sequence in self.sequences.values():
            sequence.roll_back()
        return list(self.sequences.values())

    def _note_admissions(self, plan: Plan) -> None:
        self.totals["preempted"] += len(plan.preempted)
        for admission in plan.admitted:
            sequence = self.sequences.get(admission.request.id)
            if sequence and sequence.parent.num_cached_tokens is None:
                sequence.parent.num_cached_tokens = admission.num_cached_tokens
                self.totals["prompt"] += len(admission.request.prompt)
                self.totals["cached"] += admission.num_cached_tokens

    def _note_drafts(self, plan: Plan, output: StepOutput, events: Events) -> None:
        drafts, accepted = (plan.counts - 1).tolist(), (output.counts - 1).tolist()
        for row, request_id in zip(events.rows, events.request_ids, strict=True):
            if drafts[row]:
                self.sequences[request_id].parent.drafts[drafts[row], accepted[row]] += 1
                self.drafts[drafts[row], accepted[row]] += 1

    def _keep_activations(self, plan: Plan, output: StepOutput, events: Events) -> None:
        offsets = plan.counts.cumsum() - plan.counts
        for row in np.flatnonzero(events.current).tolist():
            if activations := self.sequences[int(plan.request_ids[row])].activations:
                start = int(plan.starts[row])
                activations.write(
                    output.captured, int(offsets[row]), start, start + int(plan.counts[row])
                )
