"""The state of the process that the engine depends on. No setting of the user's is overridden."""

from atom_jax.startup.compile_cache import cache_quick_compilations, enable_compile_cache
from atom_jax.startup.forking import check_not_forked, is_forked
from atom_jax.startup.memory import (
    quick_garbage_collection,
    take_over_memory_management,
    yield_memory_fraction,
)

__all__ = [
    "before_using_jax",
    "cache_quick_compilations",
    "check_not_forked",
    "enable_compile_cache",
    "is_forked",
    "quick_garbage_collection",
    "take_over_memory_management",
]


def before_using_jax() -> None:
    """What a call that may be the first to touch a device does first."""
    check_not_forked()
    yield_memory_fraction()
    enable_compile_cache()
