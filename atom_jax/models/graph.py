"""An architecture taken apart, as `nnx.split` does it: its structure here, its weights in `Params`.

Modules are put together again only while a function is traced, so no step walks a Flax graph.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx, traverse_util

from atom_jax.cache import CacheSpec, Paged, PagedKV, PartSpec, RecurrentState, SharedKV
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.decoder import Decoder, DecoderLayer
from atom_jax.models.fingerprint import Fingerprint, fingerprint, is_built_in
from atom_jax.models.layers import Attention
from atom_jax.models.layers.param import ShapesOnly
from atom_jax.models.rope import Rope
from atom_jax.sharding import Axes

# Nested dicts of arrays: `{"embed": ..., "layers": [...], "head": ...}`.
Weights = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """What a module says of one of its weights."""

    shape: tuple[int, ...]
    logical_axes: Axes
    quantizable: bool
    float32: bool = False
    neutral: float | None = None
    on_host: bool = False
    adaptable: bool = False  # whether it is a `Linear`'s kernel


@dataclasses.dataclass(frozen=True, eq=False)
class ModuleGraph:
    """The embedding, a layer or the head, without its weights.

    Layers that are built alike share one, so they are traced once. It is compared by identity,
    which is quick enough for every launch.
    """

    graphdef: nnx.GraphDef
    weight_specs: Weights  # with a `WeightSpec` for each array
    classes: tuple[type, ...]  # of the module and of those inside it
    ropes: tuple[Rope, ...]
    hook_points: frozenset[str]
    cache_spec: CacheSpec
    attention_features: tuple[str, ...]  # `AttentionVariant.features`, of all its attention

    @property
    def cache_parts(self) -> tuple[PartSpec, ...]:
        """`cache_spec` as a tuple. Most layers have one part."""
        return _parts_of(self.cache_spec)

    def bind(self, weights: Weights) -> Any:
        """The Flax module, with these weights in it."""
        return nnx.merge(self.graphdef, weights)

    @property
    def is_built_in(self) -> bool:
        """Whether all of its code is this package's own."""
        return all(map(is_built_in, self.classes))

    @property
    def takes_output_rows(self) -> bool:
        """Whether the layer is known to work with `Context.output_rows`."""
        return self.classes[0].__call__ is DecoderLayer.__call__ and self.is_built_in


@dataclasses.dataclass(frozen=True, eq=False)
class ModelGraph:
    """A model's structure. Compiled programs are keyed by it, and an edit makes a new one."""

    config: ModelConfig
    embed: ModuleGraph
    layers: tuple[ModuleGraph, ...]
    head: ModuleGraph

    @property
    def modules(self) -> list[ModuleGraph]:
        """The distinct modules among this graph's parts."""
        return list(dict.fromkeys([self.embed, *self.layers, self.head]))

    @property
    def is_built_in(self) -> bool:
        """Whether it runs none of a user's code."""
        return all(module.is_built_in for module in self.modules)

    @property
    def cache_specs(self) -> tuple[Paged, ...]:
        """Those of the layers that keep something for each token, in order."""
        return tuple(spec for spec in self.cache_parts if isinstance(spec, Paged))

    @functools.cached_property
    def cache_parts(self) -> tuple[PartSpec, ...]:
        """All the layers' parts, in order. Here a `SharedKV` counts parts, not layers."""
        parts = (part for layer in self.layers for part in layer.cache_parts)
        return tuple(
            SharedKV(self._first_parts[part.layer]) if isinstance(part, SharedKV) else part
            for part in parts
        )

    def pages_read(self, part: PartSpec) -> Paged | None:
        """What one of `cache_parts` attends to: its own pages, another layer's, or none."""
        owned = self.cache_parts[part.layer] if isinstance(part, SharedKV) else part
        return owned if isinstance(owned, Paged) else None

    def parts_of(self, layers: range) -> range:
        """Where these layers' parts are among `cache_parts`."""
        return range(self._first_parts[layers.start], self._first_parts[layers.stop])

    @functools.cached_property
    def _first_parts(self) -> list[int]:
        return [0, *itertools.accumulate(len(layer.cache_parts) for layer in self.layers)]

    @property
    def has_layer_inputs(self) -> bool:
        """Whether the embedding has an input for each layer, beside the residual stream."""
        return hasattr(self.embed.classes[0], "layer_inputs")

    @property
    def weight_specs(self) -> Weights:
        """A tree like the weights, with a `WeightSpec` for each."""
        layers = [layer.weight_specs for layer in self.layers]
        return {"embed": self.embed.weight_specs, "layers": layers, "head": self.head.weight_specs}

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return tuple(dict.fromkeys(rope for module in self.modules for rope in module.ropes))

    @property
    def rope_switch(self) -> int | None:
        """The length past which LongRoPE turns a whole sequence by other angles, if it is used."""
        return next((rope.switch for rope in self.ropes if rope.switch), None)

    def __repr__(self) -> str:
        return f"ModelGraph({architecture_of(self.config).__name__}, {len(self.layers)} layers)"


