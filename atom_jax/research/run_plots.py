"""Plots of a run. Matplotlib is optional, so it is imported when one is drawn."""

from typing import Any

import numpy as np

from atom_jax.checks import import_extra
from atom_jax.display import COLOURS


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    pyplot = import_extra("matplotlib.pyplot", "plots")
    return pyplot.subplots(figsize=(8, 3.5), layout="constrained")[1]


def _finish(ax: Any, label: str) -> Any:
    ax.set(xlabel="seconds", ylabel=label)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def timeline(requests: np.recarray, ax: Any) -> Any:
    ax, requests = (
        _axes(ax),
        requests[np.argsort(requests.arrival, kind="stable")].view(np.recarray),
    )
    moments = np.stack(
        [requests.arrival, requests.admitted, requests.first_token, requests.finished]
    )
    moments[-1, np.isnan(moments[-1])] = np.nanmax(moments, initial=0)
    moments = np.fmin.accumulate(moments[::-1])[::-1]  # a phase that never came is empty
    rows, width = np.arange(len(requests)), np.clip(130 / max(len(requests), 1), 0.5, 8)
    phases = ("waiting", "#cccccc"), ("prefill", COLOURS[1]), ("decoding", COLOURS[0])
    for (name, colour), start, end in zip(phases, moments, moments[1:], strict=False):
        ax.hlines(rows, start, end, colors=colour, linewidth=width)
        ax.plot([], [], color=colour, linewidth=6, label=name)  # a crowd's lines are too thin
    if (hit := requests.preemptions > 0).any():
        ax.plot(moments[-1, hit], rows[hit], "kx", markersize=4, label="was preempted")
    ax.yaxis.get_major_locator().set_params(integer=True)
    ax.yaxis.set_inverted(True)
    return _finish(ax, "request, by arrival")


def occupancy(steps: np.recarray, capacity: int | None, ax: Any) -> Any:
    ax, used = _axes(ax), steps.used_tokens
    for name, low, high, colour in (
        ("in use", 0, used, COLOURS[0]),
        ("cached", used, used + steps.cached_tokens, COLOURS[2]),
    ):
        ax.fill_between(steps.time, low, high, step="post", color=colour, linewidth=0, label=name)
    if capacity:
        ax.axhline(capacity, color="gray", linestyle="--", linewidth=1, label="the pool")
    if (hit := steps.preempted > 0).any():
        ax.plot(steps.time[hit], used[hit], "kx", markersize=4, label="preemption")
    ax.set_ylim(bottom=0)
    ax.yaxis.set_major_formatter("{x:,.0f}")
    return _finish(ax, "tokens of KV pages")
