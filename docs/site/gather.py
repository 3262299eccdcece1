"""python docs/site/gather.py FOLDER: gather the site's pages there, for Zensical to build.

The manual's links are relative, so that they work on a git host. A site has only its own folder,
so whatever they lead to becomes a page too: a notebook, a source file, or a folder's list of files.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from reference import reference_pages

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent
ROOT = DOCS.parent

_PICTURES = ".png", ".svg"
# Code is matched too, so that what looks like a link inside it is left alone.
_CODE_OR_LINK = re.compile(r"(`+)[\s\S]*?\1|\]\((?!https?:)(?P<target>[^)#\s]+)")
_UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n\n"


def gather(folder: Path) -> None:
    pages = folder / "pages"
    shutil.rmtree(pages, ignore_errors=True)
    (pages / "api").mkdir(parents=True)
    for name, text in reference_pages(ROOT).items():
        (pages / "api" / name).write_text(text, "utf-8")
    shutil.copy(HERE / "zensical.toml", folder)

    waiting = [*DOCS.glob("*.md"), ROOT / "CHANGELOG.md", HERE / "style.css"]
    while waiting:
        source = waiting.pop()
        page = pages / _place(source)
        if page.exists():
            continue
        page.parent.mkdir(parents=True, exist_ok=True)
        if page.suffix == ".md":
            text, linked = _relink(_markdown(source), source)
            page.write_text(text, "utf-8")
            waiting += linked
        else:
            shutil.copy(source, page)


def _place(source: Path) -> Path:
    """Where a file or folder of the repository lies among the site's pages."""
    if source.is_relative_to(DOCS):
        return source.relative_to(DOCS)
    path = source.relative_to(ROOT)
    if source.is_dir():
        return path / "index.md"
    return path if path.suffix in (".md", *_PICTURES) else path.with_name(f"{path.name}.md")


def _relink(text: str, source: Path) -> tuple[str, list[Path]]:
    """The text with its links leading to the site's pages, and the files that they stand for."""
    linked = []

    def replace(match: re.Match[str]) -> str:
        if not match["target"]:
            return match[0]
        target = ((source if source.is_dir() else source.parent) / match["target"]).resolve()
        if not target.exists():
            raise SystemExit(f"{source} links to {match['target']}, which does not exist.")
        linked.append(target)
        return "](" + os.path.relpath(_place(target), _place(source).parent)

    return _CODE_OR_LINK.sub(replace, text), linked


def _markdown(source: Path) -> str:
    title = f"# `{source.relative_to(ROOT)}`\n\n"
    if source.is_dir():
        names = sorted(file.name for file in source.glob("[!.]*") if file.name != "__pycache__")
        return _UNSEARCHED + title + "".join(f"- [`{name}`]({name})\n" for name in names)
    text = source.read_text("utf-8")
    if source.suffix == ".md":
        # A git host needs a bar in a table's code escaped. Python-Markdown would show the escape.
        return re.sub(r"`[^`\n]+`", lambda code: code[0].replace(r"\|", "|"), text)
    if source.suffix == ".ipynb":
        return "\n\n".join(map(_cell, json.loads(text)["cells"]))
    return _UNSEARCHED + title + _fenced(text, source.suffix[1:])


def _cell(cell: dict[str, Any]) -> str:
    text = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        return text
    return "\n\n".join([_fenced(text, "python"), *map(_output, cell["outputs"])])


def _output(output: dict[str, Any]) -> str:
    forms = {kind: "".join(lines) for kind, lines in output.get("data", {}).items()}
    if "image/png" in forms:
        return f'<img alt="The cell\'s plot" src="data:image/png;base64,{forms["image/png"]}">'
    if "text/html" in forms:
        return f'<div class="output">{forms["text/html"]}</div>'
    return _fenced("".join(output.get("text") or forms["text/plain"]), "text")


def _fenced(code: str, language: str) -> str:
    return f"`````{language}\n{code.rstrip()}\n`````"


if __name__ == "__main__":
    gather(Path(sys.argv[1]))
