"""A plan as NumPy buffers. Each is new, because JAX may still be reading the last."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from atom_jax.runner.spec import Bucket
from atom_jax.sampling.controls import Records
from atom_jax.scheduler import Admission, Plan

FROM_DEVICE = -1  # in place of a token: the one last sampled in the row's slot
ROW_FIELDS = 5  # slots, starts, counts, new pages, tokens shared with the row before
TABLE_WRITES = 2048


def blank_step(bucket: Bucket) -> Int[np.ndarray, " packed"]:
    """A step of nothing but padding."""
    return np.zeros(ROW_FIELDS * bucket.rows + bucket.tokens, np.int32)


def pack_step(
    plan: Plan, shared: Int[np.ndarray, " decodes"], bucket: Bucket
) -> Int[np.ndarray, " packed"]:
    """The rows' fields and then the tokens, in one array, so that a step costs one transfer."""
    packed = blank_step(bucket)
    rows, tokens = packed[: -bucket.tokens].reshape(ROW_FIELDS, -1), packed[-bucket.tokens :]
    rows[:4, : plan.num_rows] = plan.slots, plan.starts, plan.counts, plan.new_pages
    rows[4, : len(shared)] = shared
    end = plan.num_decodes
    tokens[:end] = FROM_DEVICE
    for chunk in plan.chunks:
        start, end = end, end + len(chunk.tokens)
        tokens[start:end] = chunk.tokens
    return packed


def row_ends(plan: Plan, rows: int) -> Int[np.ndarray, " rows"]:
    """Where each row's last token lies among the step's."""
    index = np.zeros(rows, np.int32)
    index[: plan.num_rows] = plan.counts.cumsum() - 1
    return index


def pack_controls(plan: Plan, by_slot: Records, rows: int) -> Records:
    """Each row's sampling options. `by_slot` ends in a blank one, for rows that draw nothing."""
    slots = np.full(rows, -1)
    slots[: plan.num_rows] = plan.slots
    for row, chunk in enumerate(plan.chunks, plan.num_decodes):
        if not chunk.samples:
            slots[row] = -1
    records = by_slot.take(slots)
    records["position"][: plan.num_rows] = plan.starts + plan.counts
    return records


def blank_table_writes() -> Int[np.ndarray, "2 writes"]:
    return np.full((2, TABLE_WRITES), np.iinfo(np.int32).max, np.int32)


def pack_table_writes(
    admitted: Sequence[Admission], width: int
) -> Iterator[Int[np.ndarray, "2 writes"]]:
    """The newcomers' page lists as (entry of the page table, page), in batches of one shape."""
    entries = [a.slot * width + i for a in admitted for i in range(len(a.pages))]
    pages = [page for admission in admitted for page in admission.pages]
    for start in range(0, len(pages), TABLE_WRITES):
        part, writes = slice(start, start + TABLE_WRITES), blank_table_writes()
        writes[:, : len(pages[part])] = entries[part], pages[part]
        yield writes
