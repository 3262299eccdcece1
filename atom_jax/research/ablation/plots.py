"""A report's figures."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure


class Bar(NamedTuple):
    series: str
    length: float
    label: str
    readings: list[float]  # in the length's unit


Groups = dict[str, list[Bar]]


def _distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))


def _bars(axes: Axes, groups: Groups) -> None:
    series = _distinct(bar.series.split()[0] for bars in groups.values() for bar in bars)
    longest = max(1, *(bar.length for bars in groups.values() for bar in bars))
    row, ticks = 0.0, []
    for bars in groups.values():
        ticks.append(row + (len(bars) - 1) / 2)
        for name, length, label, readings in bars:
            kind, *setting = name.split()
            colour = colormaps["tab10"](series.index(kind) % 10)
            axes.barh(row, length, 0.9, color=colour, alpha=0.45 if setting else 1)
            low, high = min(readings, default=length), max(readings, default=length)
            axes.plot([low, high], [row, row], color="black", linewidth=0.8)
            axes.text(high + 0.01, row, f"{name}: {label}", va="center", size=7, parse_math=False)
            row += 1
        row += 0.7
    axes.set_yticks(ticks, list(groups), size=8, parse_math=False)
    axes.set(xlim=(0, max(1.7, 1.5 * longest)), ylim=(row - 0.7, -1))
    if longest < 1.25:
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
    axes.axvline(1, color="grey", linewidth=0.6, zorder=0)
    axes.spines[["top", "right"]].set_visible(False)


def _figure(title: str, unit: str, groups: Groups) -> Figure:
    height = sum(len(bars) + 0.7 for bars in groups.values()) * 0.15 + 1.2
    figure = Figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots()
    _bars(axes, groups)
    axes.set_title(title, size=10, parse_math=False)
    axes.set_xlabel(unit, size=8)
    return figure


def _roofline(report: dict[str, Any], rows: list[dict[str, Any]]) -> Figure:
    """Each variant's rate against its shape's arithmetic intensity, under the GPU's ceilings."""
    bandwidth, peak = (report["ceilings"][name] for name in ("bytes_per_s", "flops_per_s"))
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    intensities = [row["flops"] / row["bytes"] for row in rows]
    corners = sorted([min(intensities) / 2, peak / bandwidth, 2 * max(intensities)])
    axes.loglog(corners, [min(x * bandwidth, peak) / 1e12 for x in corners], color="black")
    series = [f"{row['op']}, {row['variant'].split()[0]}" for row in rows]
    for index, name in enumerate(_distinct(series)):
        own = [row for row, its in zip(rows, series, strict=True) if its == name]
        points = [(row["flops"] / row["bytes"], row["flops"] / row["us"] / 1e6) for row in own]
        x, y = zip(*points, strict=True)
        axes.scatter(x, y, 16, marker="os^"[index // 10 % 3], label=name)
    for text in figure.legend(loc="outside right upper", fontsize=7).get_texts():
        text.set_parse_math(False)
    axes.set(xlabel="Operations for each byte", ylabel="TFLOP/s")
    axes.set_title(f"The roofline of {report['card']}", size=10, parse_math=False)
    return figure


def plot(report: dict[str, Any]) -> dict[str, Figure]:
    """A black line spans each bar's readings. What failed is left out."""
    figures, timed = {}, [row for row in report.get("ops", []) if "us" in row]
    for op in _distinct(row["op"] for row in timed):
        groups: Groups = {}
        for row in (row for row in timed if row["op"] == op):
            share, label = row["share_of_ceiling"], f"{row['us']:,.1f} µs"
            shares = [share * row["us"] / each for each in row.get("readings", ())]
            bar = Bar(row["variant"], share, label, shares)
            groups.setdefault(row["shape"], []).append(bar)
        figures[op] = _figure(f"{op} on {report['card']}", "share of the measured ceiling", groups)
    if computing := [row for row in timed if row.get("flops")]:
        figures["roofline"] = _roofline(report, computing)

    runs = [row for row in report.get("end_to_end", []) if "failure" not in row]
    usual = {row["workload"]: row["tokens_per_s"] for row in runs if row["switch"] == "defaults"}
    groups = {}
    for row in runs:
        rate, base = row["tokens_per_s"], usual[row["workload"]]
        shares = [each / base for each in row.get("readings", ())]
        bar = Bar(row["workload"], rate / base, f"{rate:,.0f} tokens/s", shares)
        groups.setdefault(row["switch"], []).append(bar)
    if groups:
        title = f"{report['model']} on {report['card']}"
        figures["end-to-end"] = _figure(title, "throughput over that of the defaults", groups)
    return figures
