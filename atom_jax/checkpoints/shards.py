"""Copying between a weight, or one device's shard of it, and the stored tensors that tile it.

A family's `Source.pieces` gives the tiles, as views of the stored tensors.
"""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.typing import DTypeLike

from atom_jax.models.families.base import Pieces
from atom_jax.models.paths import Shape
from atom_jax.models.placing import rows_in_every_copy


def turned(tensor: np.ndarray) -> np.ndarray:
    """A view of a matrix, or of each in a stack, transposed. A bias is as it was."""
    return tensor.swapaxes(-1, -2) if tensor.ndim > 1 else tensor


def _overlaps(
    pieces: Pieces, shard: np.ndarray, start: Sequence[int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Views of each piece and of `shard`, which begins at `start`, where the two overlap."""

    def window(array: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        # With no axes, indexing would give a number and not a view.
        return array[tuple(map(slice, low, high))] if array.ndim else array

    shard_corner = np.array(start, int)
    corner = np.zeros(shard.ndim, int)  # of the next piece
    for row in pieces:
        corner[1:] = 0
        for piece in [row] if isinstance(row, np.ndarray) else row:
            size = np.array(piece.shape, int)
            low = np.maximum(corner, shard_corner)
            high = np.minimum(corner + size, shard_corner + shard.shape)
            if (low < high).all():
                yield (
                    window(piece, low - corner, high - corner),
                    window(shard, low - shard_corner, high - shard_corner),
                )
            corner[1:2] += size[1:2]
        corner[:1] += size[:1]


def _read_into(shard: np.ndarray, pieces: Pieces, start: Sequence[int]) -> None:
    for stored, ours in _overlaps(pieces, shard, start):
        ours[...] = stored


def read_shard(
    pieces: Pieces,
    wanted: jax.ShapeDtypeStruct,
    index: tuple[slice, ...],
    uncopied: Shape | None = None,
) -> np.ndarray:
    """One device's shard of a weight. Padding is zeros.

    If the weight has copies of KV heads, `uncopied` is the shape that the pieces tile.
    """
    shard = np.zeros(wanted.sharding.shard_shape(wanted.shape), wanted.dtype)
    start = [axis.start or 0 for axis in index]
    if uncopied is None:
        _read_into(shard, pieces, start)
        return shard
    copies = wanted.shape[0] // uncopied[0]
    group = wanted.shape[1] - rows_in_every_copy(wanted.shape, uncopied)
    for head, rows in enumerate(shard[:, None], start[0]):
        original, copy = divmod(head, copies)
        _read_into(rows[:, :group], pieces, (original, copy * group, *start[2:]))
        _read_into(rows[:, group:], pieces, (original, copies * group, *start[2:]))
    return shard


def read_whole(pieces: Pieces, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """The whole weight that the pieces tile."""
    weight = np.zeros(shape, dtype)
    _read_into(weight, pieces, [0] * len(shape))
    return weight


def write_through(pieces: Pieces, weight: np.ndarray) -> None:
    """Copy a weight into its pieces, and so into the tensors that they are views of."""
    for stored, ours in _overlaps(pieces, weight, [0] * weight.ndim):
        stored[...] = ours
