"""How a caller looks inside a request's forward pass, and changes it. See docs/probes.md."""

import dataclasses
import hashlib
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

EMBED, PATTERN, LOGITS = "embed", "pattern", "logits"
# Those of the built-in layers, in the order in which they come. A user's layer may add others.
POINTS = (
    *(EMBED, "q", "k", "v", PATTERN, "z", "attention"),
    *("router", "experts", "mlp_post", "mlp", "residual"),
)

Layers = int | Iterable[int] | str
Site = tuple[str, int]  # a point and a layer


class Token(NamedTuple):
    """The token that the model is reading. Both fields are traced int32 scalars."""

    id: Any
    position: Any


class BatchToken(NamedTuple):
    """`Token` in `forward` and `score`, where it also has its row of the batch."""

    id: Any
    position: Any
    row: Any


def parse_layers(point: Any, layers: Any) -> tuple[int, ...] | str:
    if not isinstance(point, str):
        raise TypeError(f"A hook point is a name, such as 'residual'; got {point!r:.60}")
    if isinstance(layers, str) and layers == "all":
        return layers
    layers = layers.tolist() if hasattr(layers, "tolist") else layers
    listed = list(layers) if isinstance(layers, Iterable) else [layers]
    if not listed or not all(isinstance(n, numbers.Integral) and n is not bool(n) for n in listed):
        raise TypeError(
            f"The layers of {point!r} must be a number, a list of numbers, or 'all'; "
            f"got {layers!r:.60}"
        )
    return tuple(dict.fromkeys(map(int, listed)))


def parse_capture(capture: Any) -> dict[str, tuple[int, ...] | str]:
    if not isinstance(capture, Mapping):
        raise TypeError(
            "capture must be a dict from point to layers, such as {'residual': [0, -1]}; "
            f"got {capture!r:.60}"
        )
    return {point: parse_layers(point, layers) for point, layers in capture.items()}


class Snapshot(NamedTuple):
    """An array's value at one time, which later edits do not reach."""

    digest: bytes
    array: np.ndarray  # read-only


_snapshots = weakref.WeakValueDictionary[bytes, np.ndarray]()


def snapshot(array: np.ndarray) -> Snapshot:
    """Equal arrays share one copy, so a matrix that a thousand requests bring is held once."""
    hashed = hashlib.sha256(repr((array.dtype, array.shape)).encode())
    hashed.update(array.ravel().view(np.uint8).data)
    digest = hashed.digest()
    if (kept := _snapshots.get(digest)) is None:
        kept = _snapshots[digest] = array.copy()
        kept.flags.writeable = False
    return Snapshot(digest, kept)


def _kept(arg: Any, index: int) -> Any:
    """A snapshot of a function's argument, unless it is traced and so has no value yet."""
    try:
        array = np.asarray(arg)
    except TypeError:
        if hasattr(arg, "aval"):
            return arg
        raise
    if array.dtype.kind in "OUS":
        raise TypeError(
            f"Argument {index} of the function must be an array or a number; got "
            f"{arg!r:.60}. Pass the arrays of a dict or a tuple one by one."
        )
    return snapshot(array).array


class _Function:
    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        if not callable(function):
            raise TypeError(f"{type(self).__name__} needs a function; got {function!r:.60}")
        self.function = function
        self.args = tuple(_kept(arg, index) for index, arg in enumerate(args))

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", self.function)
        place = [repr(value) for key, value in vars(self).items() if key in ("point", "layers")]
        shapes = [f"{arg.dtype}{list(arg.shape)}" for arg in self.args]
        return f"{type(self).__name__}({', '.join([*place, str(name), *shapes])})"


class Intervention(_Function):
    """Replace each token's value `x` at a point by `function(x, token, *args)`.

    The function is pure JAX, and is compiled into the step. `args` may differ by request.
    What the function closes over is read at each call of `generate`.

    Args:
        point: Where in a layer the value lies, such as "residual". docs/probes.md lists them.
        layers: One layer's index, or several.
        function: It sees one token at a time, with `token.id` and `token.position`. In
            `forward` and `score` it has `token.row` too, and gradients reach it and `args`.

    Example:
        steer = Intervention("residual", 10, lambda x, token, vector: x + vector, direction)
        atom_jax.generate(params, "I live in", SamplingParams(interventions=[steer]))
    """

    def __init__(
        self, point: str, layers: Layers, function: Callable[..., Any], *args: Any
    ) -> None:
        self.point, self.layers = point, parse_layers(point, layers)
        super().__init__(function, *args)


class LogitsProcessor(_Function):
    """Draw from `function(logits, token, *args)`, which is pure JAX and runs on the device.

    Args:
        function: It is given one row's float32 logits, and the last token that the row read.
        *args: Arrays or numbers for the function, which may differ by request.

    Example:
        ban = LogitsProcessor(lambda logits, token, banned: logits.at[banned].set(-jnp.inf), 42)
        atom_jax.generate(params, "I live in", SamplingParams(logits_processors=[ban]))
    """


def parse_list(name: str, given: Any, kind: type) -> list[Any]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if wrong := [item for item in listed if not isinstance(item, kind)]:
        raise TypeError(
            f"{name} must be a list of atom_jax.{kind.__name__}, which wraps a JAX function; "
            f"got {wrong[0]!r:.60}"
        )
    return listed


ArrayTypes = tuple[tuple[tuple[int, ...], str], ...]  # each array's shape and dtype


class Edit(NamedTuple):
    """What is compiled of an intervention or a logits processor. Edits sort in running order."""

    order: int  # among its request's
    digest: bytes  # of what the function computes, whatever its arrays hold
    point: str
    layers: tuple[int, ...]
    own_types: ArrayTypes
    shared_types: ArrayTypes
    function: Callable[..., Any]  # of (x, token, *own, *shared)


class Arguments(NamedTuple):
    """The arrays that one request gives an edit."""

    own: tuple[np.ndarray, ...]  # small `args`, which are gathered for each token
    shared: tuple[Snapshot, ...]  # large `args` and closed-over arrays, which are never gathered

    @property
    def shared_digests(self) -> tuple[bytes, ...]:
        return tuple(shared.digest for shared in self.shared)


class HookSet(NamedTuple):
    """The static part of a step's hooks: all that its compiled program must know of them."""

    edits: tuple[Edit, ...] = ()
    captures: tuple[Site, ...] = ()

    @property
    def layers(self) -> set[int]:
        return {layer for _, layer in self.captures}.union(*(edit.layers for edit in self.edits))

    @classmethod
    def union(cls, hook_sets: Iterable["HookSet"]) -> "HookSet":
        columns = zip(cls(), *hook_sets, strict=True)
        return cls._make(tuple(sorted(set().union(*column))) for column in columns)


@dataclasses.dataclass(frozen=True, eq=False)
class RequestHooks:
    """One request's hooks, checked against the model."""

    args: Mapping[Edit, Arguments]
    captures: Mapping[Site, Site]  # from the caller's name, whose layer may count from the end
    hook_set: HookSet  # that of its whole batch, so that the batch needs one program
