"""Telling whether a model's code has changed since it was traced.

JAX keys a compiled function by its arguments, so it would go on running a layer that a notebook has
since edited. A fingerprint covers the model's classes, their methods, and the globals and closures
that those read. Installed libraries count by identity alone.
"""

import dataclasses
import dis
import functools
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterable, Iterator
from pathlib import PurePath

import numpy as np
from flax import nnx

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_EMPTY_CELL = types.CellType()


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Equal to another only if the same code would run on the same constants."""

    marks: tuple[object, ...]
    # The objects whose ids are in `marks`. While they live, no other object can have such an id.
    objects: list[object] = dataclasses.field(compare=False, repr=False)


def fingerprint(classes: Iterable[type]) -> Fingerprint:
    """The fingerprint of these classes, and of all that they refer to."""
    marks: list[object] = []
    objects: dict[int, object] = {}
    pending: list[object] = list(classes)
    while pending:
        value = pending.pop()
        if id(value) in objects:
            marks.append(id(value))
        elif isinstance(value, _SCALARS):
            marks.append(repr(value))
        elif isinstance(value, np.ndarray):  # it can be changed in place
            marks.append((value.shape, value.dtype, zlib.crc32(np.asarray(value).tobytes())))
        else:
            marks.append(id(value))
            objects[id(value)] = value
            pending.extend(_referents(value))
    return Fingerprint(tuple(marks), list(objects.values()))


def is_built_in(cls: type) -> bool:
    """Whether a class is one of this package's, with none of its methods replaced."""
    methods = (value for value in vars(cls).values() if isinstance(value, types.FunctionType))
    return all(_is_ours(each.__module__) for each in (cls, *methods))


def _is_ours(module_name: str | None) -> bool:
    return (module_name or "").startswith("atom_jax.")


@functools.cache
def _is_editable(module_name: str | None) -> bool:
    """Whether a module is a notebook, a user's file or our models, and not a library."""
    if module_name is not None and _is_ours(module_name):
        return module_name.startswith("atom_jax.models")
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if file is None:
        return True
    # An environment may see the packages of another, or the user's own folder of them.
    is_installed = not _PACKAGE_FOLDERS.isdisjoint(PurePath(file).parts)
    return not (is_installed or file.startswith(_LIBRARY_FOLDERS))


def _referents(value: object) -> Iterable[object]:
    """The objects on which the behaviour of `value` depends."""
    if isinstance(value, types.FunctionType):
        return _function_referents(value)
    if isinstance(value, (types.CodeType, types.ModuleType)):
        return ()
    if isinstance(value, type):
        return _class_referents(value)
    if isinstance(value, (list, tuple, set, frozenset)):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, nnx.Variable):
        return [value.get_raw_value()]
    if callable(value) and hasattr(value, "__wrapped__"):  # such as a jitted function
        return [value.__wrapped__]
    if isinstance(value, classmethod):
        return [value.__func__]
    if _is_editable(type(value).__module__) and hasattr(value, "__dict__"):
        return [type(value), *vars(value).values()]
    return ()


def _class_referents(cls: type) -> list[object]:
    if cls.__module__.startswith("flax.") or not (
        _is_editable(cls.__module__) or issubclass(cls, nnx.Module)
    ):
        return []
    # Python adds some attributes, such as `__slotnames__`, to a class at their first use.
    attributes = [
        value for name, value in vars(cls).items() if callable(value) or not name.startswith("__")
    ]
    return [*cls.__bases__, *attributes]


def _function_referents(function: types.FunctionType) -> Iterator[object]:
    yield function.__code__  # `%autoreload` replaces it, and keeps the function
    if not _is_editable(function.__module__):
        yield getattr(function, "__wrapped__", None)
        return
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        if cell != _EMPTY_CELL:
            yield cell.cell_contents
    global_names, attribute_names = _names_in(function.__code__, _is_ours(function.__module__))
    known = function.__globals__
    for value in (known[name] for name in global_names if name in known):
        yield value
        if isinstance(value, types.ModuleType) and _is_editable(value.__name__):
            yield from map(vars(value).get, attribute_names)


@functools.cache
def _names_in(code: types.CodeType, ours: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that some code reads, and all the names in it, which include attributes."""
    names = list(code.co_names)
    # Disassembling is slow. But a notebook may well have a variable named like an attribute.
    global_names = list(names)
    if not ours:
        steps = dis.get_instructions(code)
        global_names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_globals, inner_names = _names_in(inner, ours)
            global_names += inner_globals
            names += inner_names
    return tuple(global_names), tuple(names)
