"""Opening a text file in the encoding that it was saved in."""

import codecs
import functools
import gzip
import io
import json
import logging
import re
from pathlib import Path
from typing import Any, TextIO

logger = logging.getLogger("atom_jax")

_STRAY = re.compile("[\udc80-\udcff]")  # bytes that were not UTF-8
_WIDE = re.compile("[^\x00-\x7f\udc80-\udcff]")


def _open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path, encoding: str, newline: str | None = None) -> TextIO:
    text = io.TextIOWrapper(_open_bytes(path), encoding, newline=newline)
    if codecs.lookup(encoding).name == "utf-8":
        text.reconfigure(encoding="utf-8-sig")
    return text


def encoding_of(path: Path) -> str:
    """Some UTF, or else Windows-1252. The whole file decides, since its start may be ASCII."""
    with _open_bytes(path) as raw:
        if (encoding := json.detect_encoding(raw.peek(4)[:4])) != "utf-8":
            return encoding
        text, stray, wide = io.TextIOWrapper(raw, encoding, "surrogateescape"), 0, False
        line = 1
        for block in iter(functools.partial(text.read, 1 << 16), ""):
            if not block.isascii():
                wide = wide or bool(_WIDE.search(block))
                if not stray and (found := _STRAY.search(block)):
                    stray = line + block.count("\n", 0, found.start())
            line += block.count("\n")
    if stray and wide:
        raise ValueError(
            f"Line {stray} of {path} is not UTF-8, though other parts are. Correct that line, or "
            "pass --encoding."
        )
    if stray:
        logger.warning("%s is not UTF-8, and is read as Windows-1252; see --encoding.", path)
    return "cp1252" if stray else encoding


def read_text(path: Path) -> str:
    """Less the last line's end, which editors add."""
    with open_text(path, encoding_of(path)) as file:
        return file.read().removesuffix("\n")
