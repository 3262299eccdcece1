"""The engine's ops, one in each folder: an XLA reference that defines it, and faster backends."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax

from atom_jax.kernels.backends import Backend, Op, Wanted, is_auto
from atom_jax.kernels.draw import DRAW
from atom_jax.kernels.experts import EXPERTS
from atom_jax.kernels.flash_attention import FLASH_ATTENTION
from atom_jax.kernels.linear import LINEAR
from atom_jax.kernels.paged_attention import ATTENTION
from atom_jax.kernels.recurrence import DELTA_RULE
from atom_jax.kernels.rope_cache import ROPE_CACHE
from atom_jax.kernels.routing import ROUTING
from atom_jax.kernels.tuning import read_tuning

__all__ = ["OPS", "Backend", "Kernels", "register_attention_backend", "register_backend"]

OPS: dict[str, Op] = {
    op.name: op
    for op in (ATTENTION, FLASH_ATTENTION, DELTA_RULE, LINEAR, ROUTING, EXPERTS, ROPE_CACHE, DRAW)
}
TUNABLE = "attention", "delta_rule", "linear", "experts"  # the others take little of a step


def _op(name: str) -> Op:
    if name not in OPS:
        raise ValueError(f"Unknown op {name!r}; choose one of {', '.join(OPS)}.")
    return OPS[name]


def register_backend(op: str, name: str, run: Callable[..., Any]) -> None:
    """Add a backend of your own to an op, for `kernel_backends={op: name}`.

    Args:
        op: One of `OPS`, such as "attention" or "linear". docs/kernels.md lists them.
        name: Any name but a built-in backend's. Using it again replaces the backend in engines
            that are made later.
        run: A function that is called as the op's reference in its `xla.py` is.

    Example:
        atom_jax.register_backend("linear", "mine", my_linear)
        llm = atom_jax.LLM(model, kernel_backends={"linear": "mine"})
    """
    _op(op).register(name, run)


def register_attention_backend(name: str, run: Callable[..., Any]) -> None:
    """Add an attention backend of your own, for `attention_backend=name`.

    Args:
        name: Any name but a built-in backend's.
        run: A function `run(queries, pages, batch, *, scale, window)`. It is also passed
            `soft_cap`, `slopes` or `sinks` for a model that has them, and is refused for such a
            model if it does not take that keyword.

    Example:
        atom_jax.register_attention_backend("mine", my_attention)
        llm = atom_jax.LLM(model, attention_backend="mine")
    """
    ATTENTION.register(name, run)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """An engine's backend for each op. "auto" is settled at each call."""

    device: jax.Device | None = None
    attention: Wanted = "auto"
    flash_attention: str | Backend = "auto"
    delta_rule: Wanted = "auto"
    linear: Wanted = "auto"
    routing: str | Backend = "auto"
    experts: Wanted = "auto"
    rope_cache: str | Backend = "auto"
    draw: str | Backend = "auto"
    prefetch: bool = False  # that of `linear`
    differentiable: bool = False  # whether the matmuls must have gradients
    batch_invariant: bool = False  # whether what lies between the ops must keep a fixed order too

    @classmethod
    def named(cls, device: jax.Device | None, names: Mapping[str, str]) -> "Kernels":
        """The choice of backends for `{op: backend name}`. Ops that it leaves out get "auto"."""
        ops = {_op(op): name for op, name in names.items()}
        chosen: dict[str, Any] = {op.name: op.named(n) for op, n in ops.items() if n != "auto"}
        return cls(device, **chosen)

    def tuned(self, report: str | os.PathLike[str] | Mapping[str, Any]) -> "Kernels":
        """These, with the best settings in a report of `atom-jax ablate` in place of "auto"."""
        gpu = (self.device or jax.devices()[0]).device_kind
        found = read_tuning(report, gpu, {op: OPS[op] for op in TUNABLE})
        chosen: dict[str, Any] = {
            op: each for op, each in found.items() if getattr(self, op) == "auto"
        }
        return dataclasses.replace(self, **chosen)

    @property
    def built_in(self) -> bool:
        """Whether no op uses a backend that a user registered."""
        chosen = ((op, getattr(self, name)) for name, op in OPS.items())
        return all(is_auto(backend) or backend in op.built_in for op, backend in chosen)
