"""New weights in the form of those that an engine's programs were compiled for."""

import dataclasses
from typing import Any

import jax

from atom_jax.models import paths, placing
from atom_jax.models.params import Params
from atom_jax.models.sharded import check_params


def _by_key(params: Params) -> dict[str, Any]:
    """The shapes that the leaves have without a mesh's copies and padding."""
    forms = paths.forms_of(params.weights)
    return {
        "".join(f"[{part!r}]" for part in path): f"{forms[path].kind if path in forms else 'plain'}"
        f" with the shape {shape}"
        for path, (shape, _) in paths.layout_of(params.config.unpadded).items()
    }


def _check_same_model(params: Params, current: Params) -> None:
    ours, theirs = current.config.unpadded, params.config.unpadded
    kinds = [
        {p: form.kind for p, form in paths.forms_of(x.weights).items()} for x in (params, current)
    ]
    if ours == theirs and kinds[0] == kinds[1]:
        return
    given, held = _by_key(params), _by_key(current)
    for key in (*held, *given):
        if given.get(key) != held.get(key):
            raise ValueError(
                f"params.weights{key} is {given.get(key, 'missing')}, but the engine's is "
                f"{held.get(key, 'missing')}. Pass the engine's model, quantised as it is, or "
                "start another engine."
            )
    name = next(name for name, value in vars(ours).items() if vars(theirs)[name] != value)
    raise ValueError(
        f"params.config.{name} is {vars(theirs)[name]!r:.200}, but the engine's is "
        f"{vars(ours)[name]!r:.200}. Only weights can be updated: start another engine."
    )


def in_place_of(current: Params, params: Params, copy: bool) -> Params:
    """`current` with the values of `params`. A leaf that has the right form is shared, unless
    `copy`. Of `current`'s arrays only the types are read, so they may have been donated."""
    check_params(params)
    _check_same_model(params, current)

    def fit(path: Any, held: jax.Array, leaf: Any, axes: Any) -> jax.Array:
        fitted = leaf
        if leaf.dtype != held.dtype or getattr(leaf, "weak_type", False):
            fitted = jax.lax.convert_element_type(leaf, held.dtype)
        fitted = placing.move(fitted, held, axes)
        if fitted.shape != held.shape:
            raise ValueError(
                f"params.weights{jax.tree_util.keystr(path)} has the shape {leaf.shape}, but the "
                f"engine's has {held.shape}. Quantise with the engine's group size."
            )
        # Even a move to other devices keeps the buffers that lie right already.
        shared = copy and leaf.dtype == held.dtype
        return jax.device_put(fitted, may_alias=False) if shared else fitted

    ours, theirs = (dict(jax.tree.leaves_with_path(p.weights)) for p in (current, params))
    if odd := [path for path in (*ours, *theirs) if (path in ours) != (path in theirs)]:
        raise ValueError(
            f"params.weights{jax.tree_util.keystr(odd[0])} is in only one of these params and the "
            "engine's. Quantise them alike."
        )
    weights = jax.tree.map_with_path(fit, current.weights, params.weights, params.logical_axes())
    return dataclasses.replace(current, weights=weights)
