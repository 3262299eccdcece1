"""From the keywords of `LLM(...)` to checked groups of options."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from atom_jax.checks import refuse_unknown
from atom_jax.config.compat import keywords
from atom_jax.config.kinds import OptionGroup
from atom_jax.config.options import EngineOptions, HostOptions, LoadOptions, ParallelOptions


class Options(NamedTuple):
    """All the options of one engine, by group."""

    loading: LoadOptions
    parallel: ParallelOptions
    hosts: HostOptions
    running: EngineOptions


GROUPS: tuple[type[OptionGroup], ...] = tuple(Options.__annotations__.values())
OWN_NAMES = tuple(name for group in GROUPS for name in group.declared())
OPTION_NAMES = (*OWN_NAMES, *keywords.NAMES)


def check_names(given: Mapping[str, Any]) -> None:
    """Refuse a name that no engine has, and suggest one of ours."""
    unknown = [name for name in given if name not in OPTION_NAMES]
    refuse_unknown(unknown, OWN_NAMES, "engine option")


def parse_options(given: Mapping[str, Any]) -> Options:
    """Split the keywords of `LLM(...)`. As in vLLM, `None` stands for the default."""
    check_names(given)
    stated = {name: value for name, value in given.items() if value is not None}
    options = keywords.in_our_spelling(stated)
    return Options._make(
        group(**{name: options[name] for name in group.declared() if name in options})
        for group in GROUPS
    )
