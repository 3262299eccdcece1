"""A benchmark's results in words, and as the table that the command prints."""

from collections.abc import Mapping
from typing import Any


def is_acceptance_forced(options: Mapping[str, Any]) -> bool:
    """Whether these engine options accept drafts by chance, whatever the model would say."""
    return options.get("speculative_config", {}).get("rejection_sample_method") == "synthetic"


def describe_speculation(options: Mapping[str, Any]) -> str:
    """Such as "eagle3, 4 drafts, acceptance forced to 3.0". Empty if there is no speculation."""
    config = options.get("speculative_config")
    if not config:
        return ""
    parts = [config.get("method") or "speculation"]
    if drafts := config.get("num_speculative_tokens"):
        parts.append(f"{drafts} drafts" if drafts > 1 else "1 draft")
    if is_acceptance_forced(options):
        length = config.get("synthetic_acceptance_length")
        parts.append(f"acceptance forced to {length:.1f}" if length else "acceptance forced")
    return ", ".join(parts)


def printed_table(report: Mapping[str, Any]) -> str:
    """A line for each workload, with each engine's rate."""
    engines = report["engines"]
    _, *peers = engines.values()
    lines = [f"{'tokens/s':<14}" + "".join(f"{name:>24}" for name in engines)]
    for title, ours in engines["atom_jax"]["workloads"].items():
        line = f"{title:<14}{ours['tokens_per_s']:>24,.1f}"
        for peer in peers:
            rate = peer["workloads"][title]["tokens_per_s"]
            line += f"{rate:,.1f} (ours {ours['tokens_per_s'] / rate:.2f}x)".rjust(24)
        if limit := ours.get("limit_tokens_per_s"):
            line += f"  {ours['tokens_per_s'] / limit:.0%} of the limit"
        if speculation := describe_speculation(report["options"]):
            line += f"  {speculation}"
        lines.append(line)
    return "\n".join(lines)
