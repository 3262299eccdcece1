"""`Params`: a model's weights as a pytree that knows which model it is."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from atom_jax import display
from atom_jax.models import paths
from atom_jax.models.config import GenerationDefaults, ModelConfig
from atom_jax.models.graph import Weights, graph_of, make_model
from atom_jax.models.layers.param import ShapesOnly
from atom_jax.sharding import Layout


@dataclasses.dataclass(frozen=True)
class _Metadata:
    config: ModelConfig
    generation: GenerationDefaults
    # Two loads of one tokenizer are unequal, and their weights should still make one tree.
    tokenizer: Any = dataclasses.field(compare=False, repr=False)
    layout: Layout | None = dataclasses.field(compare=False)
    # Compared, or a jitted update would return its weights with the rules of an earlier call.
    mesh_layout: Layout | None
    origin: Mapping[str, Any] | None = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Params:
    """A model's weights as a pytree, with its config and tokenizer as static metadata.

    Attributes:
        weights: Nested dicts of arrays, laid out as in docs/models.md#weights.
        config: The architecture and its sizes.
        generation: The checkpoint's defaults for sampling.
        tokenizer: The transformers tokenizer.
        layout: Where `load` or `shard` put the weights.
        origin: The checkpoint's JSON files by name, for `save`.

    Example:
        params = atom_jax.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        params.weights["layers"][0]["mlp"]["down"]["kernel"].shape
        shrunk = jax.tree.map(lambda weight: 0.9 * weight, params)
    """

    weights: Weights
    config: ModelConfig
    generation: GenerationDefaults = dataclasses.field(default_factory=GenerationDefaults)
    tokenizer: Any = None
    layout: Layout | None = None  # where `load` or `shard` put the weights
    origin: Mapping[str, Any] | None = None  # the checkpoint's JSON files by name, for `save`

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Weights]], _Metadata]:
        on_mesh = self.layout if self.layout and self.layout.mesh else None
        metadata = _Metadata(
            self.config, self.generation, self.tokenizer, self.layout, on_mesh, self.origin
        )
        return [(jax.tree_util.GetAttrKey("weights"), self.weights)], metadata

    @classmethod
    def tree_unflatten(cls, metadata: _Metadata, children: tuple[Weights]) -> "Params":
        return cls(
            weights=children[0],
            config=metadata.config,
            generation=metadata.generation,
            tokenizer=metadata.tokenizer,
            layout=metadata.layout,
            origin=metadata.origin,
        )

    @property
    def dtype(self) -> jnp.dtype:
        """The type that the model computes in: that of its token embeddings."""
        return self.weights["embed"]["tokens"].dtype

    def logical_axes(self) -> Weights:
        """A tree like `weights`, with a tuple of axis names for each array."""
        weights, specs = paths.by_path(self.weights), graph_of(self.config).weight_specs
        return paths.map_weights(
            lambda path, spec: paths.label(weights.get(path), spec.logical_axes), specs
        )

    def module(self) -> nnx.Module:
        """The model as a Flax NNX module with these weights in it, as for `nnx.display`."""
        model = nnx.eval_shape(lambda: make_model(self.config, ShapesOnly(0)))
        layers = dict(enumerate(self.weights["layers"]))
        return nnx.merge(nnx.graphdef(model), self.weights | {"layers": layers})

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self.weights)
        summary = f"{self.config.model_type}, {len(self.config.layers)} layers"
        if not leaves or not all(hasattr(leaf, "dtype") for leaf in leaves):
            return f"Params({summary}, {self.weights!r})"
        count = sum(math.prod(weight.shape) for weight in paths.by_path(self.weights).values())
        kinds = paths.kinds_in(paths.forms_of(self.weights))
        return f"Params({summary}, {count:,} {' and '.join([*kinds, str(self.dtype)])} weights)"

    def _repr_html_(self) -> str | None:
        """A row for each weight, with alike layers together."""
        if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(self.weights)):
            return None
        axes, sizes = paths.layout_of(self.config), collections.defaultdict(list)
        for path, weight in paths.by_path(self.weights).items():
            leaves = jax.tree.leaves(weight)
            name = paths.dotted(("layers", "*", *path[2:]) if path[0] == "layers" else path)
            names = ", ".join(axis or "-" for axis in axes.get(path, ((), ()))[1])
            split = getattr(getattr(leaves[0], "sharding", None), "spec", ())
            over = ", ".join("+".join(jax.tree.leaves(part)) or "-" for part in split)
            row = name, list(weight.shape), names, getattr(weight, "kind", leaves[0].dtype), over
            sizes[tuple(map(str, row))].append(sum(x.size * x.dtype.itemsize for x in leaves))
        rows = [(*row, len(each), f"{sum(each) / 2**20:,.1f}") for row, each in sizes.items()]
        header = "Weight", "Shape", "Axes", "Type", "Split over", "Count", "MiB"
        place = f" on {self.layout}" if self.layout and self.layout.mesh else ""
        return display.table(f"{self!r}{place}", header, rows)
