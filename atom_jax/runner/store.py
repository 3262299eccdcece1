"""A runner's compiled programs as one file beside JAX's compile cache.

That cache finds a program only after it has been traced and lowered, which is most of a start-up.
A file is a pickle, so one that another user could have written is never read.
"""

import dataclasses
import hashlib
import importlib.metadata
import logging
import os
import pickle
import re
from collections.abc import Hashable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from atom_jax.runner.runner import Compiled
from atom_jax.runner.spec import RunnerSpec
from atom_jax.startup.compile_cache import evict, make_private, others_can_write, statuses

logger = logging.getLogger("atom_jax")

MOST_FILES = 32
MOST_BYTES = 2 << 30
_ADDRESS = re.compile(r"0x[0-9a-f]+")

Serialised = tuple[bytes, Any, Any]  # an executable, and the trees of its arguments and results


def folder() -> Path | None:
    """The folder of stored programs: `None` if JAX's cache is off, or not on a local disk."""
    cache = jax.config.values["jax_compilation_cache_dir"]
    if not cache or "://" in cache or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    return Path(cache) / "atom_jax-programs"


def without_addresses(text: str) -> str:
    """A text about objects, made the same in every process."""
    return _ADDRESS.sub("", text)


def path_for(spec: RunnerSpec, num_pages: int, code_text: str | None) -> Path | None:
    """Where a runner's programs are stored, if they may be. It changes with all they depend on."""
    if code_text is None or (parent := folder()) is None:
        return None
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")]
    gpu = spec.device.device_kind, spec.device.client.platform_version
    flags = os.environ.get("XLA_FLAGS"), sorted(jax.config.values.items())
    model = dataclasses.astuple(spec.config)  # its repr leaves fields out
    facts = repr((spec, model, num_pages, versions, gpu, flags, code_text))
    digest = hashlib.sha256(without_addresses(facts).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return parent / f"{digest.hexdigest()}.pickle"


def unfinished(path: Path) -> Path:
    """The file for only some of the programs that `path` is for."""
    return path.with_stem(f"{path.stem}-unfinished")


def _serialised(path: Path) -> dict[Hashable, Serialised]:
    make_private(path.parent)
    if others_can_write(path.lstat()):
        raise PermissionError("other users can write to it")
    return pickle.loads(path.read_bytes())


def load(program: Serialised, device: Any) -> Any:
    """A program that can be launched on this device."""
    return serialize_executable.deserialize_and_load(
        *program, backend=device.client, execution_devices=[device]
    )


def read(path: Path, device: Any, threads: Executor) -> Compiled | None:
    if not path.exists():
        return None
    try:
        stored = _serialised(path)
        loaded = threads.map(lambda program: load(program, device), stored.values())
        return dict(zip(stored, loaded, strict=True))
    except Exception as error:  # a damaged pickle can raise anything
        logger.warning("%s could not be loaded (%s), so it is compiled again.", path, error)
        return None


def write(path: Path, compiled: Compiled, beside: Path | None = None) -> None:
    """Store programs. Those in the file `beside`, which this one then replaces, are kept too."""
    partial = path.with_suffix(f".{os.getpid()}")
    try:
        parts = map(serialize_executable.serialize, compiled.values())  # type: ignore[arg-type]
        stored = _serialised(beside) if beside and beside.exists() else {}
        make_private(path.parent)
        partial.touch(mode=0o600)
        partial.write_bytes(pickle.dumps(stored | dict(zip(compiled, parts, strict=True))))
        partial.replace(path)
        if beside and beside != path:
            beside.unlink(missing_ok=True)
        evict(statuses(map(str, path.parent.iterdir())), MOST_BYTES, MOST_FILES)
    except Exception as error:  # nothing here is worth failing for
        logger.warning("The compiled programs could not be kept in %s: %s", path.parent, error)
