"""Progress bars that suit a terminal and a notebook."""

import importlib.util
import sys
from typing import Any

from tqdm import tqdm


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def progress_bar(description: str, total: int, *, show: bool = True, **options: Any) -> tqdm:
    """A widget in a notebook that has ipywidgets, and a line of text anywhere else."""
    if not show:
        return tqdm(disable=True)
    options |= {"desc": description, "total": total}
    if not _in_notebook():
        return tqdm(dynamic_ncols=True, **options)
    if importlib.util.find_spec("ipywidgets") is None:
        return tqdm(file=sys.stdout, ncols=100, **options)  # notebooks paint stderr red
    from tqdm.notebook import tqdm as widget

    return widget(**options)
