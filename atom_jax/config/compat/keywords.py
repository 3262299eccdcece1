"""The options that other engines have and we lack. Each is renamed, accepted as moot, or refused.

The names are those of vLLM 0.36, and some of its earlier releases' that scripts still pass.
"""

import json
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from atom_jax.config.compat import tables

logger = logging.getLogger("atom_jax")

RENAMED = {"kv_cache_block_size": "block_size"}
# Options that stand for a key of `speculative_config`: ATOM's three, and then vLLM's.
_SPECULATION = {
    "method": "method",
    "draft_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_MOOT = tables.MOOT.split()
_ADVICE = {name: advice for advice, names in tables.REFUSED.items() for name in names.split()}
NAMES = (*RENAMED, *_SPECULATION, *_MOOT, *_ADVICE)

# The server has flags of its own by these names.
_NO_FLAG = "chat_template", "reasoning_parser", "shutdown_timeout", *tables.REQUEST_LOGS
_SWITCH = re.compile("(enable|disable|use|skip)_.*|language_model_only")


def any_value(text: str) -> Any:
    """A flag's value, of whatever type it is written as."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def flags() -> dict[str, Any]:
    """How to parse each of these options' flags."""
    names = [name for name in (*_MOOT, *_ADVICE) if name not in _NO_FLAG]
    found: dict[str, Any] = {name: bool if _SWITCH.fullmatch(name) else any_value for name in names}
    return found | {name: int if name.endswith("tokens") else str for name in _SPECULATION}


def asks_for_nothing(name: str, value: Any) -> bool:
    """Whether the value turns the option off, leaves it to the engine, or is what we do anyway."""
    if value is None or isinstance(value, bool | int | float | str | list | tuple | set | dict):
        return not value or value in ("auto", *tables.HARMLESS.get(name, ()))
    return False


def drop_others(
    given: Mapping[str, Any], moot: Collection[str], advice: Mapping[str, str]
) -> dict[str, Any]:
    """The keywords less those in `moot` and `advice`. The latter must ask for nothing."""
    for name, value in given.items():
        if name in advice and not asks_for_nothing(name, value):
            raise ValueError(f"vLLM's {name}={value!r:.60} is not supported. {advice[name]}")
    return {name: value for name, value in given.items() if name not in moot and name not in advice}


def in_our_spelling(given: Mapping[str, Any], ours: Collection[str]) -> dict[str, Any]:
    """The engine options as `options.py` names them. None of the given values is `None`."""
    others = {name: value for name, value in given.items() if name not in ours}
    options = {name: value for name, value in given.items() if name in ours}
    renamed = drop_others(others, _MOOT, _ADVICE)
    if moot := [n for n, value in others.items() if n in _MOOT and not asks_for_nothing(n, value)]:
        logger.warning("No effect here: %s.", ", ".join(moot))

    for other in renamed.keys() & RENAMED:
        if options.setdefault(RENAMED[other], given[other]) != given[other]:
            raise ValueError(f"{RENAMED[other]} and {other} are one option: pass one.")
    if parts := [name for name in _SPECULATION if name in renamed]:
        speculation = {_SPECULATION[name]: given[name] for name in parts}
        if "speculative_config" in options or len(speculation) < len(parts):
            raise ValueError(
                f"Pass either speculative_config or {', '.join(parts)}, which make one."
            )
        options["speculative_config"] = speculation
    return _with_our_values(options)


def _with_our_values(options: dict[str, Any]) -> dict[str, Any]:
    """Respell what vLLM takes inside an option that we have too."""
    overrides = options.get("hf_overrides")
    if isinstance(overrides, Mapping) and "max_model_len" in overrides:  # no model's config has it
        options["hf_overrides"] = fields = dict(overrides)
        options.setdefault("max_model_len", fields.pop("max_model_len"))
    for name, (moot, advice) in tables.KEYS.items():
        if isinstance(options.get(name), Mapping):
            options[name] = drop_others(options[name], moot.split(), advice)
    return options
