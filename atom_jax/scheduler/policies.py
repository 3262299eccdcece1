"""Policies rank a request: the lowest is admitted first and preempted last. Ties go by arrival.

A policy `f(request)` is asked once, when the request arrives. A policy `f(request, cached)` also
gets the number of the request's tokens that are cached, and is asked again at each admission about
the front of the queue.
"""

import inspect
from collections.abc import Callable
from typing import Any

from atom_jax.requests import Request

Policy = Callable[[Request], Any] | Callable[[Request, int], Any]

# Places in the queue that are ranked again. It bounds a step's cost, and how often the first in
# line is overtaken.
LOOKAHEAD = 128


def first_come(request: Request) -> int:
    return 0


def by_priority(request: Request) -> int:
    return request.priority


def longest_first(request: Request) -> int:
    """The longest outputs decide when an offline batch ends, so they should start soonest."""
    return -request.max_tokens


def longest_cached_prefix(request: Request, num_cached_tokens: int) -> int:
    return -num_cached_tokens


POLICIES: dict[str, Policy] = {
    "fcfs": first_come,
    "priority": by_priority,
    "longest-cached-prefix": longest_cached_prefix,
}


def reads_cache(policy: Policy) -> bool:
    """Whether a policy takes the number of cached tokens too."""
    signature = inspect.signature(policy)
    for count in (1, 2):
        try:
            signature.bind(*[None] * count)
        except TypeError:
            continue
        return count == 2
    raise TypeError(f"A policy takes (request) or (request, num_cached_tokens), not {signature}.")


def policy_of(given: Any) -> Policy:
    """The policy that a user gave by name or as a function."""
    if callable(given):
        reads_cache(given)
        return given
    if not isinstance(given, str) or given not in POLICIES:
        raise ValueError(
            f"There is no scheduling policy {given!r:.60}. Pass a function, or one of "
            f"{', '.join(POLICIES)}."
        )
    return POLICIES[given]
