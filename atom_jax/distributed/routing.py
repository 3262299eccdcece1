"""Choosing a replica for each request, by load and by cached prefixes."""

import collections
import itertools
from collections.abc import Sequence

from atom_jax.requests import Request
from atom_jax.scheduler import State
from atom_jax.scheduler.pages import extend_hashes
from atom_jax.scheduler.queue import salt_of

_LIKELY_OUTPUT = 256  # `max_tokens` is often far above what is generated
# A prefix that is computed twice also takes its pages twice, so it is worth this much imbalance.
_RECOMPUTING = 4


class Router:
    """Balances the replicas' load, which is counted in tokens to compute.

    A prefix counts as cached from when a request that has it is queued, since a batch is routed
    before any of it runs.
    """

    def __init__(self, replicas: int) -> None:
        self.load = [0] * replicas
        self._expected = [collections.Counter[bytes]() for _ in range(replicas)]
        self._routed: dict[int, tuple[int, int, tuple[bytes, ...]]] = {}

    def assign(self, request: Request, states: Sequence[State]) -> int:
        """The replica that a new request goes to."""
        config, prompt = states[0].config, request.prompt
        shareable = prompt[:-1] if config.enable_prefix_caching else ()
        salt = salt_of(request, len(prompt), states[0].epoch, config.rope_switch)
        hashes = extend_hashes((), shareable, config.page_size, salt)

        def uncached(index: int) -> int:
            expected, cached = self._expected[index], states[index].pool.page_of
            found = itertools.takewhile(lambda page: page in expected or page in cached, hashes)
            return len(prompt) - config.page_size * len(list(found))

        missing = [uncached(index) for index in range(len(states))]
        best = min(range(len(states)), key=lambda i: self.load[i] + _RECOMPUTING * missing[i])
        work = missing[best] + min(request.max_tokens, _LIKELY_OUTPUT)
        self.load[best] += work
        self._expected[best].update(hashes)
        self._routed[request.id] = best, work, hashes
        return best

    def release(self, request_id: int) -> int | None:
        """Forget a request. Returns its replica, or `None` if it has been forgotten already."""
        if request_id not in self._routed:
            return None
        index, work, hashes = self._routed.pop(request_id)
        self.load[index] -= work
        expected = self._expected[index]
        for page in hashes:
            expected[page] -= 1
            if not expected[page]:
                del expected[page]
        return index
