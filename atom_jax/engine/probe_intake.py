"""Checking a request's captures, interventions and logits processors against the model."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from atom_jax.engine.job import Job
from atom_jax.models import ModelConfig
from atom_jax.models.taps import value_at
from atom_jax.probes import LOGITS, Edit, Probes, Site, Token, Wiring
from atom_jax.requests import SamplingParams

MOST_FUNCTIONS = 16  # in one call; every token pays for each

_serials = itertools.count()


@functools.cache
def _jitted(function: Callable[..., Any]) -> tuple[int, Callable[..., Any]]:
    """Every bucket then uses the trace that was checked. The number, unlike `id`, is not reused."""
    return next(_serials), jax.jit(lambda *arrays: function(*arrays))


@functools.cache
def _check(edit: Edit, value: jax.ShapeDtypeStruct) -> None:
    number = jax.ShapeDtypeStruct((), jnp.int32)
    one = value, Token(number, number), *itertools.starmap(jax.ShapeDtypeStruct, edit.types)
    result = jax.eval_shape(edit.function, *one)
    if (shape := getattr(result, "shape", None)) != value.shape:
        found = f"{result!r:.60}" if shape is None else f"the shape {shape}"
        raise TypeError(f"it returned {found}")
    two = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), one)
    jax.eval_shape(jax.vmap(edit.function), *two)


def _layers(point: str, given: Any, config: ModelConfig, label: str) -> dict[int, int]:
    """From the caller's numbers, which may count from the end."""
    count, routed = len(config.layers), point in ("router", "experts")
    having = [index for index, layer in enumerate(config.layers) if layer.sparse or not routed]
    if not having:
        raise ValueError(f"{label}: this model has no experts, so it has no {point!r}.")
    numbers = having if given == "all" else given
    for number in numbers:
        if not -count <= number < count or number % count not in having:
            choice = f"0 to {count - 1}" if len(having) == count else ", ".join(map(str, having))
            raise ValueError(f"{label}: layer {number} has no {point!r}. Choose from {choice}.")
    return {number: number % count for number in numbers}


def probes_of(
    options: SamplingParams, config: ModelConfig, dtype: Any, label: str
) -> Probes | None:
    if not (options.capture or options.interventions or options.logits_processors):
        return None
    captures: dict[Site, Site] = {}
    for point, given in (options.capture or {}).items():
        layers = _layers(point, given, config, label).items()
        captures |= {(point, name): (point, layer) for name, layer in layers}
    args = {}
    for listed in (options.interventions, options.logits_processors):
        for order, probe in enumerate(listed or ()):
            point, at = getattr(probe, "point", LOGITS), getattr(probe, "layers", None)
            numbers = {*_layers(point, at, config, label).values()} if at else ()
            arrays = tuple(
                arg.astype(jax.dtypes.canonicalize_dtype(arg.dtype), copy=False)
                for arg in probe.args
            )
            types = tuple((array.shape, array.dtype.name) for array in arrays)
            value = value_at(point, config, dtype)
            try:
                serial, function = _jitted(probe.function)
                edit = Edit(order, serial, point, tuple(sorted(numbers)), types, function)
                _check(edit, value)
            except Exception as error:
                raise ValueError(
                    f"{label}: {probe!r} must be a pure JAX function of (x, token, *args) that "
                    f"returns an array like x, {value.dtype}{list(value.shape)}. "
                    f"But: {error!s:.500}"
                ) from error
            args[edit] = arrays
    own = Wiring(tuple(args), tuple(captures.values()))
    return Probes(args, captures, Wiring.union([own]))


def cache_salt(probes: Probes | None) -> bytes:
    """Equal only for requests whose keys and values are edited alike."""
    steering = [item for item in probes.args.items() if item[0].layers] if probes else []
    digest = hashlib.blake2b(digest_size=16)
    for edit, arrays in steering:
        digest.update(b"".join([repr(edit[:-1]).encode(), *(array.tobytes() for array in arrays)]))
    return digest.digest() if steering else b""


def wire_together(jobs: Sequence[Job]) -> None:
    """Otherwise each set of requests that meets in a step would need a program of its own."""
    probed = [(s, s.request.probes) for job in jobs for s in job.samples if s.request.probes]
    wiring = Wiring.union(probes.wiring for _, probes in probed)
    if (count := len({edit.serial for edit in wiring.edits})) > MOST_FUNCTIONS:
        raise ValueError(
            f"These requests have {count} different functions, and a call takes {MOST_FUNCTIONS}. "
            "Define a function once, outside the loop, and pass what differs as its arguments."
        )
    for sample, probes in probed:
        sample.request = sample.request._replace(probes=dataclasses.replace(probes, wiring=wiring))
