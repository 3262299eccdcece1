"""The commands' flags. Those of the engine's options come from `atom_jax.config`."""

import argparse
from pathlib import Path
from typing import Any

from atom_jax.config import ParallelOptions
from atom_jax.config.flags import Table, add_flags, all_flags, table_of
from atom_jax.config.kinds import integers

__all__ = ["ENGINE", "PARALLEL", "SAMPLING", "Table", "add_flags", "check_out", "given", "integers"]

PARALLEL = table_of(ParallelOptions)
# Most commands take `--seed` as a sampling field.
ENGINE = {name: flag for name, flag in all_flags().items() if name != "seed"}

SAMPLING: Table = {
    "max_tokens": (int, "most tokens to generate"),
    "min_tokens": (int, "fewest tokens to generate"),
    "temperature": (float, "0 is greedy"),
    "top_p": (float, "keep the likeliest tokens up to this probability"),
    "top_k": (int, "keep this many tokens"),
    "min_p": (float, "keep tokens at least this likely, relative to the best"),
    "seed": (int, "makes the draws repeatable"),
    "presence_penalty": (float, "from -2 to 2"),
    "frequency_penalty": (float, "from -2 to 2"),
    "repetition_penalty": (float, "1 is off"),
    "stop": (list, "end at this text; may be repeated"),
    "bad_words": (list, "never write this word; may be repeated"),
    "thinking_token_budget": (int, "end reasoning after this many tokens"),
    "ignore_eos": (bool, "go on past the end-of-sequence token"),
}


def given(arguments: argparse.Namespace, table: Table) -> dict[str, Any]:
    """The flags that were passed."""
    return {name: value for name in table if (value := getattr(arguments, name)) is not None}


def check_out(path: Path | None) -> None:
    """Refuse an output path that cannot be written, before a long run loses its result to it."""
    if path and not path.parent.is_dir():
        raise ValueError(f"--out is in {path.parent}, which is not a folder. Create it.")
