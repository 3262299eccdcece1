"""`atom-jax serve`: from the flags to a listening server, and its orderly end."""

import argparse
import logging
import os
import signal
import socket
from typing import Any

from atom_jax.checks import import_extra
from atom_jax.engine.async_llm import start_thread
from atom_jax.entrypoints import flags, terminal
from atom_jax.entrypoints.server.settings import FLAGS, Settings

logger = logging.getLogger("atom_jax")

_ENGINE = flags.ENGINE | {
    "seed": (int, "seeds the requests that have none"),
    "reorder_offline": (bool, "serve the longest requests first, and pace the others (off)"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="MODEL", help="a Hub id or a folder")
    parser.add_argument("--model", help="the same")
    flags.add_flags(parser, "server", FLAGS)
    flags.add_flags(parser, "engine", _ENGINE)
    parser.set_defaults(run=_serve)


def _bind(host: str, port: int) -> socket.socket:
    """Bind the port, without listening yet, so that one in use is found before the model loads."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(
            f"Cannot listen on {host}:{port} ({error}). Change --host or --port."
        ) from None
    return listener


def _keys_from_environment() -> list[str]:
    """The first variable that is set gives the key. `Settings` refuses an empty one."""
    names = [name for name in ("ATOM_JAX_API_KEY", "VLLM_API_KEY") if name in os.environ]
    return [os.environ[name] for name in names[:1]]


def _serve(arguments: argparse.Namespace) -> int:
    import_extra("uvicorn", "serve")
    running = import_extra("atom_jax.entrypoints.server.running", "serve")
    if len(models := {arguments.name, arguments.model} - {None}) != 1:
        raise ValueError("Name one model: atom-jax serve MODEL, or --model MODEL.")
    (model,) = models
    if arguments.node_rank:
        return terminal.follow(model, flags.given(arguments, _ENGINE))
    defaults: dict[str, Any] = {"served_model_name": arguments.served_model_name or [model]}
    defaults["api_key"] = _keys_from_environment()
    settings = Settings(**defaults | flags.given(arguments, FLAGS))
    with _bind(settings.host, settings.port) as listener:
        with_adapters = {"enable_lora": bool(settings.lora_modules)}
        thread = start_thread(model, with_adapters | flags.given(arguments, _ENGINE))
        try:
            server = running.make_server(thread, settings)
            # uvicorn drains, and then passes the signal on to these.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: setattr(server, "should_exit", True))
            listener.listen(server.config.backlog)
            host, port = listener.getsockname()[:2]
            logger.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
            running.run(server, listener)
            return int(not thread.alive)
        finally:
            thread.stop()
