"""Grammar masks for each step, computed so that a slow grammar delays only its own sequences.

Ordinary grammars are computed together, while the device runs the forward pass. If that batch is
late, each of its grammars is given a thread of its own, which shows the slow ones. A sequence whose
mask is late is *parked*: the engine takes it out of the scheduler, and queues it again with its
tokens once the mask is there.

`bad_words` and `thinking_token_budget` then narrow these masks. They are quick, and park nothing.
"""

import collections
import concurrent.futures
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from atom_jax.engine.sequence_state import SequenceState
from atom_jax.sampling.draw import mask_words
from atom_jax.text.grammar import Grammar
from atom_jax.text.grammar.matcher import (
    Mask,
    Masks,
    Matcher,
    blank_masks,
    catch_up,
    fill_draft_masks,
    fill_masks,
)

if TYPE_CHECKING:
    from llguidance import LLExecutor

PATIENCE_SECONDS, PATIENCE_SECONDS_A_ROW = 0.1, 0.001  # how long a step waits for its masks
MAX_PARKED_SECONDS = 10.0
_SLOW_MASK_SECONDS = 0.025  # of CPU time; an ordinary mask takes under a millisecond
_PROBATION_MASKS = 32  # quick ones in a row, after which a slow grammar rejoins the batch
_SLOW_NICENESS = 5
_IDLE_SECONDS = 0.01
_ALL_ALLOWED = -1  # a word of a mask with every bit set


def _llguidance_threads(count: int | None = None) -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor(count)


def _with_grammars(by_row: Mapping[int, SequenceState]) -> dict[int, SequenceState]:
    return {row: sequence for row, sequence in by_row.items() if sequence.parent.grammar}


