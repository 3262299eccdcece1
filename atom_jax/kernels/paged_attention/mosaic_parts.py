"""What the two Hopper kernels share: tile settings, fetching pages, and the online softmax."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from atom_jax.kernels.mosaic_call import ROWS, WGMMA, Ref, Scalar, along_rows, div, rem
from atom_jax.kernels.mosaic_rows import BY_ROW
from atom_jax.kernels.paged_attention.layout import WIDE_HEAD, Pages
from atom_jax.kernels.paged_attention.partials import EMPTY_MAX, LOG2_E

# Where each subpage of a tile lies: its page, and its index in that page.
TileAddress = list[tuple[Scalar, Scalar]]


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Settings that change the kernels' speed but not their result."""

    context: int = 64  # tokens that the stream kernel fetches and multiplies at a time
    stages: int = 2  # its tiles in flight
    workers_per_multiprocessor: int | None = None  # by default 2, if shared memory allows
    prefill_above: int = 512  # larger steps give their prompts to the prefill kernel
    prefill_context: int | None = None  # by default 128, if shared memory allows
    prefill_stages: int = 2
    prefill_warpgroups: int | None = None  # consumers; by default 3, if their registers allow


def as_subpages(
    pages: Pages, tile: int
) -> Float[Array, "pages kv_heads 2 subpages subpage_size head_dim"]:
    """View pages in subpages whose size divides a tile. One TMA copy fetches one subpage."""
    *leading, page_size, head_dim = pages.shape
    return pages.reshape(*leading, -1, math.gcd(page_size, tile), head_dim)


class PagedHead(NamedTuple):
    """The keys and values of one KV head of one sequence, in global memory."""

    subpages: Ref
    page_ids: Ref
    page_start: Scalar
    kv_head: Scalar
    length: Scalar

    def find(self, index: Scalar, tile: int) -> TileAddress:
        """Look tile `index` up in the page table.

        Past the end the last subpage is repeated, because a barrier expects a whole tile.
        """
        *_, per_page, size, _ = self.subpages.shape
        last = div(self.length - 1, size)
        wanted = [lax.min(index * (tile // size) + i, last) for i in range(tile // size)]
        return [
            (self.page_ids[self.page_start + div(at, per_page)], rem(at, per_page)) for at in wanted
        ]

    def fetch(self, address: TileAddress, half: int, target: Ref, ready: Ref) -> None:
        """Start copying keys (`half` 0) or values (1). Each subpage signals `ready` once."""
        _, _, halves, _, size, _ = self.subpages.shape  # latents have one half, which is both
        for i, (page, subpage) in enumerate(address):
            source = self.subpages.at[
                page, self.kv_head, half % halves, subpage, :, : target.shape[1]
            ]
            plgpu.copy_gmem_to_smem(source, target.at[pl.ds(i * size, size)], ready)


def product(a: Ref, b: Ref, meanwhile: Callable[[], None] = lambda: None) -> Array:
    """`a @ b` on the tensor cores, which run while `meanwhile` does."""

    def multiply(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, a, b)
        meanwhile()
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def slices(size: int, step: int) -> list[slice]:
    """`range(size)` cut into slices of at most `step`."""
    return [slice(first, min(first + step, size)) for first in range(0, size, step)]


def strips(head_dim: int) -> list[slice]:
    """The columns to take at a time. A wide head's accumulator leaves few registers."""
    return slices(head_dim, 64 if head_dim > WIDE_HEAD else head_dim)


class LiveRows(NamedTuple):
    """The rows of a tile that hold a sequence's keys or values. The others may hold NaN."""

    end: Scalar  # where the context ends, which may be past the tile
    first: Scalar | None = None  # where the window starts, which may be before the tile

    def leave_out_some(self, tile: int) -> Scalar:
        """Whether a tile of this many rows has stale ones."""
        ends_early = self.end < tile
        return ends_early if self.first is None else ends_early | (self.first > 0)

    def zero_the_rest(self, tile: Ref) -> None:
        """Clear the stale rows. Zero times NaN is NaN, so masking the scores is not enough."""
        for rows, columns in itertools.product(slices(tile.shape[0], ROWS), strips(tile.shape[1])):
            part = tile.at[rows, columns]
            zero = jnp.zeros((), part.dtype)
            layout = WGMMA if part.shape[0] == ROWS else BY_ROW
            row = plgpu.broadcasted_iota(jnp.int32, part.shape, 0, layout=layout)
            live = row < self.end - rows.start
            if self.first is not None:
                live &= row >= self.first - rows.start
            part[...] = jnp.where(live, part[...], zero)
        plgpu.commit_smem()


class Softmax(NamedTuple):
    """The online softmax's state, in base 2. A row's result is `acc / row_sum`."""

    acc: Float[Array, "rows head_dim"]
    row_max: Float[Array, " rows"]
    row_sum: Float[Array, " rows"]

    @classmethod
    def initial(cls, head_dim: int, sink_score: Float[Array, ""] | None = None) -> "Softmax":
        """The state before any key. A sink counts as a key whose value is zero."""
        row_max, row_sum = (EMPTY_MAX, 0) if sink_score is None else (sink_score, 1)
        return cls(
            plgpu.layout_cast(jnp.zeros((ROWS, head_dim), jnp.float32), WGMMA),
            plgpu.layout_cast(jnp.full((ROWS,), row_max, jnp.float32), WGMMA.reduce(1)),
            plgpu.layout_cast(jnp.full((ROWS,), row_sum, jnp.float32), WGMMA.reduce(1)),
        )

    def update(
        self, scores: Float[Array, "rows tile"], multiplier: float
    ) -> tuple["Softmax", Float[Array, "rows tile"]]:
        """The state with the logits `scores * multiplier` counted, and their values' weights.

        The accumulator is left as it was, for `rescaled`.
        """
        factor = multiplier * LOG2_E
        row_max = jnp.maximum(self.row_max, scores.max(axis=1) * factor)
        probs = jnp.exp2(scores * factor - along_rows(row_max, scores.shape))
        row_sum = self.row_sum * jnp.exp2(self.row_max - row_max) + probs.sum(axis=1)
        return Softmax(self.acc, row_max, row_sum), probs

    def rescaled(self, acc: Float[Array, "rows head_dim"], old_max: Array) -> "Softmax":
        """The state with an accumulator that was summed under an earlier row maximum."""
        return self._replace(acc=acc * along_rows(jnp.exp2(old_max - self.row_max), acc.shape))

    def result(self) -> Float[Array, "rows head_dim"]:
        return self.acc * along_rows(1 / jnp.maximum(self.row_sum, 1e-30), self.acc.shape)
