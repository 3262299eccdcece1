"""The predicted time of an engine's step: its kernels on a device, and its launch on the host."""

import collections
from typing import NamedTuple

import jax

from atom_jax.cache import PagedLatent, RecurrentState
from atom_jax.kernels.linear.op import FEW_ROWS
from atom_jax.kernels.paged_attention.fused_decode import MOST_ROWS
from atom_jax.models.paths import Forms
from atom_jax.requests import SamplingParams
from atom_jax.research import roofline
from atom_jax.research.hardware import Card
from atom_jax.research.roofline import Calibration, Roofline
from atom_jax.runner import RunnerSpec
from atom_jax.runner.buckets import Bucket
from atom_jax.sampling.metadata import adjusts_logits

_MATMUL_ROWS = 64  # queries that attention brings to a shared page at once
_TRITON_PROMPTS = 2.1  # a split context needs that backend, which the ablation finds so much slower
_MIXTURE_KERNELS = 5  # to choose experts, sort and gather their rows, and sum the results
_STEP_KERNELS = 20  # for the step's inputs, attention's work items, the head and the draw


class Step(NamedTuple):
    """One step of a simulation, as a cost model sees it.

    Attributes:
        decodes: The sequences that decode.
        context_tokens: The tokens that those attend to, all together.
        chunks: Each prompt chunk's first position and length.
        shared_tokens: The `context_tokens` that lie in pages which another decode reads too.

    Example:
        def seconds(step):
            return 0.005 + 2e-5 * (step.decodes + step.prefill_tokens)

        atom_jax.simulate(trace, "fcfs", seconds)
    """

    decodes: int
    context_tokens: int
    chunks: tuple[tuple[int, int], ...] = ()
    shared_tokens: int = 0

    @property
    def prefill_tokens(self) -> int:
        """The sum of the chunks' lengths."""
        return sum(count for _, count in self.chunks) if self.chunks else 0


class Sampling(NamedTuple):
    """What the requests ask of the sampler, as far as that takes time."""

    filters: bool = False  # top-k, top-p or min-p
    adjusts_logits: bool = False  # as penalties do; a second program
    logprobs: bool = False  # a third

    @classmethod
    def of(cls, options: SamplingParams | None) -> "Sampling":
        if options is None:
            return cls()
        if not isinstance(options, SamplingParams):
            raise TypeError(f"sampling_params must be a SamplingParams; got {options!r:.60}")
        filters = options.top_k > 0 or options.top_p < 1 or options.min_p > 0
        return cls(filters, adjusts_logits(options), options.logprobs is not None)

    @property
    def passes(self) -> int:
        """How often an array of the logits' size is written or read."""
        plain = 2  # by the head, and by the draw
        adjusted = 5  # the logits and two tables are read, and the result is written and drawn from
        reductions = 4  # the best, the total, the rank and the likeliest
        return (
            plain + 2 * self.filters + adjusted * self.adjusts_logits + reductions * self.logprobs
        )


class _Attention(NamedTuple):
    """The layers that have one cache spec."""

    layers: int
    window: int | None
    key_bytes: float  # of a token's key and value
    pair_flops: float  # for a decode's queries to use them
    prompt_pair_flops: float


def bucket_for(spec: RunnerSpec, step: Step) -> Bucket:
    """The shape that the engine pads a step to."""
    if step.chunks:
        return spec.buckets.for_tokens(step.decodes + step.prefill_tokens)
    return spec.buckets.for_decodes(step.decodes)


