"""`atom-jax`."""

import argparse
import logging
import sys
from collections.abc import Sequence

from atom_jax import __version__
from atom_jax.entrypoints import bench, terminal


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="atom-jax", description="LLM inference in JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, text, configure in (
        ("generate", "complete prompts", terminal.configure_generate),
        ("chat", "talk to a model", terminal.configure_chat),
        ("bench", "measure throughput, beside vLLM or transformers", bench.configure),
    ):
        configure(commands.add_parser(name, help=text, description=text, allow_abbrev=False))
    arguments = parser.parse_args(argv)

    logger, handler = logging.getLogger("atom_jax"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        return arguments.run(arguments)
    except (ValueError, TypeError, OSError, NotImplementedError) as error:
        print(f"atom-jax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
