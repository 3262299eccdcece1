"""`RunnerSpec`: a model and an engine's options, fitted to the devices."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp

from atom_jax import scheduler
from atom_jax.cache import CacheLayout, Paged, PagedLatent, cache_layout, with_states
from atom_jax.config import EngineOptions
from atom_jax.kernels import OPS, Kernels, linear, paged_attention, rope_cache
from atom_jax.kernels.linear.op import FEW_ROWS
from atom_jax.kernels.quantized import FP8
from atom_jax.models import ModelConfig, Params, invariance, paths, placing
from atom_jax.models.adapter import padded_rank
from atom_jax.models.batches import check_indexer_can_run
from atom_jax.models.graph import ModelGraph, graph_of
from atom_jax.plugins import load_plugins
from atom_jax.runner.buckets import EFFICIENT_TOKENS, MEMORY_BOUND_TOKENS, Bucket, Buckets, ladder
from atom_jax.runner.speculation.costs import Speculation
from atom_jax.runner.speculation.proposer import Drafter, Proposer
from atom_jax.scheduler import DraftingConfig, DraftShape, SchedulerConfig
from atom_jax.sharding import Layout

# A launch takes the host 2 to 4 ms. Steps that take a GPU no longer than that share a launch.
_STEPS_A_LAUNCH = 4
_SMALL_MODEL_BYTES = 4 << 30  # such a model's steps are short at any batch size
_SHORT_STEP_ROWS = 8  # a step of so few takes as long as reading the weights that they use
_QUICKLY_READ_BYTES = 12 << 30  # an H100 reads as much in 4 ms
# With layers this large, the host launches a layer's kernels one by one faster than they run.
_PREFETCHING_LAYER_BYTES = 200 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunnerSpec:
    """A model and an engine's options, fitted to the devices. `runner_spec` makes it."""

    graph: ModelGraph
    dtype: jnp.dtype
    cache_dtype: jnp.dtype
    layout: Layout
    kernels: Kernels
    page_size: int  # tokens, of which each device holds its stripe if the context is split
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
    sampled_vocab_size: int  # ids from here on only pad the output layer
    cascade: bool  # whether attention is told which pages neighbouring rows have in common
    command_buffers: bool
    chunked: bool  # whether a step can be cut to a smaller bucket
    num_scheduler_steps: int  # decode steps in one launch
    multi_step_rows: int  # a launch of more decodes is one step
    prefetch_weights: bool
    # A GPU runs all layers as one program. A CPU launches cheaply, and compiles one layer faster.
    fused: bool
    speculation: Speculation | None = None
    max_loras: int = 0  # slots for adapters; none without `enable_lora`
    max_lora_rank: int = 0
    processed_logprobs: bool = False

    def __post_init__(self) -> None:
        _ = self.backends  # raises now if one that was asked for cannot run
        later_parts = (part for module in self.graph.modules for part in module.cache_parts[1:])
        if any(isinstance(part, PagedLatent) for part in later_parts):  # an indexer's keys
            check_indexer_can_run(self.layout.split)
        if self.max_loras and len(self.layout.hosts) > 1:
            raise ValueError(
                "Adapters cannot reach other hosts. Use atom_jax.merge_lora, or one host."
            )
        if self.graph.has_layer_inputs and len(self.layout.stages) > 1:
            raise ValueError(
                "This model's embedding has an input for each layer, which a pipeline's later "
                "stages would lack. Use tensor_parallel_size in place of pipeline_parallel_size."
            )

    @property
    def config(self) -> ModelConfig:
        return self.graph.config

    @property
    def device(self) -> Any:
        """A device that stands for all. For the planner it is only a description."""
        return self.kernels.device

    @property
    def block_size(self) -> int:
        """The tokens of a page that one device holds."""
        return self.page_size // self.layout.split.ways("context")

    @property
    def lora_rank(self) -> int:
        """The rank that each slot has room for."""
        return padded_rank(self.max_lora_rank)

    @property
    def fp8_cache(self) -> bool:
        return self.cache_dtype != self.dtype

    @property
    def scored_rows(self) -> int:
        """Prompt logprobs are computed this many at a time.

        On a GPU that is enough for the head's arithmetic to outlast the reading of its weights.
        """
        return min(2 * MEMORY_BOUND_TOKENS if self.fused else 128, self.buckets.token_counts[-1])

    @functools.cached_property
    def cache(self) -> CacheLayout:
        specs, stages = self.graph.cache_parts, list(map(self.graph.parts_of, self.layout.stages))
        drafter = self.proposer.cache_specs if self.proposer else ()
        layout = cache_layout(specs, stages, self.config.context_length, drafter)
        return with_states(
            layout,
            specs,
            stages,
            page_size=self.block_size,  # a state has no stripes, so each device keeps its own
            dtype=self.cache_dtype,
            max_pending=self.speculation.max_drafts + 1 if self.speculation else 0,
        )

    def scheduler_config(
        self, num_pages: int, *, prefix_caching: bool = True, policy: scheduler.Policy | None = None
    ) -> SchedulerConfig:
        """The config of a scheduler whose plans fit this runner."""
        return SchedulerConfig(
            num_pages=num_pages,
            page_size=self.page_size,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            enable_prefix_caching=prefix_caching,
            enable_chunked_prefill=self.chunked,
            policy=policy or scheduler.first_come,
            windows=self.cache.windows,
            state_pages=self.cache.state_pages,
            num_scheduler_steps=self.num_scheduler_steps,
            multi_step_rows=self.multi_step_rows,
            step_sizes=self.buckets.step_sizes,
            rope_switch=self.graph.rope_switch,
            drafting=self._drafting,
            max_loras=self.max_loras or 1,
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
        # A layer's later parts, such as an indexer's keys, are not the attention op's.
        attending = [(m.cache_parts[0], m.attention_features) for m in self.graph.modules]
        attention = [
            paged_attention.Problem(
                device=device,
                dtype=dtype,
                head_dim=cache.head_dim,
                page_size=self.block_size,
                narrow=narrow,
                fp8=fp8,
                features=features + ("stripes",) * (self.block_size < self.page_size),
                latent=isinstance(cache, PagedLatent),
            )
            for cache, features in attending
            if isinstance(cache, Paged)
            for narrow in {bucket.narrow for bucket in self.buckets.without_drafts}
        ]
        matmul = linear.Problem(device, dtype, config.activation)
        centred = config.norm == "layer" and config.qk_norm
        problems: dict[str, list[Any]] = {
            "attention": attention,
            "linear": [matmul],
            "routing": [device] if config.experts else [],
            "experts": [matmul] if config.experts else [],
            "rope_cache": [rope_cache.Problem(device, dtype, config.head_dim, centred, fp8)],
            "draw": [device],
        }
        chosen = {
            op: sorted({OPS[op].choose(getattr(self.kernels, op), one).name for one in each})
            for op, each in problems.items()
        }
        return {"attention": "no"} | {op: "+".join(names) for op, names in chosen.items() if names}

    @functools.cached_property
    def buckets(self) -> Buckets:
        split = self.layout.split
        buckets = Buckets(
            fused=self.fused,
            chunked=self.chunked,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            num_scheduler_steps=self.num_scheduler_steps,
            multi_step_rows=self.multi_step_rows,
            fp8_cache=self.fp8_cache,
            token_ways=split.ways("tokens"),
            group=self.config.group,
            kv_heads=max(self.config.num_kv_heads // split.ways("cache_heads"), 1),
            fewest_decode_rows=8 if self.prefetches else 1,  # the kernel for one row cannot
            keeps_last_layer=bool(self.proposer and self.proposer.reads_last_layer_of(self.graph)),
        )
        return dataclasses.replace(buckets, draft_shapes=self._draft_shapes(buckets))

    @functools.cached_property
    def is_built_in(self) -> bool:
        """Whether the model and the proposer run none of a user's code."""
        return self.graph.is_built_in and (self.proposer is None or self.proposer.is_built_in)

    @property
    def prefetches(self) -> bool:
        """Whether matmuls start on their weights early. A user's layer might be computing them."""
        return self.prefetch_weights and self.is_built_in

    def uses_command_buffers(self, bucket: Bucket) -> bool:
        """In a CUDA graph, XLA starts no Mosaic kernel early, so none could prefetch."""
        return self.command_buffers and not (self.prefetches and bucket.tokens <= FEW_ROWS)

    # Speculative decoding

    @property
    def proposer(self) -> Proposer | None:
        return self.speculation.proposer if self.speculation else None

    @property
    def most_verified(self) -> int:
        """The most tokens in a step with drafts."""
        return max((bucket.tokens for bucket in self.buckets.with_drafts), default=0)

    def _draft_shapes(self, buckets: Buckets) -> tuple[DraftShape, ...]:
        if self.speculation is None:
            return ()
        one_row = self.speculation.max_drafts + 1
        most = min(self.max_num_seqs * one_row, self.max_num_batched_tokens, EFFICIENT_TOKENS)
        smallest = one_row + -one_row % 8 if self.fused else one_row  # a wgmma's width
        sizes = min(smallest, most), *ladder(max(smallest + 1, 16), most, halves_from=128)
        counts = sorted(set(map(buckets.divisible, sizes)))
        return self.speculation.shapes(counts, self.max_num_seqs, buckets.token_ways, self._on_gpu)

    @functools.cached_property
    def _drafting(self) -> DraftingConfig | None:
        if self.speculation is None:
            return None
        dtype, split = self.cache_dtype, self.layout.split
        drafter = sum(array.bytes_a_token(dtype, split) for array in self.cache.drafter_arrays)
        layers = self.graph.cache_specs
        target = sum(layer.bytes_a_token(dtype, split) for layer in layers if not layer.window)
        rows = range(1, self.max_num_seqs + 1)
        plain = tuple(sorted({self.buckets.for_decodes(count).tokens for count in rows}))
        return self.speculation.drafting_config(
            self.buckets.draft_shapes, plain, (target, drafter), self._on_gpu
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
    weight_bytes = placing.device_bytes(params.weights)
    small = weight_bytes < _SMALL_MODEL_BYTES
    has_short_steps = weight_bytes < _QUICKLY_READ_BYTES or config.experts is not None
    default_steps = _STEPS_A_LAUNCH if on_gpu and has_short_steps and not pipelined else 1

    speculation = None
    if drafter is not None and options.speculative_config is not None:
        speculation = Speculation.of(options.speculative_config, drafter, params)

    backends = {"attention": options.attention_backend, **options.kernel_backends}
    kernels = Kernels.named(device, backends)
    if invariance.is_asked_for(options.batch_invariant):
        if speculation or options.kv_cache_dtype != "auto":
            raise invariance.refusal("it needs 16-bit pages, and no speculative decoding")
        if options.kernel_tuning is not None:
            raise invariance.refusal("it needs its own tiles, and no kernel_tuning")
        kernels = invariance.invariant_kernels(kernels, params, params.dtype, bool(layout.mesh))
    elif options.kernel_tuning is not None:
        kernels = kernels.tuned(options.kernel_tuning)
    return RunnerSpec(
        graph=graph_of(config),
        dtype=params.dtype,
        cache_dtype=params.dtype if options.kv_cache_dtype == "auto" else FP8,
        layout=layout,
        kernels=kernels,
        page_size=int(options.block_size) * layout.split.ways("context"),
        max_num_seqs=int(min(options.max_num_seqs or (256 if on_gpu else 64), tokens)),
        max_num_batched_tokens=tokens,
        max_logprobs=int(min(options.max_logprobs, config.vocab_size)),
        sampled_vocab_size=_sampled_vocab_size(params),
        cascade=options.enable_prefix_caching and not options.disable_cascade_attn,
        command_buffers=options.enable_command_buffers,
        chunked=options.enable_chunked_prefill,
        num_scheduler_steps=int(options.num_scheduler_steps or default_steps),
        multi_step_rows=tokens if small or options.num_scheduler_steps else _SHORT_STEP_ROWS,
        prefetch_weights=_prefetch_weights(params, options, kernels),
        fused=on_gpu,
        speculation=speculation,
        max_loras=int(options.max_loras) if options.enable_lora else 0,
        max_lora_rank=int(options.max_lora_rank) if options.enable_lora else 0,
        processed_logprobs=options.logprobs_mode == "processed_logprobs",
    )


def _prefetch_weights(params: Params, options: EngineOptions, kernels: Kernels) -> bool:
    """The option, or by default whether it pays. Only the kernel for plain matrices can."""
    assert params.layout is not None
    config = params.config
    problem = linear.Problem(kernels.device, params.dtype, config.activation)
    has_kernel = linear.LINEAR.choose(kernels.linear, problem).name == "mosaic"
    can_prefetch = has_kernel and params.layout.mesh is None and not paths.forms_of(params.weights)
    if options.prefetch_weights and not can_prefetch:
        raise ValueError(
            "prefetch_weights needs the mosaic backend of linear (a Hopper GPU), unquantised "
            "weights and one device. Leave it out."
        )
    if options.prefetch_weights is not None:
        return options.prefetch_weights
    layer_bytes = placing.device_bytes(params.weights["layers"]) // max(len(config.layers), 1)
    return can_prefetch and not config.experts and layer_bytes >= _PREFETCHING_LAYER_BYTES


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
