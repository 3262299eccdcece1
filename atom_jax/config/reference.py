"""The manual's tables of options. In a clone, `python -m atom_jax.config.reference` writes them."""

import re
from pathlib import Path

from atom_jax.config.kinds import OptionGroup
from atom_jax.config.parsing import GROUPS

PAGE = Path("docs/engine.md")


def _table(group: type[OptionGroup]) -> str:
    rows = ["| Option | Default | Meaning |", "|---|---|---|"]
    for name, declared in group.declared().items():
        meaning = declared.help.replace(f"({PAGE.name}#", "(#")
        if declared.kind.choices:
            meaning += ". One of " + ", ".join(f"`{choice}`" for choice in declared.kind.choices)
        rows.append(f"| `{name}` | {declared.shown_default} | {meaning} |".replace("|  |", "| |"))
    return "\n".join(rows)


def with_current_tables(page: str) -> str:
    """The page, with each group's table after the comment that names the group."""
    for group in GROUPS:
        marker = f"<!-- {group.__name__}: written by python -m atom_jax.config.reference -->\n"
        before, after = page.split(marker)
        rest = re.sub(r"\A(\|.*\n)*", "", after)
        page = f"{before}{marker}{_table(group)}\n{rest}"
    return page


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text("utf-8")), "utf-8")
