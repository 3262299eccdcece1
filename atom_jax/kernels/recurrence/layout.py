"""What a recurrence is, and how its states lie in KV pages.

A sequence's state is a run of float32 numbers for each head. Their bits fill whole pages of a KV
array, whatever that array's dtype, so states and keys draw on the same memory.

A state cannot be wound back. So under speculative decoding, the tokens of a step with drafts do not
enter it: their inputs are kept beside it, *pending*, and the next step applies the accepted ones.
"""

import dataclasses
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from atom_jax.kernels.paged_attention.layout import Pages, RaggedBatch, set_rows

Inputs = Float[Array, "tokens heads input_size"]
InputParts = tuple[Float[Array, "tokens heads _part"], ...]  # so that no copy need join them
Outputs = Float[Array, "tokens heads output_size"]
Stored = Float[Array, "rows heads stored_size"]
Pending = Float[Array, "rows max_pending heads input_size"]

_ALIGNMENT = 128  # numbers; pending inputs are padded to it, so that kernels find whole lines


class Rule(Protocol):
    """A recurrence, as a pytree whose arrays have a first axis of heads, or of 1 if all share them.

    Its methods are written for one head and one sequence, and so see the arrays without that axis.
    """

    def initial(self) -> Any:
        """The state before the first token: a pytree of float32 arrays."""

    def __call__(
        self, state: Any, inputs: Float[Array, "block input_size"], count: Int[Array, ""], /
    ) -> tuple[Any, Float[Array, "block output_size"]]:
        """The state after a block's first `count` tokens, and their outputs. The rest are zeros."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StateRows:
    """Where the states of a step's sequences are, and what the step may do to them."""

    ragged: RaggedBatch  # its page table lists each sequence's state pages
    first_page: Int[Array, ""]  # this layer's, among those
    active: Bool[Array, " seqs"]  # the others keep their states as they are
    max_pending: int = dataclasses.field(default=0, metadata={"static": True})
    # Promises that no sequence has more than `max_pending` tokens, and leaves them all pending.
    has_drafts: bool = dataclasses.field(default=False, metadata={"static": True})

    def page_ids(self, seqs: Int[Array, " rows"], count: int) -> Int[Array, "rows count"]:
        """The first `count` of this layer's pages, for each of those sequences."""
        entries = self.ragged.page_starts[seqs, None] + self.first_page + jnp.arange(count)
        return self.ragged.page_ids[entries]


def joined(inputs: Inputs | InputParts) -> Inputs:
    """A rule's inputs as one array."""
    return jnp.concatenate(inputs, axis=-1) if isinstance(inputs, tuple) else inputs


def stored_size(state_size: int, input_size: int, max_pending: int) -> int:
    """A head's numbers: its state, any pending inputs, and the position of the first of those."""
    pending = max_pending * input_size + 1 if max_pending else 0
    return state_size + pending + -pending % _ALIGNMENT


def pack_pending(inputs: Pending, since: Int[Array, " rows"]) -> Stored:
    """What is stored after a state: the inputs of the tokens from position `since` on."""
    rows, most, heads, input_size = inputs.shape
    flat = inputs.swapaxes(1, 2).reshape(rows, heads, -1)
    rest = rows, heads, stored_size(0, input_size, most) - flat.shape[-1]
    position = jnp.broadcast_to(since[:, None, None], rest)
    return jnp.concatenate([flat.astype(jnp.float32), position.astype(jnp.float32)], axis=-1)


def unpack_pending(stored: Stored, most: int, input_size: int) -> tuple[Pending, Array]:
    """The arguments of `pack_pending`."""
    inputs = stored[..., : most * input_size].reshape(*stored.shape[:2], most, input_size)
    return inputs.swapaxes(1, 2), stored[:, 0, -1].astype(jnp.int32)


def floats_a_page(pages: Pages) -> float:
    return math.prod(pages.shape[1:]) * pages.dtype.itemsize / 4


def pages_for(pages: Pages, heads: int, size: int) -> int:
    """The pages that hold `size` numbers for each head."""
    return math.ceil(heads * size / floats_a_page(pages))


def read_states(pages: Pages, ids: Int[Array, "rows count"], heads: int, size: int) -> Stored:
    """The states that lie in those pages."""
    words = pages[ids].reshape(len(ids), -1)[:, : heads * size * 4 // pages.dtype.itemsize]
    return words.view(jnp.float32).reshape(len(ids), heads, size)


def write_states(
    pages: Pages, ids: Int[Array, "rows count"], states: Stored, wanted: Bool[Array, " rows"]
) -> Pages:
    """Store the `wanted` rows' states in their pages."""
    words = states.reshape(len(ids), -1).view(pages.dtype)
    padded = jnp.pad(words, ((0, 0), (0, ids.shape[1] * pages[0].size - words.shape[1])))
    return set_rows(pages, ids, padded.reshape(*ids.shape, *pages.shape[1:]), wanted[:, None])
