"""What fixes a runner's shapes, and the short lists of buckets that follow from it."""

import bisect
import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from atom_jax import scheduler
from atom_jax.cache import CacheLayout, cache_layout
from atom_jax.config import EngineOptions
from atom_jax.kernels import OPS, Kernels, linear, paged_attention, rope_cache
from atom_jax.kernels.paged_attention.layout import NARROW_ROWS, is_narrow
from atom_jax.kernels.quantized import FP8
from atom_jax.models import ModelConfig, Params, placing
from atom_jax.models.graph import ModelGraph, graph_of
from atom_jax.plugins import load_plugins
from atom_jax.runner.speculation.costs import Speculation
from atom_jax.runner.speculation.proposer import Drafter, Proposer
from atom_jax.scheduler import DraftingConfig, DraftShape, Plan, SchedulerConfig, StepSizes
from atom_jax.sharding import Layout

MEMORY_BOUND_TOKENS = 256  # up to about here, a GPU's step takes as long as reading the weights
EFFICIENT_TOKENS = 2048  # a GPU gains little from larger steps
_FEW_TOKENS = 16

# With a model this small and few rows, the host takes longer to launch a step than a GPU to run it.
_HOST_BOUND_BYTES = 4 << 30
_HOST_BOUND_STEPS = 4


class Bucket(NamedTuple):
    """The shape of a launch, to which a plan is padded."""

    tokens: int
    rows: int
    decode_only: bool
    row_ends_only: bool = False  # the pass keeps one hidden state a row, so it scores no prompt
    narrow: bool = False  # attention's hint
    steps: int = 1
    drafts: int = 0  # if any, every row is a decode, and every token is sampled from


