"""Collectives: how they are read from a compiled program's text, and their predicted time."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from atom_jax.research.hardware import Interconnect

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_INSTRUCTION = re.compile(rf" = (?P<result>.+?) (?P<kind>{_KINDS})(?:-start)?\((?P<rest>.*)")
_ARRAY = re.compile(r"([a-z]+)\d*\[([\d,]*)\]")
# An op's name has its scopes, or the path of the weight that it moves.
_SCOPES = re.compile(r"\b(embed|attention|delta_net|mlp|experts|head|logits)[/\\']")
_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) \(.*\{$", re.MULTILINE)
_CALL = re.compile(r"(?:body|calls|to_apply)=%?([\w.-]+)(?:.*known_trip_count\W+n\W+(\d+))?")
_LINK_SHARE = 0.75  # of an interconnect's bandwidth that a collective gets; an assumption
_PASSES = {"all-reduce": 2}  # a ring reduces, and then gathers
IN_EVERY_LAYER = "attention", "delta_net", "mlp", "experts"


class Collective(NamedTuple):
    """An exchange of one array among devices, such as an all-reduce."""

    kind: str
    part: str  # embed, one of IN_EVERY_LAYER, head, logits, or hidden for its output
    shape: tuple[int, ...]  # on one device: before or after, whichever is larger
    dtype: str
    devices: int
    times: int = 1  # in a microbatch's pass

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def seconds(self, link: Interconnect) -> float:
        """The predicted time of all its repeats. None is taken to overlap with computing."""
        share = (self.devices - 1) / self.devices * _PASSES.get(self.kind, 1)
        sent = self.bytes * (1 if self.kind in ("collective-permute", "hand-over") else share)
        return self.times * (link.latency_s + sent / (link.bytes_per_s * _LINK_SHARE))


def _group_size(attributes: str, devices: int) -> int:
    """XLA lists the groups, or gives their count and size, or names axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(iota[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\][^{]*\{(.*?)\}", attributes):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return devices


def _instructions(hlo: str) -> Iterator[str]:
    """A program's lines, each as often as it runs. A loop of unknown length counts once."""
    before, *named = _COMPUTATION.split(hlo)
    yield from before.splitlines()
    runs = collections.Counter[str]()
    for name, body in zip(named[-2::-2], named[::-2], strict=True):  # callers come last
        times = runs[name] or 1
        for callee, trips in _CALL.findall(body):
            runs[callee] += times * int(trips or 1)
        yield from [line for line in body.splitlines() if _INSTRUCTION.search(line)] * times


def parse(hlo: str, dtype: str, devices: int, vocab: int) -> Iterator[Collective]:
    """A program's collectives, each as often as it runs.

    The CPU compiler widens 16-bit floats, so all are given `dtype`, but for the logits and for what
    attention merges from the parts of a split context.
    """
    for found in filter(None, map(_INSTRUCTION.search, _instructions(hlo))):
        kind, group = found["kind"], _group_size(found["rest"], devices)
        part, arrays = ["hidden", *_SCOPES.findall(found["rest"])][-1], []
        for element, sizes in _ARRAY.findall(found["result"]):
            shape = [int(size) for size in sizes.split(",") if size]
            if kind == "reduce-scatter":
                shape[int(re.findall(r"dimensions=\{(\d+)", found["rest"])[0])] *= group
            arrays.append((element, tuple(shape)))
        if kind == "all-to-all" and len(arrays) > 1:  # a piece for each device
            arrays = [(arrays[0][0], (len(arrays), *(n for n in arrays[0][1] if n > 1)))]
        for element, sizes in arrays:
            is_drawn_from = part == "logits" and sizes[-1:] == (vocab,)
            is_wide = is_drawn_from or "/paged_attention/" in found["rest"]
            name = "int32" if element not in ("f", "bf") else "float32" if is_wide else dtype
            yield Collective(kind, part, sizes, name, group)
