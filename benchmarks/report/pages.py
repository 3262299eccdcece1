"""The marked regions of a Markdown page. Each marker has a line to itself:

<!-- report: beside-vllm -->
(whatever is here is replaced)
<!-- /report -->
"""

import re
from pathlib import Path

from benchmarks.report.tables import TABLES

_START = re.compile(r"^<!-- report: (\S+) -->$", re.MULTILINE)
_END = "<!-- /report -->"


def stale_pages(root: Path) -> dict[Path, str]:
    """The new text of each page whose regions differ from what the results say."""
    stale = {}
    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        old = page.read_text("utf-8")
        try:
            new = _fill_regions(old, root / "benchmarks" / "results")
        except ValueError as refusal:
            raise ValueError(f"{page.relative_to(root)}: {refusal}") from refusal
        if new != old:
            stale[page] = new
    return stale


def _fill_regions(text: str, results: Path) -> str:
    # The split gives the text before the first marker, then each name and the text that follows it.
    filled, *pieces = _START.split(text)
    for name, following in zip(pieces[::2], pieces[1::2], strict=True):
        _, end, prose = following.partition(_END)
        if not end:
            raise ValueError(f"the region {name} has no end. Put {_END} after it.")
        filled += f"<!-- report: {name} -->\n\n{render(name, results)}\n\n{_END}{prose}"
    if text.count(_END) > len(pieces) // 2:
        raise ValueError(f"a {_END} has no start. Put <!-- report: NAME --> on a line before it.")
    return filled


def render(name: str, results: Path) -> str:
    """The Markdown of the table with that name."""
    if name not in TABLES:
        raise ValueError(f"there is no table {name}. Choose from {', '.join(TABLES)}.")
    try:
        return TABLES[name](results)
    except KeyError as missing:
        raise ValueError(
            f"the results for {name} lack {missing}. Measure again with the page's whole command."
        ) from missing
