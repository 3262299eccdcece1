"""The options that other engines have and we lack. Each is renamed, accepted as moot, or refused.

The names are those of vLLM 0.36, and some of its earlier releases' that scripts still pass.
"""

import json
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from atom_jax.checks import check_counts
from atom_jax.config.compat import tables

logger = logging.getLogger("atom_jax")

RENAMED = {
    "kv_cache_block_size": "block_size",
    "prefill_context_parallel_size": "context_parallel_size",
}
_DECODE_CONTEXT = "decode_context_parallel_size"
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
NAMES = (*RENAMED, *_SPECULATION, "pooler_config", _DECODE_CONTEXT, *_MOOT, *_ADVICE)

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
    found |= {"pooler_config": json.loads, _DECODE_CONTEXT: int}
    return found | {name: int if name.endswith("tokens") else str for name in _SPECULATION}


def asks_for_nothing(name: str, value: Any) -> bool:
    """Whether the value turns the option off, leaves it to the engine, or is what we do anyway."""
    if name == "use_activation":  # for which `False` is a request
        return value is None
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


def in_our_spelling(given: Mapping[str, Any]) -> dict[str, Any]:
    """The engine options as `options.py` names them. None of the given values is `None`."""
    options = drop_others(given, _MOOT, _ADVICE)
    if moot := [n for n, value in given.items() if n in _MOOT and not asks_for_nothing(n, value)]:
        logger.warning("No effect here: %s.", ", ".join(moot))
    for name, (moot_keys, advice) in tables.KEYS.items():
        if isinstance(options.get(name), Mapping):
            options[name] = drop_others(options[name], moot_keys.split(), advice)
    for other in given.keys() & RENAMED:
        if options.setdefault(RENAMED[other], given[other]) != given[other]:
            raise ValueError(f"{RENAMED[other]} and {other} are one option: pass one.")
    return options | _speculation_in(options) | _pooling_in(options) | _decode_context_in(options)


def _decode_context_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """A mesh on which attention alone regroups the tensor devices, to split the context."""
    if (context := options.get(_DECODE_CONTEXT, 1)) == 1:
        return {}
    names = "data_parallel_size", "pipeline_parallel_size", "tensor_parallel_size"
    check_counts(**{name: options.get(name) for name in (*names, _DECODE_CONTEXT)})
    data, pipeline, tensor = (options.get(name, 1) for name in names)
    if tensor % context or options.keys() & {"mesh", "rules", "context_parallel_size"}:
        raise ValueError(
            f"{_DECODE_CONTEXT} must divide tensor_parallel_size, and goes with no mesh, rules or "
            "context_parallel_size. docs/sharding.md shows how to split a context by rules."
        )
    mesh = {"data": data, "pipeline": pipeline, "tensor": tensor // context, "context": context}
    rules: dict[str, Any] = dict.fromkeys(
        ("vocab", "kv_heads", "heads", "mlp"), ("tensor", "context")
    )
    rules |= {
        "replicas": "data",
        "layers": "pipeline",
        "cache_heads": "tensor",
        "context": "context",
    }
    return dict.fromkeys(names) | {"mesh": mesh, "rules": rules}


def _speculation_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """The `speculative_config` that separate options spell out."""
    parts = [name for name in _SPECULATION if name in options]
    config = {_SPECULATION[name]: options[name] for name in parts}
    if parts and ("speculative_config" in options or len(config) < len(parts)):
        raise ValueError(f"Pass either speculative_config or {', '.join(parts)}, which make one.")
    return {"speculative_config": config} if parts else {}


def _pooling_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """`pooler_config` as an override of the model's config, where a save keeps it."""
    given, overrides = options.get("pooler_config"), options.get("hf_overrides", {})
    if not given:
        return {}
    if not (isinstance(given, Mapping) and isinstance(overrides, Mapping)):
        raise TypeError("pooler_config must be a dict, and so must hf_overrides beside it.")
    fields = {key.removeprefix("seq_"): value for key, value in given.items() if value is not None}
    return {"hf_overrides": {**overrides, "pooler_config": fields}}
