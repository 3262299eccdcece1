"""Installed packages that add models and kernels, so that `serve` and `batch` see them too."""

import functools
import importlib.metadata

GROUP = "atom_jax.plugins"


@functools.cache
def load_plugins() -> None:
    """Call each entry point of the group, once. It registers what its package brings."""
    for entry_point in importlib.metadata.entry_points(group=GROUP):
        try:
            entry_point.load()()
        except Exception as error:  # going on might run a built-in model in place of the plugin's
            raise ImportError(
                f"The atom_jax plugin {entry_point.name!r} ({entry_point.value}) failed with "
                f"{error!r}. Repair or uninstall its package."
            ) from error
