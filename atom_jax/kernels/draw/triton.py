"""The Triton backend of `draw`, which samples without sorting.

Each program takes a row, and sweeps its logits only as often as its options need.
The row is read as a table. Sweeps gather a figure for each column, which takes no talk between
threads. A draw picks a column by its mass, and then a token in it.

Top-p needs no cutoff: a token is in the nucleus if the mass above it is less than p. One that is
not is rejected with everything below it, and the sweep that showed this gives the next masses.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int, UInt32

from atom_jax.kernels.draw.params import FAILED, DrawParams, Logits, float_of_rank, rank_of_float
from atom_jax.kernels.triton_call import Ref, triton_call

State = TypeVar("State")
Scalar = Float[Array, ""]
Columns = Float[Array, " columns"]
Lines = Float[Array, "lines columns"]

_LOWEST, _TINY = float(jnp.finfo(jnp.float32).min), float(jnp.finfo(jnp.float32).tiny)
_BEST_KEPT = 4  # in each column, as candidates for top-k


class Tiles(NamedTuple):
    """The shape of a row's table. It changes the draws for a key, but not their distribution."""

    columns: int = 2048
    lines: int = 8  # loaded at a time
    warps: int = 16


def threefry(key: tuple[Array, Array], a: Array, b: Array) -> tuple[Array, Array]:
    """Threefry-2x32 (Salmon et al., 2011). JAX's own has no Triton lowering."""

    def four_rounds(_: Array, carry: tuple) -> tuple:
        a, b, keys, turns, count = carry
        for turn in turns[0]:
            a += b
            b = a ^ (b << turn | b >> 32 - turn)
        a, b = a + keys[1], b + keys[2] + count
        return a, b, (*keys[1:], keys[0]), turns[::-1], count + 1

    keys = *key, key[0] ^ key[1] ^ jnp.uint32(0x1BD11BDA)
    turns = tuple(tuple(map(jnp.uint32, four)) for four in ((13, 15, 26, 6), (17, 29, 16, 24)))
    start = a + key[0], b + key[1], keys, turns, jnp.uint32(1)
    a, b, *_ = lax.fori_loop(0, 5, four_rounds, start)
    return a, b


def _gumbel(bits: UInt32[Array, " columns"]) -> Columns:
    uniform = ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23
    return -jnp.log(-jnp.log(uniform))


class _Attempt(NamedTuple):
    """The state of rejection sampling for top-p."""

    tries: Int[Array, ""]
    floor: Scalar  # the lowest logit that can still be drawn
    masses: Columns  # of the logits from the floor up
    token: Int[Array, ""]  # `FAILED` until one is accepted
    nucleus_mass: Scalar


class _Row(NamedTuple):
    """One row of logits in global memory."""

    logits: Ref
    row: Int[Array, ""]
    num_tokens: int
    tiles: Tiles

    def load(self, ids: Array) -> Array:
        return plt.load(self.logits.at[self.row, ids], mask=ids < self.num_tokens, other=-jnp.inf)

    def sweep(self, take: Callable[[State, Lines], State], state: State) -> State:
        columns, lines, _ = self.tiles
        within = jnp.arange(lines)[:, None] * columns + jnp.arange(columns)

        def step(index: Array, state: State) -> State:
            return take(state, self.load(index * lines * columns + within))

        return lax.fori_loop(0, pl.cdiv(self.num_tokens, lines * columns), step, state)

    def total(self, of: Callable[[Lines], Lines]) -> Columns:
        zeros = jnp.zeros(self.tiles.columns, jnp.float32)
        return self.sweep(lambda sums, lines: sums + of(lines).sum(0), zeros)


def _kth_largest(
    counts_from: Callable[[list[Scalar]], list[Scalar]],
    k: Scalar,
    low: Scalar,
    high: Scalar,
    bits: int,
) -> Scalar:
    """A cutoff that keeps what the `k`-th largest value does, given that it is in this range.

    Each round counts at enough cutoffs to settle `bits` bits of it.
    """

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        step = (high - low >> bits) + 1
        ranks = [jnp.minimum(low + i * step, high) for i in range(1, 1 << bits)]
        for rank, count in zip(ranks, counts_from(list(map(float_of_rank, ranks))), strict=True):
            low = jnp.where(count >= k, rank, low)
            high = jnp.where(count > k, high, jnp.minimum(high, rank - (count < k)))
        return low, high

    bounds = rank_of_float(low), rank_of_float(high)
    return float_of_rank(lax.while_loop(lambda b: b[0] < b[1], narrow, bounds)[0])


def _top_k_cutoff(row: _Row, k: Scalar, peak: Scalar) -> Scalar:
    """The row's `k`-th largest logit, or a cutoff that keeps the same tokens.

    Unless `k` is large, the best few of each column hold the answer, and one sweep does.
    """
    columns, lines, _ = row.tiles

    def insert(index: Array, best: list[Columns]) -> list[Columns]:
        ids = index * lines * columns + jnp.arange(columns)
        for x in [row.load(ids + line * columns) for line in range(lines)]:
            for place, held in enumerate(best):
                best[place], x = lax.max(held, x), lax.min(held, x)
        return best

    nothing = [jnp.full(columns, -jnp.inf, jnp.float32)] * _BEST_KEPT
    best = lax.fori_loop(0, pl.cdiv(row.num_tokens, lines * columns), insert, nothing)

    def count_best(cutoffs: list[Scalar]) -> list[Scalar]:
        return [jnp.sum(sum((x >= c).astype(jnp.float32) for x in best)) for c in cutoffs]

    def count_all(cutoffs: list[Scalar]) -> list[Scalar]:
        def count(sums: list[Columns], lines: Lines) -> list[Columns]:
            above = ((lines >= cutoff).astype(jnp.float32).sum(0) for cutoff in cutoffs)
            return [total + more for total, more in zip(sums, above, strict=True)]

        zeros = [jnp.zeros(columns, jnp.float32)] * len(cutoffs)
        return [sums.sum() for sums in row.sweep(count, zeros)]

    low = _kth_largest(count_best, k, jnp.minimum(peak, _LOWEST), peak, bits=1)
    # Nothing that was left out is above the last of its column's best.
    return _kth_largest(count_all, k, low, best[-1].max(), bits=3)


