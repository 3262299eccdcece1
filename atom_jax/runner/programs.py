"""The jitted programs that a runner launches. They are module-level, so all engines share them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.stages import Wrapped
from jaxtyping import Array, Float, Int

from atom_jax.compiling import COMPILER_OPTIONS
from atom_jax.kernels import fixed_order
from atom_jax.kernels.draw import Logits
from atom_jax.models import transformer
from atom_jax.models.graph import Weights
from atom_jax.models.layers import Hidden
from atom_jax.runner import inputs
from atom_jax.runner.buckets import Bucket
from atom_jax.runner.forward import Captured, forward
from atom_jax.runner.hooks import HookInputs, LogitsHooks
from atom_jax.runner.state import DeviceState, Lengths, StageModel
from atom_jax.sampling import draw, penalties
from atom_jax.sampling.draw import LastTokens
from atom_jax.sampling.metadata import PackedMetadata, SamplingMetadata, unpack
from atom_jax.sampling.penalties import PenaltyState
from atom_jax.scheduler import FAILED

AllHidden = Float[Array, "max_tokens embed"]


def compiler_options(command_buffers: bool = True) -> dict[str, Any]:
    options: dict[str, Any] = dict(COMPILER_OPTIONS)
    # This pass counts each view of the pool as a copy. It would warn, and repeat small kernels.
    options["xla_disable_hlo_passes"] = "rematerialization"
    return options if command_buffers else options | {"xla_gpu_enable_command_buffer": ""}


def _step(
    weights: Weights,
    state: DeviceState,
    logits: Logits | None,
    last_tokens: LastTokens,
    x: Hidden | None,
    packed: Int[Array, " packed"],
    *,
    model: StageModel,
    bucket: Bucket,
    hooks: HookInputs | None = None,
) -> tuple[DeviceState, Logits, LastTokens, Captured]:
    """The forward pass and the draw. `logits` is donated only to lend the new ones its address."""
    packed, packed_metadata = split_packed(packed, model, bucket)
    state, _, captured = forward(
        weights, state, last_tokens, x, packed, model=model, bucket=bucket, hooks=hooks
    )
    metadata = unpack(packed_metadata, state.lengths)
    logits, last_tokens = _head_and_draw(weights, state.hidden, last_tokens, metadata, model)
    return state, logits, last_tokens, captured


def _multi_step(
    weights: Weights,
    state: DeviceState,
    last_tokens: LastTokens,
    packed: Int[Array, " packed"],
    *,
    model: StageModel,
    bucket: Bucket,
) -> tuple[DeviceState, LastTokens, Int[Array, "steps_plus_1 rows"]]:
    """Several decode steps. Also returns each step's tokens, and after them each row's count."""
    packed, packed_metadata = split_packed(packed, model, bucket)
    rows, nowhere = inputs.unpack(packed, bucket), len(last_tokens) - 1

    def step(
        carried: tuple[DeviceState, LastTokens, Array], _: None
    ) -> tuple[tuple[DeviceState, LastTokens, Array], Array]:
        state, last_tokens, counts = carried
        active = (counts < rows.reserved) & (last_tokens[rows.slots] != FAILED)
        paused = ~active & (rows.counts > 0)
        state, _x, _captured = forward(
            weights, state, last_tokens, None, packed, model=model, bucket=bucket, paused=paused
        )
        metadata = unpack(packed_metadata, state.lengths)
        metadata = metadata._replace(slot=jnp.where(active, metadata.slot, nowhere))
        _logits, last_tokens = _head_and_draw(weights, state.hidden, last_tokens, metadata, model)
        return (state, last_tokens, counts + active), last_tokens[rows.slots]

    first = state, last_tokens, jnp.zeros_like(rows.reserved)
    (state, last_tokens, counts), tokens = lax.scan(step, first, length=bucket.steps)
    return state, last_tokens, jnp.concatenate([tokens, counts[None]])


def split_packed(
    packed: Int[Array, " packed"], model: StageModel, bucket: Bucket
) -> tuple[Int[Array, " step"], PackedMetadata]:
    """The inverse of `inputs.with_metadata`."""
    size = inputs.packed_size(bucket, model.cache.num_tables)
    return packed[:size], packed[size:].reshape(bucket.rows, -1)


def _head_and_draw(
    weights: Weights,
    hidden: AllHidden | None,
    last_tokens: LastTokens,
    metadata: SamplingMetadata,
    model: StageModel,
) -> tuple[Logits, LastTokens]:
    assert hidden is not None
    logits = transformer.head(model.graph, weights, hidden[metadata.source], model.ops)
    return logits, _draw(logits, last_tokens, metadata, model)


def _draw(
    logits: Logits, last_tokens: LastTokens, metadata: SamplingMetadata, model: StageModel
) -> LastTokens:
    on_one_device = functools.partial(
        draw.draw, vocab_size=model.sampled_vocab_size, kernels=model.ops.kernels
    )
    with jax.named_scope("draw"):
        return model.ops.split.on_shards(on_one_device)(logits, last_tokens, metadata)


class FusedPrograms(NamedTuple):
    """The programs that hold every layer of a stage."""

    step: Wrapped
    multi_step: Wrapped
    forward: Wrapped  # a step of any stage but the last


@functools.cache
def fused(command_buffers: bool) -> FusedPrograms:
    options = compiler_options(command_buffers)
    jit = functools.partial(jax.jit, static_argnames=("model", "bucket"), compiler_options=options)
    return FusedPrograms(
        step=jit(_step, donate_argnames=("state", "logits"), keep_unused=True),
        multi_step=jit(_multi_step, donate_argnames="state"),
        forward=jit(forward, donate_argnames="state"),
    )


@functools.partial(jax.jit, static_argnames="model")
def sample(
    weights: Weights,
    hidden: AllHidden,
    lengths: Lengths,
    last_tokens: LastTokens,
    packed_metadata: PackedMetadata,
    *,
    model: StageModel,
) -> tuple[Logits, LastTokens]:
    """The head and the draw, where they are not part of the step's program: on a CPU."""
    return _head_and_draw(weights, hidden, last_tokens, unpack(packed_metadata, lengths), model)


@functools.partial(jax.jit, static_argnames="model", donate_argnames="seen")
def adjust_and_sample(
    logits: Logits,
    masks: Int[Array, "rows words"],
    seen: PenaltyState,
    lengths: Lengths,
    last_tokens: LastTokens,
    packed_metadata: PackedMetadata,
    *,
    model: StageModel,
    hooks: LogitsHooks | None = None,
) -> tuple[PenaltyState, LastTokens, Logits | None]:
    """The draw of a step in which some row has a logits processor, a grammar or a penalty.

    For processed logprobs, it also returns the adjusted logits.
    """
    metadata = unpack(packed_metadata, lengths)
    logits = logits if hooks is None else hooks(logits, last_tokens)
    logits = penalties.adjust(draw.constrain(logits, masks, metadata), seen, metadata)
    last_tokens = _draw(logits, last_tokens, metadata, model)
    seen = penalties.count(seen, last_tokens, metadata)
    return seen, last_tokens, logits if model.processed_logprobs else None


@functools.partial(jax.jit, static_argnames="model")
def as_drawn(
    logits: Logits, lengths: Lengths, packed_metadata: PackedMetadata, *, model: StageModel
) -> Logits:
    """Adjusted logits after the temperature and the filters too, for processed logprobs."""
    with fixed_order.tracing(model.ops.kernels.batch_invariant):
        return draw.as_drawn(logits, unpack(packed_metadata, lengths), model.sampled_vocab_size)
