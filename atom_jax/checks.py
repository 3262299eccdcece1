"""Checks of what callers pass, with errors that say what to pass instead."""

import difflib
import importlib
import numbers
from collections.abc import Collection
from typing import Any


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_count(value: Any) -> bool:
    return is_integer(value) and value >= 1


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


def import_extra(module: str, extra: str) -> Any:
    """A module that works only if one of the package's extras is installed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs the `{extra}` extra ({error}). In a clone: pip install '.[{extra}]'."
        ) from None
