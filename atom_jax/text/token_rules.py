"""`bad_words` and `thinking_token_budget`: what a sequence's last tokens allow to come next.

The rules become masks, as a grammar does, so they need nothing of their own on the device.
"""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from atom_jax.config import Tokenizer
from atom_jax.requests import SamplingParams
from atom_jax.text.chat_sampling import ChatSamplingParams
from atom_jax.text.grammar.matcher import Mask
from atom_jax.text.markup import HARMONY_REASONING, MESSAGE, THINK, reasoning_format_of
from atom_jax.text.prompts import check_text, encode, encode_after

Ids = tuple[int, ...]


def _ends_with(tokens: Sequence[int], ending: Ids, end: int | None = None) -> bool:
    end = len(tokens) if end is None else end
    return end >= len(ending) and tuple(tokens[end - len(ending) : end]) == ending


def _ban(mask: Mask, tokens: Iterable[int]) -> None:
    octets = mask.data.cast("B")
    for token in tokens:
        octets[token >> 3] &= ~(1 << token % 8)


class BadWords:
    """Token sequences that an output may not hold. As in vLLM, only the last token is banned."""

    def __init__(self, words: Iterable[str], tokenizer: Tokenizer, vocab_size: int) -> None:
        self._banned_after = collections.defaultdict[Ids, set[int]](set)
        for word in words:
            check_text(word, "One of bad_words")
            # A word has other tokens after a space than at the start of a line.
            bare = word.lstrip() or word
            for text in (bare, " " + bare):
                ids = encode(tokenizer, text, add_special_tokens=False)
                if ids and ids[-1] < vocab_size:
                    self._banned_after[ids[:-1]].add(ids[-1])
        self._always = np.full(-(-vocab_size // 32), -1, np.int32)
        _ban(self._always, self._banned_after.pop((), ()))
        self._lengths = sorted(set(map(len, self._banned_after)))
        self.reach = max(self._lengths, default=0)  # how many tokens `restrict` looks back

    def restrict(self, mask: Mask, output: Ids) -> None:
        """Clear the tokens that would complete a word after these last ones of an output."""
        mask[: len(self._always)] &= self._always
        for length in self._lengths:
            _ban(mask, self._banned_after.get(output[-length:], ()))


class ThinkingBudget(NamedTuple):
    """How many tokens of reasoning are allowed, and the tags that open and close it."""

    tokens: int
    opener: Ids
    closer: Ids  # the model's own
    forced: Ids  # what ends reasoning that has used its budget

    @property
    def reach(self) -> int:
        return max(len(self.opener), len(self.closer), len(self.forced))

    def closes(self, tokens: Sequence[int], end: int | None = None) -> bool:
        return _ends_with(tokens, self.closer, end) or _ends_with(tokens, self.forced, end)

    def spent_in(self, prompt: Ids, ends_of_turns: Collection[int]) -> int | None:
        """The length of the reasoning that a prompt leaves open in its last turn, if any."""
        lasts = {self.opener[-1], self.closer[-1], self.forced[-1], *ends_of_turns}
        for end in range(len(prompt), 0, -1):
            if prompt[end - 1] in lasts:
                if prompt[end - 1] in ends_of_turns or self.closes(prompt, end):
                    return None
                if _ends_with(prompt, self.opener, end):
                    return len(prompt) - end
        return None

    def next_forced(self, recent: Ids) -> int:
        """The next token of the ending, which the sequence may have begun."""
        begun = (n for n in range(len(self.forced)) if _ends_with(recent, self.forced[:n]))
        return self.forced[max(begun)]


def thinking_budget(
    options: SamplingParams, tokenizer: Tokenizer, vocab_size: int, stated: Mapping[str, str]
) -> ThinkingBudget | None:
    """A request's budget, if it has one. `stated` is the engine's `reasoning_config`."""
    if options.thinking_token_budget is None:
        return None
    own_opener, own_closer = _models_tags(options, tokenizer)
    opener = stated.get("reasoning_start_str") or own_opener
    forced = stated.get("reasoning_end_str") or own_closer
    closer = own_closer if own_closer and own_closer in forced else forced
    tags = [encode_after(tokenizer, text) for text in (opener, closer, forced)]
    if not all(ids and max(ids) < vocab_size for ids in tags):
        raise ValueError(
            "thinking_token_budget needs the tags around reasoning, and this model shows none that "
            "it can write. Start the engine with "
            "reasoning_config={'reasoning_start_str': ..., 'reasoning_end_str': ...}."
        )
    return ThinkingBudget(options.thinking_token_budget, *tags)


def _models_tags(options: SamplingParams, tokenizer: Tokenizer) -> tuple[str, str]:
    """The texts that open and close reasoning, which are empty if the model has none."""
    form = reasoning_format_of(str(tokenizer.chat_template))
    if isinstance(options, ChatSamplingParams) and options.markup.may_reason:
        form = options.markup.reasoning_format
    elif form is None and THINK.closer in tokenizer.get_added_vocab():
        form = THINK
    if form is None:
        return "", ""
    return form.heading + (MESSAGE if form == HARMONY_REASONING else ""), form.closer


class RuleState(NamedTuple):
    """All that the rules need to know of a sequence."""

    recent: Ids  # its last few tokens, which at first are the prompt's
    generated: int
    spent: int | None  # tokens of reasoning so far, or `None` outside it


class TokenRules:
    """One request's rules. Its sequences each keep a `RuleState`, which begins as `start`."""

    def __init__(
        self,
        bad_words: BadWords | None,
        budget: ThinkingBudget | None,
        prompt: Ids,
        ends_of_turns: Collection[int],
    ) -> None:
        self._bad_words, self._budget = bad_words, budget
        self._reach = max([1, *(rule.reach for rule in (bad_words, budget) if rule)])
        spent = budget.spent_in(prompt, ends_of_turns) if budget else None
        self.start = RuleState(prompt[-self._reach :], 0, spent)

    def after(self, state: RuleState, tokens: Iterable[int]) -> RuleState:
        """A sequence's state once it has generated these tokens too."""
        recent, generated, spent = state
        for token in tokens:
            recent, generated = (*recent, token)[-self._reach :], generated + 1
            if self._budget is None:
                continue
            if spent is not None:
                spent = None if self._budget.closes(recent) else spent + 1
            elif _ends_with(recent, self._budget.opener):
                spent = 0
        return RuleState(recent, generated, spent)

    def restrict(self, mask: Mask, state: RuleState) -> None:
        """Narrow a mask, which may be a grammar's. Reasoning ends as soon as that allows it to."""
        if self._budget and state.spent is not None and state.spent >= self._budget.tokens:
            token = self._budget.next_forced(state.recent)
            octets, bit = mask.data.cast("B"), 1 << token % 8
            if octets[token >> 3] & bit:
                mask[:] = 0
                octets[token >> 3] = bit
                return
        if self._bad_words:
            output = state.recent[max(len(state.recent) - state.generated, 0) :]
            self._bad_words.restrict(mask, output)
