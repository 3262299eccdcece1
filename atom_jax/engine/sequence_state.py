"""One sequence of a request: its tokens, text and logprobs, and its place in its grammar."""

import logging
from typing import TYPE_CHECKING

from atom_jax.engine.activations import CapturedRows
from atom_jax.outputs import (
    CompletionOutput,
    FinishReason,
    Logprob,
)
from atom_jax.requests import Request
from atom_jax.runner import RowLogprobs
from atom_jax.text.detokenizer import Detokenizer
from atom_jax.text.grammar.checking import TextChecker
from atom_jax.text.grammar.matcher import Matcher, StopRules
from atom_jax.text.token_rules import RuleState

if TYPE_CHECKING:
    from atom_jax.engine.request_state import RequestState

logger = logging.getLogger("atom_jax")

NOT_FINITE = (
    "The model's logits were not finite. In float16 that is overflow: use dtype='bfloat16' or "
    "'float32'. Otherwise look for NaN or infinity in the weights, or from your own functions."
)


def _failure_of(error: BaseException) -> str:
    """What to tell a request whose text handling raised `error`. An interrupt is raised again.

    Callers catch `BaseException` because that is what a panic in a Rust library raises.
    """
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise error
    return f"Handling this request's text failed with {type(error).__name__}: {error!s:.300}"


class SequenceState:
    """One of a request's `n` sequences. A fault in handling its text ends it alone."""

    def __init__(self, parent: "RequestState", request: Request) -> None:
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
        self._rule_state: RuleState | None = None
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

    def rule_state(self) -> RuleState:
        """The sequence's place in its request's `rules`."""
        rules = self.parent.rules
        assert rules is not None
        state = self._rule_state or rules.start
        self._rule_state = rules.after(state, self.token_ids[state.generated :])
        return self._rule_state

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
