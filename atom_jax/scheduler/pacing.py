"""Whether prompts may enter slowly without making the whole job longer."""

import numpy as np

from atom_jax.scheduler.state import State


def prefill_can_wait(state: State) -> bool:
    """True while some running sequence has more steps to go than the next prompt will need."""
    *_, scheduled, given, limit = state.lengths
    in_prefill = scheduled < given
    horizon = np.max(limit - scheduled, initial=0, where=~in_prefill)
    if in_prefill.any():
        return bool((limit - given)[in_prefill].max() < horizon)
    upcoming = state.waiting.first()
    return upcoming is not None and bool(upcoming.request.max_tokens < horizon)
