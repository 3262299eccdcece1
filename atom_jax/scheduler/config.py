"""The scheduler's limits, and how many pages a sequence needs under them."""

import bisect
import dataclasses
import functools
from typing import NamedTuple

from atom_jax.scheduler.drafting import DraftingConfig
from atom_jax.scheduler.policies import Policy, first_come, reads_cache


class StepSizes(NamedTuple):
    """What a step of each size costs on a GPU, as far as scheduling needs to know."""

    buckets: tuple[int, ...]  # a step is padded to the next of these token counts
    memory_bound: int  # up to here a step's time is that of reading the weights
    efficient: int  # larger steps gain little, and cannot score prompts


@dataclasses.dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """The fixed part of a scheduler's state.

    Attributes:
        num_pages: The pool's size, in pages that hold all layers. The pool really has that many
            smaller pages for each page group, and any group may take any of them.
        windows: Each page group's sliding window, those with none first. A page group is a set of
            layers that share a page table.
        state_pages: The smaller pages that each sequence holds for its recurrent state.
        num_scheduler_steps: Decode steps in one launch, when the launch has nothing else to do.
        step_sizes: If given, steps are cut to fit the buckets, and prefill may be throttled.
        rope_switch: LongRoPE's length. A sequence that grows past it is computed again.
        drafting: If given, a step of decodes alone may verify drafts.
        max_loras: How many different adapters the running sequences may have.
    """

    num_pages: int
    page_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    policy: Policy = first_come
    windows: tuple[int | None, ...] = (None,)
    state_pages: int = 0
    num_scheduler_steps: int = 1
    multi_step_rows: int | None = None  # with more decodes, a launch is one step
    step_sizes: StepSizes | None = None
    rope_switch: int | None = None
    drafting: DraftingConfig | None = None
    max_loras: int = 1

    @property
    def most_reserved(self) -> int:
        """The most tokens that one launch may give a sequence."""
        return max(self.num_scheduler_steps, self.drafting.max_drafts + 1 if self.drafting else 1)

    @functools.cached_property
    def policy_reads_cache(self) -> bool:
        return reads_cache(self.policy)

    @functools.cached_property
    def num_windowed_groups(self) -> int:
        return sum(window is not None for window in self.windows)

    @property
    def pool_pages(self) -> int:
        """The pages that the groups share."""
        return self.num_pages * len(self.windows)

    def pages_for(self, tokens: int) -> int:
        """The pages that cover this many tokens in one group."""
        return -(-tokens // self.page_size)

    def peak_group_pages(self, tokens: int, window: int | None) -> int:
        """The most pages that a sequence of this length must hold at once in one group."""
        if window is None or not self.enable_chunked_prefill:
            return self.pages_for(tokens)
        # The window, the page that its end lies in, and the tokens that are not committed yet.
        span = self.pages_for(window - 1) + 1 + self.pages_for(self.most_reserved)
        return min(self.pages_for(tokens), span)

    def peak_pages(self, tokens: int) -> int:
        """The most of `pool_pages` that a sequence of this length must hold at once."""
        in_groups = sum(self.peak_group_pages(tokens, window) for window in self.windows)
        return in_groups + self.state_pages

    def num_pages_for(self, tokens: int) -> int:
        """The smallest `num_pages` under which a sequence of this length can run."""
        return -(-self.peak_pages(tokens) // len(self.windows))

    def longest_sequence(self, at_most: int) -> int:
        """The length of the longest sequence that fits the pool by itself."""
        return bisect.bisect(range(1, at_most + 1), self.pool_pages, key=self.peak_pages)
