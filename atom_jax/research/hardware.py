"""GPUs and interconnects, by their makers' data sheets."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from atom_jax.runner.memory import GIB


class Interconnect(NamedTuple):
    """The link between devices, as the planner sees it. `INTERCONNECTS` has the known ones.

    Attributes:
        bytes_per_s: From one device, in one direction.
        latency_s: The time of the smallest collective. The known links' are assumptions.

    Example:
        link = Interconnect("mine", 25e9, 30e-6)
        atom_jax.plan("llama-3.1-8b", tensor_parallel_size=2, interconnect=link)
    """

    name: str
    bytes_per_s: float
    latency_s: float


class Card(NamedTuple):
    """A GPU, as the planner sees it. `CARDS` has those that are known by name.

    Attributes:
        memory_bytes: Its memory, as the driver reports it, which is less than is advertised.
        bytes_per_s: Its memory's bandwidth.
        flops_per_s: Its rate for dense matmuls in 16 bits.
        interconnect: The name of its usual link, in `INTERCONNECTS`.

    Example:
        atom_jax.plan("llama-3.1-8b", card=Card("mine", 48e9, 1e12, 300e12))
    """

    name: str
    memory_bytes: float
    bytes_per_s: float
    flops_per_s: float
    interconnect: str = "pcie4"


INTERCONNECTS = {
    link.name: link
    for link in (
        Interconnect("nvlink4", 450e9, 10e-6),
        Interconnect("nvlink3", 300e9, 10e-6),
        Interconnect("pcie5", 63e9, 25e-6),
        Interconnect("pcie4", 31.5e9, 25e-6),
        Interconnect("infiniband", 50e9, 30e-6),
    )
}
"""The links that the planner's `interconnect=` knows by name."""
CARDS = {
    card.name: card
    for card in (
        Card("h100", 79.1 * GIB, 3.35e12, 989e12, "nvlink4"),
        Card("h200", 139.8 * GIB, 4.8e12, 989e12, "nvlink4"),
        Card("a100-80gb", 79.1 * GIB, 2.039e12, 312e12, "nvlink3"),
        Card("a100-40gb", 39.4 * GIB, 1.555e12, 312e12, "nvlink3"),
        Card("l40s", 44.4 * GIB, 864e9, 362e12),
        Card("l4", 22.0 * GIB, 300e9, 121e12),
        Card("rtx-4090", 23.5 * GIB, 1.008e12, 165e12),
    )
}
"""The GPUs that the planner's `card=` knows by name."""

Part = TypeVar("Part", Card, Interconnect)


def look_up(given: str | Part, known: Mapping[str, Part]) -> Part:
    """The known card or link of this name, or the user's own once it is checked."""
    kind = type(next(iter(known.values())))
    if isinstance(given, kind):
        if not all(isinstance(x, str) or x > 0 for x in given):  # type: ignore[operator]
            raise ValueError(f"Every figure of {given} must be above 0.")
        return given
    if not isinstance(given, str) or given.lower() not in known:
        raise ValueError(
            f"Unknown {kind.__name__.lower()} {given!r}; choose one of {', '.join(known)}, "
            f"or describe it with atom_jax.research.{kind.__name__}."
        )
    return known[given.lower()]
