"""JAX's compile cache: where it lies, whether it can be trusted, and how large it may grow.

It holds code that is run as it is found, so whoever can write to it can run code in this process.
"""

import contextlib
import functools
import logging
import os
import stat
from collections.abc import Iterable
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

logger = logging.getLogger("atom_jax")

MOST_BYTES = 2 << 30
MOST_ENTRIES = 10_000  # each is looked at during start-up

_HAS_MODES = os.name == "posix"  # on Windows, a file's status does not say who may write to it
_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
_JAX_DEFAULT_THRESHOLD = 1.0


def cache_quick_compilations() -> None:
    """Have JAX keep even its quick programs, so that a later process compiles none.

    It is called on import, so that whatever the user's code sets afterwards stands.
    """
    is_default = jax.config.values[_THRESHOLD] == _JAX_DEFAULT_THRESHOLD
    if is_default and _THRESHOLD.upper() not in os.environ:
        jax.config.update(_THRESHOLD, 0)


@functools.cache
def enable_compile_cache() -> None:
    """Keep compiled programs on disk, unless others could put their own there."""
    named = jax.config.values["jax_compilation_cache_dir"]
    if not jax.config.values["jax_enable_compilation_cache"] or named == "" or "://" in str(named):
        return
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "atom_jax", "xla") if named is None else Path(named)
    try:
        make_private(folder)
        _tidy(folder)
    except OSError as error:
        logger.warning(
            "The compile cache is off: %s. Mend that, or set JAX_COMPILATION_CACHE_DIR to a "
            "folder that only you can write to.",
            error,
        )
        jax.config.update("jax_enable_compilation_cache", False)
    else:
        jax.config.update("jax_compilation_cache_dir", str(folder))
    compilation_cache.reset_cache()  # an earlier compilation may have found it otherwise


def make_private(folder: Path) -> None:
    """Create a folder if it is missing. Raises `PermissionError` if others can change it."""
    folder = folder.absolute()
    for path in (*reversed(folder.parents), folder):
        if not path.exists():
            path.mkdir(mode=0o700, exist_ok=True)
    resolved = folder.resolve()
    for path in {folder, *folder.parents, resolved, *resolved.parents}:
        status = path.lstat()
        # Under a sticky parent such as /tmp, others can add files but cannot replace ours.
        is_guarded = path != resolved and status.st_mode & stat.S_ISVTX
        is_link = stat.S_ISLNK(status.st_mode)  # whose mode means nothing
        if _is_foreign(status) or (_is_open(status) and not is_guarded and not is_link):
            raise PermissionError(f"other users can write to {path}")


def others_can_write(status: os.stat_result) -> bool:
    return _is_foreign(status) or _is_open(status)


def _is_foreign(status: os.stat_result) -> bool:
    return _HAS_MODES and status.st_uid not in (0, os.geteuid())


def _is_open(status: os.stat_result) -> bool:
    if not _HAS_MODES:
        return False
    by_group = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    return bool(by_group or status.st_mode & stat.S_IWOTH)


@functools.cache
def _is_own_group(group_id: int) -> bool:
    """Debian and Red Hat give each user a group of one, and let it write to all their files."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return group_id != 0 and group.gr_name == user and set(group.gr_mem) <= {user}


def _tidy(folder: Path) -> None:
    """Delete the entries that others could have written, and the oldest beyond the limits.

    JAX's own limit is not used: it reads every entry's time whenever it adds one.
    """
    # A file's mode follows the umask, and matters only if others can enter the folder.
    can_enter = folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    is_untrusted = others_can_write if can_enter else _is_foreign
    entries = statuses(entry.path for entry in os.scandir(folder) if entry.name.endswith("-cache"))
    for path in [path for path, status in entries.items() if is_untrusted(status)]:
        Path(path).unlink(missing_ok=True)
        del entries[path]
    if jax.config.values["jax_compilation_cache_max_size"] == -1:  # else JAX keeps to the user's
        evict(entries, MOST_BYTES, MOST_ENTRIES)


def statuses(paths: Iterable[str]) -> dict[str, os.stat_result]:
    found = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # another process has evicted it
            found[path] = os.lstat(path)
    return found


def evict(files: dict[str, os.stat_result], most_bytes: int, most_files: int) -> None:
    """Delete the least recently used of these files, until the rest are within both limits."""

    def last_used(path: str) -> float:
        return max(files[path].st_atime, files[path].st_mtime)

    total = 0
    for count, path in enumerate(sorted(files, key=last_used, reverse=True), 1):
        total += files[path].st_size
        if total > most_bytes or count > most_files:
            with contextlib.suppress(OSError):  # a read-only cache cannot grow either
                os.unlink(path)
