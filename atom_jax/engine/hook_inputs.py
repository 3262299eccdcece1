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

from atom_jax.engine.request_state import RequestState
from atom_jax.hooks import (
    LOGITS,
    PATTERN,
    Arguments,
    ArrayTypes,
    Edit,
    HookSet,
    Intervention,
    LogitsProcessor,
    RequestHooks,
    Snapshot,
    Token,
    snapshot,
)
from atom_jax.models.graph import ModelGraph
from atom_jax.models.hook_points import layers_at, layers_by_value, sites_of
from atom_jax.models.hook_tracing import TracedFunction, explaining, trace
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


def _places(
    hook: Intervention | LogitsProcessor, graph: ModelGraph, dtype: DTypeLike, label: str
) -> dict[jax.ShapeDtypeStruct, tuple[int, ...]]:
    """The layers in which a function runs, by the type of the value that it gets there."""
    if isinstance(hook, LogitsProcessor):
        return {jax.ShapeDtypeStruct((graph.config.vocab_size,), jnp.float32): ()}
    layers = {*layers_at(hook.point, hook.layers, graph, label).values()}
    return layers_by_value(hook.point, layers, graph, dtype)


def hooks_of(
    options: SamplingParams, graph: ModelGraph, dtype: DTypeLike, label: str
) -> RequestHooks | None:
    """A request's hooks, traced and checked, or `None` if it has none."""
    interventions, processors = options.interventions or (), options.logits_processors or ()
    if not (options.capture or interventions or processors):
        return None
    if PATTERN in [*(options.capture or ()), *(hook.point for hook in interventions)]:
        raise ValueError(
            f"{label}: paged attention never holds a 'pattern'. Use atom_jax.forward or score."
        )
    captures = sites_of(options.capture or {}, graph, label)
    args: dict[Edit, Arguments] = {}
    reader = _call_reader.get() or _Reader()
    functions: list[tuple[int, Any]] = [*enumerate(interventions), *enumerate(processors)]
    for order, hook in functions:
        for value, layers in _places(hook, graph, dtype, label).items():
            most_gathered = _MOST_GATHERED * max(value.size, graph.config.residual_size)
            with explaining(hook, value, label):
                arrays = [reader.array(arg) for arg in hook.args]
                function, arguments = reader.function(hook.function, value, arrays, most_gathered)
                edit = Edit(
                    order=order,
                    digest=function.digest,
                    point=getattr(hook, "point", LOGITS),
                    layers=layers,
                    own_types=_types(arguments.own),
                    shared_types=_types(shared.array for shared in arguments.shared),
                    function=function,
                )
                _check_batches(edit, value)
            args[edit] = arguments
    own = HookSet(tuple(args), tuple(captures.values()))
    return RequestHooks(args, captures, HookSet.union([own]))


def cache_salt(hooks: RequestHooks | None, given: str | None = None) -> bytes:
    """The salt of a request's pages: equal only for requests whose keys and values are alike.

    `given` is the caller's own, which keeps requests apart even so.
    """
    steering = [item for item in hooks.args.items() if item[0].layers] if hooks else []
    digest = hashlib.blake2b(digest_size=16)
    for edit, arguments in steering:
        digest.update(repr(edit).encode())
        digest.update(b"".join(array.tobytes() for array in arguments.own))
        digest.update(b"".join(arguments.shared_digests))
    salt = digest.digest() if steering else b""
    if given is None:
        return salt
    return salt + hashlib.sha256(given.encode(errors="surrogatepass")).digest()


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
