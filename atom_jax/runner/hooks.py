"""Bringing each request's hooks into the steps that it is part of."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, ArrayLike, Int, Shaped

from atom_jax.compiling import power_of_two
from atom_jax.hooks import LOGITS, Edit, HookSet, RequestHooks, Site, Snapshot, Token
from atom_jax.kernels.draw import Logits
from atom_jax.models.hooks import Activations, LayerHooks, Operands, edited
from atom_jax.sampling.draw import LastTokens
from atom_jax.scheduler import Admission, Plan

Table = tuple[Shaped[Array, "slots ..."], ...]  # an edit's small arguments


class Sharing(NamedTuple):
    """An edit's shared arrays in a step. Requests that bring the same ones are a group."""

    group: Int[ArrayLike, " tokens"] | None  # `None` if there is one group
    arrays: tuple[tuple[Array, ...], ...]  # each group's


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HookInputs:
    """A step's hooks, as an argument of its program. A step without any is another program."""

    slots: Int[ArrayLike, "edits tokens"]  # -1 where the token's request lacks the edit
    tables: tuple[Table, ...]
    hook_set: HookSet = dataclasses.field(metadata={"static": True})
    sharing: dict[int, Sharing] = dataclasses.field(default_factory=dict)  # by the edit's index

    def operands(self) -> list[Operands]:
        """Each edit's operands, less the shared arrays, which a program's output would copy."""
        each = zip(jnp.asarray(self.slots), self.tables, strict=True)
        return [Operands(slots >= 0, tuple(arg[slots] for arg in table)) for slots, table in each]

    def with_shared(self, operands: Sequence[Operands]) -> list[Operands]:
        whole = list(operands)
        for index, sharing in self.sharing.items():
            whole[index] = whole[index]._replace(group=sharing.group, shared=sharing.arrays)
        return whole

    def by_layer(self, token: Token, operands: Sequence[Operands]) -> dict[int, LayerHooks]:
        edits, captures = self.hook_set
        operands = self.with_shared(operands)

        def in_layer(layer: int) -> LayerHooks:
            own = [index for index, edit in enumerate(edits) if layer in edit.layers]
            return LayerHooks(
                token if own else None,
                tuple(operands[index] for index in own),
                tuple((edits[index].point, edits[index].function) for index in own),
                tuple(point for point, at in captures if at == layer),
            )

        return {layer: in_layer(layer) for layer in self.hook_set.layers}


class LogitsHooks(NamedTuple):
    """A step's logits processors. Their `slots` has an entry a row."""

    inputs: HookInputs
    last_read: Int[ArrayLike, "3 rows"]  # slot, position and id; for a decode's id, -1

    def __call__(self, logits: Logits, last_tokens: LastTokens) -> Logits:
        slots, positions, ids = jnp.asarray(self.last_read)
        token = Token(jnp.where(ids < 0, last_tokens[slots], ids), positions)
        each = self.inputs.with_shared(self.inputs.operands())
        with jax.named_scope("logits_processor"):
            for edit, operands in zip(self.inputs.hook_set.edits, each, strict=True):
                logits = edited(logits, edit.function, token, operands)
        return logits


@dataclasses.dataclass
class StepHooks:
    """The hooks that a step is given, and what they have captured so far."""

    layers: dict[int, HookInputs] = dataclasses.field(default_factory=dict)  # by a stage's first
    logits: LogitsHooks | None = None
    captured: dict[Site, Activations] = dataclasses.field(default_factory=dict)


@functools.partial(jax.jit, donate_argnums=0)
def _enter(table: Table, slot: Int[Array, ""], args: Sequence[Array]) -> Table:
    return tuple(column.at[slot].set(arg) for column, arg in zip(table, args, strict=True))


def _hook_sets(held: Iterable[RequestHooks | None]) -> Iterable[HookSet]:
    """The distinct hook sets, by identity: a batch shares one, which is slow to hash."""
    return {id(hooks.hook_set): hooks.hook_set for hooks in held if hooks}.values()


