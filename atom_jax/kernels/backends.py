"""An op's named backends, and the choice among them."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from atom_jax.compiling import power_of_two

# Sizes of FP8 arrays. Up to 4 GiB, Pallas's Triton takes signed 32-bit offsets.
UNADDRESSABLE = range(2**31 + 1, 2**32 + 1)

# What an op's backends judge a call by: the device, dtypes and sizes. Each op defines its own.
ProblemT = TypeVar("ProblemT")


@dataclasses.dataclass(frozen=True)
class Backend(Generic[ProblemT]):
    """One implementation of an op.

    Attributes:
        name: What users ask for it by.
        run: Called as the op's reference in its `xla.py` is.
        obstacle: Says why the backend cannot run a problem, or returns None if it can.
        outpaced: Says whether a later backend is faster for a problem, so that "auto" takes that.
    """

    name: str
    run: Callable[..., Any]
    obstacle: Callable[[ProblemT], str | None] = lambda problem: None
    outpaced: Callable[[ProblemT], bool] = lambda problem: False

    def takes(self, keyword: str) -> bool:
        """Whether `run` accepts this keyword argument, by its name or through `**`."""
        parameters = inspect.signature(self.run).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return takes_any or keyword in parameters


class Call(NamedTuple):
    """What calls of an op have in common if they share a tuned setting."""

    shape: str
    size: int  # the rows or tokens, rounded up to a power of two

    @classmethod
    def of(cls, shape: str, size: int) -> "Call":
        return cls(shape, power_of_two(size))


class Setting(NamedTuple):
    """The backend that was fastest for a call, and its tiles if they are not its usual ones."""

    call: Call
    backend: Backend
    tiles: Any = None


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The choice "auto", apart from the calls for which `atom-jax ablate` found better."""

    settings: tuple[Setting, ...]


Wanted: TypeAlias = str | Backend | Tuned  # a backend or its name, or "auto"


def is_auto(wanted: Wanted) -> bool:
    return wanted == "auto" or isinstance(wanted, Tuned)


class Op(Generic[ProblemT]):
    """The backends of one op. The built-in ones are given fastest first, the reference last."""

    def __init__(self, name: str, *built_in: Backend[ProblemT]) -> None:
        self.name, self.built_in = name, built_in
        self.backends = {backend.name: backend for backend in built_in}

    def register(self, name: str, run: Callable[..., Any]) -> None:
        """Add a user's backend, or replace it for engines made later. "auto" never picks it."""
        if name == "auto" or any(name == backend.name for backend in self.built_in):
            raise ValueError(f"{name!r} is a built-in {self.name} backend; choose another name.")
        self.backends[name] = Backend(name, run)

    def named(self, name: str) -> Backend[ProblemT]:
        """The backend of this name, or a `ValueError` that lists the names."""
        if name not in self.backends:
            known = ", ".join(["auto", *self.backends])
            raise ValueError(f"Unknown {self.name} backend {name!r}; choose one of {known}.")
        return self.backends[name]

    def obstacle(self, backend: Backend[ProblemT], problem: ProblemT) -> str | None:
        """Why the backend cannot run this problem, or None if it can."""
        return backend.obstacle(problem)

    def choose(
        self, wanted: Wanted, problem: ProblemT, call: Call | None = None
    ) -> Backend[ProblemT]:
        """The fastest backend that can run for "auto"; otherwise the wanted one, or an error."""
        if isinstance(wanted, Tuned):
            for measured, backend, tiles in wanted.settings:
                if measured == call and not self.obstacle(backend, problem):
                    run = functools.partial(backend.run, tiles=tiles) if tiles else backend.run
                    return dataclasses.replace(backend, run=run)
            wanted = "auto"
        if wanted == "auto":
            return next(
                b for b in self.built_in if not (self.obstacle(b, problem) or b.outpaced(problem))
            )
        backend = self.named(wanted) if isinstance(wanted, str) else wanted
        if obstacle := self.obstacle(backend, problem):
            raise ValueError(
                f"The {backend.name!r} {self.name} backend cannot run: {obstacle}. Use 'auto'."
            )
        return backend


def lazily(module: str, function: str) -> Callable[..., Any]:
    """A function of `atom_jax.kernels.<module>`, imported at first use: Pallas is slow to load."""

    def run(*arrays: Any, **options: Any) -> Any:
        found = getattr(importlib.import_module(f"atom_jax.kernels.{module}"), function)
        return found(*arrays, **options)

    return run


class DeviceInfo(NamedTuple):
    """What the kernels need to know of a device, for a process that does not have it."""

    platform: str
    device_kind: str
    compute_capability: str = ""
    core_count: int = 132  # a CPU, which only interprets kernels, counts as an H100
    shared_memory_per_block_optin: int = 0

    @classmethod
    def of(cls, device: Any) -> "DeviceInfo":
        return cls(**{name: getattr(device, name) for name in cls._fields if hasattr(device, name)})


_other_device: DeviceInfo | None = None


def lower_for(other: DeviceInfo | None) -> None:
    """Have this process build kernels for a GPU that it does not have, or with `None` its own."""
    global _other_device
    _other_device = other


def target_device() -> DeviceInfo:
    """The GPU that kernels are built for."""
    return _other_device or DeviceInfo.of(jax.local_devices()[0])


def multiprocessors() -> int:
    """The GPU's SM count."""
    return target_device().core_count


def is_roomy() -> bool:
    """Whether a block may have the shared memory of an A100 or an H100, and not just 99 KiB."""
    return target_device().shared_memory_per_block_optin >= 160 << 10


def dtype_obstacle(dtype: DTypeLike) -> str | None:
    """What keeps a kernel for 16-bit numbers from taking this dtype."""
    is_16_bit = dtype in (jnp.bfloat16, jnp.float16)
    return None if is_16_bit else f"it needs bfloat16 or float16, not {jnp.dtype(dtype)}"


def mosaic_obstacle(device: jax.Device) -> str | None:
    """What keeps any Mosaic kernel from running."""
    if getattr(device, "compute_capability", None) != "9.0":
        return f"it needs a Hopper GPU (H100, H200), and the device is {device.device_kind}"
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs JAX 0.11.2 or newer (so Python 3.12), and this is {jax.__version__}"
    return None


def triton_obstacle(
    device: jax.Device, dtype: DTypeLike = jnp.bfloat16, fp8_bytes: int = 0
) -> str | None:
    """What keeps any Triton kernel from running. `fp8_bytes` is the size of its FP8 array."""
    capability = getattr(device, "compute_capability", "")
    if "." not in capability or float(capability) < 8:  # AMD's are names, such as gfx942
        return f"it needs an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"
    if importlib.util.find_spec("jax.experimental.pallas.triton") is None:
        return f"it needs Pallas's Triton backend, which JAX {jax.__version__} does not have"
    if obstacle := dtype_obstacle(dtype):
        return obstacle
    if fp8_bytes and float(capability) < 8.9:
        return f"for FP8 it needs a GPU from Ada on, and the device is {device.device_kind}"
    if fp8_bytes in UNADDRESSABLE:
        return "it cannot address an FP8 array of between 2 and 4 GiB"
    return None