class _Lane:
    """The thread of one grammar that is slow, or was in a batch that was."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "atom_jax-slow-masks")
        self._threads = _llguidance_threads(1)
        self._quick_masks_owed = 0
        self._yields = False  # the CPU to other threads
        self.is_slow = False  # steps do not wait for it

    @property
    def is_cleared(self) -> bool:
        return self._quick_masks_owed <= 0

    def start(self, matchers: Sequence[Matcher]) -> list[Future[Mask]]:
        self._thread.submit(catch_up, matchers, self._threads)  # a replay is quicker together
        return [self._thread.submit(self._compute, matcher) for matcher in matchers]

    def _compute(self, matcher: Matcher) -> Mask:
        masks, began = blank_masks(matcher.grammar, 1), time.thread_time()
        if not matcher.dropped:
            fill_masks({0: matcher}, masks, self._threads)
            self._judge(time.thread_time() - began)
        return masks[0]

    def _judge(self, seconds: float) -> None:
        self.is_slow = seconds > _SLOW_MASK_SECONDS
        self._quick_masks_owed = _PROBATION_MASKS if self.is_slow else self._quick_masks_owed - 1
        if self.is_slow and not self._yields and sys.platform == "linux":
            os.nice(_SLOW_NICENESS)  # of this thread alone, on Linux
            self._yields = True


class _Pending(NamedTuple):
    """A mask that a lane has been asked for."""

    mask: Future[Mask]
    since: float


class GrammarMasks:
    """One engine's masks, and its parked sequences."""

    def __init__(self, vocab_size: int) -> None:
        self._words = mask_words(vocab_size)
        self._batch_thread: tuple[ThreadPoolExecutor, LLExecutor] | None = None
        self._lanes: dict[Grammar, _Lane] = {}
        self._pending: dict[SequenceState, _Pending] = {}
        self.parked: dict[SequenceState, None] = {}

    def compute(
        self, sequences: Mapping[int, SequenceState], rows: int
    ) -> tuple[Masks, list[SequenceState]]:
        """The masks of these rows, and the sequences to park, whose rows mean nothing."""
        if with_grammar := _with_grammars(sequences):
            masks, late = self._grammars_masks(with_grammar, rows)
        else:
            masks, late = np.empty((rows, self._words), np.int32), []
        for row, sequence in sequences.items():
            if rules := sequence.parent.rules:
                if row not in with_grammar:
                    masks[row] = _ALL_ALLOWED
                rules.restrict(masks[row], sequence.rule_state())
        return masks, late

    def _grammars_masks(
        self, sequences: Mapping[int, SequenceState], rows: int
    ) -> tuple[Masks, list[SequenceState]]:
        patience = PATIENCE_SECONDS + PATIENCE_SECONDS_A_ROW * len(sequences)
        together, apart = dict[int, SequenceState](), dict[int, SequenceState]()
        for row, sequence in sequences.items():
            is_apart = sequence in self._pending or sequence.parent.grammar in self._lanes
            (apart if is_apart else together)[row] = sequence

        self._start_apart(list(apart.values()))
        masks = self._compute_together(together, rows, patience) if together else None
        if masks is None:
            for sequence in together.values():
                sequence.drop_matcher()  # the late batch still holds it
            self._start_apart(list(together.values()))
            apart |= together
            masks = blank_masks(next(iter(sequences.values())).matcher().grammar, rows)

        self._wait_for_quick_lanes(list(apart.values()), patience)
        late = []
        for row, sequence in apart.items():
            if self._pending[sequence].mask.done():
                masks[row] = self._collect(sequence)
            else:
                late.append(sequence)
        self.parked |= dict.fromkeys(late)
        return masks, late

    def _compute_together(
        self, sequences: Mapping[int, SequenceState], rows: int, patience: float
    ) -> Masks | None:
        """Compute the rows' masks in one batch, or return `None` if it is late or fails."""
        matchers = {row: sequence.matcher() for row, sequence in sequences.items()}
        masks = blank_masks(next(iter(matchers.values())).grammar, rows)
        in_time = self._run_batch(functools.partial(fill_masks, matchers, masks), patience)
        return masks if in_time else None

    def _run_batch(self, work: Callable[["LLExecutor"], None], patience: float) -> bool:
        """Whether the work ended well and in time. It cannot be interrupted, only left behind."""
        if self._batch_thread is None:
            self._batch_thread = ThreadPoolExecutor(1, "atom_jax-masks"), _llguidance_threads()
        thread, llguidance_threads = self._batch_thread
        batch = thread.submit(work, llguidance_threads)
        if concurrent.futures.wait([batch], patience).done and batch.exception() is None:
            return True
        self._batch_thread = None
        return False

    def with_drafts(
        self,
        masks: Masks,
        sequences: Mapping[int, SequenceState],
        drafts: list[list[int]],
        num_tokens: int,
    ) -> Masks:
        """From each row's mask, one for each token of a step with drafts.

        The mask after a draft is empty if the grammar forbids that draft, or is too slow to ask.
        """
        firsts = list(itertools.accumulate((len(each) + 1 for each in drafts), initial=0))
        by_token = np.zeros((num_tokens, masks.shape[1]), masks.dtype)
        by_token[[firsts[row] for row in sequences]] = masks[list(sequences)]
        if with_grammar := _with_grammars(sequences):
            by_token = self._grammars_draft_masks(by_token, with_grammar, drafts, firsts)
        for row, sequence in sequences.items():
            if rules := sequence.parent.rules:
                state = sequence.rule_state()
                for at, draft in enumerate(drafts[row], firsts[row] + 1):
                    if row not in with_grammar:
                        by_token[at] = _ALL_ALLOWED
                    state = rules.after(state, [draft])
                    rules.restrict(by_token[at], state)
        return by_token

    def _grammars_draft_masks(
        self,
        by_token: Masks,
        sequences: Mapping[int, SequenceState],
        drafts: list[list[int]],
        firsts: list[int],
    ) -> Masks:
        quick = {
            firsts[row]: (sequence.matcher(), drafts[row])
            for row, sequence in sequences.items()
            if sequence.parent.grammar not in self._lanes
        }
        ahead = by_token.copy()  # a late batch would go on writing to it
        patience = PATIENCE_SECONDS + PATIENCE_SECONDS_A_ROW * len(by_token)
        if self._run_batch(functools.partial(fill_draft_masks, quick, ahead), patience):
            return ahead
        for row, sequence in sequences.items():
            if firsts[row] in quick:
                sequence.drop_matcher()  # the late batch may still be copying it
        return by_token

    def _start_apart(self, sequences: Sequence[SequenceState]) -> None:
        by_grammar = collections.defaultdict[Grammar, list[SequenceState]](list)
        for sequence in sequences:
            if sequence not in self._pending:
                by_grammar[sequence.matcher().grammar].append(sequence)
        for grammar, group in by_grammar.items():
            if grammar not in self._lanes:
                self._lanes[grammar] = _Lane()
            masks = self._lanes[grammar].start([sequence.matcher() for sequence in group])
            for sequence, mask in zip(group, masks, strict=True):
                self._pending[sequence] = _Pending(mask, time.monotonic())

    def _wait_for_quick_lanes(self, sequences: Sequence[SequenceState], patience: float) -> None:
        slow = {grammar for grammar, lane in self._lanes.items() if lane.is_slow}
        awaited = [self._pending[s].mask for s in sequences if s.parent.grammar not in slow]
        if awaited:
            concurrent.futures.wait(awaited, patience)

    def _collect(self, sequence: SequenceState) -> Mask | int:
        mask = self._pending.pop(sequence).mask
        if (error := mask.exception()) is not None:
            sequence.note_failure(error)
            return 0  # nothing can be drawn, which ends the sequence
        return mask.result()

    def unpark(self, *, engine_is_idle: bool) -> tuple[list[SequenceState], list[SequenceState]]:
        """After a step: the parked sequences whose masks have come, and those that are out of time.

        If the engine has nothing else to run, this waits a moment, so that its loop does not spin.
        """
        if not self._lanes and not self._pending:
            return [], []
        self._pending = {s: pending for s, pending in self._pending.items() if not s.finish_reason}
        waiting = {
            sequence: self._pending[sequence]
            for sequence in self.parked
            if not sequence.finish_reason
        }
        if engine_is_idle:
            masks = [pending.mask for pending in waiting.values()]
            concurrent.futures.wait(masks, _IDLE_SECONDS, concurrent.futures.FIRST_COMPLETED)

        ready, overdue, now = [], [], time.monotonic()
        self.parked = {}
        for sequence, pending in waiting.items():
            if pending.mask.done():
                ready.append(sequence)
            elif now - pending.since > MAX_PARKED_SECONDS:
                overdue.append(sequence)
                sequence.note_failure(
                    f"The grammar took over {MAX_PARKED_SECONDS:g} s to choose one token. "
                    "Make it less ambiguous."
                )
            else:
                self.parked[sequence] = None
        return ready, overdue

    def close_lanes(self, running: Mapping[int, SequenceState]) -> None:
        """Let the grammars that have proved quick rejoin the batch, and forget the unused ones."""
        if self._lanes:
            used = {sequence.parent.grammar for sequence in running.values()}
            awaited = {sequence.parent.grammar for sequence in self._pending}
            self._lanes = {
                grammar: lane
                for grammar, lane in self._lanes.items()
                if grammar in used and (grammar in awaited or not lane.is_cleared)
            }
