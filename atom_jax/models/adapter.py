"""LoRA: `Adapter`, a pytree of its own, and how it joins the layers' matmuls.

An adapter names its modules as the checkpoint does. We fuse some of those into one kernel, as with
`q_proj`, `k_proj` and `v_proj`. Their factors are then stacked, so that two matmuls apply them all.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from atom_jax.checks import check_counts
from atom_jax.models import paths, placing
from atom_jax.models.config import ModelConfig
from atom_jax.models.families import FAMILIES
from atom_jax.models.graph import ModelGraph, Weights, graph_of
from atom_jax.models.layers.linear import Adapted, LowRank
from atom_jax.models.params import Params
from atom_jax.models.paths import Path, Shape
from atom_jax.sharding import Axes

RANK_MULTIPLE = 16  # what the tensor cores sum at once; a stacked factor is padded to it

Factors = Mapping[str, Float[Array, "..."]]  # "a" is `[rank, inputs]`, and "b" `[outputs, rank]`
LayerFactors = dict[Path, LowRank]  # by a kernel's path within its layer
EMBEDDING = -1  # in place of a layer's index: Gemma 4's embedding has a `Linear` too


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Adapter:
    """A LoRA adapter. For each module, `scale * b @ a` is added to its matrix.

    Its leaves are the factors alone, so `jax.grad` and Optax train just those.

    Example:
        adapter = atom_jax.init_lora(params, rank=8)
        adapter.weights["layers.0.self_attn.q_proj"]["a"].shape
        logprobs, mask = atom_jax.score(params, prompts, completions, adapter=adapter)
    """

    weights: dict[str, Factors]
    scales: tuple[tuple[str, float], ...] = dataclasses.field(metadata={"static": True})
    # What PEFT's names for the modules begin with.
    prefix: str = dataclasses.field(metadata={"static": True})

    @property
    def rank(self) -> int:
        """The highest of its modules' ranks."""
        return max(len(factors["a"]) for factors in self.weights.values())

    def __repr__(self) -> str:
        kinds = sorted({name.rpartition(".")[2] for name in self.weights})
        return f"Adapter({len(self.weights)} modules: {', '.join(kinds)})"


class Site(NamedTuple):
    """One of a layer's kernels, and the checkpoint's modules that it is made of."""

    layer: int
    path: Path  # within that
    modules: dict[str, Shape]  # `[outputs, inputs]` of each
    rows: Int[np.ndarray, "*outputs"]  # which of all their rows, end to end, each of ours is
    axes: Axes
    is_large: bool  # and not a router or a gate

    @property
    def inputs(self) -> int:
        return next(iter(self.modules.values()))[1]

    def stack(self, adapter: Adapter, rank: int, dtype: DTypeLike) -> LowRank:
        """The modules' factors, padded to one rank and side by side. NumPy's stay NumPy's."""
        xp = jax.tree.leaves(adapter)[0].__array_namespace__()
        downs, ups, scales, width = [], [], dict(adapter.scales), len(self.modules) * rank
        for index, (name, (outputs, inputs)) in enumerate(self.modules.items()):
            absent = {"a": np.zeros((0, inputs), dtype), "b": np.zeros((outputs, 0), dtype)}
            a, b = (adapter.weights.get(name, absent)[factor] for factor in "ab")
            b = b.astype(np.float32) * np.float32(scales.get(name, 0))
            downs.append(xp.pad(a.astype(dtype), ((0, rank - len(a)), (0, 0))))
            ups.append(
                xp.pad(b.astype(dtype), ((0, 0), (index * rank, width - index * rank - len(a))))
            )
        up = xp.concatenate(ups)
        is_in_order = np.array_equal(self.rows.ravel(), np.arange(len(up)))
        up = up.reshape(*self.rows.shape, width) if is_in_order else up[self.rows]
        return LowRank(xp.concatenate(downs), up)


@functools.lru_cache(maxsize=8)
def sites_of(graph: ModelGraph) -> list[Site]:
    """The kernels that an adapter can change: every `Linear`'s, but for experts and the head."""
    config, sites = graph.config.unpadded, []
    family, stored = FAMILIES[config.model_type], paths.layout_of(config)
    for path, spec in paths.by_path(graph.weight_specs).items():
        if path[0] == "head" or not spec.adaptable or "experts" in spec.logical_axes:
            continue
        source = family.source(config, path, stored[path][0])
        sizes = [shape[0] for shape in source.tensors.values()]
        numbered = np.split(np.arange(sum(sizes), dtype=np.int32)[:, None], np.cumsum(sizes)[:-1])
        pieces = source.pieces(*numbered)
        rows = np.concatenate(
            [p if isinstance(p, np.ndarray) else np.concatenate(p, 1) for p in pieces]
        )
        if rows.shape[:-1] != spec.shape[:-1]:  # a mesh has copies of KV heads
            with jax.ensure_compile_time_eval():
                rows = np.asarray(placing.refit(rows, spec.logical_axes, (*spec.shape[:-1], 1)))
        modules = {name.rpartition(".")[0]: shape for name, shape in source.tensors.items()}
        sites.append(
            Site(*_split(path), modules, rows[..., 0], spec.logical_axes, spec.quantizable)
        )
    return sites


def _split(path: Path) -> tuple[int, Path]:
    return (path[1], path[2:]) if path[0] == "layers" else (EMBEDDING, path[1:])


def modules_of(config: ModelConfig) -> dict[str, Site]:
    """The modules that an adapter can have, by name."""
    return {name: site for site in sites_of(graph_of(config)) for name in site.modules}


