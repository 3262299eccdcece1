"""A sequence's place in its grammar, and the tokens that may come next."""

import copy
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int

from atom_jax.text.grammar.compiler import Grammar
from atom_jax.text.grammar.escapes import OpenEscape

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

Mask = Int[np.ndarray, " words"]  # a bit for each token
Masks = Int[np.ndarray, "rows words"]


class StopRules(NamedTuple):
    """The tokens that end a sequence. A grammar allows them only after valid text."""

    tokens: Collection[int]
    wanted: Collection[int]  # the others end it only when the grammar allows nothing more
    min_tokens: int


class Matcher:
    """Follows `tokens`, which the sequence appends to. One thread at a time may work on it."""

    def __init__(self, grammar: Grammar, tokens: list[int], stops: StopRules) -> None:
        self.grammar, self.tokens, self._stops = grammar, tokens, stops
        self.state = grammar.start.deep_copy()
        self.num_consumed = 0
        self.open_escape: OpenEscape | None = None
        self.dropped = False  # its masks are no longer wanted

    @property
    def error(self) -> str:
        """Why it allows nothing, if it has passed one of llguidance's limits."""
        return self.state.get_error()

    def fork(self) -> "Matcher":
        """A matcher at the same place, to be given tokens that the sequence may never have."""
        other = copy.copy(self)
        other.state, other.tokens = self.state.deep_copy(), list(self.tokens)
        return other

    def may_go_on_with(self, token: int, mask: Mask) -> bool:
        """Whether `mask`, the one for this place, allows a token that does not end the sequence."""
        is_allowed = 0 <= token < 32 * len(mask) and mask[token // 32] >> token % 32 & 1
        return bool(is_allowed) and token not in self._stops.tokens

    def take_next(self) -> int | None:
        """Count the next token as consumed. Returns it, unless `state` has had it respelled."""
        token, escapes = self.tokens[self.num_consumed], self.grammar.escapes
        self.num_consumed += 1
        if escapes and (self.open_escape or token in escapes.with_backslash):
            state, self.open_escape = escapes.follow(self.state, self.open_escape, token)
            if state is not None:
                self.state = state
                return None
        return token

    def settle(self, mask: Mask) -> None:
        """Turn llguidance's mask into the one to sample with."""
        if self.state.is_error():  # it would allow the end, after text that is not valid
            self.grammar.spoiled = True
            mask[:] = 0
        elif not self.state.is_stopped():
            if self.grammar.escapes and self.open_escape:
                self.grammar.escapes.allow_rest(mask, self.open_escape)
            self._settle_stops(mask)

    def _settle_stops(self, mask: Mask) -> None:
        octets, eos = mask.data.cast("B"), self.grammar.vocabulary.eos_token
        # Read from the mask, since `is_accepting` may wait for the shared lexer with the GIL held.
        is_valid = octets[eos >> 3] >> eos % 8 & 1
        may_end = is_valid and self.num_consumed >= self._stops.min_tokens
        for token in self._stops.tokens:
            bit = 1 << token % 8
            if may_end and token in self._stops.wanted:
                octets[token >> 3] |= bit
            else:
                octets[token >> 3] &= ~bit


def blank_masks(grammar: Grammar, rows: int) -> Masks:
    """Room for masks. What it holds at first means nothing."""
    return np.empty((rows, -(-grammar.vocabulary.vocab_size // 32)), np.int32)


def _consume(steps: list[tuple["LLMatcher", int]], grammar: Grammar, threads: "LLExecutor") -> None:
    if len(steps) == 1:  # llguidance releases the GIL only for two or more
        steps.append((grammar.start.deep_copy(), grammar.vocabulary.eos_token))
    threads.consume_token_par(steps)


def catch_up(matchers: Sequence[Matcher], threads: "LLExecutor") -> None:
    """Have each matcher consume the tokens that it has not seen."""
    while behind := [m for m in matchers if m.num_consumed < len(m.tokens) and not m.dropped]:
        steps = [(m.state, token) for m in behind if (token := m.take_next()) is not None]
        if steps:
            _consume(steps, behind[0].grammar, threads)


def fill_masks(by_row: dict[int, Matcher], masks: Masks, threads: "LLExecutor") -> None:
    """Write into each matcher's row which tokens may come next, in parallel and without the GIL."""
    from llguidance.numpy import fill_next_token_bitmask_par

    catch_up(list(by_row.values()), threads)
    fill_next_token_bitmask_par(threads, [(m.state, row) for row, m in by_row.items()], masks)
    in_json = {row: m.grammar.escapes for row, m in by_row.items() if not m.open_escape}
    for escapes in filter(None, set(in_json.values())):
        escapes.allow_whole(masks, [row for row, its in in_json.items() if its is escapes])
    for row, matcher in by_row.items():
        matcher.settle(masks[row])


def fill_draft_masks(
    by_row: dict[int, tuple[Matcher, list[int]]], masks: Masks, threads: "LLExecutor"
) -> None:
    """Write the masks after each matcher's drafts into the rows after its own, while they fit."""
    is_first = True
    while by_row:
        advanced = {}
        for row, (matcher, drafts) in by_row.items():
            if drafts and matcher.may_go_on_with(drafts[0], masks[row]):
                fork = matcher.fork() if is_first else matcher
                fork.tokens.append(drafts[0])
                advanced[row + 1] = fork, drafts[1:]
        if advanced:
            fill_masks({row: fork for row, (fork, _) in advanced.items()}, masks, threads)
        by_row, is_first = advanced, False
