"""Speculative decoding's policy: how many drafts each row gets, if any.

A step takes the shape that is expected to give the most tokens a second. That follows from how
often drafts have lately been accepted, and from times that were predicted, not measured, so that
a run can be repeated. While no drafts pay, a few rows still get some now and then: a *probe*.
"""

import bisect
import itertools
import operator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

_MEMORY = 0.95  # the weight that earlier steps keep, at each step with drafts
_PROBE_ROWS = 8
_PROBE_SHARE = 0.015  # of the time, while no drafts pay
_ENOUGH_TRIES = 12  # before a batch larger than a probe's gets drafts

ByRow = Int[np.ndarray, " decodes"]


class DraftShape(NamedTuple):
    """A bucket for steps with drafts, and its predicted time without the reading of contexts."""

    tokens: int
    rows: int
    drafts: int  # the most for a row
    seconds: float


class DraftingConfig(NamedTuple):
    """What steps with and without drafts cost."""

    max_drafts: int
    shapes: tuple[DraftShape, ...]
    plain_tokens: tuple[int, ...]  # the buckets of steps without drafts
    plain_seconds: tuple[float, ...]  # and the time of each
    context_seconds: float  # for the target to read one token's keys and values
    context_seconds_a_draft: float  # the same for the drafter
    may_shorten: bool = True
    may_drop: bool = True


class Acceptance(NamedTuple):
    """How drafts have fared lately, by their index in a row. A new engine expects them to pay."""

    tried: tuple[float, ...] = (2.0,)  # drafts whose predecessors were all accepted
    accepted: tuple[float, ...] = (1.5,)
    probe_seconds: float = 0.0  # saved up since the last step with drafts

    def chances(self, drafts: int) -> list[float]:
        """For each draft, the chance that it and all before it are accepted."""
        rates = [self.accepted[0] / self.tried[0]]
        later = itertools.chain(
            zip(self.tried, self.accepted, strict=True), itertools.repeat((0, 0))
        )
        for tried, accepted in itertools.islice(later, 1, drafts):
            # One that is seldom reached is taken to be like the one before, so it is tried again.
            rates.append((accepted + rates[-1]) / (tried + 1))
        return list(itertools.accumulate(rates, operator.mul))

    def after(self, drafts: ByRow, accepted: ByRow, max_drafts: int) -> "Acceptance":
        """With the outcome of a step: how many drafts each row had, and how many it kept."""
        if not drafts.any():
            return self
        index = np.arange(max_drafts)[:, None]
        tried = ((index < drafts) & (index <= accepted)).sum(1)

        def blend(earlier: tuple[float, ...], latest: np.ndarray) -> tuple[float, ...]:
            pairs = itertools.zip_longest(earlier, latest.tolist(), fillvalue=0)
            return tuple(_MEMORY * old + new for old, new in pairs)

        kept = (index < accepted).sum(1)
        return self._replace(tried=blend(self.tried, tried), accepted=blend(self.accepted, kept))


class Choice(NamedTuple):
    """The drafts that the next step should have, if it has no prefill."""

    shape: DraftShape
    is_probe: bool = False


def choose(config: DraftingConfig, acceptance: Acceptance, contexts: ByRow) -> Choice | None:
    """The best use of drafts for decodes with contexts of these lengths; `None` for no drafts."""
    rows, context = len(contexts), int(contexts.sum())
    fitting = [shape for shape in config.shapes if rows <= shape.rows and rows < shape.tokens]
    if not rows or not fitting:
        return None
    chances = acceptance.chances(config.max_drafts)

    def seconds(shape: DraftShape) -> float:
        reading = config.context_seconds + shape.drafts * config.context_seconds_a_draft
        return shape.seconds + context * reading

    def rate(shape: DraftShape) -> float:
        tokens, spare = float(rows), shape.tokens - rows
        for chance in chances[: shape.drafts]:
            tokens += chance * min(rows, spare)
            spare = max(spare - rows, 0)
        return tokens / seconds(shape)

    whole = [shape for shape in fitting if shape.tokens >= rows * (config.max_drafts + 1)]
    best = max(fitting if config.may_shorten else whole or fitting[-1:], key=rate)
    plain = _plain_seconds(config, contexts)
    pays = rate(best) > rows / plain
    is_known = rows <= _PROBE_ROWS or acceptance.tried[0] >= _ENOUGH_TRIES
    if not config.may_drop or (pays and is_known):
        return Choice(best)

    cheapest = min(fitting, key=seconds)
    cost = 0.0 if pays else max(seconds(cheapest) - plain, 0)
    return Choice(cheapest, is_probe=True) if cost <= acceptance.probe_seconds else None


def _plain_seconds(config: DraftingConfig, contexts: ByRow) -> float:
    """The predicted time of a step without drafts."""
    bucket = bisect.bisect_left(config.plain_tokens, len(contexts))
    return config.plain_seconds[bucket] + config.context_seconds * int(contexts.sum())


def save_for_probe(
    config: DraftingConfig, acceptance: Acceptance, contexts: ByRow, steps: int
) -> Acceptance:
    """After a launch whose decodes had no drafts."""
    saved = _PROBE_SHARE * steps * _plain_seconds(config, contexts)
    return acceptance._replace(probe_seconds=acceptance.probe_seconds + saved)


def share_out(choice: Choice, room: ByRow) -> ByRow:
    """Each row's drafts: as even as the shape's spare tokens and each row's `room` allow."""
    wanted = np.minimum(room, choice.shape.drafts)
    if choice.is_probe:
        wanted[np.cumsum(wanted > 0) > _PROBE_ROWS] = 0
    # Deal them in rounds, one to each row that still wants one.
    takes = np.arange(choice.shape.drafts)[:, None] < wanted
    is_dealt = takes.cumsum().reshape(takes.shape) <= choice.shape.tokens - len(room)
    return (takes & is_dealt).sum(0)
