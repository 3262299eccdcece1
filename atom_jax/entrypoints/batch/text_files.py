"""Opening a text file, gzipped or not, in the encoding that it was saved in."""

import codecs
import contextlib
import functools
import gzip
import io
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import chardet

logger = logging.getLogger("atom_jax")

_EXCERPT_BYTES = 16 << 10  # as much as chardet's statistics use
_PIECE_BYTES = 1 << 10  # a longer line is read in pieces
# What spreadsheets and editors save. Each further candidate makes a short file's guess worse.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5", "euc-jp", "koi8-r", "mac-roman", "iso8859-2"),
)
# A few accents or curly quotes fit several code pages about equally, and this is the usual one.
_PRIORS = {"cp1252": 1.5}


def _likeliest_encoding(excerpt: bytes) -> str | None:
    as_utf8 = excerpt.decode("utf-8", "replace")
    if 2 * as_utf8.count("\ufffd") < sum(not character.isascii() for character in as_utf8):
        return "utf-8"  # chardet would garble it all for one stray byte, which `open` names
    candidates = chardet.detect_all(
        excerpt, ignore_threshold=True, include_encodings=_ENCODINGS, compat_names=False
    )
    best = max(candidates, key=lambda c: c["confidence"] * _PRIORS.get(c["encoding"] or "", 1))
    return best["encoding"]


class TextFile:
    """A text file and its encoding, which chardet finds unless it is given."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path.absolute()  # a Ray worker reads it from another folder
        if encoding is None:
            encoding = _likeliest_encoding(self._excerpt())
            if encoding is None:
                raise ValueError(f"{path} does not look like text. If it is, pass its --encoding.")
            if not encoding.startswith(("utf", "ascii")):
                logger.warning("%s is read as %s. --encoding names another.", path, encoding)
        try:
            self.encoding = codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"There is no encoding {encoding!r}. Try utf-8.") from None

    def _excerpt(self) -> bytes:
        """The first line, and the next that are not plain ASCII, which may lie gigabytes in."""
        with self._open_bytes() as file:
            excerpt = bytearray(file.readline(_PIECE_BYTES))
            for line in iter(functools.partial(file.readline, _PIECE_BYTES), b""):
                if not line.isascii() or 0 in line[:2]:  # UTF-16 pads ASCII with zeros
                    excerpt += line
                    if len(excerpt) > _EXCERPT_BYTES:
                        break
        return bytes(excerpt)

    @contextlib.contextmanager
    def _open_bytes(self) -> Iterator[BinaryIO]:
        zipped = self.path.suffix.lower() == ".gz"
        try:
            with gzip.open(self.path) if zipped else self.path.open("rb") as file:
                yield cast(BinaryIO, file)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{self.path} is damaged ({error}). Copy it again.") from None

    @contextlib.contextmanager
    def open(self, newline: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
        """The text, less any byte-order mark. A byte that does not decode is named by its line."""
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        try:
            with self._open_bytes() as file:
                yield io.TextIOWrapper(file, encoding, errors, newline)
        except UnicodeError as error:
            line = self._first_bad_line() if errors == "strict" else 1
            raise ValueError(
                f"Line {line} of {self.path} is not {self.encoding} ({error}). Correct that line, "
                "or pass the file's --encoding."
            ) from None

    def _first_bad_line(self) -> int:
        """The decoder reads ahead, so its error does not say. Two repairs differ only there."""
        with self.open(errors="replace") as replaced, self.open(errors="ignore") as dropped:
            number = 1
            while (line := replaced.readline()) and line == dropped.readline():
                number += 1
        return number


def read_text(path: Path) -> str:
    """A template's or a schema's text, less the last line's end, which editors add."""
    with TextFile(path).open() as file:
        return file.read().removesuffix("\n")
