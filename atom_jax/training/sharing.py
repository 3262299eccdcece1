"""Which of a batch's tokens must be computed: no padding, and a group's prompt only once.

The same lines run in NumPy, to size a program, and in JAX, inside that program.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from atom_jax.cache import RecurrentState
from atom_jax.compiling import power_of_two
from atom_jax.kernels.packing import PAGE_SIZE
from atom_jax.kernels.recurrence.xla import BLOCK
from atom_jax.models.differentiable import in_parts
from atom_jax.models.graph import ModelGraph

ByRow = Int[Array, "parts rows"]


class Sharing(NamedTuple):
    """What each row computes. The rows are in parts, as a mesh splits them."""

    lengths: ByRow  # up to the last token that is scored
    ends: ByRow  # of the tokens that are read; 0 if none is scored
    skipped: ByRow  # those before, it takes from its leader
    leaders: ByRow  # the first row of its part with the same prompt

    @classmethod
    def of(cls, graph: ModelGraph, tokens: Array, starts: Array, mask: Array) -> "Sharing":
        xp, positions = tokens.__array_namespace__(), np.arange(tokens.shape[2])
        scored_ends = (mask * np.arange(1, mask.shape[2] + 1)).max(axis=2, initial=0)
        lengths = starts + scored_ends
        ends = xp.where(scored_ends > 0, (lengths - 1).clip(0, tokens.shape[2]), 0)

        # A row keeps its prompt's last token, since that predicts its first.
        is_recurrent = any(isinstance(part, RecurrentState) for part in graph.cache_parts)
        multiple = BLOCK if is_recurrent else PAGE_SIZE
        shareable = (xp.minimum(starts, ends) - 1).clip(0) // multiple * multiple
        prefix = xp.where(positions < shareable[..., None], tokens, 0).astype(np.uint32)
        # LongRoPE turns a prompt by other angles in a long sequence than in a short one.
        kind = 2 * shareable + (lengths > (graph.rope_switch or 0))
        odd = np.random.default_rng(0).integers(1 << 32, size=len(positions), dtype=np.uint32) | 1
        digest = (prefix * odd).sum(2, dtype=np.uint32)
        is_alike = (digest[..., None] == digest[:, None]) & (kind[..., None] == kind[:, None])

        leaders, rows = is_alike.argmax(2), np.arange(tokens.shape[1])
        is_same = (xp.take_along_axis(prefix, leaders[..., None], axis=1) == prefix).all(2)
        follows = is_same & (leaders < rows) & (shareable > 0)
        return cls(lengths, ends, xp.where(follows, shareable, 0), xp.where(follows, leaders, rows))

    def whole(self, length: int) -> "Sharing":
        """Every row computes all its tokens, as it must if hooks may tell the rows apart."""
        none = 0 * self.ends
        return Sharing(self.lengths, none + length, none, none + np.arange(none.shape[1]))


class Room(NamedTuple):
    """How many tokens a program computes, and how many it scores, in each part of a batch."""

    tokens: int
    scored: int
    shape: tuple[int, ...]  # of the batch's tokens, in parts, for which this holds

    def rounded(self) -> "Room":
        """One of a few sizes, since each is compiled."""
        return self._replace(tokens=_rounded(self.tokens), scored=_rounded(self.scored))

    def holds_for(self, shape: tuple[int, ...]) -> bool:
        """Whether it is for a batch of this shape, or for one that this could be a slice of."""
        parts, rows, _ = shape
        return shape == self.shape or (parts == self.shape[0] == 1 and rows < self.shape[1])


def _rounded(count: int) -> int:
    """A large count grows by an eighth at most. A small one becomes a power of two."""
    power = power_of_two(max(count, 32))
    return power if power <= 128 else count + -count % max(power // 16, 128)


def room_for(graph: ModelGraph, arrays: Any, parts: int) -> Room:
    """The least room for the values of a `Packed`."""
    tokens, starts, mask = (in_parts(np.asarray(each), parts) for each in arrays)  # type: ignore[arg-type]
    sharing = Sharing.of(graph, tokens, starts, mask)
    counts = (sharing.ends - sharing.skipped).sum(1), mask.sum((1, 2))
    return Room(int(counts[0].max()), int(counts[1].max()), tokens.shape)