class HookStore:
    """Keeps the arguments of each slot's hooks on the stages whose layers use them."""

    def __init__(self, num_slots: int, stages: Sequence[tuple[range, Sharding]]) -> None:
        self._stages = stages
        self._held: list[RequestHooks | None] = [None] * num_slots
        self._has_hooks = np.zeros(num_slots, bool)
        self._has: dict[Edit, np.ndarray] = {}  # by slot
        self.tables: dict[tuple[int, Edit], Table] = {}
        # Shared arrays on the devices, by stage and digest. Admissions drop those not in use.
        self._uploaded: dict[tuple[int, bytes], Array] = {}
        self._recently_read: dict[tuple[int, bytes], Array] = {}

    def admit(self, admitted: Sequence[Admission]) -> None:
        changed = [a for a in admitted if a.request.hooks or self._has_hooks[a.slot]]
        if not changed:
            return
        self._uploaded, self._recently_read = self._recently_read, {}
        for admission in changed:
            slot, hooks = admission.slot, admission.request.hooks
            self._held[slot], self._has_hooks[slot] = hooks, hooks is not None
        self._keep_only(HookSet.union(_hook_sets(self._held)).edits)
        for admission in changed:
            slot, hooks = admission.slot, admission.request.hooks
            args = hooks.args if hooks else {}
            for edit, has in self._has.items():
                has[slot] = edit in args
            for (stage, edit), table in self.tables.items():
                if table and edit in args:
                    self.tables[stage, edit] = _enter(table, np.int32(slot), args[edit].own)

    def _keep_only(self, edits: Sequence[Edit]) -> None:
        slots, kept, last = len(self._held), self.tables, len(self._stages) - 1
        self._has = {edit: self._has.get(edit, np.zeros(slots, bool)) for edit in edits}
        self.tables = {}
        for stage, (layers, whole) in enumerate(self._stages):
            for edit in edits:
                if set(edit.layers) & set(layers) or (edit.point, stage) == (LOGITS, last):
                    self.tables[stage, edit] = kept.get((stage, edit)) or tuple(
                        jnp.zeros((slots, *shape), dtype, device=whole)
                        for shape, dtype in edit.own_types
                    )

    def hook_set(self, plan: Plan) -> HookSet | None:
        """The hooks of all of a plan's requests, or `None` if they have none."""
        if not self._has_hooks[plan.slots].any():
            return None
        return HookSet.union(_hook_sets(self._held[slot] for slot in plan.slots.tolist()))

    def _upload(self, stage: int, shared: Snapshot) -> Array:
        key = stage, shared.digest
        if key not in self._uploaded:
            _, whole = self._stages[stage]
            self._uploaded[key] = jax.device_put(shared.array, whole)
        self._recently_read[key] = self._uploaded[key]
        return self._uploaded[key]

    def _sharing(self, stage: int, edit: Edit, slots: np.ndarray, size: int) -> Sharing:
        """Group the step's requests by the shared arrays that they give this edit."""
        group_of_slot = np.zeros(len(self._held), np.int32)
        numbers: dict[tuple[bytes, ...], int] = {}
        groups: list[tuple[Array, ...]] = []
        for slot in np.unique(slots).tolist():
            hooks = self._held[slot]
            if hooks is None or (arguments := hooks.args.get(edit)) is None:
                continue
            group_of_slot[slot] = numbers.setdefault(arguments.shared_digests, len(groups))
            if len(numbers) > len(groups):
                groups.append(tuple(self._upload(stage, shared) for shared in arguments.shared))
        if not groups:  # the edit is that of other requests of the call
            _, whole = self._stages[stage]
            groups.append(tuple(jnp.zeros(*each, device=whole) for each in edit.shared_types))
        if len(groups) == 1:
            return Sharing(None, tuple(groups))
        # The count is part of the program's shape, so it is rounded up to a power of two.
        padding = power_of_two(len(groups)) - len(groups)
        group = np.pad(group_of_slot[slots], (0, size - len(slots)))
        return Sharing(group, (*groups, *groups[:1] * padding))

    def _inputs(self, stage: int, hook_set: HookSet, slots: np.ndarray, size: int) -> HookInputs:
        by_edit = np.full((len(hook_set.edits), size), -1, np.int32)
        for row, edit in zip(by_edit, hook_set.edits, strict=True):
            row[: len(slots)] = np.where(self._has[edit][slots], slots, -1)
        tables = tuple(self.tables[stage, edit] for edit in hook_set.edits)
        sharing = {
            index: self._sharing(stage, edit, slots, size)
            for index, edit in enumerate(hook_set.edits)
            if edit.shared_types
        }
        return HookInputs(by_edit, tables, hook_set, sharing)

    def for_step(self, hook_set: HookSet, plan: Plan, tokens: int, rows: int) -> StepHooks:
        return StepHooks(
            self._for_layers(hook_set, plan, tokens), self._for_logits(hook_set, plan, rows)
        )

    def _for_layers(self, hook_set: HookSet, plan: Plan, tokens: int) -> dict[int, HookInputs]:
        slots, found = plan.slots.repeat(plan.counts), {}
        for stage, (layers, _) in enumerate(self._stages):
            edits = tuple(edit for edit in hook_set.edits if set(edit.layers) & set(layers))
            captures = tuple(site for site in hook_set.captures if site[1] in layers)
            if edits or captures:
                found[layers.start] = self._inputs(stage, HookSet(edits, captures), slots, tokens)
        return found

    def _for_logits(self, hook_set: HookSet, plan: Plan, rows: int) -> LogitsHooks | None:
        if not (edits := tuple(edit for edit in hook_set.edits if edit.point == LOGITS)):
            return None
        ids: list[Any] = [-1] * plan.num_decodes + [chunk.tokens[-1] for chunk in plan.chunks]
        last_read = np.zeros((3, rows), np.int32)
        last_read[:, : plan.num_rows] = plan.slots, plan.starts + plan.counts - 1, ids
        inputs = self._inputs(len(self._stages) - 1, HookSet(edits), plan.slots, rows)
        return LogitsHooks(inputs, last_read)
