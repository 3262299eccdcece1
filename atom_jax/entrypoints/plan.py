"""`atom-jax plan`."""

import argparse
from pathlib import Path

from atom_jax.checks import import_extra
from atom_jax.entrypoints import flags
from atom_jax.research import CARDS, INTERCONNECTS, candidates, plan, rank_plans
from atom_jax.research.gradient_costs import OPTIMIZERS

_STEP: flags.Table = {
    "card": (str, f"{', '.join(CARDS)} (h100)"),
    "interconnect": (str, f"{', '.join(INTERCONNECTS)} (the card's usual one)"),
    "batch": (flags.integers, "sequences in all replicas (256; 8 to train); to rank, as 1,16,256"),
    "context": (int, "tokens that each of them has (1024)"),
    "prompt_tokens": (int, "prefilled in the same step; to train, not scored in each sequence (0)"),
}
_TRAINING: flags.Table = {
    "train": (str, "all or lora: plan a training step, not an engine's"),
    "lora_rank": (int, "the adapter's (16)"),
    "remat": (bool, "recompute each layer in the backward pass (on)"),
    "optimizer": (str, f"{', '.join(OPTIMIZERS)} (adamw)"),
    "master_weights": (bool, "keep the weights and the optimizer's state in float32"),
    "chunk_size": (int, "tokens whose logits exist at one time (512)"),
}
_ENGINE = {name: flags.ENGINE[name] for name in candidates.OPTIONS}
_PLOTTED_BATCHES = [1, 4, 16, 64, 128, 256, 512]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub id, a folder or a config.json; no weights are read")
    parser.add_argument("--devices", type=int, help="rank every strategy, and --rules, for so many")
    parser.add_argument("--plot", type=Path, help="draw a ranking's latency and throughput here")
    flags.add_flags(parser, "one strategy", flags.PARALLEL)
    flags.add_flags(parser, "the step", _STEP)
    flags.add_flags(parser, "training", _TRAINING)
    flags.add_flags(parser, "engine", _ENGINE)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    options = flags.given(arguments, flags.PARALLEL | _STEP | _TRAINING | _ENGINE)
    batches = options.pop("batch", _PLOTTED_BATCHES if arguments.plot else [None])
    if arguments.devices is None:
        if arguments.plot or len(batches) > 1:
            raise ValueError("--plot and several batch sizes are for a ranking. Pass --devices.")
        print(plan(arguments.model, batch=batches[0], **options))
        return 0
    if fixed := [name for name in flags.PARALLEL if name in options and name != "rules"]:
        raise ValueError(f"--devices tries every mesh. Leave out it, or {fixed[0]}.")
    if arguments.plot:  # what would fail is found before the long wait
        figure = import_extra("matplotlib.figure", "plots").Figure((10, 5.5), layout="constrained")
        if not arguments.plot.parent.is_dir():
            raise ValueError(
                f"--plot is in {arguments.plot.parent}, which is no folder. Create it."
            )
    ranking = rank_plans(arguments.model, arguments.devices, batch=batches, **options)
    print((len(batches) > 1 and ranking.frontier) or ranking)
    if arguments.plot:
        ranking.plot(figure.subplots())
        figure.savefig(arguments.plot, dpi=120)
    return 0
