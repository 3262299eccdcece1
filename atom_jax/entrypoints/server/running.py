"""uvicorn and the interpreter, set up to serve an engine that shares their process."""

import gc
import socket
import sys

import uvicorn

from atom_jax.engine.background import EngineThread
from atom_jax.entrypoints.server.app import make_app
from atom_jax.entrypoints.server.connections import protocol_with_timeout
from atom_jax.entrypoints.server.settings import Settings

# A step takes the GIL many times, and waits this long each time if another thread has it.
_SWITCH_SECONDS = 0.001


def make_server(thread: EngineThread, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        make_app(thread, settings),
        http=protocol_with_timeout(settings.client_timeout),
        lifespan="off",
        ws="none",
        log_level=settings.uvicorn_log_level,
        access_log=not settings.disable_log_requests,
        timeout_graceful_shutdown=settings.shutdown_timeout,
    )
    return uvicorn.Server(config)


def run(server: uvicorn.Server, listener: socket.socket) -> None:
    """Answer requests until `server.should_exit` is set."""
    interval = sys.getswitchinterval()
    gc.freeze()  # a pass over the objects of JAX and transformers would stall every stream
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        server.run([listener])
    finally:
        sys.setswitchinterval(interval)
        gc.unfreeze()
