"""Markdown for tables and their captions."""

import textwrap
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column holds labels. The others hold figures; one with none is left out."""
    filled = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    titles, *lines = zip(*filled, strict=True)
    rule = "|---|" + "---:|" * (len(titles) - 1)
    return "\n".join([_row(titles), rule, *map(_row, lines)])


def _row(cells: Sequence[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def blocks(*parts: str) -> str:
    return "\n\n".join(parts)


def readings(count: int) -> str:
    return "one reading each" if count == 1 else f"the median of {count} readings"


def signed_percent(share: float) -> str:
    """0.05 is +5%, and what rounds to zero has no sign."""
    percent = round(100 * share)
    return f"{percent:+}%" if percent else "0%"
