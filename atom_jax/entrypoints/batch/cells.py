"""Rows, their cells, and the names of their columns."""

import base64
import datetime
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Row = dict[str, Any]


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


def plain(value: Any) -> Any:
    """As strict JSON can hold it."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def text_of(value: Any) -> str:
    value = plain(value)
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
