"""`atom-jax ablate`."""

import argparse
import importlib.util
import sys
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    from atom_jax.research import ablation  # its cases import the kernels, which is slow

    add, goal = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    goal("--out", type=Path, help="the JSON; the plots go beside it")
    goal("--compare", nargs=2, metavar=("BEFORE", "AFTER"), help="two reports; nothing is measured")
    add("--parts", nargs="+", choices=ablation.PARTS, default=ablation.PARTS)
    add("--model", help="a Hub id, a folder or a config's name, end to end (qwen3-0.6b)")
    add("--switches", nargs="+", choices=ablation.SWITCHES, metavar="NAME", help="only these")
    add("--repeats", type=int, default=3, help="readings of each variant, taken in turns (3)")
    add("--no-tiles", action="store_true", help="try each backend's default settings only")
    add("--commit", help="what to record, where this is not a git checkout")
    parser.set_defaults(run=_run)


def _run(given: argparse.Namespace) -> int:
    from atom_jax.research import ablation

    if given.compare:
        print(ablation.compare(*given.compare))
        return 0
    options = {name: getattr(given, name) for name in ("model", "out", "commit", "repeats")}
    if given.switches:
        options["switches"] = {name: ablation.SWITCHES[name] for name in given.switches}
    report = ablation.run(given.parts, tiles=not given.no_tiles, **options)
    if importlib.util.find_spec("matplotlib") is None:
        print("For pictures, install atom-jax[plots].", file=sys.stderr)
    else:
        for name, figure in ablation.plot(report).items():
            figure.savefig(given.out.with_name(f"{given.out.stem}-{name}.png"), dpi=110)
    return int(any("failure" in row for row in ablation.reports.rows_of(report)))
