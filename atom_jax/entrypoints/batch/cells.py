"""Rows, their cells, and the names of their columns."""

import base64
import dataclasses
import datetime
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Row = dict[str, Any]
Added = Mapping[str, Any]  # each new column's type: str, int, or a list of one of them


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """A cell with no value, such as #N/A. It is copied to the output, but fails a prompt."""

    shown: str
    reason: str

    def __str__(self) -> str:
        return self.shown


def key_of(name: Any) -> str:
    """Names that differ only in case, spaces or underscores are one name."""
    return re.sub(r"[\s_]+", "", str(name)).casefold()


def listed(columns: Iterable[str]) -> str:
    return f"{', '.join(map(repr, columns)):.500}"


def find_column(name: str, columns: Sequence[str]) -> str | None:
    if name in columns:
        return name
    found = [column for column in columns if key_of(column) == key_of(name)]
    if len(found) > 1:
        raise ValueError(f"{name!r} could be any of the columns {listed(found)}. Spell it exactly.")
    return found[0] if found else None


def require_column(name: str, columns: Sequence[str]) -> str:
    if (found := find_column(name, columns)) is None:
        raise ValueError(f"There is no column {name!r}. Choose from {listed(columns)}.")
    return found


def _text_or_base64(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return base64.b64encode(data).decode()


def plain(value: Any, decode: Callable[[bytes], str] = _text_or_base64) -> Any:
    """A cell as strict JSON can hold it. `decode` makes text of bytes."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item, decode) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, decode) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray | memoryview):
        return decode(bytes(value))
    return plain(value.tolist(), decode) if hasattr(value, "tolist") else str(value)


def without_surrogates(text: str) -> str:
    """UTF-8 cannot hold a lone surrogate, so it is spelt as the JSON escape that it came from."""
    return text.encode(errors="backslashreplace").decode()


def text_of(value: Any) -> str:
    value = plain(value)
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
