"""The README's chart: throughput over vLLM's.

Each version of Matplotlib writes different bytes. So the file's description holds the figures that
it shows, and the chart is stale only if those differ from the results.
"""

import io
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.report import bench
from benchmarks.report.pages import render

CHART = Path("docs/speed.svg")

_DESCRIPTION = ".//{http://purl.org/dc/elements/1.1/}description"
_COLOURS = "#1f5fa8", "#e69f00"  # told apart with any colour vision
_BAR_HEIGHT = 0.38


def stale_chart(root: Path) -> dict[Path, str]:
    """The chart's new SVG by its path, or nothing if it shows what the results say."""
    results, file = root / "benchmarks" / "results", root / CHART
    figures = render("headline", results)
    if file.is_file() and ElementTree.parse(file).findtext(_DESCRIPTION) == figures:
        return {}
    return {file: _draw(bench.headline_speedups(results), figures)}


def _draw(speedups: dict[str, dict[str, float]], description: str) -> str:
    # Imported here, so that checking a fresh chart needs no Matplotlib.
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 2.9), layout="constrained")
    axes = figure.subplots()
    for index, (model, by_workload) in enumerate(speedups.items()):
        places = [row + (index - 0.5) * _BAR_HEIGHT for row in range(len(by_workload))]
        ratios = list(by_workload.values())
        bars = axes.barh(places, ratios, _BAR_HEIGHT, label=model, color=_COLOURS[index])
        axes.bar_label(bars, fmt="%.2fx", padding=5)
    axes.set_yticks(range(len(by_workload)), list(by_workload))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label="vLLM")
    axes.set_xlabel("Tokens a second, as a multiple of vLLM's (one H100, bfloat16)")
    axes.margins(x=0.1)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)

    svg = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "atom_jax"}):  # the same ids in every run
        metadata = {"Description": description, "Date": None, "Creator": None}
        figure.savefig(svg, format="svg", metadata=metadata)
    return svg.getvalue()
