"""A training step's predicted memory, operations and time on each device, without collectives.

The step is the value and gradient of a loss on `score_packed`, and then an optimizer's update.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Lowered

from atom_jax.cache import PagedKV
from atom_jax.checks import check_choice, check_counts, check_switches
from atom_jax.compiling import COMPILER_OPTIONS
from atom_jax.models import Params, paths, placing
from atom_jax.models.adapter import Adapter, modules_of, padded_rank
from atom_jax.models.families import FAMILIES
from atom_jax.models.graph import ModuleGraph, graph_of
from atom_jax.research import roofline
from atom_jax.research.roofline import Matmul, Roofline
from atom_jax.sharding import Split
from atom_jax.training import Packed, score_packed

OPTIMIZERS = {"adamw": 2, "adam": 2, "lion": 1, "momentum": 1, "sgd": 0}  # numbers for each weight

_LAST = "mlp", "down", "kernel"  # no gradient needs its result, so remat leaves it out
_BACKWARD_ATTENTION = 2.5  # five matmuls, where the forward pass has two
# A split context attends in plain XLA. On an H100, the gradient of JAX's own plain attention is
# this much slower than a kernel's, at 4,096 tokens; ours is taken to be alike.
_XLA_ATTENTION = 6
_LAYER_KERNELS = 8  # beside a pass's matmuls: norms, RoPE, attention, the activation and the sums
_LOGITS_AT_ONCE = 2  # a chunk's, and their gradient
# A chunk's logits are written and reduced three times. The backward pass does that again, and
# writes their gradient, which two matmuls read.
_LOGIT_PASSES = 11


@dataclasses.dataclass(frozen=True)
class Training:
    """How a step trains. Its fields are options of `plan`."""

    train: str = "all"  # or "lora"
    lora_rank: int | None = None
    remat: bool = True
    optimizer: Any = "adamw"  # one of `OPTIMIZERS`, or one of Optax's
    master_weights: bool = False
    chunk_size: int = 512

    def __post_init__(self) -> None:
        check_choice("train", self.train, ("all", "lora"))
        check_counts(lora_rank=self.lora_rank, chunk_size=self.chunk_size or 0)
        check_switches(remat=self.remat, master_weights=self.master_weights)
        if not hasattr(self.optimizer, "init"):
            check_choice("optimizer, unless it is one of Optax's,", self.optimizer, OPTIMIZERS)
        if self.lora_rank and self.train != "lora":
            raise ValueError("lora_rank is for train='lora'. Pass that, or leave the rank out.")
        if self.master_weights and self.train == "lora":
            raise ValueError("An adapter is in float32 anyway. Leave out master_weights.")

    @property
    def rank(self) -> int:
        """The adapter's rank, by default `init_lora`'s; 0 if the whole model is trained."""
        return (self.lora_rank or 16) if self.train == "lora" else 0

    def __str__(self) -> str:
        what = f"an adapter of rank {self.rank}" if self.rank else "all weights"
        optimizer = self.optimizer if isinstance(self.optimizer, str) else "an optimizer"
        remat = "remat" if self.remat else "no remat"
        return f"training {what}{' in float32' * self.master_weights}, with {optimizer} and {remat}"


class Sequences(NamedTuple):
    """A batch in which no prompt is shared and nothing is padding."""

    batch: int
    length: int
    scored: int  # of each one's tokens


class Memory(NamedTuple):
    """The bytes on each device."""

    weights: int  # with the adapter
    gradients: int
    optimizer: int
    activations: int  # and all else that the step makes and frees, at its peak


class Work(NamedTuple):
    """What each device computes in a step."""

    flops: float
    model_flops: float  # without what is computed a second time, or by several devices
    seconds: float


def _adapter_shapes(params: Params, rank: int) -> Adapter:
    """The shapes of `init_lora(params, rank)`."""
    assert params.layout is not None
    whole = params.layout.sharding()
    weights: dict[str, Any] = {}
    for name, site in modules_of(params.config).items():
        if site.is_large:
            outputs, inputs = site.modules[name]
            weights[name] = {
                factor: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=whole)
                for factor, shape in (("a", (rank, inputs)), ("b", (outputs, rank)))
            }
    scales = tuple((name, 1.0) for name in sorted(weights))
    return Adapter(weights, scales, FAMILIES[params.config.model_type].prefix)


def lower_gradient(
    params: Params, sequences: Sequences, training: Training, **scoring: Any
) -> Lowered:
    """The program that is planned, less the update.

    It takes what is trained, the model if that is frozen, and a batch. `scoring` has further
    keywords for `score_packed`.
    """
    assert params.layout is not None
    count, length, scored = sequences
    whole = params.layout.sharding()
    arrays = ((count, length), jnp.int32), ((count,), jnp.int32), ((count, scored), jnp.bool_)
    packed = Packed._make(jax.ShapeDtypeStruct(*array, sharding=whole) for array in arrays)
    scoring |= {"remat": training.remat, "chunk_size": training.chunk_size}

    def loss(trained: Any, frozen: Params | None, packed: Packed) -> jax.Array:
        model, adapter = (trained, None) if frozen is None else (frozen, trained)
        return -score_packed(model, packed, adapter=adapter, **scoring).logprobs.mean()

    given = (_adapter_shapes(params, training.rank), params) if training.rank else (params, None)
    results = whole, jax.tree.map(lambda leaf: leaf.sharding, given[0])
    step = jax.value_and_grad(loss)
    jitted = jax.jit(step, out_shardings=results, compiler_options=COMPILER_OPTIONS)
    return jitted.lower(*given, packed)


def _optimizer_bytes(optimizer: Any, trained: Any) -> int:
    """The optimizer's state on a device. An array is split as a weight of its shape is, if any."""
    if isinstance(optimizer, str):
        return OPTIMIZERS[optimizer] * placing.device_bytes(trained)
    leaves = jax.tree.leaves(trained)
    shards = {leaf.shape: leaf.sharding.shard_shape(leaf.shape) for leaf in leaves}
    unplaced = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), trained)
    state = jax.tree.leaves(jax.eval_shape(optimizer.init, unplaced))
    return sum(math.prod(shards.get(x.shape, x.shape)) * x.dtype.itemsize for x in state)


