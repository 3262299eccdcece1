"""A family says how its config and its tensor names map on to the shared layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from atom_jax.models.config import ModelConfig

Shape = tuple[int, ...]
Path = tuple[Any, ...]  # into the weights, such as ("layers", 3, "mlp", "up", "kernel")


class Source(NamedTuple):
    """The stored tensors that make one weight, with their shapes, and how they make it."""

    tensors: dict[str, Shape]
    assemble: Callable[..., np.ndarray] = lambda tensor: tensor


class Family(NamedTuple):
    configure: Callable[[Any], ModelConfig]  # from transformers' config
    source: Callable[[ModelConfig, Path, Shape], Source]
    prefix: str  # which checkpoints may or may not put before the names


def stored_suffix(leaf: str) -> str:
    return "bias" if leaf == "bias" else "weight"


def fuse_qkv(
    config: ModelConfig, *parts: Float[np.ndarray, "heads_times_dim ..."]
) -> Float[np.ndarray, "kv_heads group_plus_2 head_dim ..."]:
    """Put each KV head's queries, key and value side by side."""
    grouped = [x.reshape(config.num_kv_heads, -1, config.head_dim, *x.shape[1:]) for x in parts]
    return np.concatenate(grouped, axis=1)
