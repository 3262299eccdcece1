"""`Case`: one op at one shape, with its inputs and the variants to time."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from atom_jax.kernels import OPS
from atom_jax.kernels.backends import Backend, Call

Run = Callable[..., Any]
TileSettings = dict[str, dict[str, Any]]  # a backend's keywords, by the label of their variant
CACHE_BYTES = 128 << 20  # a program's inputs must outgrow any GPU's L2


class Variant(NamedTuple):
    """A backend, with keywords such as its tiles."""

    backend: Backend
    keywords: dict[str, Any]

    @property
    def run(self) -> Run:
        return functools.partial(self.backend.run, **self.keywords)


def one_change_each(usual: Any, **values: Iterable[float]) -> TileSettings:
    """The tiles that differ from the `usual` ones in one field, for each of the field's values."""
    replace = dataclasses.replace if dataclasses.is_dataclass(usual) else type(usual)._replace
    return {
        f"{field}={value}": {"tiles": replace(usual, **{field: value})}
        for field, tried in values.items()
        for value in tried
        if value != getattr(usual, field)
    }


class Case(abc.ABC):
    """One op at one shape. Each op has a subclass."""

    op: str
    name: str
    bytes: float  # the fewest that one call must move
    flops: float = 0
    calls: int = 8  # in one program, each on other inputs, as a model's layers are
    tolerance = 2e-2

    @abc.abstractmethod
    def inputs(self) -> tuple[Any, ...]:
        """Random arrays, which `program`, `call` and `error` are passed."""

    @abc.abstractmethod
    def program(self, run: Run, calls: int, *inputs: Any) -> list[Any]:
        """The results of `calls` calls of a backend."""

    @abc.abstractmethod
    def problem(self) -> Any:
        """What the op's backends judge themselves by."""

    def call(self, *inputs: Any) -> Call | None:
        """Which of an engine's calls would take this case's best setting, if the op is tunable."""
        return None

    def tile_settings(self, backend: str) -> TileSettings:
        """Keywords to try beside the backend's defaults."""
        return {}

    def peers(self) -> dict[str, tuple[Run, Callable[..., tuple[Any, ...]]]]:
        """Other libraries' kernels, each with a function that lays the inputs out for it."""
        return {}

    def error(self, result: Any, reference: Any, *inputs: Any) -> float:
        """The norm of the difference over the norm of the reference. NaN never passes."""
        result, reference = (
            jnp.concatenate([leaf.ravel().astype(jnp.float32) for leaf in jax.tree.leaves(tree)])
            for tree in (result, reference)
        )
        return float(jnp.linalg.norm(result - reference) / jnp.linalg.norm(reference))

    def variants(self, tiles: bool) -> dict[str, Variant]:
        """Every backend that can run here, registered ones too."""
        found: dict[str, Variant] = {}
        for name, backend in OPS[self.op].backends.items():
            if OPS[self.op].obstacle(backend, self.problem()) is None:
                found[name] = Variant(backend, {})
                for label, options in self.tile_settings(name).items() if tiles else ():
                    found[f"{name} {label}"] = Variant(backend, options)
        return found
