"""`atom_jax.json`: which subfolder holds a saved model, and what is in it. See docs/saving.md."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import jax.numpy as jnp

from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.checkpoints.files import ModelFiles, read_json
from atom_jax.checkpoints.kv_scales import KVScales
from atom_jax.checkpoints.metadata import CONFIG, GENERATION
from atom_jax.kernels.quantized import BITS, Form, Quantized
from atom_jax.models import paths
from atom_jax.models.graph import Weights

NAME = "atom_jax.json"
VERSION = 2
SUBFOLDER = re.compile(r"save-([0-9]+)")
WEIGHTS = "weights"  # Orbax's folder
DTYPES = "bfloat16", "float16", "float32"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a save holds. A field that earlier versions lack has a default."""

    folder: str
    files: dict[str, int]  # in that folder, with their sizes
    weights: dict[str, dict[str, Any]]  # by dotted path: the shape, and a dtype or a `Form`
    sha256: dict[str, str] = dataclasses.field(default_factory=dict)  # of each of the files
    kv_scales: KVScales = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "kv_scales", tuple(map(tuple, self.kv_scales)))  # JSON has lists
        names = map(PurePosixPath, self.files.keys())
        inside = not any(name.is_absolute() or ".." in name.parts for name in names)
        if not (inside and SUBFOLDER.fullmatch(self.folder)):
            raise ValueError("it names files outside its folder")
        for name, weight in self.weights.items():
            form = self.form(name)
            known = not form or (
                form.kind in BITS
                and isinstance(form.groups, int)
                and weight["shape"][-1] % form.groups == 0
            )
            if not known or (form.scale_dtype if form else weight["dtype"]) not in DTYPES:
                raise ValueError(f"it describes {name} wrongly")

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.weights["embed.tokens"]["dtype"])

    def form(self, name: str) -> Form | None:
        return Form(**self.weights[name]["form"]) if "form" in self.weights[name] else None

    def with_dtypes(self, shapes: Weights) -> Weights:
        """The weights' shapes, with each plain one in the type that it was saved in."""

        def retype(path: paths.Path, weight: Any) -> Any:
            dtype = self.weights.get(paths.dotted(path), {}).get("dtype")
            return (
                weight
                if isinstance(weight, Quantized)
                else weight.update(dtype=dtype or self.dtype)
            )

        return paths.map_weights(retype, shapes)

    def text(self) -> str:
        fields = {"format_version": VERSION, **vars(self)}
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1) + "\n"

    def fetch(self, files: ModelFiles, weights: bool) -> Path:
        """The subfolder on disk, with either the weights' files or the others checked."""
        names = [name for name in self.files if name.startswith(f"{WEIGHTS}/") == weights]
        found = {name: files.require(f"{self.folder}/{name}") for name in names}
        for name, path in found.items():
            # Version 1 let these be edited. One that is cut short is no valid JSON.
            editable = not self.sha256 and name in (CONFIG, GENERATION)
            size = path.stat().st_size
            if size != self.files[name] and not editable:
                raise _damaged(path, f"it has {size} bytes, but was saved with {self.files[name]}")
        if self.sha256:
            for name, digest in file_digests(found).items():
                if digest != self.sha256.get(name):
                    raise _damaged(found[name], "its SHA-256 is not the one that it was saved with")
        return files.require(NAME).parent / self.folder


def file_digests(files: Mapping[str, Path]) -> dict[str, str]:
    """The SHA-256 of each file, by the same names."""

    def digest(path: Path) -> str:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    with ThreadPoolExecutor() as threads:
        return dict(zip(files, threads.map(digest, files.values()), strict=True))


def _checksum(fields: Mapping[str, Any]) -> str:
    """The SHA-256 of the manifest's own fields, however their JSON is laid out."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged ({cause}). Copy or download it again. To change a saved model, load "
        "it (with hf_overrides= or tokenizer=) and save it again."
    )


def find_manifest(files: ModelFiles) -> Manifest | None:
    """The manifest, if `files` are a model that `save` wrote in Orbax."""
    if files.find(files.config_name) or not (path := files.find(NAME)):
        return None
    fields = read_json(path)
    checksum = fields.pop("checksum", None)
    if checksum is not None and checksum != _checksum(fields):
        raise _damaged(path, "it does not match its own checksum")
    version = fields.pop("format_version", None)
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"{path} has format_version {version}, and this atom_jax reads {VERSION}. Upgrade it."
        )
    if version not in range(1, VERSION + 1):
        raise _damaged(path, f"its format_version is {version!r}")
    if version > 1 and checksum is None:
        raise _damaged(path, "it has no checksum")
    try:
        manifest = Manifest(**fields)
        _ = manifest.dtype
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise _damaged(path, error) from error
    return manifest