class StageTimer:
    """Predicts the steps of one stage of a pipeline, or of a whole model, without collectives."""

    def __init__(
        self,
        spec: RunnerSpec,
        forms: Forms,
        card: Card,
        sampling: Sampling,
        fit: Calibration,
        stage: int = 0,
    ) -> None:
        graph, split, config = spec.graph, spec.layout.split, spec.config
        self._spec, self._sampling, self._fit = spec, sampling, fit
        self._roofline = Roofline(card, spec.dtype, forms, fit)
        self._is_last = stage == len(spec.layout.stages) - 1
        layers = spec.layout.stages[stage]
        self._layers = collections.Counter(graph.layers[at] for at in layers)
        self._mixtures = sum(config.layers[at].sparse for at in layers)
        weights = sum(len(jax.tree.leaves(graph.layers[at].weight_specs)) for at in layers)
        scales = sum(path[0] == "layers" and path[1] in layers for path in forms)
        self._arrays = weights + scales + len(spec.cache.arrays[stage])

        parts = [graph.cache_parts[at] for at in graph.parts_of(layers)]
        states = (part.bytes_a_sequence(0) for part in parts if isinstance(part, RecurrentState))
        self._state_bytes = 2 * sum(states) / split.ways("cache_heads")  # read, and written
        # With a split context, each of a device's heads meets only its stripe of the keys.
        stripes = split.ways("context")
        heads, self._attention = config.num_heads / split.ways("cache_heads") / stripes, []
        for pages, count in collections.Counter(map(graph.pages_read, parts)).items():
            if pages is not None:
                width = pages.head_dim
                # A prompt's latents are expanded into heads.
                widths = width, config.head_dim if isinstance(pages, PagedLatent) else width
                decode, prompt = (roofline.pair_flops(heads, each) for each in widths)
                prompt *= _TRITON_PROMPTS if stripes > 1 else 1
                size = pages.bytes_a_token(spec.cache_dtype, split)
                self._attention.append(_Attention(count, pages.window, size, decode, prompt))
        self._one_read_serves = max(_MATMUL_ROWS // config.group, 1)
        self._by_size: dict[tuple[int, bool], tuple[float, int]] = {}

    def device_seconds(self, step: Step) -> float:
        """The time of the step's kernels."""
        rates, (decodes, context, chunks, shared) = self._roofline, step
        seconds, _ = self._of_size(step)
        seconds += (decodes + len(chunks)) * self._state_bytes / rates.bytes_per_s
        read: float
        for layers, window, key_bytes, pair_flops, prompt_pair_flops in self._attention:
            if window:  # such layers share nothing
                pairs = read = min(context, decodes * window)
            else:
                pairs, read = context, context - shared + shared / self._one_read_serves
            attending = rates.seconds(read * key_bytes, pairs * pair_flops)
            for start, count in chunks:
                behind = roofline.keys_behind(start, count, window)
                attending += behind * rates.seconds(key_bytes, count * prompt_pair_flops)
            seconds += layers * attending
        return seconds

    def host_seconds(self, step: Step, evicts: bool) -> float:
        """The host's time for the step. It works on one while the device runs the one before."""
        fit, (_, adjusts, logprobs) = self._fit, self._sampling
        _, steps = self._of_size(step)
        seconds = (fit.program_s + self._arrays * fit.array_s) / steps
        if self._is_last:  # these are spent once for all the stages
            seconds += step.prefill_tokens * evicts * fit.evicting_s
            seconds += (adjusts + logprobs) * fit.program_s
            # One plan has several decode steps, even where each of them is launched by itself.
            # But tokens with logprobs are committed one by one.
            planned = 1 if step.chunks or logprobs else self._spec.buckets.steps_for(step.decodes)
            seconds += step.decodes * (fit.row_s / planned + logprobs * fit.logprobs_s)
        return seconds

    def _of_size(self, step: Step) -> tuple[float, int]:
        """The device's time for all but attention, and the steps that share a launch."""
        key = step.decodes + step.prefill_tokens, not step.chunks
        if key not in self._by_size:
            bucket = bucket_for(self._spec, step)
            is_plain = not (self._sampling.adjusts_logits or self._sampling.logprobs)
            steps = self._spec.buckets.steps_for(step.decodes)
            self._by_size[key] = (
                self._bucket_seconds(bucket),
                steps if bucket.decode_only and is_plain else 1,
            )
        return self._by_size[key]

    def _bucket_seconds(self, bucket: Bucket) -> float:
        rates, config, split = self._roofline, self._spec.config, self._spec.layout.split
        # RoPE, attention and its merge are one kernel for a few decodes. Two norms and the
        # activation are part of the matmuls for a few rows.
        attending = 1 if bucket.decode_only and bucket.tokens <= MOST_ROWS else 3
        between = 0 if bucket.tokens == 1 else 2 if bucket.tokens <= FEW_ROWS else 3
        seconds, kernels = 0.0, _STEP_KERNELS + self._mixtures * _MIXTURE_KERNELS
        for layer, count in self._layers.items():
            matmuls = roofline.layer_matmuls(layer, config, split, bucket.tokens).values()
            seconds += count * sum(map(rates.matmul_seconds, matmuls))
            kernels += count * (len(matmuls) + attending + between)
        if self._is_last:
            head = roofline.head_matmul(config, split, bucket.rows)
            seconds += rates.seconds(head.weights * rates.itemsize, head.flops)
            logits = bucket.rows * config.vocab_size * 4
            seconds += self._sampling.passes * logits / rates.bytes_per_s
        return seconds + kernels * self._fit.kernel_s