def ladder(lowest: int, highest: int, halves_from: int) -> tuple[int, ...]:
    """Powers of two, and from `halves_from` on the sizes half-way between them."""
    powers = [1 << bit for bit in range(highest.bit_length())]
    sizes = powers + [size * 3 // 2 for size in powers if size >= halves_from]
    return (*sorted(size for size in sizes if lowest <= size < highest), highest)


def _round_up(size: int, sizes: tuple[int, ...]) -> int:
    return sizes[bisect.bisect_left(sizes, size)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunnerSpec:
    """A model and an engine's options, fitted to the devices. `runner_spec` makes it."""

    graph: ModelGraph
    dtype: jnp.dtype
    cache_dtype: jnp.dtype
    layout: Layout
    kernels: Kernels
    page_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
    sampled_vocab_size: int  # ids from here on only pad the output layer
    cascade: bool  # whether attention is told which pages neighbouring rows have in common
    command_buffers: bool
    chunked: bool  # whether a step can be cut to a smaller bucket
    num_scheduler_steps: int  # decode steps in one launch
    max_multi_step_rows: int | None  # the largest batch that gets them; `None` for any
    # A GPU runs all layers as one program. A CPU launches cheaply, and compiles one layer faster.
    fused: bool
    speculation: Speculation | None = None

    def __post_init__(self) -> None:
        _ = self.backends  # raises now if one that was asked for cannot run

    @property
    def config(self) -> ModelConfig:
        return self.graph.config

    @property
    def device(self) -> Any:
        """A device that stands for all. For the planner it is only a description."""
        return self.kernels.device

    @property
    def fp8_cache(self) -> bool:
        return self.cache_dtype != self.dtype

    @property
    def scored_rows(self) -> int:
        """Prompt logprobs are computed this many at a time.

        On a GPU that is enough for the head's arithmetic to outlast the reading of its weights.
        """
        return min(2 * MEMORY_BOUND_TOKENS if self.fused else 128, self.token_counts[-1])

    @functools.cached_property
    def cache(self) -> CacheLayout:
        specs = [layer.cache_spec for layer in self.graph.layers]
        drafter = self.proposer.cache_specs if self.proposer else ()
        return cache_layout(specs, self.layout.stages, self.config.context_length, drafter)

    def scheduler_config(
        self, num_pages: int, *, prefix_caching: bool = True, policy: scheduler.Policy | None = None
    ) -> SchedulerConfig:
        """The config of a scheduler whose plans fit this runner."""
        step_sizes = StepSizes(self.token_counts, MEMORY_BOUND_TOKENS, EFFICIENT_TOKENS)
        return SchedulerConfig(
            num_pages=num_pages,
            page_size=self.page_size,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            enable_prefix_caching=prefix_caching,
            enable_chunked_prefill=self.chunked,
            policy=policy or scheduler.first_come,
            windows=self.cache.windows,
            num_scheduler_steps=self.num_scheduler_steps,
            max_multi_step_rows=self.max_multi_step_rows,
            step_sizes=step_sizes if self.fused and self.chunked else None,
            rope_switch=self.graph.rope_switch,
            drafting=self._drafting,
        )

    def num_pages_for(self, tokens: int) -> int:
        """The smallest pool in which a sequence of this length can run."""
        return self._without_a_pool.num_pages_for(tokens)

    def longest_sequence(self, num_pages: int) -> int:
        """The longest sequence that the model's context and a pool of this size allow."""
        return self.scheduler_config(num_pages).longest_sequence(self.config.context_length)

    @functools.cached_property
    def _without_a_pool(self) -> SchedulerConfig:
        return self.scheduler_config(num_pages=0)

    @functools.cached_property
    def backends(self) -> dict[str, str]:
        """Each op's backend for this model; where steps differ, their names joined by a plus."""
        device, dtype, config, fp8 = self.device, self.dtype, self.config, self.fp8_cache
        attending = [(m.cache_spec, m.attention_features) for m in self.graph.modules]
        attention = [
            paged_attention.Problem(
                device, dtype, cache.head_dim, self.page_size, narrow, fp8, features
            )
            for cache, features in attending
            if cache is not None
            for narrow in {bucket.narrow for bucket in self.buckets()}
        ]
        matmul = linear.Problem(device, dtype, config.activation)
        centred = config.norm == "layer" and config.qk_norm
        problems: dict[str, list[Any]] = {
            "attention": attention,
            "linear": [matmul],
            "experts": [matmul] if config.experts else [],
            "rope_cache": [rope_cache.Problem(device, dtype, config.head_dim, centred, fp8)],
            "draw": [device],
        }
        chosen = {
            op: sorted({OPS[op].choose(getattr(self.kernels, op), one).name for one in each})
            for op, each in problems.items()
        }
        return {"attention": "no"} | {op: "+".join(names) for op, names in chosen.items() if names}

    # A CPU pays for every padding row and compiles fast. On a GPU a small step is bound by reading
    # the weights, and each bucket adds to the start-up.
    @functools.cached_property
    def row_counts(self) -> tuple[int, ...]:
        if not self.fused:
            return ladder(1, self.max_num_seqs, halves_from=16)
        return tuple(sorted({min(tokens, self.max_num_seqs) for tokens in self.token_counts}))

    @functools.cached_property
    def token_counts(self) -> tuple[int, ...]:
        most = self.max_num_batched_tokens
        sizes = 1, _FEW_TOKENS, 128, 256, 512, *(EFFICIENT_TOKENS << 2 * n for n in range(8))
        sizes = sizes if self.fused else ladder(16, most, halves_from=64)
        return tuple(sorted({self._divisible(min(size, most)) for size in (*sizes, most)}))

    @functools.cached_property
    def _token_ways(self) -> int:
        return self.layout.split.ways("tokens")

    def _divisible(self, tokens: int) -> int:
        return tokens + -tokens % self._token_ways

    def sampled_rows(self, bucket: Bucket, num_rows: int) -> int:
        """The height of the logits of a step with that many rows."""
        in_one_program = self.fused or bucket.steps > 1 or bucket.drafts
        return bucket.rows if in_one_program else _round_up(num_rows, self.row_counts)

    def bucket_for(self, num_tokens: int, decode_only: bool) -> Bucket:
        """The smallest bucket for that many tokens. On a GPU, decodes have none of their own."""
        decode_only &= not self.fused and self._token_ways == 1
        tokens = _round_up(num_tokens, self.row_counts if decode_only else self.token_counts)
        row_ends_only = self.fused and self.chunked and tokens > self._divisible(EFFICIENT_TOKENS)
        row_ends_only &= not (self.proposer and self.proposer.reads_last_layer_of(self.graph))
        narrow = self.fused and self.fp8_cache and tokens <= _FEW_TOKENS
        narrow &= self.config.group <= NARROW_ROWS
        return Bucket(tokens, min(tokens, self.max_num_seqs), decode_only, row_ends_only, narrow)

    def bucket_of(self, plan: Plan) -> Bucket:
        """The bucket that a plan runs in."""
        tokens = plan.num_tokens
        if plan.drafts:
            return next(
                bucket
                for bucket in self.draft_buckets
                if bucket.drafts == plan.drafts
                and bucket.tokens >= tokens
                and bucket.rows >= plan.num_rows
            )
        bucket = self.bucket_for(tokens, decode_only=tokens == plan.num_rows)
        if self._has_narrow_twin(bucket):
            shared = 0 if plan.shared_lens is None else int(plan.shared_lens.sum())
            narrow = is_narrow(plan.counts, plan.starts + plan.counts, shared, self.config.group)
            bucket = bucket._replace(narrow=narrow)
        return bucket if plan.steps == 1 else bucket._replace(steps=plan.steps)

    def buckets(self) -> list[Bucket]:
        """Every bucket that a plan can run in, roughly the largest first."""
        mixed = [self.bucket_for(tokens, False) for tokens in reversed(self.token_counts)]
        decodes = [self.bucket_for(rows, True) for rows in reversed(self.row_counts)]
        found = mixed + decodes
        if self.num_scheduler_steps > 1:
            most = min(self.max_multi_step_rows or self.max_num_seqs, self.max_num_seqs)
            shapes = (self.bucket_for(rows, True) for rows in range(most, 0, -1))
            found += [bucket._replace(steps=self.num_scheduler_steps) for bucket in shapes]
        narrow = [bucket._replace(narrow=True) for bucket in found if self._has_narrow_twin(bucket)]
        return list(dict.fromkeys(narrow + found))

    def _has_narrow_twin(self, bucket: Bucket) -> bool:
        """Whether a bucket is also compiled with narrow attention tiles.

        Smaller steps need no choice, and larger ones are prompts. FP8 pages gain the most.
        """
        return self.fused and _FEW_TOKENS < bucket.tokens <= (512 if self.fp8_cache else 256)

    # Speculative decoding

    @property
    def proposer(self) -> Proposer | None:
        return self.speculation.proposer if self.speculation else None

    @functools.cached_property
    def draft_buckets(self) -> list[Bucket]:
        """The buckets of steps with drafts, the smallest first."""
        return [
            Bucket(shape.tokens, shape.rows, decode_only=False, drafts=shape.drafts)
            for shape in self._draft_shapes
        ]

    @property
    def most_verified(self) -> int:
        """The most tokens in a step with drafts."""
        return max((shape.tokens for shape in self._draft_shapes), default=0)

    @functools.cached_property
    def _draft_shapes(self) -> tuple[DraftShape, ...]:
        if self.speculation is None:
            return ()
        one_row = self.speculation.max_drafts + 1
        most = min(self.max_num_seqs * one_row, self.max_num_batched_tokens, EFFICIENT_TOKENS)
        sizes = min(one_row, most), *ladder(max(one_row + 1, 16), most, halves_from=128)
        counts = sorted(set(map(self._divisible, sizes)))
        return self.speculation.shapes(counts, self.max_num_seqs, self._token_ways, self._on_gpu)

    @functools.cached_property
    def _drafting(self) -> DraftingConfig | None:
        if self.speculation is None:
            return None
        dtype, split = self.cache_dtype, self.layout.split
        drafter = sum(array.bytes_a_token(dtype, split) for array in self.cache.drafter_arrays)
        layers = filter(None, (layer.cache_spec for layer in self.graph.layers))
        target = sum(layer.bytes_a_token(dtype, split) for layer in layers if not layer.window)
        plain = tuple(self.bucket_for(rows, decode_only=True).tokens for rows in self.row_counts)
        return self.speculation.drafting_config(
            self._draft_shapes, plain, (target, drafter), self._on_gpu
        )

    @property
    def _on_gpu(self) -> bool:
        return bool(self.device.platform != "cpu")


def runner_spec(
    params: Params, options: EngineOptions, device: Any = None, drafter: Drafter | None = None
) -> RunnerSpec:
    """Fit the options to a model. Its weights may be shapes, and `device` one that is planned."""
    load_plugins()  # they may register the backends that the options name
    config, layout = params.config, params.layout
    assert layout is not None
    device = device or layout.local_devices[0]
    on_gpu = device.platform != "cpu"
    tokens = _max_num_batched_tokens(config, options, default=8192 if on_gpu else 512)

    pipelined = len(layout.stages) > 1
    if pipelined and (options.num_scheduler_steps or 1) > 1:
        raise ValueError("A pipeline runs one step a launch. Leave out num_scheduler_steps.")
    small = placing.device_bytes(params.weights) < _HOST_BOUND_BYTES
    default_steps = _HOST_BOUND_STEPS if on_gpu and small and not pipelined else 1

    speculation = None
    if drafter is not None and options.speculative_config is not None:
        speculation = Speculation.of(options.speculative_config, drafter, params)

    backends = {"attention": options.attention_backend, **options.kernel_backends}
    return RunnerSpec(
        graph=graph_of(config),
        dtype=params.dtype,
        cache_dtype=params.dtype if options.kv_cache_dtype == "auto" else FP8,
        layout=layout,
        kernels=Kernels.named(device, backends),
        page_size=int(options.block_size),
        max_num_seqs=int(min(options.max_num_seqs or (256 if on_gpu else 64), tokens)),
        max_num_batched_tokens=tokens,
        max_logprobs=int(min(options.max_logprobs, config.vocab_size)),
        sampled_vocab_size=_sampled_vocab_size(params),
        cascade=options.enable_prefix_caching and not options.disable_cascade_attn,
        command_buffers=options.enable_command_buffers,
        chunked=options.enable_chunked_prefill,
        num_scheduler_steps=int(options.num_scheduler_steps or default_steps),
        # Each bucket that gets several steps is one more program to compile at start-up.
        max_multi_step_rows=None if options.num_scheduler_steps else _FEW_TOKENS,
        fused=on_gpu,
        speculation=speculation,
    )


def _max_num_batched_tokens(config: ModelConfig, options: EngineOptions, default: int) -> int:
    context = options.max_model_len or config.context_length
    if context > config.context_length:
        raise ValueError(
            f"max_model_len={context} is above the model's context of {config.context_length} "
            "tokens. Lower it, or extend the model's RoPE with hf_overrides."
        )
    if options.enable_chunked_prefill:
        return int(options.max_num_batched_tokens or default)
    tokens = options.max_num_batched_tokens or max(default, context)
    if tokens < context:
        raise ValueError(
            f"Without chunked prefill a prompt must fit one step, but max_num_batched_tokens="
            f"{tokens} is below max_model_len={context}. Raise the first or lower the second."
        )
    return int(tokens)


def _sampled_vocab_size(params: Params) -> int:
    tokenizer, vocab_size = params.tokenizer, params.config.vocab_size
    if tokenizer is None:
        return vocab_size
    return min(max(len(tokenizer), max(tokenizer.added_tokens_decoder, default=0) + 1), vocab_size)
