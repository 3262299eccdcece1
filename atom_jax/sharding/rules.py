"""Models name their axes; only a table of rules says how they are split."""

import contextlib
import itertools
from collections.abc import Mapping
from types import MappingProxyType

from atom_jax.checks import refuse_unknown

Axes = tuple[str | None, ...]
Rules = Mapping[str, str | tuple[str, ...] | None]
Table = tuple[tuple[str, tuple[str, ...]], ...]  # checked rules, of the axes that are really split

MESH_AXES = "data", "pipeline", "context", "tensor"

# The first matmul of each sublayer is split by columns and the second by rows.
_MEGATRON = {
    "replicas": "data",  # whole copies of the model, each with its own pool
    "layers": "pipeline",
    "vocab": "tensor",
    "kv_heads": "tensor",  # the outputs of the qkv projection
    "cache_heads": "tensor",  # the KV pool, and attention itself
    "context": "context",  # each sequence's tokens, in the KV pool and in attention
    "heads": "tensor",  # the inputs of attention's output projection
    "mlp": "tensor",
    "experts": None,  # if split, whole experts; "mlp" otherwise splits each of them
    "dispatch": None,  # if split as "experts" is, tokens reach their experts by all-to-all
    "embed": None,  # a layer's matrices are stored split along it, and gathered for use
    "tokens": "context",  # a step's activations, where a matmul does not need them all
}
_SEQUENCE_PARALLEL = _MEGATRON | {"tokens": ("context", "tensor")}
_GATHERED = {"kv_heads": None, "heads": None, "mlp": None, "embed": "tensor"}

RULES: Mapping[str, Rules] = MappingProxyType(
    {
        "megatron": MappingProxyType(_MEGATRON),
        "sequence-parallel": MappingProxyType(_SEQUENCE_PARALLEL),
        "weight-gathered": MappingProxyType(_SEQUENCE_PARALLEL | _GATHERED),
    }
)
"""The built-in tables of sharding rules, by name. See docs/sharding.md#rules.

Example:
    rules = {**atom_jax.RULES["megatron"], "embed": "fsdp", "tokens": "fsdp"}
"""
# Only for a model with experts; to any other these are "sequence-parallel".
ALL_TO_ALL = "all-to-all"
_NAMED = {
    **RULES,
    ALL_TO_ALL: {**RULES["sequence-parallel"], "experts": "tensor", "dispatch": "tensor"},
}


def _named(rules: str | Rules | None) -> Rules:
    if rules is None or isinstance(rules, str):
        if (rules or "megatron") not in _NAMED:
            raise ValueError(
                f"Unknown rules {rules!r}; choose {', '.join(_NAMED)}, or pass a dict."
            )
        return _NAMED[rules or "megatron"]
    if not isinstance(rules, Mapping):
        raise TypeError(f"rules must be a name, or a dict of logical to mesh axes; got {rules!r}")
    refuse_unknown([str(axis) for axis in rules], _MEGATRON, "logical axis")
    return {"cache_heads": rules.get("kv_heads"), **rules}


def with_expert_parallel(rules: str | Rules | None, enabled: bool | None) -> Rules:
    """Enabled, whole experts lie on the tensor axis, unless the rules have a place for them."""
    named = _named(rules)
    if enabled is None or (enabled and named.get("experts")):
        return named
    return {**named, "experts": "tensor" if enabled else None, "dispatch": None}


def resolve(rules: str | Rules | None, shape: Mapping[str, int], experts: bool = False) -> Table:
    """Check rules against a mesh's shape. A mesh may lack any of `MESH_AXES`."""
    table = {}
    for axis, target in _named(rules).items():
        names = tuple(target) if isinstance(target, tuple | list) else (target,)
        for name in names:
            if name not in (None, *shape, *MESH_AXES) or names.count(name) > 1:
                raise ValueError(
                    f"The rules put {axis!r} on {target!r}, but the mesh has the axes "
                    f"{', '.join(shape)}. Name each at most once, or None."
                )
        if splitting := tuple(name for name in names if name and shape.get(name, 1) > 1):
            table[axis] = splitting
    if not experts:
        table.pop("experts", None)
        table.pop("dispatch", None)
    if (over := table.get("dispatch")) and (
        over != table.get("experts") or not set(over) <= set(table.get("tokens", ()))
    ):
        raise ValueError(
            "The rule for 'dispatch' must be that for 'experts', and 'tokens' must be split over "
            "those mesh axes too."
        )
    if set(table.get("context", ())) & set(table.get("cache_heads", ())):
        raise ValueError(
            "The rules for 'context' and 'cache_heads' both split the KV pool, so they need "
            "different mesh axes. To split it by context alone, set 'cache_heads' to None."
        )
    used = [name for names in table.values() for name in names]
    for name, size in shape.items():
        if size > 1 and name not in used:
            raise ValueError(
                f"No rule splits this model over the mesh axis {name!r}, so its {size} devices "
                "would repeat each other. Name it in rules=, or rename it to one that they use."
            )
    for axis in ("replicas", "layers"):
        if axis in table and (len(table[axis]) > 1 or used.count(table[axis][0]) > 1):
            raise ValueError(f"The rule for {axis!r} needs one mesh axis that no other rule uses.")
    return tuple(sorted(table.items()))


def name_of(table: Table, shape: Mapping[str, int]) -> str:
    """The name of the built-in rules that give this table, or "own"."""
    for name, enabled in [*itertools.product(RULES, (False, True)), (ALL_TO_ALL, True)]:
        with contextlib.suppress(ValueError):
            if resolve(with_expert_parallel(name, enabled), shape, enabled) == table:
                return name + " + experts" * (enabled and name in RULES)
    return "own"
