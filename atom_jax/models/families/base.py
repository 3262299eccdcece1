"""A family says how its config and its tensor names map on to the shared layers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from flax import nnx
from jaxtyping import Float

from atom_jax.models.config import ModelConfig
from atom_jax.models.paths import Path, Shape, dotted

HFConfig: TypeAlias = Any  # transformers' config object, whose fields differ by `model_type`
Pieces = Sequence[np.ndarray | Sequence[np.ndarray]]


class Source(NamedTuple):
    """The stored tensors that make one weight, with their shapes, and how they make it.

    `pieces` takes views of the tensors, so that a device can read its slice alone and `save` can
    write through them. They are joined along the first axis, and those in an inner list along the
    second. It leaves a matrix's last axis alone, which is shorter when that is quantised.
    """

    tensors: dict[str, Shape]
    pieces: Callable[..., Pieces] = lambda tensor: [tensor]
    transposed: bool = False  # they are stored `[inputs, outputs]`, and turned before `pieces`
    instead: "Source | None" = None  # another form that checkpoints may have


# For each of our modules: the stored one, those that it fuses, or a function that finds its source.
NameOrSource = str | tuple[str, ...] | Callable[[Path, Shape], Source]
Names = Mapping[str, NameOrSource]


class Family(NamedTuple):
    """How the checkpoints of one `model_type` are read: their config, and their tensors' names."""

    configure: Callable[[HFConfig], ModelConfig]
    names: Callable[[ModelConfig], Names]
    prefix: str = "model."  # which checkpoints may or may not put before the names
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")  # that it can run
    # Whether a stored tensor, by its name, is one that the model is meant to leave unread.
    passes_over: Callable[[HFConfig, str], bool] = lambda hf, name: False
    # Stored tensors that the config determines, by name. They must agree, and are saved again.
    constants: Callable[[ModelConfig], Mapping[str, np.ndarray]] = lambda config: {}

    def with_architecture(self, architecture: type[nnx.Module]) -> "Family":
        """This family's config and tensor names, for another model."""

        def configure(hf: HFConfig) -> ModelConfig:
            return dataclasses.replace(self.configure(hf), architecture=architecture)

        return self._replace(configure=configure)

    def source(self, config: ModelConfig, path: Path, shape: Shape) -> Source:
        """The stored tensors of one weight.

        In an architecture of one's own, a weight that `names` leaves out is stored under its path.
        """
        if path == ("head", "score", "kernel"):  # a classifier's, in any family
            return Source({"score.weight": shape})
        inside = path[2:] if path[0] == "layers" else path
        module = dotted(inside[:-1] if path[-1] in ("kernel", "scale", "bias") else inside)
        if (stored := self.names(config).get(module)) is None:
            if config.architecture is not None:
                return Source({dotted(path): shape})
            raise ValueError(
                f"The family {config.model_type!r} names no tensor for {module!r}, which its "
                "config calls for. Add it to the family's names."
            )
        return stored(path, shape) if callable(stored) else by_name(config, stored, path, shape)


def tensor_name(module: str, path: Path, **indices: int) -> str:
    """The name of the tensor in a stored module that holds the weight at `path`."""
    suffix = "bias" if path[-1] == "bias" else "weight"
    return f"{module.format(layer=path[1], **indices)}.{suffix}"


def whole_tensor(name: str) -> Callable[[Path, Shape], Source]:
    """The source of a weight that is the tensor of this full name, which has one axis."""

    def source(path: Path, shape: Shape) -> Source:
        tensors: dict[str, Shape] = {name.format(layer=path[1]): (math.prod(shape),)}
        return Source(tensors, lambda tensor: [tensor.reshape(shape)])

    return source


def by_name(config: ModelConfig, stored: str | tuple[str, ...], path: Path, shape: Shape) -> Source:
    """A weight's source in one stored module, in the query, key and value, or in gate and up."""
    modules = (stored,) if isinstance(stored, str) else stored
    count = shape[0] if "{expert}" in modules[0] else 1
    names = [tensor_name(module, path, expert=i) for i in range(count) for module in modules]
    outputs, inputs = (shape, ()) if path[-1] in ("bias", "scale") else (shape[:-1], shape[-1:])
    if len(modules) == 3:
        heads = config.num_heads, config.num_kv_heads, config.num_kv_heads
        shapes = [(n * config.head_dim, *inputs) for n in heads]
        return Source(dict(zip(names, shapes, strict=True)), functools.partial(split_qkv, config))

    joined = [count] * ("{expert}" in modules[0]) + [2] * (len(modules) == 2)
    each = (1,) * len(joined) + outputs[len(joined) :]

    def pieces(*tensors: np.ndarray) -> Pieces:
        views = [tensor.reshape(*each, *tensor.shape[1:]) for tensor in tensors]
        return list(zip(views[::2], views[1::2], strict=True)) if len(joined) == 2 else views

    return Source(dict.fromkeys(names, (math.prod(each), *inputs)), pieces)


def split_qkv(config: ModelConfig, *parts: Float[np.ndarray, "heads_times_dim ..."]) -> Pieces:
    """The queries, keys and values, side by side under each KV head."""
    return [[x.reshape(config.num_kv_heads, -1, config.head_dim, *x.shape[1:]) for x in parts]]
