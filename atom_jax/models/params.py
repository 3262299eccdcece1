"""`Params`: a model's weights as a pytree that knows which model it is."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from atom_jax import display
from atom_jax.models import paths, transformer
from atom_jax.models.attending import Dense
from atom_jax.models.config import GenerationDefaults, ModelConfig
from atom_jax.models.layers import Hidden
from atom_jax.models.transformer import Weights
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
    """The leaves are the weights; the rest rides along as static metadata."""

    weights: Weights
    config: ModelConfig
    generation: GenerationDefaults = dataclasses.field(default_factory=GenerationDefaults)
    tokenizer: Any = None
    layout: Layout | None = None  # where `load` or `shard` put the weights
    origin: Mapping[str, Any] | None = None  # the checkpoint's JSON files by name, for `save`

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Weights]], _Metadata]:
        on_mesh = self.layout if self.layout and self.layout.mesh else None
        carried = self.config, self.generation, self.tokenizer, self.layout
        metadata = _Metadata(*carried, on_mesh, self.origin)
        return [(jax.tree_util.GetAttrKey("weights"), self.weights)], metadata

    @classmethod
    def tree_unflatten(cls, metadata: _Metadata, children: tuple[Weights]) -> "Params":
        config, generation, tokenizer, layout, _, origin = vars(metadata).values()
        return cls(children[0], config, generation, tokenizer, layout, origin)

    @property
    def dtype(self) -> jnp.dtype:
        """The type that the model computes in: that of its token embeddings."""
        return self.weights["embed"]["tokens"].dtype

    def logical_axes(self) -> Weights:
        """A tree like `weights`, with a tuple of axis names for each array."""
        axes = transformer.map_layout(lambda weight: weight.logical_axes, self.config)
        weights = paths.by_path(self.weights)
        return paths.map_weights(lambda path, names: paths.label(weights.get(path), names), axes)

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


def forward(
    params: Params, tokens: Int[ArrayLike, "batch tokens"]
) -> Float[Array, "batch tokens vocab"]:
    """Logits at every position, from the engine's own layers with no cache. Pad on the right."""
    check_one_program(params)
    return _forward(params, tokens)


def unembed(params: Params, residual: Float[ArrayLike, "... embed"]) -> Float[Array, "... vocab"]:
    """The logits that the model would give if this were its last layer's output: the logit lens."""
    x = jnp.asarray(residual, params.dtype)
    if x.shape[-1:] != (params.config.hidden_size,):
        raise ValueError(
            f"residual must be [..., {params.config.hidden_size}]; got shape {x.shape}"
        )
    check_one_program(params)
    return _unembed(params, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def check_one_program(params: Params) -> None:
    if not isinstance(params, Params):
        raise TypeError(f"Expected the Params from atom_jax.load; got {type(params).__name__}.")
    leaves = [leaf for leaf in jax.tree.leaves(params) if not isinstance(leaf, jax.core.Tracer)]
    placed = [leaf for leaf in leaves if getattr(leaf, "committed", False)]
    if len({frozenset(leaf.sharding.device_set) for leaf in placed}) > 1:
        raise ValueError(
            "This runs as one program, but the weights lie on different devices, as a pipeline's "
            "do. Lay them out without stages: atom_jax.shard(params, tensor_parallel_size=...)."
        )


@jax.jit
def _forward(
    params: Params, tokens: Int[ArrayLike, "batch tokens"]
) -> Float[Array, "batch tokens vocab"]:
    return _unembed(params, final_hidden(params, jnp.asarray(tokens)))


@jax.jit
def _unembed(params: Params, x: Hidden) -> Float[Array, "... vocab"]:
    return transformer.head(params.config, params.weights, x, Dense.ops)


def _rematerialised(run: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
    return jax.checkpoint(functools.partial(run, **static))(*arrays)


def final_hidden(
    params: Params, tokens: Int[Array, "batch tokens"], remat: bool = False
) -> Float[Array, "batch tokens embed"]:
    config, weights = params.config, params.weights
    if tokens.ndim != 2 or tokens.shape[1] > config.context_length:
        raise ValueError(
            f"tokens must be [batch, at most {config.context_length}]; got shape {tokens.shape}"
        )
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    x = transformer.embed(config, weights, tokens, positions, Dense.ops)
    rotation, attending = transformer.rotation_at(config, positions), Dense(config.kv_copies)
    call = _rematerialised if remat else operator.call
    return transformer.run_layers(config, weights, x, rotation, attending, call=call)[0]
