"""The shapes that steps are padded to, and which of them a plan runs in.

A CPU pays for every padding row and compiles fast, so it has many. On a GPU a small step is bound
by reading the weights, and each bucket adds to the start-up.
"""

import bisect
import dataclasses
import functools
from typing import NamedTuple

from atom_jax.kernels.paged_attention import fused_decode
from atom_jax.kernels.paged_attention.layout import NARROW_ROWS, is_narrow
from atom_jax.scheduler import DraftShape, Plan, StepSizes

MEMORY_BOUND_TOKENS = 256  # up to about here, a GPU's step takes as long as reading the weights
EFFICIENT_TOKENS = 2048  # a GPU gains little from larger steps
_FEW_TOKENS = 16
# A GPU's buckets for decodes alone. Those of 128 and 256 rows run in the buckets for any step.
_DECODE_ROWS = 1, 8, 16, 32, 64, 96, 192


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
class Buckets:
    """A runner's buckets. `RunnerSpec.buckets` makes them, and has the fields of the same names."""

    fused: bool
    chunked: bool
    max_num_seqs: int
    max_num_batched_tokens: int
    num_scheduler_steps: int
    multi_step_rows: int
    fp8_cache: bool
    token_ways: int  # a mesh splits a step's tokens that many ways
    group: int  # query heads for each KV head
    kv_heads: int  # on one device
    fewest_decode_rows: int
    keeps_last_layer: bool  # whether something reads the last layer's output for every token
    draft_shapes: tuple[DraftShape, ...] = ()

    @functools.cached_property
    def token_counts(self) -> tuple[int, ...]:
        """The sizes of the buckets for any step."""
        most = self.max_num_batched_tokens
        sizes = 1, _FEW_TOKENS, 128, 256, 512, *(EFFICIENT_TOKENS << 2 * n for n in range(8))
        sizes = sizes if self.fused else ladder(16, most, halves_from=64)
        return tuple(sorted({self.divisible(min(size, most)) for size in (*sizes, most)}))

    @functools.cached_property
    def decode_counts(self) -> tuple[int, ...]:
        """The sizes of the buckets for decodes alone."""
        if self.token_ways > 1:
            return ()
        if not self.fused:
            return ladder(1, self.max_num_seqs, halves_from=16)
        sizes = tuple(size for size in _DECODE_ROWS if size >= self.fewest_decode_rows)
        needed = sizes[: bisect.bisect_left(sizes, self.max_num_seqs) + 1]
        most = _round_up(self.max_num_seqs, self.token_counts)
        return tuple(size for size in needed if size <= most)

    @property
    def step_sizes(self) -> StepSizes | None:
        """What the scheduler needs to fit its steps to these buckets, if it should."""
        sizes = StepSizes(self.token_counts, MEMORY_BOUND_TOKENS, EFFICIENT_TOKENS)
        return sizes if self.fused and self.chunked else None

    def divisible(self, tokens: int) -> int:
        """The next size that the mesh can split."""
        return tokens + -tokens % self.token_ways

    def sampled_rows(self, bucket: Bucket, num_rows: int) -> int:
        """The height of the logits of a step with that many rows."""
        if self.fused or bucket.steps > 1 or bucket.drafts:
            return bucket.rows
        return _round_up(num_rows, ladder(1, self.max_num_seqs, halves_from=16))

    def for_tokens(self, num_tokens: int) -> Bucket:
        """The smallest bucket that takes any step of that many tokens."""
        tokens = _round_up(num_tokens, self.token_counts)
        row_ends_only = self.fused and self.chunked and tokens > self.divisible(EFFICIENT_TOKENS)
        narrow = self.fused and self.fp8_cache and tokens <= _FEW_TOKENS
        return Bucket(
            tokens=tokens,
            rows=min(tokens, self.max_num_seqs),
            decode_only=False,
            row_ends_only=row_ends_only and not self.keeps_last_layer,
            narrow=narrow and self.group <= NARROW_ROWS,
        )

    def for_decodes(self, num_rows: int) -> Bucket:
        """The smallest bucket for that many decodes. It need not be one for decodes alone."""
        general = self.for_tokens(num_rows)
        rows = next((size for size in self.decode_counts if size >= num_rows), None)
        if rows is None or (self.fused and rows > max(general.tokens, self.fewest_decode_rows)):
            return general
        narrow = self.fused and (self.fp8_cache or rows > _FEW_TOKENS)
        return Bucket(rows, rows, decode_only=True, narrow=narrow and self.group <= NARROW_ROWS)

    def steps_for(self, num_rows: int) -> int:
        """The steps in a launch of that many decodes, unless something holds it to one."""
        return self.num_scheduler_steps if num_rows <= self.multi_step_rows else 1

    def for_plan(self, plan: Plan, plain_draws: bool) -> Bucket:
        """The bucket that a plan runs in.

        Only `plain_draws`, with no penalty or logprobs, can be several steps of one program. If
        the bucket has fewer steps than the plan, it is launched once for each.
        """
        if plan.drafts:
            return next(
                bucket
                for bucket in self.with_drafts
                if bucket.drafts == plan.drafts
                and bucket.tokens >= plan.num_tokens
                and bucket.rows >= plan.num_rows
            )
        lengths = plan.starts + plan.counts
        shared = 0 if plan.shared_lens is None else int(plan.shared_lens.sum())
        steps = plan.steps if plain_draws else 1
        if plan.num_tokens == plan.num_rows:
            bucket = self.for_decodes(plan.num_rows)._replace(steps=steps)
            if not self.fused:
                return bucket
            # A chunk may need pages that another row of its step writes.
            is_compiled = bucket.decode_only and steps == self.steps_for(plan.num_rows)
            may_fuse = is_compiled and not plan.chunks
            if may_fuse and fused_decode.suits(lengths, shared, bucket.rows, self.kv_heads):
                return bucket
        bucket = self.for_tokens(plan.num_tokens)
        if self._has_narrow_variant(bucket):
            return bucket._replace(narrow=is_narrow(plan.counts, lengths, shared, self.group))
        return bucket

    def likely_for(self, prompt_tokens: int, sequences: int) -> list[Bucket]:
        """A guess at the buckets that a job meets after its first step, in that order."""
        rows, most = min(sequences, self.max_num_seqs), self.max_num_batched_tokens
        last_prefill = self.for_tokens(min(prompt_tokens % most + rows, most))
        several_steps = self.for_decodes(rows)._replace(steps=self.steps_for(rows))
        one_step = self.for_tokens(rows)
        guesses = last_prefill, several_steps, one_step._replace(narrow=True), one_step
        return [bucket for bucket in guesses if bucket in self.without_drafts]

    @functools.cached_property
    def without_drafts(self) -> list[Bucket]:
        """Every bucket that a plan without drafts can run in, the smallest first."""
        general = [self.for_tokens(tokens) for tokens in self.token_counts]
        narrow = [each._replace(narrow=True) for each in general if self._has_narrow_variant(each)]
        decodes = [self.for_decodes(rows) for rows in range(1, self.max_num_seqs + 1)]
        several = [each._replace(steps=self.steps_for(n)) for n, each in enumerate(decodes, 1)]
        decodes = (
            [each for each in several if each.decode_only] if self.fused else decodes + several
        )
        return sorted({*general, *narrow, *decodes})

    @functools.cached_property
    def with_drafts(self) -> list[Bucket]:
        """The buckets of steps with drafts, the smallest first."""
        return [
            Bucket(shape.tokens, shape.rows, decode_only=False, drafts=shape.drafts)
            for shape in self.draft_shapes
        ]

    def _has_narrow_variant(self, bucket: Bucket) -> bool:
        """Whether a bucket is also compiled with narrow attention tiles.

        Smaller steps need no choice, and larger ones are prompts. FP8 pages gain the most.
        """
        return self.fused and _FEW_TOKENS < bucket.tokens <= (512 if self.fp8_cache else 256)
