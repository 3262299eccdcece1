"""Tuning: the shapes that one model's engine runs, and the settings that were best at each."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from atom_jax.cache import Paged, PagedLatent, RecurrentState
from atom_jax.checkpoints import open_model
from atom_jax.checkpoints.files import named_config
from atom_jax.compiling import power_of_two
from atom_jax.config import parse_options
from atom_jax.kernels.linear.op import FEW_ROWS
from atom_jax.kernels.quantized import Quantized
from atom_jax.models import paths
from atom_jax.research.ablation.attention import Attention
from atom_jax.research.ablation.case import Case
from atom_jax.research.ablation.delta_rule import DeltaRule
from atom_jax.research.ablation.experts import Experts
from atom_jax.research.ablation.reports import Row
from atom_jax.research.ablation.small_ops import Linear
from atom_jax.runner import RunnerSpec, runner_spec
from atom_jax.runner.buckets import MEMORY_BOUND_TOKENS, Bucket

_CONTEXTS = 100, 1600  # the shortest and the longest of the decodes
_CLEAR_GAIN = 1.02


def cases_of(model: str, **options: Any) -> list[Case]:
    """The calls of the tunable ops in an engine's steps on one device. No weight is read."""
    loading, parallel, _, running = parse_options(options | {"skip_tokenizer_init": True})
    if named_config(model):
        loading = dataclasses.replace(loading, load_format="dummy")
    params, _ = open_model(model, loading, parallel, use_tqdm=False)
    spec = runner_spec(params, running)
    if spec.layout.mesh is not None:
        raise ValueError("Tuning takes one device's shapes. Leave out the mesh and its sizes.")
    # Calls share their settings up to the next power of two, so one bucket stands for those.
    buckets = {
        (power_of_two(bucket.tokens), bucket.decode_only, bucket.narrow): bucket
        for bucket in sorted(spec.buckets.without_drafts)
    }.values()
    sizes = list({power_of_two(bucket.tokens): bucket.tokens for bucket in buckets}.values())
    cases = list(_matmuls(spec, params.weights, sizes))
    for bucket in buckets:
        cases += _attention_and_delta_rule(spec, bucket)
    return list({(case.op, case.name): case for case in cases}.values())


def _matmuls(spec: RunnerSpec, weights: dict[str, Any], sizes: list[int]) -> Iterator[Case]:
    """`linear` and `experts` for each matrix of each kind of layer, at these numbers of tokens."""
    layers = zip(spec.graph.layers, weights["layers"], strict=True)
    for module, held in dict(layers).items():
        by_path = paths.by_path(held)
        for path, weight in paths.by_path(module.weight_specs).items():
            if not weight.quantizable:
                continue
            kind = by_path[path].kind if isinstance(by_path[path], Quantized) else None
            if (experts := spec.config.experts) and weight.logical_axes[0] == "experts":
                count, *halves, outputs, inputs = weight.shape
                sizing = outputs, inputs, bool(halves), count, experts.chosen, kind
                yield from (Experts(size, *sizing) for size in sizes)
                continue
            *leading, inputs = weight.shape
            is_gated = weight.logical_axes[:2] == (None, "mlp")
            ungated = "norm" if weight.logical_axes[-1] == "embed" else "residual"
            form = "gated" if is_gated else ungated
            # More rows go to cuBLAS, which has no settings.
            few = (size for size in sizes if size <= (MEMORY_BOUND_TOKENS if kind else FEW_ROWS))
            yield from (
                Linear(size, math.prod(leading[is_gated:]), inputs, form, kind) for size in few
            )


def _attention_and_delta_rule(spec: RunnerSpec, bucket: Bucket) -> Iterator[Case]:
    """Their calls for a step that fills the bucket: decodes, and a prompt in any room left."""
    rng, config = np.random.default_rng(0), spec.config
    decodes = bucket.rows if bucket.decode_only or bucket.narrow else bucket.rows // 2
    prompt = bucket.tokens - decodes
    lens, step = [1] * decodes + [prompt] * (prompt > 0), f"{decodes} decodes + {prompt}"
    for cache in dict.fromkeys(module.cache_parts[0] for module in spec.graph.layers):
        if isinstance(cache, Paged):
            _, kv_heads, _, _, head_dim = cache.shape(1, 1)
            group = config.num_heads // kv_heads
            yield Attention(
                name=f"{step}{', narrow' * bucket.narrow}, {kv_heads} x {group} x {head_dim}",
                sequences=[(n, n if n > 1 else int(rng.integers(*_CONTEXTS))) for n in lens],
                group=group,
                kv_heads=kv_heads,
                head_dim=head_dim,
                fp8=spec.fp8_cache,
                latent=isinstance(cache, PagedLatent),
                decode_only=bucket.decode_only,
                narrow=bucket.narrow,
            )
        elif isinstance(cache, RecurrentState) and (net := getattr(config, "delta_net", None)):
            yield DeltaRule(step, lens, net.key_heads, net.group, net.key_dim)


def best_settings(rows: list[Row]) -> list[Row]:
    """For each call, the variant that clearly beat the engine's own choice in all of its cases."""
    by_call = collections.defaultdict[tuple[str, str, int], list[Row]](list)
    for row in (row | row["setting"] for row in rows if "setting" in row):
        by_call[row["op"], row["call"], row["size"]].append(row)
    return list(filter(None, map(_best_of_call, by_call.values())))


def _best_of_call(rows: list[Row]) -> Row | None:
    """The setting whose smallest gain among the call's cases is the largest, if any gains."""
    defaults = {row["shape"]: row for row in rows if row["is_default"]}
    gains = collections.defaultdict[str, list[float]](list)
    for row in rows:
        if (default := defaults.get(row["shape"])) and _is_clearly_faster(row, default):
            gains[row["variant"]].append(default["us"] / row["us"])
    speedups = {name: min(each) for name, each in gains.items() if len(each) == len(defaults)}
    if not speedups:
        return None
    winner = max(speedups, key=speedups.__getitem__)
    row = next(row for row in rows if row["variant"] == winner)
    setting = {key: row[key] for key in ("op", "call", "size", "backend", "tiles")}
    return setting | {"speedup": round(speedups[winner], 3)}


def _is_clearly_faster(row: Row, default: Row) -> bool:
    """Each of several readings must beat all the default's, or noise would pass for a gain."""
    if "failure" in row or "failure" in default or len(row.get("readings", ())) < 2:
        return False
    are_apart = max(row["readings"]) < min(default["readings"])
    return are_apart and default["us"] / row["us"] >= _CLEAR_GAIN
