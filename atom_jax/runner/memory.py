"""How many KV pages fit on a device."""

import ctypes
import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from atom_jax.cache import PagedLatent, RecurrentState
from atom_jax.kernels.backends import UNADDRESSABLE
from atom_jax.kernels.quantized import FP8, Quantized, codes_a_word
from atom_jax.kernels.recurrence.xla import ROWS_AT_ONCE
from atom_jax.models import host_memory, paths, placing
from atom_jax.models.graph import Weights
from atom_jax.runner.adapters import table_shapes
from atom_jax.runner.buckets import EFFICIENT_TOKENS
from atom_jax.runner.spec import RunnerSpec
from atom_jax.runner.state import proposer_shapes

GIB = 1 << 30
CPU_POOL_BYTES = 2 * GIB
_FEW_LOGPROBS = 256  # a row's alternatives, up to which they fit the workspace's slack
_DRIVER_RESERVE = GIB // 4  # for loading programs
_FRAGMENTATION = 0.03  # share of a GPU that the allocator may be unable to hand out


class DeviceMemory(NamedTuple):
    """A device's memory, in bytes."""

    total: int
    available: int  # what JAX can still allocate
    cap: int  # the most that JAX's allocator was told it may take
    unclaimed: int = 0  # the part of `available` that the allocator has yet to ask the driver for


def _driver_memory(device: jax.Device) -> tuple[int, int] | None:
    """Free and total bytes, from CUDA's driver: JAX sees neither the GPU nor its other users."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    try:
        with host_memory.cuda_driver(device) as cuda:
            failed = cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    except OSError:
        return None
    return None if failed else (free.value, total.value)


def read_device_memory(device: jax.Device) -> DeviceMemory | None:
    """A device's memory now, or `None` if it reports none, as a CPU does."""
    stats = device.memory_stats() or {}
    if device.platform == "cpu" or "bytes_limit" not in stats:
        return None
    cap, used = stats["bytes_limit"], stats["bytes_in_use"]
    held = max(stats.get("pool_bytes") or 0, used)
    free, total = _driver_memory(device) or (cap - held, cap)
    unclaimed = min(cap - held, max(free - _DRIVER_RESERVE, 0))
    return DeviceMemory(total, held - used + unclaimed, cap, unclaimed)


