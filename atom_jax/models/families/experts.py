"""What the families with experts share: which layers have them, and how they are stored."""

import dataclasses
from collections.abc import Collection
from typing import TypeVar

from atom_jax.models.config import ExpertsConfig, ModelConfig
from atom_jax.models.families.base import NameOrSource, Path, Shape, Source, by_name

Config = TypeVar("Config", bound=ModelConfig)

# transformers holds a layer's experts in one tensor, and may save them so.
_STACKED = {"router": "gate.weight", "up": "experts.gate_up_proj", "down": "experts.down_proj"}


def with_experts(config: Config, experts: ExpertsConfig, sparse_layers: Collection[int]) -> Config:
    """The config with experts in place of the MLPs of those layers."""
    if not sparse_layers:
        return config
    layers = tuple(
        layer._replace(sparse=index in sparse_layers) for index, layer in enumerate(config.layers)
    )
    return dataclasses.replace(config, layers=layers, experts=experts)


def expert_names(
    config: ModelConfig,
    *,
    block: str = "mlp.",
    gate: str = "gate_proj",
    up: str = "up_proj",
    down: str = "down_proj",
    stacked_in: str = "mlp.",
    usually_stacked: bool = False,
) -> dict[str, NameOrSource]:
    """The names of a router and its experts, which are stored one by one in `block`, or stacked."""
    expert = f"layers.{{layer}}.{block}experts.{{expert}}."
    one_by_one: dict[str, str | tuple[str, ...]] = {
        "router": f"layers.{{layer}}.{block}gate",
        "up": (expert + gate, expert + up),
        "down": expert + down,
    }

    def source(path: Path, shape: Shape) -> Source:
        _, layer, _, module, _ = path
        stored_shape = (shape[0], 2 * shape[2], shape[3]) if module == "up" else shape
        stacked = Source(
            {f"layers.{layer}.{stacked_in}{_STACKED[module]}": stored_shape},
            lambda tensor: [tensor.reshape(*shape[:-1], -1)],
        )
        single = by_name(config, one_by_one[module], path, shape)
        first, second = (stacked, single) if usually_stacked else (single, stacked)
        return first._replace(instead=second)

    return {f"experts.{module}": source for module in one_by_one}


def shared_expert_names(module: str) -> dict[str, NameOrSource]:
    """The names of a shared expert, which is an MLP stored in that module of a layer."""
    stem = f"layers.{{layer}}.{module}."
    up = stem + "gate_proj", stem + "up_proj"
    return {"experts.shared.up": up, "experts.shared.down": stem + "down_proj"}
