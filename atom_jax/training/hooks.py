"""`capture=` and `interventions=` of the differentiable pass: checked, traced and laid out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from atom_jax.hooks import PATTERN, BatchToken, Intervention, Site, parse_capture, parse_list
from atom_jax.models import Params
from atom_jax.models.differentiable import Pass
from atom_jax.models.graph import graph_of
from atom_jax.models.hook_points import layers_at, layers_by_value, sites_of
from atom_jax.models.hook_tracing import explaining, trace
from atom_jax.models.hooks import Activations, PassEdit, PassHooks

BatchActivations = dict[Site, Shaped[Array, "batch ..."]]


class CallHooks(NamedTuple):
    """One call's hooks."""

    hooks: PassHooks | None
    names: dict[Site, Site] | None  # the caller's for each site; none if nothing is captured

    @classmethod
    def of(
        cls, params: Params, capture: Mapping | None, interventions: Any, dtype: Any, length: int
    ) -> "CallHooks":
        graph, edits, arrays = graph_of(params.config), [], []
        names = None if capture is None else sites_of(parse_capture(capture), graph, "capture")
        given = [] if interventions is None else interventions
        for hook in parse_list("interventions", given, Intervention):
            layers = {*layers_at(hook.point, hook.layers, graph, "interventions").values()}
            sizes = graph, dtype or params.dtype, length if hook.point == PATTERN else 1
            args = tuple(map(jnp.asarray, hook.args))
            types = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
            for value, alike in layers_by_value(hook.point, layers, *sizes).items():
                with explaining(hook, value, "interventions"):
                    traced, closed_over = trace(hook.function, value, types, token=BatchToken)
                edits.append(PassEdit(hook.point, alike, traced))
                arrays.append((*args, *closed_over))
        if not (names or edits):
            return cls(None, names)
        captures = tuple(sorted(set((names or {}).values())))
        return cls(PassHooks(tuple(arrays), tuple(edits), captures), names)

    def beside(self, result: Any, activations: BatchActivations) -> Any:
        """What the call returns: with `capture`, the activations too, by the caller's names."""
        if self.names is None:
            return result
        return result, {name: activations[site] for name, site in self.names.items()}


def by_row(
    captured: dict[Site, Activations], how: Pass, batch: int, length: int
) -> BatchActivations:
    """Each as `[batch, length, ...]`, but a pattern as `[batch, heads, query, key]`."""

    def laid_out(point: str, flat: Activations) -> Array:
        rows = how.as_rows(flat, batch, length)
        rows = rows.astype(jnp.float32) if jnp.issubdtype(rows.dtype, jnp.floating) else rows
        return rows.swapaxes(1, 2) if point == PATTERN else rows

    return {site: laid_out(site[0], flat) for site, flat in captured.items()}


def cut_to(length: int, activations: BatchActivations) -> BatchActivations:
    """The activations of the first `length` positions."""
    return {
        site: x[:, :, :length, :length] if site[0] == PATTERN else x[:, :length]
        for site, x in activations.items()
    }
