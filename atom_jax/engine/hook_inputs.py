"""Checking a request's captures, interventions and logits processors against the model."""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike

from atom_jax.engine.hook_tracing import TracedFunction, trace
from atom_jax.engine.request_state import RequestState
from atom_jax.hooks import (
    LOGITS,
    Arguments,
    ArrayTypes,
    Edit,
    HookSet,
    RequestHooks,
    Site,
    Snapshot,
    Token,
    snapshot,
)
from atom_jax.models.graph import ModelGraph
from atom_jax.models.hooks import value_at
from atom_jax.requests import SamplingParams

MOST_FUNCTIONS = 16  # in one call; every token pays for each
_MOST_GATHERED = 4  # an argument above this many times a token's activations is not gathered


class _Reader:
    """Reads functions and arrays as they are at one call, each once for all of its prompts."""

    def __init__(self) -> None:
        # Both are keyed by `id`. Each entry holds its source, so that no other gets that id.
        self._arrays: dict[int, tuple[ArrayLike, Snapshot]] = {}
        self._functions: dict[object, tuple[object, TracedFunction, list[Snapshot]]] = {}

    def array(self, source: ArrayLike) -> Snapshot:
        if id(source) not in self._arrays:
            as_jax_has_it = np.asarray(source, jax.typeof(source).dtype)
            self._arrays[id(source)] = source, snapshot(as_jax_has_it)
        _, found = self._arrays[id(source)]
        return found

    def function(
        self,
        source: Callable[..., Any],
        value: jax.ShapeDtypeStruct,
        args: Sequence[Snapshot],
        most_gathered: int,
    ) -> tuple[TracedFunction, Arguments]:
        small = [index for index, arg in enumerate(args) if arg.array.size <= most_gathered]
        large = [index for index in range(len(args)) if index not in small]
        types = tuple(jax.ShapeDtypeStruct(arg.array.shape, arg.array.dtype) for arg in args)
        key = id(source), value, types
        if key not in self._functions:
            traced, arrays = trace(source, value, types, order=small + large)
            self._functions[key] = source, traced, [self.array(array) for array in arrays]
        _, traced, closed_over = self._functions[key]
        own = tuple(args[index].array for index in small)
        return traced, Arguments(own, (*(args[index] for index in large), *closed_over))


_call_reader = contextvars.ContextVar[_Reader | None]("call_reader", default=None)


@contextlib.contextmanager
def one_call() -> Iterator[None]:
    """Requests made in here share one trace of each function and one hash of each array."""
    before = _call_reader.set(_Reader())
    try:
        yield
    finally:
        _call_reader.reset(before)


def _types(arrays: Iterable[np.ndarray]) -> ArrayTypes:
    return tuple((array.shape, array.dtype.name) for array in arrays)


@functools.lru_cache(maxsize=256)
def _check_batches(edit: Edit, value: jax.ShapeDtypeStruct) -> None:
    """A function that `vmap` refuses must fail its own request now, and not a step of many."""
    numbers = jax.ShapeDtypeStruct((2,), jnp.int32)
    rows = jax.ShapeDtypeStruct((2, *value.shape), value.dtype)
    own = [jax.ShapeDtypeStruct((2, *shape), dtype) for shape, dtype in edit.own_types]
    shared = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in edit.shared_types]
    axes = (0, 0, *[0] * len(own), *[None] * len(shared))
    jax.eval_shape(jax.vmap(edit.function, axes), rows, Token(numbers, numbers), *own, *shared)


def _layers(point: str, given: Any, graph: ModelGraph, label: str) -> dict[int, int]:
    """The index of each layer that the caller names, who may count from the end."""
    layers = graph.layers
    count, having = len(layers), [i for i, layer in enumerate(layers) if point in layer.hook_points]
    if not having:
        lacks = "experts" if point in ("router", "experts") else "module with that hook point"
        raise ValueError(f"{label}: this model has no {lacks}, so it has no {point!r}.")
    numbers = having if given == "all" else given
    for number in numbers:
        if not -count <= number < count or number % count not in having:
            choice = f"0 to {count - 1}" if len(having) == count else ", ".join(map(str, having))
            raise ValueError(f"{label}: layer {number} has no {point!r}. Choose from {choice}.")
    return {number: number % count for number in numbers}


def hooks_of(
    options: SamplingParams, graph: ModelGraph, dtype: DTypeLike, label: str
) -> RequestHooks | None:
    """A request's hooks, traced and checked, or `None` if it has none."""
    config = graph.config
    if not (options.capture or options.interventions or options.logits_processors):
        return None
    captures: dict[Site, Site] = {}
    for point, given in (options.capture or {}).items():
        layers = _layers(point, given, graph, label).items()
        captures |= {(point, name): (point, layer) for name, layer in layers}
    args: dict[Edit, Arguments] = {}
    reader = _call_reader.get() or _Reader()
    for listed in (options.interventions, options.logits_processors):
        for order, hook in enumerate(listed or ()):
            point, at = getattr(hook, "point", LOGITS), getattr(hook, "layers", None)
            numbers = {*_layers(point, at, graph, label).values()} if at else ()
            value = value_at(point, config, dtype)
            most_gathered = _MOST_GATHERED * max(value.size, config.residual_size)
            try:
                arrays = [reader.array(arg) for arg in hook.args]
                function, arguments = reader.function(hook.function, value, arrays, most_gathered)
                edit = Edit(
                    order=order,
                    digest=function.digest,
                    point=point,
                    layers=tuple(sorted(numbers)),
                    own_types=_types(arguments.own),
                    shared_types=_types(shared.array for shared in arguments.shared),
                    function=function,
                )
                _check_batches(edit, value)
            except Exception as error:
                raise ValueError(
                    f"{label}: {hook!r} must be a pure JAX function of (x, token, *args) that "
                    f"returns an array like x, {value.dtype}{list(value.shape)}. "
                    f"But: {error!s:.500}"
                ) from error
            args[edit] = arguments
    own = HookSet(tuple(args), tuple(captures.values()))
    return RequestHooks(args, captures, HookSet.union([own]))


def cache_salt(hooks: RequestHooks | None) -> bytes:
    """The salt of a request's pages: equal only for requests whose keys and values are alike."""
    steering = [item for item in hooks.args.items() if item[0].layers] if hooks else []
    digest = hashlib.blake2b(digest_size=16)
    for edit, arguments in steering:
        digest.update(repr(edit).encode())
        digest.update(b"".join(array.tobytes() for array in arguments.own))
        digest.update(b"".join(arguments.shared_digests))
    return digest.digest() if steering else b""


def unite_hook_sets(requests: Sequence[RequestState]) -> None:
    """Give a batch one hook set, or each mix of its requests in a step would need a program."""
    sequences = (sequence for request in requests for sequence in request.sequences)
    hooked = [(each, each.request.hooks) for each in sequences if each.request.hooks]
    hook_set = HookSet.union(hooks.hook_set for _, hooks in hooked)
    if (count := len({edit.digest for edit in hook_set.edits})) > MOST_FUNCTIONS:
        raise ValueError(
            f"These requests have {count} different functions, and a call takes {MOST_FUNCTIONS}. "
            "Numbers that a function closes over are part of it: pass them as its arguments."
        )
    for sequence, hooks in hooked:
        sequence.request = sequence.request._replace(
            hooks=dataclasses.replace(hooks, hook_set=hook_set)
        )