def _draw_row(row: _Row, options: DrawParams) -> Int[Array, ""]:
    lanes = jnp.arange(row.tiles.columns)
    rate = math.log2(math.e) / jnp.where(options.temperature > 0, options.temperature, 1)

    def survey(state: tuple[Columns, Columns], lines: Lines) -> tuple[Columns, Columns]:
        peaks = jnp.maximum(state[0], lines.max(0))
        masses = state[1] * jnp.exp2((state[0] - peaks) * rate)
        return peaks, masses + jnp.exp2((lines - peaks) * rate).sum(0)

    zeros = jnp.zeros(row.tiles.columns, jnp.float32)
    peaks, masses = row.sweep(survey, (zeros + _LOWEST, zeros))
    peak = peaks.max()
    masses *= jnp.exp2((peaks - peak) * rate)

    def first_best(values: Columns) -> Int[Array, ""]:
        return jnp.where(values == values.max(), lanes, len(lanes) - 1).min()

    def first_peak() -> Int[Array, ""]:
        def from_column(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            ids = lanes * len(lanes) + carry[0]
            token = jnp.minimum(carry[1], jnp.where(row.load(ids) == peak, ids, carry[1]).min())
            return next_column(carry[0]), token

        def next_column(after: Array) -> Array:
            return jnp.where((peaks == peak) & (lanes > after), lanes, row.num_tokens).min()

        start = next_column(jnp.int32(-1)), jnp.int32(row.num_tokens)
        return lax.while_loop(lambda carry: carry[0] < carry[1], from_column, start)[1]

    def masses_from(floor: Scalar) -> Columns:
        return row.total(lambda x: jnp.where(x >= floor, jnp.exp2((x - peak) * rate), 0))

    def attempt(last: _Attempt) -> _Attempt:
        tries, floor, masses, _, nucleus_mass = last
        counts = (tries * len(lanes) + lanes).astype(jnp.uint32)
        position = jnp.full(len(lanes), options.position).astype(jnp.uint32)
        outer, inner = map(_gumbel, threefry((options.key_high, options.key_low), position, counts))
        column = first_best(jnp.log(masses) + outer)
        x = row.load(lanes * len(lanes) + column)
        line = first_best(jnp.where(x >= floor, (x - peak) * rate * math.log(2) + inner, -jnp.inf))
        drawn = jnp.where(lanes == line, x, -jnp.inf).max()
        # Zero's neighbours may compare equal to it.
        floor = jnp.where(drawn == 0, _TINY, float_of_rank(rank_of_float(drawn) + 1))
        in_doubt = (options.top_p < 1) & (drawn < peak)
        masses = lax.cond(in_doubt, lambda: masses_from(floor), lambda: zeros)
        token = jnp.where(masses.sum() < nucleus_mass, line * len(lanes) + column, FAILED)
        return _Attempt(tries + 1, floor, masses, token, nucleus_mass)

    def sample() -> Int[Array, ""]:
        floor = jnp.maximum(peak + jnp.log(options.min_p) * options.temperature, _LOWEST)
        k = options.top_k.astype(jnp.float32)
        limited = (k > 0) & (k < row.num_tokens)
        floor = jnp.maximum(
            floor, lax.cond(limited, lambda: _top_k_cutoff(row, k, peak), lambda: floor)
        )
        kept = lax.cond(floor > _LOWEST, lambda: masses_from(floor), lambda: masses)
        # The best token's mass is 1 and there is none above it, so it passes any top-p.
        start = _Attempt(
            tries=jnp.int32(0),
            floor=floor,
            masses=kept,
            token=jnp.int32(FAILED),
            nucleus_mass=jnp.maximum(options.top_p * kept.sum(), 0.5),
        )
        return lax.while_loop(lambda last: last.token == FAILED, attempt, start).token

    # A NaN or an infinity makes the masses NaN.
    usable = masses.sum() > 0
    token = lax.cond(usable & (options.temperature > 0), sample, first_peak)
    return jnp.where(usable, token, FAILED)


def draw(
    logits: Logits,
    params: DrawParams,
    *,
    num_tokens: int,
    tiles: Tiles = Tiles(),  # noqa: B008
) -> Int[Array, " rows"]:
    assert num_tokens <= tiles.columns**2, "a column must fit the lanes"

    def body(logits: Ref, params: DrawParams, tokens: Ref) -> None:
        index = pl.program_id(0)
        options = DrawParams(*(field[index] for field in params))
        row = _Row(logits, index, num_tokens, tiles)
        wanted = options.position > 0
        tokens[index] = lax.cond(wanted, lambda: _draw_row(row, options), lambda: options.position)

    out_type = jax.ShapeDtypeStruct(logits.shape[:1], jnp.int32)
    call = triton_call(body, out_type, name="draw", grid=(len(logits),), warps=tiles.warps)
    return call(logits, params)
