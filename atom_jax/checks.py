"""Checks of what callers pass, with errors that say what to pass instead."""

import difflib
import importlib
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_count(value: Any) -> bool:
    return is_integer(value) and value >= 1


def checked_integer(name: str, value: Any, low: float = -math.inf) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer; got {value!r:.60}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}; got {value}")
    return int(value)


def checked_number(name: str, value: Any, low: float = -1e30, high: float = 1e30) -> float:
    """The default bounds keep a value finite in float32."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}; got {value}")
    return float(value)


def check_counts(**values: Any) -> None:
    """Refuse any of the named values that is neither a positive integer nor `None`."""
    for name, value in values.items():
        if value is not None and not is_count(value):
            raise ValueError(f"{name} must be a positive integer; got {value!r}")


def check_switches(**values: Any) -> None:
    for name, value in values.items():
        if value not in (True, False):
            raise TypeError(f"{name} must be True or False; got {value!r}")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def refuse_unknown(names: Collection[str], known: Collection[str], kind: str) -> None:
    """Raise a `TypeError` that suggests the nearest name, if any of `names` is not known."""
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise TypeError(f"Unknown {kind} {name!r}. The nearest known one is {nearest!r}.")


def one_for_each(given: Any, count: int, name: str) -> list[Any]:
    """The argument `name` for each of `count` prompts, from one for all of them or one each."""
    if not isinstance(given, Iterable) or isinstance(given, str | Mapping):
        return [given] * count
    if len(each := list(given)) != count:
        raise ValueError(
            f"There are {count} prompts but {len(each)} in {name}. Pass one for all, or one each."
        )
    return each


def import_extra(module: str, extra: str) -> Any:
    """A module that works only if one of the package's extras is installed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs the `{extra}` extra ({error}). In a clone: pip install '.[{extra}]'."
        ) from None
