"""A model's files, in a folder or on the Hub, fetched one by one as they are needed."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.checkpoints.hub import HubRepository
from atom_jax.config import HubAccess

_INSTEAD_OF_GGUF = (
    "llama.cpp's format, which atom_jax does not read. Load the safetensors model that it was "
    "made from; quantization='int4' or 'int8' makes that small."
)


def named_config(model: object) -> Path | None:
    """The folder of the package's config of this name, unless the name is a path that exists."""
    known = {folder.name: folder for folder in Path(__file__).with_name("configs").iterdir()}
    return known.get(model) if isinstance(model, str) and not Path(model).exists() else None


class ModelFiles:
    """The files of `model`: a folder, a Hub id, a JSON config alone, or a `named_config`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        access: HubAccess | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise TypeError(f"model must be a Hub id or a folder; got {model!r}")
        path = named_config(model) or Path(model).expanduser()
        self.revision, self.config_name = revision, "config.json"
        if path.suffix == ".json" and path.is_file():
            self.config_name, path = path.name, path.parent
        self.folder = path if path.is_dir() else None
        self.name = str(self.folder or model)
        self._access = access or HubAccess()
        self._hub = HubRepository(self.name, revision, self._access)
        if self.folder is not None and revision is not None:
            raise ValueError(f"revision applies to Hub ids, and {self.name} is a folder.")
        self._warn_of_modelscope()
        if self.folder is None and path.suffix.lower() == ".gguf":
            raise CheckpointError(f"{model} is a GGUF file, {_INSTEAD_OF_GGUF}")
        if self.folder is None and (path.exists() or isinstance(model, os.PathLike)):
            raise CheckpointError(f"{model} is not a folder. Pass the one that holds config.json.")

    def _warn_of_modelscope(self) -> None:
        if self.folder is None and os.getenv("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
            logging.getLogger("atom_jax").warning(
                "VLLM_USE_MODELSCOPE has no effect, so %s will come from Hugging Face. To use "
                "ModelScope, download the model to a folder first.",
                self.name,
            )

    @property
    def offline(self) -> bool:
        """Whether this is a Hub model that is read from the cache alone."""
        return self.folder is None and self._hub.offline_snapshot is not None

    @property
    def keywords(self) -> dict[str, Any]:
        """What transformers' `from_pretrained` needs to find these same files."""
        return {
            "revision": self.revision,
            "local_files_only": self.offline,
        } | self._access._asdict()

    def find(self, filename: str) -> Path | None:
        """The file on disk, or `None` if the model has none of that name."""
        if self.folder is None:
            return self._hub.find(filename)
        path = self.folder / filename
        if path.is_symlink() and not path.exists():
            raise CheckpointError(
                f"{path} is a link to a file that is gone. Copy the model again, following links "
                "(cp -L), or download it again."
            )
        return path if path.is_file() else None

    def names_in(self, subfolder: str = ".") -> list[str]:
        """The paths, from the model's root, of what lies directly in a subfolder."""
        if self.folder is None:
            return [name for name in self._hub.names() if Path(name).parent == Path(subfolder)]
        paths = (self.folder / subfolder).glob("*")
        return [path.relative_to(self.folder).as_posix() for path in paths]

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise self.lacks(filename, "Check the path, or download the model again.")
        return path

    def lacks(self, what: str, remedy: str) -> CheckpointError:
        """The error for a file that must be there. It names a deeper cause, if there is one."""
        names = self.names_in() if self.folder else self._hub.names()
        suffixes = {Path(name).suffix.lower() for name in names}
        if ".gguf" in suffixes and suffixes.isdisjoint({".safetensors", ".bin"}):
            return CheckpointError(f"{self.name} holds a GGUF model, {_INSTEAD_OF_GGUF}")
        if self.offline:
            return CheckpointError(
                f"The local cache of {self.name} has no {what}, and the Hub did not answer or "
                "refused access. Check the network, HF_HUB_OFFLINE and HF_TOKEN, and try again."
            )
        return CheckpointError(f"{self.name} has no {what}. {remedy}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())  # from bytes, it detects a BOM and UTF-16
    except ValueError as error:
        raise CheckpointError(
            f"{path} is not valid UTF-8 JSON ({error}). Correct it; if it is damaged, copy or "
            "download it again."
        ) from error
    if not isinstance(fields, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Correct it, or download it again.")
    return fields