class _Built(NamedTuple):
    graph: ModelGraph
    classes: list[type]
    code: Fingerprint


_built: dict[ModelConfig, _Built] = {}


def _parts_of(spec: CacheSpec) -> tuple[PartSpec, ...]:
    return spec if isinstance(spec, tuple) else (spec,)


def architecture_of(config: ModelConfig) -> type[nnx.Module]:
    """The module class that a config is built into."""
    return config.architecture or Decoder


def make_model(config: ModelConfig, rngs: nnx.Rngs) -> Decoder:
    """A config's model with fresh weights. A user's own has the attributes of a `Decoder`."""
    architecture: Any = architecture_of(config)
    return architecture(config, rngs=rngs)


def graph_of(config: ModelConfig) -> ModelGraph:
    """The structure of a config's model. It is built again if the model's code has changed."""
    known = _built.get(config)
    if known is not None and fingerprint(known.classes) == known.code:
        return known.graph
    graph = _build_standard(config) or _build(config)
    classes = [architecture_of(config), Context, Rope]
    classes += [cls for module in graph.modules for cls in module.classes]
    _built[config] = _Built(graph, classes, fingerprint(classes))
    return graph


def _build_standard(config: ModelConfig) -> ModelGraph | None:
    """The unedited standard decoder's graph, or `None` for any other model.

    Flax takes milliseconds to make a layer, and here equal `LayerConfig`s make equal layers. So
    one of each is enough.
    """
    if config.architecture is not None or not is_built_in(Decoder):
        return None
    kinds = tuple(dict.fromkeys(config.layers))
    short = _build(dataclasses.replace(config, layers=kinds, kv_scales=()))
    if not short.is_built_in:
        return None
    graph_of_kind = dict(zip(kinds, short.layers, strict=True))
    layers = tuple(graph_of_kind[layer] for layer in config.layers)
    return ModelGraph(config, short.embed, layers, short.head)


def _build(config: ModelConfig) -> ModelGraph:
    graphs = []

    def build() -> None:
        model = make_model(config, ShapesOnly(0))
        _check_model(model, config)
        graphs.extend(_split([model.embed, *model.layers, model.head]))

    jax.eval_shape(build)  # so that no array is made
    embed, *layers, head = graphs
    if "tokens" not in embed.weight_specs:
        raise TypeError("A model's embed needs a weight named tokens, the table of embeddings.")
    return ModelGraph(config, embed, tuple(layers), head)


