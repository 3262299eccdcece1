"""A repository on the Hugging Face Hub, or its cached copy when the Hub is out of reach."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.config import HubAccess

# A cached model or tokenizer has at least one of these.
_MAIN_FILES = "config.json", "atom_jax.json", "tokenizer_config.json", "tokenizer.json"
_PROBE_SECONDS = 5
_DOWNLOAD_ELSEWHERE = "or download the model elsewhere and pass its folder"


class HubRepository:
    """A repository whose files are fetched one by one. One is absent only if the Hub says so.

    Offline, the cached snapshot stands for the repository, as a folder would. So that a snapshot
    left by a failed load cannot pass for a whole one, callers fetch optional files first.
    """

    def __init__(self, name: str, revision: str | None, access: HubAccess) -> None:
        self.name = name
        self.revision = revision
        self._cache_dir, self._token = access

    @functools.cached_property
    def offline_snapshot(self) -> Path | None:
        """The cached snapshot, if there is one and the Hub does not serve the repository now."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        with self._explained(_MAIN_FILES[0]):
            cached = [self._cached(name) for name in _MAIN_FILES]
        main_file = next((Path(path) for path in cached if isinstance(path, str)), None)
        if main_file is None:
            return None
        # One request with no retries: a download would retry for 23 s on each uncached name.
        url = hf_hub_url(self.name, main_file.name, revision=self.revision)
        try:
            get_hf_file_metadata(url, token=self._token, timeout=_PROBE_SECONDS)
        except (errors.EntryNotFoundError, errors.RevisionNotFoundError):
            return None
        except Exception:  # the types of its HTTP library differ between its releases
            return main_file.parent
        return None

    def find(self, filename: str) -> Path | None:
        """The file on disk, or `None` if the repository has none of that name."""
        from huggingface_hub import errors, hf_hub_download

        if snapshot := self.offline_snapshot:
            return snapshot / filename if (snapshot / filename).is_file() else None
        with self._explained(filename):
            try:
                path = hf_hub_download(
                    self.name,
                    filename,
                    revision=self.revision,
                    cache_dir=self._cache_dir,
                    token=self._token,
                )
                return Path(path)
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:
                # A mirror's 404 may lack the Hub's error code. And the cache may remember that
                # this commit has no such file.
                if _is_not_found(error.__cause__) or self._cached(filename) is not None:
                    return None
                raise

    def names(self) -> list[str]:
        """The paths of the repository's files."""
        from huggingface_hub import errors, model_info

        if snapshot := self.offline_snapshot:
            return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        with self._explained("the list of files"):
            try:
                siblings = model_info(self.name, revision=self.revision, token=self._token).siblings
            except errors.HfHubHTTPError as error:
                if not _is_not_found(error):
                    raise
                return []  # a mirror may serve files, and no lists
        return [sibling.rfilename for sibling in siblings or ()]

    def _cached(self, filename: str) -> object:
        """A cached file's path; a marker if it is known to be absent; or else `None`."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, filename, self._cache_dir, self.revision)

    @contextlib.contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        """Turn the Hub client's errors into ones that name the remedy."""
        from huggingface_hub import errors

        try:
            yield
        except errors.LocalEntryNotFoundError as error:
            raise CheckpointError(
                f"{wanted} of {self.name} is not in the local cache, and the Hub did not supply "
                f"it ({error.__cause__ or 'no connection'}). Check the name, the network and "
                f"HF_HUB_OFFLINE and try again, {_DOWNLOAD_ELSEWHERE}."
            ) from error
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated, so {wanted} cannot be fetched. Accept its terms at "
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
        except Exception as error:  # a refusal, a dropped connection or a full disk
            raise CheckpointError(
                f"Fetching {wanted} of {self.name} failed ({error}). Check the network and your "
                f"access and try again, {_DOWNLOAD_ELSEWHERE}."
            ) from error


def _is_not_found(error: BaseException | None) -> bool:
    from huggingface_hub.errors import HfHubHTTPError

    return isinstance(error, HfHubHTTPError) and error.response.status_code == 404