def claim_in_one_piece(device: jax.Device, size: int) -> None:
    """Have JAX's allocator take room for `size` bytes from the driver at once.

    Left alone it grows by a series of regions, and the end of each is too short for a layer's
    pages: together those ends can exceed all the slack that the budget leaves.
    """
    memory = read_device_memory(device)
    if memory is not None and size > memory.available - memory.unclaimed:
        gibibytes = min(size, memory.unclaimed) // GIB
        jnp.zeros((gibibytes, GIB // 4), jnp.float32, device=device).block_until_ready().delete()


def page_bytes(spec: RunnerSpec, stage: int) -> int:
    """What one of the pool's `num_pages` takes on each of a stage's devices."""
    token_bytes = spec.cache.bytes_a_token(stage, spec.cache_dtype, spec.layout.split)
    return max(token_bytes * spec.page_size, 1)  # a stage's layers may keep nothing


def largest_page_bytes(spec: RunnerSpec) -> int:
    return max(page_bytes(spec, stage) for stage in range(len(spec.layout.stages)))


def weight_bytes(spec: RunnerSpec, weights: Weights) -> int:
    """What a stage's weights take of each of its devices' memory."""
    on_host = host_memory.kept_on_the_host(spec.config, spec.layout, spec.device.platform)
    held = (weight for path, weight in paths.by_path(weights).items() if path not in on_host)
    return sum(map(placing.device_bytes, held))


def _widened_values(path: paths.Path, matrix: Quantized) -> int:
    """Large steps dequantise a device's part of a matrix, or of one expert, for its matmul."""
    words = matrix.codes.sharding.shard_shape(matrix.codes.shape)
    return math.prod(words["experts" in path :]) * codes_a_word(matrix.kind)


def workspace_bytes(spec: RunnerSpec, weights: Weights) -> int:
    """An upper estimate of what steps need beside a stage's weights and its pages."""
    config, split = spec.config, spec.layout.split
    qkv = (config.num_heads + 2 * config.num_kv_heads) * config.head_dim // split.ways("kv_heads")
    inner = config.intermediate_size // split.ways("mlp")
    per_token = 4 * config.residual_size + max(3 * inner, 4 * qkv, _other_values_a_token(spec))
    if experts := config.experts:  # each choice's results, in tiles of up to twice the rows
        per_token += 4 * experts.chosen * (config.hidden_size + experts.width)
    total = spec.max_num_batched_tokens * per_token * spec.dtype.itemsize + GIB // 4
    total += _recurrence_bytes(spec)
    if (ways := split.ways("embed")) > 1:  # one layer is gathered while another runs
        total += 2 * ways * max(map(placing.device_bytes, weights["layers"]))
    packed = ((p, w) for p, w in paths.by_path(weights).items() if isinstance(w, Quantized))
    total += max((_widened_values(*each) for each in packed), default=0) * spec.dtype.itemsize
    if not jax.tree.leaves(weights["head"]):
        return total
    # The penalties' two tables, and the sampling stages' logits. Drawing in XLA makes more of them.
    copies = (4 if spec.backends["draw"] == "triton" else 8) + (split.ways("vocab") > 1)
    # Prompts are scored between those stages' launches, so the two share their room.
    logit_rows = 2 * spec.max_num_seqs + max(copies * spec.max_num_seqs, 2 * spec.scored_rows)
    logit_rows += (copies - 1) * spec.most_verified
    if spec.max_logprobs > _FEW_LOGPROBS:
        # Ids and values: of a step's scored prompts, of the step before, and for sorting them.
        rows = min(spec.max_num_batched_tokens, EFFICIENT_TOKENS) + spec.max_num_seqs
        total += 3 * rows * spec.max_logprobs * 8
    return total + logit_rows * config.vocab_size * 4 + _speculation_bytes(spec)


def _other_values_a_token(spec: RunnerSpec) -> int:
    """What the layers that have no plain keys and values hold at once, in 16-bit numbers."""
    most = 0
    for cache in set(spec.graph.cache_parts):
        if isinstance(cache, RecurrentState):
            most = max(most, 4 * cache.num_heads * cache.input_size)
        elif isinstance(cache, PagedLatent):  # each head's query and result are as wide as a latent
            most = max(most, 6 * spec.config.num_heads * cache.size)
    return most // spec.layout.split.ways("cache_heads")


def _recurrence_bytes(spec: RunnerSpec) -> int:
    """The states that a recurrent layer works on at once, in each of their stages."""
    states = (cache for cache in spec.graph.cache_parts if isinstance(cache, RecurrentState))
    largest = max((each.bytes_a_sequence(spec.cache.max_pending) for each in states), default=0)
    return 8 * ROWS_AT_ONCE * largest // spec.layout.split.ways("cache_heads")


def _speculation_bytes(spec: RunnerSpec) -> int:
    """A proposer's state, as much again for its work on that, and the features that it reads."""
    if spec.proposer is None:
        return 0
    arrays = jax.tree.leaves(proposer_shapes(spec, spec.config.context_length))
    features = 2 * len(spec.proposer.feature_layers) * spec.config.hidden_size
    return (
        2 * sum(array.size * array.dtype.itemsize for array in arrays)
        + spec.max_num_batched_tokens * features * spec.dtype.itemsize
    )


@dataclasses.dataclass(frozen=True)
class Budget:
    """One device's room for pages under one `gpu_memory_utilization`."""

    memory: DeviceMemory
    page_bytes: int
    workspace_bytes: int
    weight_bytes: int
    utilization: float

    @property
    def _allowed(self) -> int:
        return int(self.utilization * self.memory.total) - self.weight_bytes

    @property
    def _free(self) -> int:
        return self.memory.available - int(_FRAGMENTATION * self.memory.total)

    @property
    def pages(self) -> int:
        room = min(self._allowed, self._free) - self.workspace_bytes
        return max(room // self.page_bytes, 0)

    def shortfall(self) -> str | None:
        """Why less is available than `utilization` allows, if that is so."""
        if self._free >= self._allowed:
            return None
        text = (
            f"gpu_memory_utilization={self.utilization} allows {self._allowed / GIB:.1f} GiB "
            f"beside the weights, but {max(self._free, 0) / GIB:.1f} GiB is available."
        )
        if self.memory.cap < self.utilization * self.memory.total:
            text += (
                f" JAX is capped at {self.memory.cap / self.memory.total:.0%} of the GPU: import "
                "atom_jax before JAX first runs, or raise XLA_CLIENT_MEM_FRACTION."
            )
        return text

    def remedy(self, pages: int) -> str:
        """What would make room for this many pages."""
        needed = pages * self.page_bytes + self.workspace_bytes
        if needed > self._free:
            return (
                f"That takes {needed / GIB:.1f} GiB beside the weights, and "
                f"{max(self._free, 0) / GIB:.1f} GiB is available: free other arrays, or lower "
                "max_model_len, max_num_seqs or max_num_batched_tokens."
            )
        share = (needed + self.weight_bytes) / self.memory.total
        return f"Raise gpu_memory_utilization to {share + 0.015:.2f}, or lower max_model_len."


def budget_of(
    spec: RunnerSpec, stage: int, weights: Weights, memory: DeviceMemory, utilization: float
) -> Budget:
    """The budget of a device with this memory, which holds a stage's `weights` already."""
    drafter_bytes = spec.speculation.drafter_bytes if spec.speculation else 0
    adapters = table_shapes(spec, stage, spec.layout)
    return Budget(
        memory=memory,
        page_bytes=page_bytes(spec, stage),
        workspace_bytes=workspace_bytes(spec, weights) + placing.device_bytes(adapters),
        weight_bytes=weight_bytes(spec, weights) + drafter_bytes,
        utilization=utilization,
    )


def full_batch_pages(spec: RunnerSpec) -> int:
    """The pages of a full batch of full contexts. No larger pool is of use."""
    states = 2 * spec.cache.state_pages  # a sequence's own, and a snapshot
    return spec.max_num_seqs * (-(-spec.config.context_length // spec.page_size) + states)


def cpu_pages(spec: RunnerSpec) -> int:
    """A CPU's pool: a modest default, and no more than a full batch of full contexts."""
    largest = largest_page_bytes(spec)
    sharing = len(spec.layout.devices)  # virtual devices share the machine's memory
    return max(min(CPU_POOL_BYTES // sharing // largest, full_batch_pages(spec)), 1)


def pool_pages(spec: RunnerSpec, room: int) -> int:
    """The pool to make where there is room for that many pages.

    The count is rounded down to 7 bits. It is part of every program's shape, so small changes in
    free memory from one process to the next would otherwise miss the compile cache.
    """
    spare_bits = max(room.bit_length() - 7, 0)
    pages = room >> spare_bits << spare_bits
    if spec.cache_dtype == FP8:
        tokens = spec.page_size * len(spec.cache.windows)
        arrays = {*spec.cache.arrays[0], *spec.cache.drafter_arrays}
        for size in sorted(
            tokens * array.bytes_a_token(FP8, spec.layout.split) for array in arrays
        ):
            if pages * size in UNADDRESSABLE:
                pages = (UNADDRESSABLE.start - 1) // size
    return pages