def _check_model(model: Any, config: ModelConfig) -> None:
    name, parts = type(model).__name__, {"embed", "layers", "head"}
    if missing := sorted(parts - vars(model).keys()):
        raise TypeError(f"{name} has no {missing[0]}. A model has embed, layers and head.")
    if callable(model):
        raise TypeError(
            f"{name}.__call__ would never be called: the engine runs embed, each layer and head. "
            "Move its maths into them, and call atom_jax.forward for the logits."
        )
    for attribute, value in vars(model).items():
        if attribute not in parts and isinstance(value, nnx.Module | nnx.Variable):
            raise TypeError(
                f"{name}.{attribute} would never be called. Move it into embed, a layer or head."
            )
    if len(model.layers) != len(config.layers):
        raise ValueError(
            f"{name} has {len(model.layers)} layers, but config.layers describes "
            f"{len(config.layers)}. Make one for each."
        )
    for index, layer in enumerate(model.layers):
        spec: Any = getattr(layer, "cache_spec", "missing")
        if isinstance(spec, SharedKV) and not (
            0 <= spec.layer < index and isinstance(model.layers[spec.layer].cache_spec, PagedKV)
        ):
            raise TypeError(
                f"Layer {index} has the cache_spec {spec}, but that is no earlier layer with keys "
                "and values of its own."
            )
        kinds = Paged | RecurrentState if isinstance(spec, tuple) else PartSpec
        if spec == () or not all(isinstance(part, kinds) for part in _parts_of(spec)):
            raise TypeError(
                f"{type(layer).__name__} needs a cache_spec: its attention's, or None if it keeps "
                "nothing between steps."
            )


def _split(modules: list[nnx.Module]) -> list[ModuleGraph]:
    distinct: dict[tuple[object, ...], ModuleGraph] = {}
    graphs = []
    for module in modules:
        _check_state(module)
        graphdef, state = nnx.split(module)
        specs = {path: _spec(value) for path, value in nnx.to_flat_state(state)}
        key = graphdef, *specs.values()
        if key not in distinct:
            distinct[key] = _describe(module, graphdef, specs)
        graphs.append(distinct[key])
    return graphs


def _check_state(module: nnx.Module) -> None:
    for _, child in nnx.iter_modules(module):
        for name, value in vars(child).items():
            is_state = isinstance(value, nnx.Variable | nnx.Rngs | jax.Array | np.ndarray)
            if is_state and not isinstance(value, nnx.Param):
                raise TypeError(
                    f"{type(child).__name__}.{name} is state that is no nnx.Param, which the "
                    "engine would not keep. Make it one, or compute it in __call__."
                )


def _spec(value: nnx.Variable) -> WeightSpec:
    """A plain `nnx.Param`, such as `nnx.Linear` makes, has no named axes and is never split."""
    metadata = value.get_metadata()
    axes = metadata.get("logical_axes", (None,) * value.ndim)
    return WeightSpec(
        shape=value.shape,
        logical_axes=tuple(axes),
        quantizable=metadata.get("quantizable", False),
        float32=metadata.get("float32", False),
        on_host=metadata.get("on_host", False),
        adaptable=metadata.get("adaptable", False),
        neutral=metadata.get("neutral"),
    )


def _describe(
    module: nnx.Module, graphdef: nnx.GraphDef, specs: dict[tuple[Any, ...], WeightSpec]
) -> ModuleGraph:
    inside = [module, *(child for _, child in nnx.iter_modules(module) if child is not module)]
    attributes = [value for child in inside for value in vars(child).values()]
    variants = [child.variant() for child in inside if isinstance(child, Attention)]
    return ModuleGraph(
        graphdef=graphdef,
        weight_specs=traverse_util.unflatten_dict(specs),
        classes=tuple(dict.fromkeys(map(type, inside))),
        ropes=tuple(value for value in attributes if isinstance(value, Rope)),
        hook_points=frozenset(["residual"]).union(
            *(getattr(child, "hook_points", ()) for child in inside)
        ),
        cache_spec=getattr(module, "cache_spec", None),
        attention_features=tuple(sorted({name for v in variants for name in v.features})),
    )
