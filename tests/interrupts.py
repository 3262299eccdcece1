"""Interrupting an engine at any line of its step."""

import contextlib
import linecache
import os
import sys

import atom_jax

SOURCE = os.path.dirname(atom_jax.__file__)


@contextlib.contextmanager
def interrupt_at(line_number, within="step"):
    """Raise `KeyboardInterrupt` at this count of lines run inside the engine's step."""
    count, depth = [0], [0]

    def trace(frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(SOURCE):
            return None
        if code.co_qualname == f"Engine.{within}":
            depth[0] += {"call": 1, "return": -1}.get(event, 0)
            # Python delivers no signal between the end of a `with` body and its release.
            if (
                linecache.getline(code.co_filename, frame.f_lineno)
                .strip()
                .startswith("with self.lock")
            ):
                return trace
        if event == "line" and depth[0]:
            count[0] += 1
            if count[0] == line_number:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield count
    finally:
        sys.settrace(None)
