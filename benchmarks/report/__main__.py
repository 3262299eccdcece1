"""python -m benchmarks.report [--check], from the root of the checkout."""

import argparse
import sys
from pathlib import Path

from benchmarks.report.chart import stale_chart
from benchmarks.report.pages import stale_pages

ROOT = Path(__file__).parents[2]


def main(arguments: list[str] | None = None, root: Path = ROOT) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.report",
        description="Rewrite the marked tables and the README's chart from benchmarks/results.",
    )
    parser.add_argument("--check", action="store_true", help="write nothing; fail if any is stale")
    given = parser.parse_args(arguments)
    try:
        stale = stale_pages(root) | stale_chart(root)
    except ValueError as refusal:
        print(refusal, file=sys.stderr)
        return 2
    for page, text in stale.items():
        name = page.relative_to(root)
        if given.check:
            print(f"{name} is stale. Run `{parser.prog}`.", file=sys.stderr)
        else:
            page.write_text(text, "utf-8")
            print(f"Rewrote {name}.")
    return int(given.check and bool(stale))


if __name__ == "__main__":
    raise SystemExit(main())