class GradientCosts:
    """Predicts a step on `params`, which are shapes on a mesh, in the type that `rates` is for."""

    def __init__(
        self, params: Params, sequences: Sequences, training: Training, rates: Roofline
    ) -> None:
        assert params.layout is not None
        self._params, self._training, self._rates = params, training, rates
        self._config, self._graph = params.config, graph_of(params.config)
        self._split = params.layout.split.for_whole_sequences()
        self._devices, self._sequences = params.layout.mesh.size, sequences
        self._layers = collections.Counter(self._graph.layers)
        self._trained = _adapter_shapes(params, training.rank) if training.rank else params.weights
        parts = self._split.ways("batch")
        self._rows = math.ceil(sequences.batch / parts)  # in each part of the batch
        self._tokens = parts * self._rows * sequences.length
        scored = self._rows * sequences.scored
        self._chunks = math.ceil(scored / training.chunk_size)
        self._head = roofline.head_matmul(self._config, self._split, scored / self._chunks)

    def _matmuls(self, layer: ModuleGraph) -> dict[paths.Path, Matmul]:
        return roofline.layer_matmuls(layer, self._config, self._split, self._tokens)

    # Memory

    def memory(self) -> Memory:
        gradients = placing.device_bytes(self._trained)
        adapter = gradients if self._training.rank else 0
        return Memory(
            weights=placing.device_bytes(self._params.weights) + adapter,
            gradients=gradients,
            optimizer=_optimizer_bytes(self._training.optimizer, self._trained),
            activations=round(self._activations()),
        )

    @property
    def _gathered_keys_values(self) -> float:
        """The numbers that a layer's attention gathers, if the context is split."""
        config, split = self._config, self._split
        a_token = 2 * config.num_kv_heads * config.head_dim / split.ways("cache_heads")
        return (split.ways("context") > 1) * self._rows * self._sequences.length * a_token

    def _activations(self) -> float:
        """What the forward pass keeps, and beside it the backward pass of the head or a layer."""
        size, training = self._rates.itemsize, self._training
        # A matrix that is gathered or cast for use is a copy, and so is its gradient.
        is_copied = self._split.ways("embed") > 1 or training.master_weights
        is_quantised = bool(paths.forms_of(self._params.weights))
        has_gradient = not training.rank
        stream = self._tokens / self._split.ways("tokens") * self._config.residual_size * size
        kept, largest = stream, 0.0
        for layer, count in self._layers.items():
            matmuls = self._matmuls(layer).values()
            saved = stream + sum(matmul.activations for matmul in matmuls) * size
            saved += self._gathered_keys_values * size
            matrices = sum(matmul.weights for matmul in matmuls) * size
            whole = saved + is_copied * matrices
            kept += count * (stream if training.remat else whole)
            backward = max(matmul.activations for matmul in matmuls) * size
            backward += (is_copied * has_gradient + is_quantised) * matrices
            largest = max(largest, training.remat * whole + backward)
        head = self._head
        logits = _LOGITS_AT_ONCE * head.rows * head.outputs * 4
        hidden = 2 * self._chunks * head.rows * head.inputs * size  # and its gradient
        head_copies = (is_copied + has_gradient) * head.weights * size
        return kept + max(largest, logits + hidden + head_copies)

    # Operations and time

    def work(self) -> Work:
        layers = (self._layer_work(*each) for each in self._layers.items())
        parts = *layers, *self._attention_work(), self._head_work()
        flops, model_flops, seconds = map(sum, zip(*parts, strict=True))
        # The update reads the gradients, and reads and writes the weights and the state.
        memory = self.memory()
        updated = 3 * memory.gradients + 2 * memory.optimizer
        return Work(flops, model_flops, seconds + updated / self._rates.bytes_per_s)

    @property
    def _needed_runs(self) -> int:
        """A matmul runs forward, for its input's gradient, and for its matrix's if that trains."""
        return 2 if self._training.rank else 3

    def _layer_work(self, layer: ModuleGraph, count: int) -> Work:
        rates, remat, needed = self._rates, self._training.remat, self._needed_runs
        matmuls = self._matmuls(layer)
        runs = [(each, needed + (remat and path != _LAST)) for path, each in matmuls.items()]
        if rank := padded_rank(self._training.rank):
            runs += [(half, 3 + remat) for each in matmuls.values() for half in _lora(each, rank)]
        kernels = sum(times for _, times in runs) + (needed + remat) * _LAYER_KERNELS
        seconds = sum(times * rates.matmul_seconds(each) for each, times in runs)
        ends = sum(each.activations for each in matmuls.values()) * rates.itemsize
        seconds += rates.fit.gradient_passes * ends / rates.bytes_per_s
        tokens = self._sequences.batch * self._sequences.length
        unsplit = roofline.layer_matmuls(layer, self._config, Split(), tokens).values()
        return Work(
            flops=count * sum(times * each.flops for each, times in runs),
            model_flops=count * needed * sum(each.flops for each in unsplit) / self._devices,
            seconds=count * (seconds + kernels * rates.fit.kernel_s),
        )

    def _head_work(self) -> Work:
        rates, head, (batch, _, scored) = self._rates, self._head, self._sequences
        runs = self._needed_runs + 1  # a chunk is always recomputed
        moved = _LOGIT_PASSES * head.rows * head.outputs * 4
        if not self._training.rank:  # a chunk's gradient is added to that of those before
            moved += 3 * head.weights * rates.itemsize
        multiplying = runs * rates.seconds(head.weights * rates.itemsize, head.flops)
        unsplit = roofline.head_matmul(self._config, Split(), batch * scored)
        return Work(
            flops=self._chunks * runs * head.flops,
            model_flops=self._needed_runs * unsplit.flops / self._devices,
            seconds=self._chunks * (multiplying + moved / rates.bytes_per_s),
        )

    def _attention_work(self) -> Iterator[Work]:
        """Each layer's attention. A recurrent layer's own arithmetic is left out."""
        rates, config, (count, length, _) = self._rates, self._config, self._sequences
        runs = 1 + self._training.remat + _BACKWARD_ATTENTION
        context_ways = self._split.ways("context")  # each device has its share of the queries
        heads = config.num_heads / self._split.ways("cache_heads") / context_ways
        flops_per_s = rates.flops_per_s / (_XLA_ATTENTION if context_ways > 1 else 1)
        for pages in filter(None, map(self._graph.pages_read, self._graph.cache_parts)):
            width = pages.head_dim if isinstance(pages, PagedKV) else config.head_dim
            a_head = length * min(length / 2, pages.window or length) * 4 * width
            pairs = self._rows * length * roofline.keys_behind(0, length, pages.window)
            yield Work(
                flops=runs * self._rows * heads * a_head,
                model_flops=3 * count * config.num_heads * a_head / self._devices,
                seconds=runs * pairs * roofline.pair_flops(heads, width) / flops_per_s,
            )


def _lora(matmul: Matmul, rank: int) -> list[Matmul]:
    """An adapter's two matmuls beside this one. Routed experts have none."""
    if matmul.matrices != 1:
        return []
    return [matmul._replace(outputs=rank), matmul._replace(inputs=rank)]
