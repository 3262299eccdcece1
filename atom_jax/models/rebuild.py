"""`with_architecture`: loaded weights in another model."""

import dataclasses
import logging

import jax
from flax import nnx
from jaxtyping import Array

from atom_jax.config import ParallelOptions
from atom_jax.kernels.quantized import Quantized
from atom_jax.models import paths, placing
from atom_jax.models.config import ModelConfig
from atom_jax.models.graph import graph_of, make_model
from atom_jax.models.params import Params
from atom_jax.models.paths import Path
from atom_jax.models.sharded import placed

logger = logging.getLogger("atom_jax")


def with_architecture(params: Params, architecture: type[nnx.Module], *, seed: int = 0) -> Params:
    """The same weights in a model of your own.

    A weight whose path the new model has too is kept, and not copied. The model's other weights
    start as its `__init__` makes them.

    Args:
        params: From `atom_jax.load`, on any mesh.
        architecture: A subclass of `atom_jax.models.Decoder`, or any NNX module class that is made
            as `architecture(config, rngs=rngs)` and has `embed`, `layers` and `head`.
        seed: For the new weights.

    Example:
        class MyModel(Decoder):
            layer_class = MyLayer

        atom_jax.generate(atom_jax.with_architecture(params, MyModel), "Rivers flow")
    """
    params = placed(params, ParallelOptions())
    assert params.layout is not None
    config = dataclasses.replace(params.config, architecture=architecture)
    old, specs = paths.by_path(params.weights), paths.by_path(graph_of(config).weight_specs)
    for path in (path for path in specs if path in old):
        name, spec = paths.dotted(path), specs[path]
        if old[path].shape != spec.shape:
            raise ValueError(
                f"{name} has the shape {spec.shape} in {architecture.__name__}, but "
                f"{old[path].shape} in these params. Give the new weight another name."
            )
        if isinstance(old[path], Quantized) and path[0] == "layers" and not spec.quantizable:
            raise ValueError(
                f"{name} is quantised, which {architecture.__name__} cannot multiply by. Use "
                "atom_jax's Linear there, or pass atom_jax.dequantize(params)."
            )
    if unused := [paths.dotted(path) for path in old if path not in specs]:
        logger.info("%d weights, such as %s, are not in the new model.", len(unused), unused[0])

    fresh = _initial_values(config.unpadded, [path for path in specs if path not in old], seed)
    wanted = placing.shapes(config, params.layout, params.dtype, paths.forms_of(params.weights))

    def weight(path: Path, like: jax.ShapeDtypeStruct) -> Array | Quantized:
        if path in old:
            return old[path]
        value, axes = fresh[path].astype(like.dtype), specs[path].logical_axes
        return placing.move(value, like, axes)

    return dataclasses.replace(params, config=config, weights=paths.map_weights(weight, wanted))


def _initial_values(config: ModelConfig, wanted: list[Path], seed: int) -> dict[Path, Array]:
    """Some weights of a newly made model. Under `jit`, the others are never computed."""

    @jax.jit
    def initialise() -> list[Array]:
        model = make_model(config, nnx.Rngs(seed))
        variables = dict(nnx.to_flat_state(nnx.state(model)))
        return [variables[path][...] for path in wanted]

    return dict(zip(wanted, initialise(), strict=True)) if wanted else {}
