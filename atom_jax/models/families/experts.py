"""What the families with experts share: which layers have them, and how they are stored."""

import dataclasses
from collections.abc import Collection

from atom_jax.models.config import ExpertsConfig, ModelConfig
from atom_jax.models.families.base import NameOrSource, Path, Shape, Source, by_name

# transformers holds a layer's experts in one tensor, and may save them so.
_STACKED = {"router": "gate.weight", "up": "experts.gate_up_proj", "down": "experts.down_proj"}


def with_experts(
    config: ModelConfig, experts: ExpertsConfig, sparse_layers: Collection[int]
) -> ModelConfig:
    """The config with experts in place of the MLPs of those layers."""
    if not sparse_layers:
        return config
    layers = tuple(
        layer._replace(sparse=index in sparse_layers) for index, layer in enumerate(config.layers)
    )
    return dataclasses.replace(config, layers=layers, experts=experts)


def expert_names(
    config: ModelConfig, *, block: str, gate: str, up: str, down: str
) -> dict[str, NameOrSource]:
    """The names of a router and its experts, which are stored one by one in `block`, or stacked."""
    expert = f"layers.{{layer}}.{block}.experts.{{expert}}."
    one_by_one: dict[str, str | tuple[str, ...]] = {
        "router": f"layers.{{layer}}.{block}.gate",
        "up": (expert + gate, expert + up),
        "down": expert + down,
    }

    def source(path: Path, shape: Shape) -> Source:
        _, layer, _, module, _ = path
        stored_shape = (shape[0], 2 * shape[2], shape[3]) if module == "up" else shape
        stacked = Source(
            {f"layers.{layer}.mlp.{_STACKED[module]}": stored_shape},
            lambda tensor: [tensor.reshape(*shape[:-1], -1)],
        )
        return by_name(config, one_by_one[module], path, shape)._replace(instead=stacked)

    return {f"experts.{module}": source for module in one_by_one}
