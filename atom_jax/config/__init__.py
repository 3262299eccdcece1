"""The options of `LLM`. `options.py` states each one, and everything else is derived from it."""

from typing import TYPE_CHECKING, TypeAlias

from atom_jax.config.kinds import dtype_name
from atom_jax.config.options import (
    EngineOptions,
    HostOptions,
    HubAccess,
    LoadOptions,
    ParallelOptions,
)
from atom_jax.config.parsing import OPTION_NAMES, Options, parse_options

if TYPE_CHECKING:  # importing transformers takes seconds
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"

__all__ = [
    "OPTION_NAMES",
    "EngineOptions",
    "HostOptions",
    "HubAccess",
    "LoadOptions",
    "Options",
    "ParallelOptions",
    "Tokenizer",
    "dtype_name",
    "parse_options",
]
