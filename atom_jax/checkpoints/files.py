"""A model's files, in a folder or on the Hub, fetched one by one as they are needed."""

import json
import logging
import os
from pathlib import Path
from typing import Any


class CheckpointError(OSError):
    """A model's files are missing, out of reach or damaged."""


class ModelFiles:
    """`model` is a folder, a Hub id, or a JSON config that stands alone."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise TypeError(f"model must be a Hub id or a folder; got {model!r}")
        path = Path(model).expanduser()
        self.revision, self.config_name = revision, "config.json"
        if path.suffix == ".json" and path.is_file():
            self.config_name, path = path.name, path.parent
        self.folder = path if path.is_dir() else None
        self.name = str(self.folder or model)
        if self.folder is not None and revision is not None:
            raise ValueError(f"revision applies to Hub ids, and {self.name} is a folder.")
        self._warn_of_modelscope()
        if self.folder is None and (path.exists() or isinstance(model, os.PathLike)):
            raise CheckpointError(f"{model} is not a folder. Pass the one that holds config.json.")

    def _warn_of_modelscope(self) -> None:
        if self.folder is None and os.getenv("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
            logging.getLogger("atom_jax").warning(
                "VLLM_USE_MODELSCOPE has no effect, so %s will come from Hugging Face. To use "
                "ModelScope, download the model to a folder first.",
                self.name,
            )

    def find(self, filename: str) -> Path | None:
        """The file on disk, or `None` if the model has none of that name."""
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            raise CheckpointError(
                f"{filename} of {self.name} is not in the local cache, and the Hub did not supply "
                f"it ({error.__cause__ or 'no connection'}). Check the name, the network and "
                "HF_HUB_OFFLINE, or download the model elsewhere and pass its folder."
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated, so {filename} cannot be fetched. Accept its terms at "
                f"https://huggingface.co/{self.name}, then run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(
                f"{self.name} has no revision {self.revision!r}. Pass a branch, tag or commit."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise CheckpointError(
                f"{self.name} is neither a folder nor a model on the Hub. Check the spelling; "
                "for a private model, run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.HfHubHTTPError as error:
            raise CheckpointError(
                f"The Hub refused {filename} of {self.name} ({error}). Check the name and your "
                "access, or download the model elsewhere and pass its folder."
            ) from error

    def find_optional(self, filename: str) -> Path | None:
        """Like `find`, but offline a file that was never cached counts as absent."""
        try:
            return self.find(filename)
        except CheckpointError:
            return None

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise CheckpointError(
                f"{self.name} has no {filename}. Check the path, or download the model again."
            )
        return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())  # from bytes, it detects a BOM and UTF-16
    except ValueError as error:
        raise CheckpointError(
            f"{path} is not valid UTF-8 JSON ({error}). Correct it, or download it again."
        ) from error
    if not isinstance(fields, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Correct it, or download it again.")
    return fields
