"""The weights by their paths. Here a quantised matrix is one weight, though of several leaves."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from atom_jax.kernels.quantized import Form, Quantized
from atom_jax.models.config import ModelConfig
from atom_jax.models.graph import Weights, graph_of
from atom_jax.sharding import Axes

Shape = tuple[int, ...]
Path = tuple[Any, ...]  # such as ("layers", 3, "mlp", "up", "kernel")
Forms = Mapping[Path, Form]  # of the quantised weights


def _is_weight(node: Any) -> bool:
    return isinstance(node, tuple | Quantized)


def _plain(keys: Any) -> Path:
    return tuple(key.key if hasattr(key, "key") else key.idx for key in keys)


def by_path(tree: Weights) -> dict[Path, Any]:
    return {_plain(keys): weight for keys, weight in jax.tree.leaves_with_path(tree, _is_weight)}


def map_weights(change: Callable[[Path, Any], Any], tree: Weights) -> Weights:
    return jax.tree.map_with_path(lambda keys, w: change(_plain(keys), w), tree, is_leaf=_is_weight)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def shapes_and_axes(config: ModelConfig) -> Weights:
    """A tree like the weights, with each one's shape and logical axes."""
    specs = graph_of(config).weight_specs
    return jax.tree.map(lambda spec: (spec.shape, spec.logical_axes), specs)


def layout_of(config: ModelConfig) -> dict[Path, tuple[Shape, Axes]]:
    return by_path(shapes_and_axes(config))


def quantizable(config: ModelConfig) -> dict[Path, Shape]:
    """The shapes of the matrices that the model can multiply by when they are quantised."""
    specs = by_path(graph_of(config).weight_specs)
    return {path: spec.shape for path, spec in specs.items() if spec.quantizable}


def kept_in_float32(config: ModelConfig) -> set[Path]:
    """The weights that are float32 whatever the model's dtype."""
    return {path for path, spec in by_path(graph_of(config).weight_specs).items() if spec.float32}


def forms_of(weights: Weights) -> Forms:
    return {path: w.form for path, w in by_path(weights).items() if isinstance(w, Quantized)}


def kinds_in(forms: Forms) -> list[str]:
    return sorted({form.kind for form in forms.values()})


def label(weight: Any, axes: Axes) -> Any:
    """The logical axes of each of a weight's leaves."""
    return weight.label(axes) if isinstance(weight, Quantized) else axes


def described(shape: Shape, axes: Axes, dtype: Any, form: Form | None) -> Any:
    """A weight with shapes for its leaves."""
    return form.shapes(shape, axes[0] == "experts") if form else jax.ShapeDtypeStruct(shape, dtype)
