"""A plan as one array of integers, and back again on the device.

It is one array because each transfer costs the host as much as a small launch. Each is made anew,
because JAX may still be reading the last.
"""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Array, Int

from atom_jax.runner.buckets import Bucket
from atom_jax.sampling import metadata as sampling
from atom_jax.sampling.metadata import HostMetadata
from atom_jax.scheduler import NewPages, Plan

FROM_DEVICE = -1  # in place of a decode's token and position, which only the device knows yet
NOWHERE = np.iinfo(np.int32).max  # in place of an index, so that its write is dropped
_LARGE_WRITE = 8192  # writes that one launch of `write_page_tables` or `write_history` takes

PackedStep = Int[np.ndarray, " packed"]
PageWrites = Int[np.ndarray, "2 writes"]  # entries of the page tables laid end to end, and pages
Writes = Int[np.ndarray, "fields writes"]  # those, or a proposer's `HistoryWrites`
A = TypeVar("A", np.ndarray, Array)


class StepInputs(NamedTuple, Generic[A]):
    """The parts of a packed step. Rows after the plan's are padding, with `counts` of zero."""

    slots: A  # [rows]
    starts: A  # [rows]; the position of the row's first token
    counts: A  # [rows]; input tokens
    known: A  # [rows]; for a chunk, the length of its whole sequence
    shared_lens: A  # [rows]; tokens in the same pages as the row before has
    reserved: A  # [rows]; the most tokens that the row may return
    adapters: A  # [rows]; the slot of the row's adapter, if the engine has any
    page_writes: A  # [2, rows * groups]
    tokens: A  # [tokens]


_ROW_FIELDS = StepInputs._fields.index("page_writes")


def packed_size(bucket: Bucket, groups: int) -> int:
    return (_ROW_FIELDS + 2 * groups) * bucket.rows + bucket.tokens


def unpack(packed: A, bucket: Bucket) -> StepInputs[A]:
    """Views of a packed step, on the host or on the device."""
    end_of_rows = _ROW_FIELDS * bucket.rows
    by_row: A = packed[:end_of_rows].reshape(-1, bucket.rows)
    page_writes = packed[end_of_rows : -bucket.tokens].reshape(2, -1)
    return StepInputs._make([*by_row, page_writes, packed[-bucket.tokens :]])


def blank_step(bucket: Bucket, groups: int) -> PackedStep:
    """A step of nothing but padding."""
    packed = np.zeros(packed_size(bucket, groups), np.int32)
    unpack(packed, bucket).page_writes[0] = NOWHERE
    return packed


def pack_step(plan: Plan, page_writes: PageWrites, bucket: Bucket, groups: int) -> PackedStep:
    """Pack a plan into the one array that a step sends to the device.

    `page_writes` must fit: there is room for one a row in each of the `groups`.
    """
    packed = blank_step(bucket, groups)
    step, rows, decodes = unpack(packed, bucket), plan.num_rows, plan.num_decodes
    step.slots[:rows] = plan.slots
    step.counts[:rows] = plan.counts
    step.reserved[:rows] = plan.reserved
    step.page_writes[:, : page_writes.shape[1]] = page_writes
    if plan.shared_lens is not None:
        step.shared_lens[:decodes] = plan.shared_lens
    step.starts[:decodes] = step.tokens[:decodes] = FROM_DEVICE
    offset = decodes
    for row, chunk in enumerate(plan.chunks, decodes):
        step.starts[row], step.known[row] = chunk.start, chunk.known
        step.tokens[offset : offset + len(chunk.tokens)] = chunk.tokens
        offset += len(chunk.tokens)
    return packed


def decode_slots(packed: PackedStep, bucket: Bucket) -> Int[np.ndarray, " decodes"]:
    step = unpack(packed, bucket)
    return step.slots[step.starts == FROM_DEVICE]


def row_metadata(plan: Plan, by_slot: HostMetadata, rows: int) -> HostMetadata:
    """Each row's sampling options. `by_slot` ends in a blank entry, for rows that draw nothing."""
    slots = np.full(rows, -1)
    slots[: plan.num_rows] = plan.slots
    for row, chunk in enumerate(plan.chunks, plan.num_decodes):
        if not chunk.samples:
            slots[row] = -1
    metadata = by_slot.take(slots)
    metadata["source"][: plan.num_rows] = plan.counts.cumsum() - 1
    return metadata


def with_metadata(packed: PackedStep, metadata: HostMetadata) -> PackedStep:
    """The input of a program that samples too."""
    return np.concatenate([packed, sampling.pack(metadata).ravel()])


def page_writes_of(new_pages: Sequence[NewPages], num_slots: int, width: int) -> PageWrites:
    """Turn a plan's new pages into writes to the device's page tables.

    `width` is the number of entries that a slot has in each group's table.
    """
    entries, pages = list[int](), list[int]()
    for run in new_pages:
        first = (run.group * num_slots + run.slot) * width + run.first
        entries += range(first, first + len(run.pages))
        pages += run.pages
    return np.array([entries, pages], np.int32)


def blank_large_write(fields: int) -> Writes:
    return np.full((fields, _LARGE_WRITE), NOWHERE, np.int32)


def in_large_writes(writes: Writes) -> Iterator[Writes]:
    """Writes too many to ride in a step, such as a long prompt's, in arrays of one shape."""
    for start in range(0, writes.shape[1], _LARGE_WRITE):
        part, padded = writes[:, start : start + _LARGE_WRITE], blank_large_write(len(writes))
        padded[:, : part.shape[1]] = part
        yield padded
