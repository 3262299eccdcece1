"""`shard`: the same model on other devices, or under other rules."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from atom_jax.config import ParallelOptions
from atom_jax.models import paths, placing
from atom_jax.models.params import Params
from atom_jax.sharding import Layout, Rules, make_layout
from atom_jax.startup import check_not_forked


def shard(
    params: Params,
    mesh: Any = None,
    rules: str | Rules | None = None,
    *,
    tensor_parallel_size: int | None = None,
    pipeline_parallel_size: int | None = None,
    data_parallel_size: int | None = None,
    context_parallel_size: int | None = None,
    pipeline_layers: Sequence[int] | None = None,
    enable_expert_parallel: bool | None = None,
) -> Params:
    """A copy of loaded weights in another layout. See docs/sharding.md.

    Args:
        mesh: A `jax.sharding.Mesh`. Given no mesh and no size, the weights keep theirs.
        rules: A name from `atom_jax.RULES`, "all-to-all", or a table from logical to mesh axes.
        tensor_parallel_size: As in vLLM. The sizes make a mesh, in place of `mesh`.
        pipeline_layers: How many layers each pipeline stage holds.

    Example:
        halves = atom_jax.shard(params, tensor_parallel_size=2)
    """
    options = ParallelOptions(
        mesh=mesh,
        rules=rules,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        data_parallel_size=data_parallel_size,
        context_parallel_size=context_parallel_size,
        pipeline_layers=pipeline_layers,
        enable_expert_parallel=enable_expert_parallel,
    )
    return placed(params, options)


def placed(params: Params, options: ParallelOptions) -> Params:
    """Check the tree, and put each leaf where it belongs; those already there are not copied."""
    check_not_forked()
    check_params(params)
    layout = _layout(params, options)
    new = placing.fitted(params.config, layout)
    wanted = placing.shapes(new, layout, params.dtype, paths.forms_of(params.weights))
    weights = jax.tree.map(placing.move, params.weights, wanted, params.logical_axes())
    return dataclasses.replace(params, weights=weights, config=new, layout=layout)


def check_params(params: Params) -> None:
    if not isinstance(params, Params):
        raise TypeError(f"Expected the Params from atom_jax.load; got {type(params).__name__}.")
    forms = paths.forms_of(params.weights)
    layout = paths.map_weights(
        lambda path, found: paths.described(found[0], found[1], "f4", forms.get(path)),
        paths.shapes_and_axes(params.config),
    )
    expected, found = (
        {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (layout, params.weights)
    )
    for path in (*expected, *found):
        theirs, ours = (getattr(tree.get(path), "shape", None) for tree in (found, expected))
        if theirs != ours:
            raise ValueError(
                f"params.weights{path} has the shape {theirs}, but the config calls "
                f"for {ours}. Change values only, or load another config."
            )
        if (
            path.endswith((".codes", ".zeros", ".order"))
            and found[path].dtype != expected[path].dtype
        ):
            raise ValueError(
                f"params.weights{path} is {found[path].dtype}, but belongs to a quantised matrix. "
                "Change only its scales, or work on atom_jax.dequantize(params)."
            )
    arrays = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array)]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        raise TypeError("Generation cannot be traced by jit or grad; atom_jax.forward can.")
    if any(array.is_deleted() for array in arrays):
        raise ValueError("These params were deleted or donated. Pass the updated ones.")


def _layout(params: Params, options: ParallelOptions) -> Layout:
    """What the options leave open stays as the weights lie now."""
    config, known = params.config, params.layout
    arrays = [leaf for leaf in jax.tree.leaves(params) if getattr(leaf, "committed", False)]
    devices = {device for array in arrays for device in array.sharding.device_set}
    if known is not None and devices and devices != set(known.devices):
        known = None  # `jax.device_put` has moved them since
    if options == ParallelOptions():
        if known is not None:
            return known
        if len(devices) == 1:
            return Layout(devices.pop(), (len(config.layers),))
    if not options.names_devices and known is not None and known.mesh is not None:
        given = {name: value for name, value in vars(options).items() if value is not None}
        options = dataclasses.replace(known.options, **given)
    elif not options.names_devices and len(devices) > 1:
        mesh, rules = _placed_by_hand(params)
        options = dataclasses.replace(options, mesh=mesh, rules=options.rules or rules)
    return make_layout(options, len(config.layers), placing.extents(config))


def _placed_by_hand(params: Params) -> tuple[Mesh, Rules]:
    """The mesh and the rules that the weights' own shardings imply."""
    meshes, rules = set(), {}

    def read(weight: Any, axes: Any) -> None:
        if isinstance(sharding := getattr(weight, "sharding", None), NamedSharding):
            meshes.add(sharding.mesh)
            rules.update({a: to for a, to in zip(axes, sharding.spec, strict=False) if a and to})

    jax.tree.map(read, params.weights, params.logical_axes())
    if len(meshes) != 1:
        raise ValueError(
            "These weights lie on several devices, but not on one mesh. "
            "Lay them out with atom_jax.shard(params, mesh)."
        )
    (mesh,) = meshes
    spare = set(mesh.axis_names).difference(jax.tree.leaves(rules))
    spare = {name for name in spare if mesh.shape[name] > 1}
    return mesh, rules | ({"replicas": min(spare)} if spare else {})  # type: ignore[return-value]
