"""`atom-jax ablate`."""

import argparse
import importlib.util
import json
import sys
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    from atom_jax.research import ablation  # its cases import the kernels, which is slow

    add, goal = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    goal("--out", type=Path, help="the JSON; the plots go beside it")
    goal("--compare", nargs=2, metavar=("BEFORE", "AFTER"), help="two reports; nothing is measured")
    add("--parts", nargs="+", choices=ablation.PARTS, help="only these")
    add("--model", help="a Hub id, a folder or a config's name, end to end (qwen3-0.6b)")
    add("--tune", action="store_true", help="sweep the tiles at --model's shapes, for an engine")
    add("--options", type=json.loads, help="with --tune, the engine's options as JSON")
    add("--switches", nargs="+", choices=ablation.SWITCHES, metavar="NAME", help="only these")
    add("--repeats", type=int, default=3, help="readings of each variant, taken in turns (3)")
    add("--no-tiles", action="store_true", help="try each backend's default settings only")
    add("--commit", help="what to record, where this is not a git checkout")
    parser.set_defaults(run=_run)


def _tune(given: argparse.Namespace) -> int:
    from atom_jax.kernels import TUNABLE
    from atom_jax.research import ablation

    options = {} if given.options is None else given.options
    if given.model is None or not isinstance(options, dict):
        raise ValueError("--tune needs --model, and any --options must be a JSON object.")
    if given.switches or given.no_tiles:
        raise ValueError("--tune sweeps the ops' tiles. Leave out --switches and --no-tiles.")
    options |= {name: getattr(given, name) for name in ("out", "commit", "repeats")}
    report = ablation.tune(given.model, given.parts or TUNABLE, **options)
    for row in report["best"]:
        print(f"{row['speedup']:.2f}x: {row['op']}, {row['call']}, up to {row['size']} rows")
    print(f"{len(report['best'])} calls gain. To use them, pass --kernel-tuning {given.out}")
    return 0


def _run(given: argparse.Namespace) -> int:
    from atom_jax.research import ablation

    if given.compare:
        print(ablation.compare(*given.compare))
        return 0
    if given.tune:
        return _tune(given)
    if given.options is not None:
        raise ValueError("--options is for --tune. Add that, or leave them out.")
    options = {name: getattr(given, name) for name in ("model", "out", "commit", "repeats")}
    if given.switches:
        options["switches"] = {name: ablation.SWITCHES[name] for name in given.switches}
    report = ablation.run(given.parts or ablation.PARTS, tiles=not given.no_tiles, **options)
    if importlib.util.find_spec("matplotlib") is None:
        print("For pictures, install atom-jax[plots].", file=sys.stderr)
    else:
        for name, figure in ablation.plot(report).items():
            figure.savefig(given.out.with_name(f"{given.out.stem}-{name}.png"), dpi=110)
    return int(any("failure" in row for row in ablation.reports.rows_of(report)))
