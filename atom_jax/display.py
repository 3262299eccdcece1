"""Tables for notebooks and terminals. In HTML, whatever is not `Html` is text, and is escaped."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

_CELL = "text-align:left;vertical-align:top;white-space:pre-wrap"
COLOURS = "#4477aa", "#ee7733", "#88ccaa"


class Html(str):
    """Markup that this module made."""


def _escaped(value: Any) -> str:
    return value if isinstance(value, Html) else html.escape(str(value))


def table(
    caption: str, header: Sequence[str], rows: Iterable[Sequence[Any]], more: int = 0
) -> Html:
    """An HTML table of `rows`. `more` counts the rows that were left out."""

    def line(cells: Sequence[Any], tag: str = "td") -> str:
        inner = "".join(f'<{tag} style="{_CELL}">{_escaped(cell)}</{tag}>' for cell in cells)
        return f"<tr>{inner}</tr>"

    lines = [line(header, "th"), *map(line, rows)] + [line([f"and {more:,} more"])] * (more > 0)
    # These classes keep Jupyter from typesetting what stands between two dollar signs.
    return Html(
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{_escaped(caption)}</b>'
        f"<table>{''.join(lines)}</table></div>"
    )


def text_table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int) -> str:
    """The first `left` columns are text."""
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{'<' if i < left else '>'}{width}" for i, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)


def bar(parts: Sequence[tuple[str, int]], whole: int) -> Html:
    """Named shares of a whole, with their legend."""
    boxes, names = [], []
    for (name, size), colour in zip(parts, COLOURS, strict=False):
        boxes.append(f'<div style="width:{100 * size / whole:.1f}%;background:{colour}"></div>')
        names.append(f'<span style="color:{colour}">&#9632;</span> {size:,} {_escaped(name)}')
    frame = "display:flex;width:24em;height:1em;border:1px solid gray"
    return Html(f'<div style="{frame}">{"".join(boxes)}</div><div>{" ".join(names)}</div>')


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"