def check_fits(adapter: Adapter, config: ModelConfig) -> None:
    """Refuse what is no adapter of this model."""
    if not isinstance(adapter, Adapter):
        raise TypeError(f"Expected an Adapter, from init_lora or load_lora; got {adapter!r:.60}")
    known = modules_of(config)
    for name, factors in adapter.weights.items():
        if name not in known:
            raise ValueError(
                f"The adapter changes {name}, which atom_jax cannot adapt in this model. It adapts "
                "linear modules, but no embedding table, head, routed expert or kv_b_proj. "
                "Check the base model, or merge the adapter into it with PEFT."
            )
        (outputs, inputs), a, b = known[name].modules[name], factors["a"].shape, factors["b"].shape
        if a[1:] != (inputs,) or b != (outputs, a[0]):
            raise ValueError(
                f"The adapter's factors of {name} are {list(b)} and {list(a)}, but this model's "
                f"matrix is {[outputs, inputs]}. Use the model that the adapter was made for."
            )


def stacked(adapter: Adapter, graph: ModelGraph, dtype: DTypeLike) -> dict[int, LayerFactors]:
    """For each layer, the stacked factors of the kernels that the adapter changes."""
    rank, by_layer = padded_rank(adapter.rank), dict[int, LayerFactors]()
    for site in sites_of(graph):
        if not adapter.weights.keys().isdisjoint(site.modules):
            by_layer.setdefault(site.layer, {})[site.path] = site.stack(adapter, rank, dtype)
    return by_layer


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_MULTIPLE


def attached(layer: Weights, factors: LayerFactors, slots: int | None = None) -> Weights:
    """A layer's weights with the factors on their kernels. An engine's hold several `slots`."""
    return paths.map_weights(
        lambda path, w: Adapted(w, factors[path], slots) if path in factors else w, layer
    )


def init_lora(
    params: Params,
    rank: int = 16,
    *,
    alpha: float | None = None,
    target_modules: str | Iterable[str] = "all-linear",
    seed: int = 0,
) -> Adapter:
    """A new float32 adapter that changes nothing yet, drawn as PEFT draws one.

    Args:
        params: The model to adapt, quantised or not.
        rank: PEFT's `r`.
        alpha: The scale is `alpha / rank`. By default it is 1.
        target_modules: Endings of the checkpoint's module names, such as `["q_proj", "v_proj"]`.
            "all-linear" leaves out only routers, gates and routed experts.

    Example:
        adapter = atom_jax.init_lora(params, rank=8, target_modules=["q_proj", "v_proj"])
    """
    check_counts(rank=rank)
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
        raise ValueError(f"alpha must be a positive number, or None for the rank; got {alpha!r}")
    known, rng = modules_of(params.config), np.random.default_rng(seed)

    def draw(outputs: int, inputs: int) -> Factors:
        a = rng.uniform(-1, 1, (rank, inputs)) / math.sqrt(inputs)
        return {"a": np.float32(a), "b": np.zeros((outputs, rank), np.float32)}  # type: ignore[dict-item]

    weights = {name: draw(*known[name].modules[name]) for name in _targeted(known, target_modules)}
    scales = tuple((name, float(alpha or rank) / rank) for name in sorted(weights))
    return placed(Adapter(weights, scales, FAMILIES[params.config.model_type].prefix), params)


def _targeted(known: dict[str, Site], endings: str | Iterable[str]) -> list[str]:
    if isinstance(endings, str) and endings == "all-linear":
        return [name for name, site in known.items() if site.is_large]
    endings = [endings] if isinstance(endings, str) else list(endings)
    found = {end: [name for name in known if f".{name}".endswith(f".{end}")] for end in endings}
    if not found or not all(found.values()):
        kinds = sorted({name.rpartition(".")[2] for name in known})
        raise ValueError(
            f"target_modules has {[end for end in found if not found[end]]}, but the modules that "
            f"this model can adapt are {', '.join(kinds)}."
        )
    return list(dict.fromkeys(name for names in found.values() for name in names))


def placed(adapter: Adapter, params: Params) -> Adapter:
    """The adapter on the model's devices, each of which has all of it."""
    if params.layout is None:
        return jax.device_put(adapter)
    whole = params.layout.sharding()
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, whole, x.__getitem__, x.dtype), adapter
    )


def merge_lora(params: Params, adapter: Adapter) -> Params:
    """The model with the adapter added to its matrices, so that it costs nothing to run.

    Args:
        params: The base model. The matrices that the adapter changes must not be quantised.
        adapter: From `init_lora` or `load_lora`.

    Example:
        atom_jax.save(atom_jax.merge_lora(params, adapter), "merged", format="hf")
    """
    check_fits(adapter, params.config)
    factors = stacked(jax.device_get(adapter), graph_of(params.config), np.float32)

    def merge(path: Path, weight: Any) -> Any:
        layer, within = _split(path)
        if path[0] == "head" or within not in factors.get(layer, ()):
            return weight
        if path in paths.forms_of(params.weights):
            raise ValueError(
                f"{paths.dotted(path)} is quantised, and rounding would lose most of the adapter. "
                "Merge it into atom_jax.dequantize(params), or pass it with each request."
            )
        return jax.device_put(_merged(weight, factors[layer][within]), weight.sharding)

    return dataclasses.replace(params, weights=paths.map_weights(merge, params.weights))


@jax.jit
def _merged(kernel: Float[Array, "*outputs inputs"], factors: LowRank) -> Array:
    return (kernel + jnp.matmul(factors.b, factors.a, precision="highest")).astype(kernel.dtype)
