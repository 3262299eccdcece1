"""Dividing a step into micro-batches that follow each other through a pipeline."""

import numpy as np

from atom_jax.scheduler.plan import Chunk, Plan


def _cut(chunk: Chunk, at: int) -> tuple[Chunk, Chunk]:
    head = chunk._replace(tokens=chunk.tokens[:at], targets=chunk.targets[:at])
    rest = chunk._replace(
        start=chunk.start + at, tokens=chunk.tokens[at:], targets=chunk.targets[at:]
    )
    return head, rest


def divide(plan: Plan, count: int, least: int = 1) -> list[Plan]:
    """At most `count` plans, which do what `plan` does if they run and are committed in order.

    A decode stays in the batch of its slot, so it waits only for that batch of the step before.
    Prefill fills the batches evenly, to at least `least` tokens. It keeps its order, because a
    chunk may read the pages of an earlier one.
    """
    if count == 1:
        return [plan]
    share = max(-(-plan.num_tokens // count), least)
    pending = list(enumerate(plan.chunks, plan.num_decodes))[::-1]
    batches: list[Plan] = []
    for index in range(count):
        rows = np.flatnonzero(plan.slots[: plan.num_decodes] % count == index).tolist()
        room, chunks = share - len(rows), []
        while pending and room > 0:
            row, chunk = pending.pop()
            if len(chunk.tokens) > room:
                chunk, rest = _cut(chunk, room)
                pending.append((row, rest))
            room -= len(chunk.tokens)
            rows.append(row)
            chunks.append(chunk)
        if not rows:
            continue
        batch = plan.take_rows(np.array(rows))._replace(chunks=tuple(chunks))
        for row, chunk in enumerate(chunks, batch.num_decodes):
            batch.starts[row], batch.counts[row] = chunk.start, len(chunk.tokens)
            batch.reserved[row] *= chunk.samples
        # The first batch brings the step's changes to the slots and the page tables.
        if batches:
            batch = batch._replace(admitted=(), new_pages=(), preempted=(), copies=())
        batches.append(batch)
    return batches
