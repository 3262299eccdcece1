"""The `mtp.*` tensors of a Qwen3.5 or Qwen3-Next checkpoint, as a drafter's weights."""

from collections.abc import Callable
from typing import Any

import jax

from atom_jax.checkpoints import reading
from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.checkpoints.model import StoredModel
from atom_jax.checkpoints.tensors import WEIGHTS_FIELD, StoredTensors
from atom_jax.kernels.quantized import Form
from atom_jax.models.drafters.mtp import MtpConfig
from atom_jax.models.families import Source, by_name
from atom_jax.models.paths import Path, Shape

_PREFIX, _FINAL_NORM = "mtp.", "norm.weight"
# The layer's own tensors have the names of a model's first layer, after the prefix.
_MODULES = {
    ("embed", "final_norm"): "model_norm",
    ("layers", 0, "embedding_norm"): "pre_fc_norm_embedding",
    ("layers", 0, "hidden_norm"): "pre_fc_norm_hidden",
    ("layers", 0, "fc"): "fc",
    ("head", "norm"): "norm",
}


class _Reader(reading.Reader):
    def _source(self, path: Path, shape: Shape) -> Source:
        if path == ("embed", "tokens"):
            return Source({}, pieces=lambda: [])
        if module := _MODULES.get(path[:-1]):
            return by_name(self._config, module, path, shape)
        return super()._source((*path[:2], *path[3:]), shape)  # as in the model, with no `block`

    def _common_form(self, path: Path) -> Form | None:
        """None: a drafter's weights are plain. They are one layer's, so that costs little."""
        return None

    def _warn_of_widened(self, widened: list[str]) -> None:
        pass


def stored_weights(model: StoredModel, config: MtpConfig) -> Callable[[Path, Any], jax.Array]:
    """A function that reads the drafter's weight at a path."""

    def rename(stored_name: str) -> str | None:
        name = model.tensor_name(stored_name) or ""
        if name == _FINAL_NORM:
            return f"model_{name}"
        return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else None

    tensors = StoredTensors(model.files, rename, named_file=model.fields.get(WEIGHTS_FIELD))
    if not any(name.startswith("fc.") for name in tensors.entries):
        raise CheckpointError(
            f"{model.root.name} has no mtp.* tensors; a model that was tuned or saved again has "
            "usually lost them. Name the original checkpoint as speculative_config's model."
        )
    return _Reader(config, tensors, model.settings)
