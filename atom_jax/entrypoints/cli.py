"""`atom-jax`."""

import argparse
import importlib.util
import logging
import sys
from collections.abc import Sequence

from atom_jax import __version__
from atom_jax.engine import HostLostError
from atom_jax.entrypoints import ablate, bench, plan, server, terminal
from atom_jax.entrypoints.batch import command as batch

_COMMANDS = {
    "generate": ("complete prompts", terminal.configure_generate),
    "chat": ("talk to a model", terminal.configure_chat),
    "batch": ("answer each row of a file; the same command resumes it", batch.configure),
    "serve": ("run an OpenAI-compatible server", server.configure),
    "plan": ("predict what a sharding strategy costs, or rank them", plan.configure),
    "ablate": ("time each kernel and each engine feature on this device", ablate.configure),
    "eval": ("run lm-evaluation-harness, with its own flags", None),
    "bench": ("measure throughput, beside vLLM or transformers", bench.configure),
    "bench serve": ("put load on any OpenAI-compatible server", bench.configure_load),
}
_USERS_ERRORS = ValueError, TypeError, OSError, ImportError, NotImplementedError, HostLostError


def _evaluate(arguments: list[str]) -> int:
    if importlib.util.find_spec("lm_eval") is None:
        raise ImportError("This needs lm-evaluation-harness. Run: pip install lm_eval")
    return importlib.import_module("atom_jax.entrypoints.harness").run_command(arguments)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line in two passes: argparse's subcommands take no prompt after a flag."""
    summary = "; ".join(f"{name}: {text}" for name, (text, _) in _COMMANDS.items())
    top = argparse.ArgumentParser(prog="atom-jax", description="LLM inference in JAX.")
    top.add_argument("--version", action="version", version=__version__)
    top.add_argument("command", choices=_COMMANDS, help=summary)
    top.add_argument("arguments", nargs=argparse.REMAINDER, help="see `atom-jax COMMAND --help`")
    chosen = top.parse_args(argv)
    if chosen.command == "bench" and chosen.arguments[:1] == ["serve"]:
        chosen.command += " " + chosen.arguments.pop(0)
    text, configure = _COMMANDS[chosen.command]
    if configure is None:
        return argparse.Namespace(run=lambda _: _evaluate(chosen.arguments))
    parser = argparse.ArgumentParser(f"atom-jax {chosen.command}", description=text)
    configure(parser)
    return parser.parse_intermixed_args(chosen.arguments)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    logger, handler = logging.getLogger("atom_jax"), logging.StreamHandler()
    level = logger.level
    # On the root: finding none there, Orbax would add one, and each line would show twice.
    logging.root.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        return arguments.run(arguments)
    except _USERS_ERRORS as error:
        print(f"atom-jax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        logging.root.removeHandler(handler)
        logger.setLevel(level)
