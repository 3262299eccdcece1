"""What the two Hopper kernels share: tile settings, fetching pages, and the online softmax."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from atom_jax.kernels.mosaic_call import ROWS, WGMMA, Ref, Scalar, along_rows, div, iota, rem
from atom_jax.kernels.paged_attention.layout import WIDE_HEAD
from atom_jax.kernels.paged_attention.merge import NOTHING


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Settings that change the kernels' speed but not their result."""

    context: int = 64  # tokens that the streaming kernel fetches and multiplies at a time
    stages: int = 2  # its tiles in flight
    workers_per_multiprocessor: int | None = None  # by default 2, if shared memory allows
    prefill_above: int = 512  # larger steps give their prompts to the prefill kernel
    prefill_context: int | None = None  # by default 128, if shared memory allows
    prefill_stages: int = 2
    prefill_warpgroups: int | None = None  # that attend; by default 3, if their registers allow


def in_pieces(pages: Array, tile: int) -> Float[Array, "pages kv_heads 2 pieces piece head_dim"]:
    """View pages in pieces that divide a tile; one copy fetches one piece."""
    *leading, page_size, head_dim = pages.shape
    return pages.reshape(*leading, -1, math.gcd(page_size, tile), head_dim)


class Context(NamedTuple):
    """One KV head of one sequence."""

    pieces: Ref
    page_ids: Ref
    page_start: Scalar
    head: Scalar
    length: Scalar

    def find(self, index: Scalar, tile: int) -> list[tuple[Scalar, Scalar]]:
        """The page and piece of each part of a tile. Past the end the last one is repeated,
        because a barrier expects a whole tile."""
        *_, page_pieces, piece, _ = self.pieces.shape
        last = div(self.length - 1, piece)
        wanted = [lax.min(index * (tile // piece) + i, last) for i in range(tile // piece)]
        return [
            (self.page_ids[self.page_start + div(at, page_pieces)], rem(at, page_pieces))
            for at in wanted
        ]

    def fetch(self, found: list[tuple[Scalar, Scalar]], half: int, target: Ref, ready: Ref) -> None:
        """Start copying keys (`half` 0) or values (1). Each piece signals `ready` once."""
        piece = self.pieces.shape[-2]
        for i, (page, at) in enumerate(found):
            source = self.pieces.at[page, self.head, half, at]
            plgpu.copy_gmem_to_smem(source, target.at[pl.ds(i * piece, piece)], ready)


def cuts(size: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, size)) for first in range(0, size, step)]


def strips(head_dim: int) -> list[slice]:
    """The columns to take at a time. Beside a wide head's total there are few registers left."""
    return cuts(head_dim, 64 if head_dim > WIDE_HEAD else head_dim)


def zero_stale(values: Ref, live: Scalar) -> None:
    """Clear the rows from `live` on. Zero times a stale NaN is NaN, so a mask is not enough."""
    for rows, columns in itertools.product(cuts(values.shape[0], ROWS), strips(values.shape[1])):
        part = values.at[rows, columns]
        zero = jnp.zeros((), part.dtype)
        part[...] = jnp.where(iota(part.shape, 0) < live - rows.start, part[...], zero)
    plgpu.commit_smem()


class Softmax(NamedTuple):
    """What each row has gathered so far, in base 2."""

    total: Float[Array, "rows head_dim"]
    peak: Float[Array, " rows"]
    weight: Float[Array, " rows"]

    @classmethod
    def empty(cls, head_dim: int) -> "Softmax":
        return cls(
            plgpu.layout_cast(jnp.zeros((ROWS, head_dim), jnp.float32), WGMMA),
            plgpu.layout_cast(jnp.full((ROWS,), NOTHING, jnp.float32), WGMMA.reduce(1)),
            plgpu.layout_cast(jnp.zeros((ROWS,), jnp.float32), WGMMA.reduce(1)),
        )

    def take(self, scores: Float[Array, "rows tile"], scale: float) -> tuple["Softmax", Array]:
        """The state with these scores counted, and the weights that their values must get."""
        factor = scale * math.log2(math.e)
        peak = jnp.maximum(self.peak, scores.max(axis=1) * factor)
        probs = jnp.exp2(scores * factor - along_rows(peak, scores.shape))
        weight = self.weight * jnp.exp2(self.peak - peak) + probs.sum(axis=1)
        return Softmax(self.total, peak, weight), probs

    def rescaled(self, total: Float[Array, "rows head_dim"], its_peak: Array) -> "Softmax":
        """With a total that was gathered under an earlier peak."""
        return self._replace(total=total * along_rows(jnp.exp2(its_peak - self.peak), total.shape))

    def result(self) -> Float[Array, "rows head_dim"]:
        return self.total * along_rows(1 / jnp.maximum(self.weight, 1e-30), self.total.shape)
