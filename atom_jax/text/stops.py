"""Finding stop strings in a text that grows, at a cost that depends only on what is new."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from atom_jax.text.cursor import Kind, Span
from atom_jax.text.markup import Markup
from atom_jax.text.reply import ReplyParser


class StopMatch(NamedTuple):
    """An occurrence of a stop string. They sort by which completes first, then by length."""

    end: int
    start: int
    stop: str


class StopFinder:
    """Finds stop strings anywhere in a text, as vLLM does."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(sorted(set(stops)))
        self._longest = max(map(len, self._stops), default=0)
        self._held = ""  # the longest ending of the text with which a stop string begins
        self.checked = 0  # characters; every match that ends among them has been returned

    @property
    def settled(self) -> int:
        """How many characters are known to be no part of a later match."""
        return self.checked - len(self._held)

    def feed(self, piece: str) -> list[StopMatch]:
        """Add text, and return the matches that end in it."""
        text, offset = self._held + piece, self.settled
        self.checked += len(piece)
        if not self._stops:
            return []
        matches = [
            StopMatch(offset + end, offset + end - len(stop), stop)
            for end in range(len(self._held) + 1, len(text) + 1)
            if text.endswith(self._stops, 0, end)  # one call rules out nearly every position
            for stop in self._stops
            if text.endswith(stop, 0, end)
        ]
        # A start that is ruled out is never tried again.
        start = max(len(text) - self._longest, 0)
        while start < len(text) and not self._begins_a_stop(text[start:]):
            start += 1
        self._held = text[start:]
        return matches

    def finish(self, *, cut_short: bool) -> list[StopMatch]:
        """The matches that only the end of the text makes certain."""
        return []

    def skip_to(self, position: int) -> None:
        """Pass over text that no match may touch."""
        self._held, self.checked = "", position

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect.bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class AnswerStopFinder:
    """Finds stop strings in the content of a chat reply: not in its reasoning, nor in its calls.

    A stop string that holds a tag, such as `</think>`, is plainly meant for the markup, and is
    found anywhere.
    """

    def __init__(self, stops: Iterable[str], markup: Markup) -> None:
        stops, tags = set(stops), markup.tags
        for_markup = {stop for stop in stops if any(tag in stop for tag in tags)}
        self._anywhere, self._in_content = StopFinder(for_markup), StopFinder(stops - for_markup)
        self._parser = ReplyParser(markup)

    @property
    def checked(self) -> int:
        """How many characters the parser has labelled, and so have been searched."""
        return self._in_content.checked

    @property
    def settled(self) -> int:
        """How many characters are known to be no part of a later match."""
        return min(self._anywhere.settled, self._in_content.settled)

    def feed(self, piece: str) -> list[StopMatch]:
        """Add text, and return the matches that it makes certain."""
        return self._anywhere.feed(piece) + self._matches_in(self._parser.feed(piece))

    def finish(self, *, cut_short: bool) -> list[StopMatch]:
        """The matches that only the end of the text makes certain."""
        return self._matches_in(self._parser.finish(cut_short=cut_short))

    def _matches_in(self, spans: Iterable[Span]) -> list[StopMatch]:
        matches = []
        for span in spans:
            if span.kind is Kind.CONTENT:
                matches += self._in_content.feed(span.value)
            else:
                self._in_content.skip_to(span.end)
        return matches
