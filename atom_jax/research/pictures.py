"""The planner's pictures, as SVG for a notebook."""

import html
from collections.abc import Sequence

from atom_jax.display import COLOURS

_DEVICE, _HEIGHT, _GAP, _MARGIN = 22, 110, 26, 70


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="currentColor">{html.escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, fill: str, line: str = "none") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} fill="{fill}" stroke="{line}"/>'


def _svg(width: float, height: float, legend: Sequence[str], marks: list[str]) -> str:
    for index, (name, colour) in enumerate(zip(legend, COLOURS, strict=True)):
        marks += [_box(index * 110, 4, 12, 12, colour), _text(index * 110 + 17, 14, name)]
    size = f'width="{max(width, 340):.0f}" height="{height:.0f}"'
    font = 'font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(marks)}</svg>'


def devices(
    stages: Sequence[tuple[range, Sequence[float]]], replicas: int, each: int, memory: float
) -> str:
    """A column for each device's memory: stages side by side, and a row for each replica."""
    marks, stride = [], max(each * _DEVICE, 76) + _GAP
    for stage, (layers, sizes) in enumerate(stages):
        left, outline = _MARGIN + stage * stride, "red" if sum(sizes) > memory else "gray"
        marks.append(_text(left, 40, f"layers {layers.start}-{layers.stop - 1}"))
        for replica, device in ((r, d) for r in range(replicas) for d in range(each)):
            x, top, filled = left + device * _DEVICE, 48 + replica * (_HEIGHT + 10), 0.0
            for size, colour in zip(sizes, COLOURS, strict=True):
                height = min(size / memory * _HEIGHT, _HEIGHT - filled)
                filled += height
                marks.append(_box(x, top + _HEIGHT - filled, _DEVICE - 4, height, colour))
            marks.append(_box(x, top, _DEVICE - 4, _HEIGHT, "none", outline))
    marks += [_text(0, 108 + r * (_HEIGHT + 10), f"replica {r}") for r in range(replicas)]
    width, height = _MARGIN + len(stages) * stride, 48 + replicas * (_HEIGHT + 10)
    return _svg(width, height, ("weights", "workspace", "KV pool"), marks)


def step_times(bars: Sequence[tuple[str, Sequence[float]]]) -> str:
    """A bar for each strategy: how a device spends a step."""
    marks, scale = [], 320 / max(sum(parts) for _, parts in bars)
    left = 7 * max(len(name) for name, _ in bars)
    for row, (name, parts) in enumerate(bars):
        x, y = float(left), 28 + row * 20
        marks.append(_text(x - 8, y + 11, name, "end"))
        for seconds, colour in zip(parts, COLOURS, strict=True):
            marks.append(_box(x, y, seconds * scale, 14, colour))
            x += seconds * scale
        marks.append(_text(x + 6, y + 11, f"{sum(parts) * 1e3:.1f} ms, predicted"))
    return _svg(left + 460, 32 + len(bars) * 20, ("computing", "collectives", "idle"), marks)


def with_text(picture: str, text: str) -> str:
    return f"<div>{picture}<pre>{html.escape(text)}</pre></div>"
