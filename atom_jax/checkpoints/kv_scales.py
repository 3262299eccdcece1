"""The scales that a checkpoint stores for an FP8 KV cache."""

import math
import re

import numpy as np

from atom_jax.checkpoints.tensors import StoredTensors
from atom_jax.models import ModelConfig, paths
from atom_jax.models.families import FAMILIES

KVScales = tuple[tuple[float, float], ...]  # each layer's key scale and value scale

# The spellings that vLLM maps, wherever in a layer they lie: `k_scale`, `k_proj.k_scale`,
# `k_proj.output_scale`, `k_cache.scale`, the same for `v`, and one `kv_scale` for both.
_NAME = re.compile(
    r"(?:^|\.)(?P<layer>\d+)\.(?:.+\.)?(?P<part>k|v|kv)_(?:scale|proj\.output_scale|cache\.scale)$"
)


def read_kv_scales(stored: StoredTensors, num_layers: int) -> KVScales:
    """Each layer's key and value scales, or none at all if the checkpoint has none."""
    found: dict[tuple[int, str], float] = {}
    for name in stored.entries:
        if match := _NAME.search(name):
            # Of scales for each head, the largest clips no head. FP8 is a floating type, so the
            # other heads keep their relative precision.
            scale = float(stored.view(name).astype(np.float32).max())
            if not math.isfinite(scale):
                raise stored.error(name, f"is {scale}, which is no scale")
            if scale > 0:  # as in vLLM, any other value stands for "not calibrated"
                found[int(match["layer"]), match["part"]] = scale

    def of_layer(layer: int) -> tuple[float, float]:
        shared = found.get((layer, "kv"))
        key_scale = found.get((layer, "k")) or shared or 1.0
        return key_scale, found.get((layer, "v")) or shared or key_scale

    return tuple(map(of_layer, range(num_layers))) if found else ()


def kv_scale_tensors(config: ModelConfig) -> dict[str, np.ndarray]:
    """The config's scales as a checkpoint's tensors, on each layer's attention module."""
    family, layout = FAMILIES[config.model_type], paths.layout_of(config)
    tensors = {}
    for layer, (key_scale, value_scale) in enumerate(config.kv_scales):
        path = "layers", layer, "attention", "out", "kernel"
        shape, _ = layout[path]
        projection = next(iter(family.source(config, path, shape).tensors))
        attention = family.prefix + projection.rsplit(".", 2)[0]
        tensors[f"{attention}.k_scale"] = np.array(key_scale, np.float32)
        tensors[f"{attention}.v_scale"] = np.array(value_scale, np.float32)
    return tensors
