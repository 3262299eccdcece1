"""`option`, which declares an option, and the kinds of value that one can take."""

import dataclasses
import json
import numbers
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from atom_jax.checks import (
    check_choice,
    check_counts,
    check_switches,
    is_count,
    is_integer,
    refuse_unknown,
)


class Kind(NamedTuple):
    """How an option's value is checked, and how it is written on the command line."""

    read: Callable[[str, Any], Any]  # from the name and the given value to the value; or it raises
    from_flag: Any  # a function of the flag's text; or `bool` for a switch, `tuple` for several
    choices: Sequence[str] = ()


class Option(NamedTuple):
    """What `option` was told."""

    kind: Kind
    help: str
    shown_default: str
    alias: str | None


def option(
    default: Any, kind: Kind, help: str, *, shown: str | None = None, alias: str | None = None
) -> Any:
    """A field of an `OptionGroup`. Its keyword, check, flag and row in the manual come from this.

    Args:
        help: Markdown, with links as from a page in docs/.
        shown: The default in words, where the device or the model decides it.
        alias: Another flag for it: a short one such as `-tp`, or a name such as `server_port`.
    """
    if shown is None:
        shown = "" if default in (None, {}) else f"`{default!r}`".replace("'", '"')
    metadata = {"option": Option(kind, help, shown, alias)}
    if default == {}:
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata, repr=kind is not TOKEN)


@dataclasses.dataclass(frozen=True)
class OptionGroup:
    """A dataclass of options. A subclass's `__post_init__` checks those that bear on each other."""

    @classmethod
    def declared(cls) -> dict[str, Option]:
        fields = dataclasses.fields(cls)
        return {field.name: field.metadata["option"] for field in fields if field.metadata}

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, declared.kind.read(name, value))


def such_that(
    test: Callable[[Any], object], wanted: str, from_flag: Any, error: type[Exception] = ValueError
) -> Kind:
    """The kind whose values pass `test`. An error says that the option must be `wanted`."""

    def read(name: str, value: Any) -> Any:
        if not test(value):
            raise error(f"{name} must be {wanted}; got {value!r:.80}")
        return value

    return Kind(read, from_flag)


def instance_of(types: Any, wanted: str, from_flag: Any) -> Kind:
    return such_that(lambda value: isinstance(value, types), wanted, from_flag, TypeError)


def one_of(*choices: str, spelled: Callable[[Any], str] = lambda value: value) -> Kind:
    """The kind with these values. `spelled` first turns other spellings into theirs."""

    def read(name: str, value: Any) -> str:
        check_choice(name, spelled(value), choices)
        return spelled(value)

    return Kind(read, str, choices)


def dict_of(*keys: str) -> Kind:
    """A dict with some of these keys. One whose value is `None` is left out."""

    def read(name: str, value: Any) -> dict[str, Any]:
        given = {key: item for key, item in DICT.read(name, value).items() if item is not None}
        refuse_unknown(list(map(str, given)), keys, f"key of {name}")
        return given

    return Kind(read, json.loads)


# The text of flags


def name_or_json(text: str) -> Any:
    return json.loads(text) if text.lstrip().startswith("{") else text


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def amount(text: str) -> int:
    """An integer. As in vLLM, 8k is 8,000 and 8K is 8,192; so too with m, M, g and G."""
    if not (found := re.fullmatch(r"(\d+\.?\d*)([kmgKMG])", text)):
        return int(text)
    number, unit = found.groups()
    base = 1000 if unit.islower() else 1024
    return round(float(number) * base ** ("kmg".index(unit.lower()) + 1))


def length(text: str) -> int | None:
    return None if text in ("auto", "-1") else amount(text)


def _export_token(text: str) -> bool:
    """A flag's token goes to the environment, since commands record and pass on their options."""
    os.environ["HF_TOKEN"] = text
    return True


# Checks


def _count(name: str, value: Any) -> int:
    check_counts(**{name: value})
    return int(value)


def _switch(name: str, value: Any) -> bool:
    check_switches(**{name: value})
    return bool(value)


def _token(name: str, value: Any) -> str | bool:
    if not isinstance(value, str | bool):
        raise TypeError(f"{name} must be text, True or False.")  # the value may be a secret
    return value


def _names(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not names or not all(isinstance(each, str) and each for each in names):
        raise TypeError(f"{name} must be a name or a list of names; got {value!r:.80}")
    return names


def _is_share(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) <= 1


def _are_counts(value: Any) -> bool:
    return isinstance(value, Sequence) and all(map(is_count, value))


def _is_address(value: Any) -> bool:
    host, _, port = str(value).rpartition(":")
    return bool(host) and port.isdecimal() and 0 < int(port) < 65536


def _spell_dtype(dtype: Any) -> str:
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)


def dtype_name(dtype: Any) -> str:
    """The canonical name of a dtype given as text or as a JAX, NumPy or PyTorch type."""
    return DTYPE.read("dtype", dtype)


def unchecked(from_flag: Any) -> Kind:
    """The kind of an option that is checked where it is used."""
    return Kind(lambda name, value: value, from_flag)


SWITCH = Kind(_switch, bool)
COUNT = Kind(_count, amount)
COUNT_OR_ALL = Kind(lambda name, value: sys.maxsize if value == -1 else _count(name, value), int)
COUNT_OR_AUTO = Kind(
    lambda name, value: None if value in (-1, "auto") else _count(name, value), length
)
COUNTS = such_that(_are_counts, "a list of positive integers, such as [15, 13]", integers)
INTEGER = such_that(is_integer, "an integer", int, TypeError)
SHARE = such_that(_is_share, "above 0 and at most 1", float)
TEXT = instance_of(str, "text", str)
PATH = instance_of(str | os.PathLike, "text or a path", str)
DICT = instance_of(Mapping, "a dict", json.loads)
DICT_OR_FUNCTION = instance_of((Mapping, Callable), "a dict or a function", json.loads)
NAMES = Kind(_names, tuple)
TOKEN = Kind(_token, _export_token)
ADDRESS = such_that(_is_address, "HOST:PORT", str)
DTYPE = one_of("auto", "bfloat16", "float16", "float32", spelled=_spell_dtype)
