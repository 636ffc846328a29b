"""Cache of directories that are built once, committed atomically and shared across processes."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from longseq import storage
from longseq.errors import UserError

# Increment when a reader, the vocabulary trainer or a cached file's layout changes its output.
FORMAT_VERSION = 2

_MANIFEST = "manifest.json"

_log = logging.getLogger(__name__)


def get_cache_root() -> Path:
    """The local cache root. Remote entries are copied here, since mmap needs local files."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    override = None if _get_remote_root() else os.environ.get("LONGSEQ_CACHE")
    return Path(override or cache_home / "longseq").expanduser()


def _get_remote_root() -> str | None:
    root = os.environ.get("LONGSEQ_CACHE", "")
    return root if storage.is_remote(root) else None


def get_entry_name(kind: str, key: object) -> str:
    return f"{kind}/{hashlib.sha256(json.dumps([FORMAT_VERSION, key]).encode()).hexdigest()[:32]}"


def _get_remote_entry(kind: str, key: object) -> Path | None:
    return (
        storage.resolve_path(root) / get_entry_name(kind, key)
        if (root := _get_remote_root())
        else None
    )


def is_cached(kind: str, key: object) -> bool:
    remote = _get_remote_entry(kind, key)
    return _is_complete(get_cache_root() / get_entry_name(kind, key)) or bool(
        remote and (remote / _MANIFEST).exists()
    )


def remove_entries(kind: str, include_remote: bool) -> None:
    """Removes the local entries of `kind` and, if `include_remote`, the remote ones."""
    shutil.rmtree(get_cache_root() / kind, ignore_errors=True)
    if include_remote and (root := _get_remote_root()):
        files = storage.list_remote_files(str(storage.resolve_path(root) / kind))
        for file in sorted(files, key=lambda file: file.name != _MANIFEST):
            file.unlink(missing_ok=True)


def get_built_directory(kind: str, key: object) -> Path:
    """Returns an entry that this or another host has built."""

    def report_missing_entry(directory: Path) -> None:
        raise UserError(f"{directory.parent} was deleted while in use. Rerun the command")

    return get_cached_directory(kind, key, report_missing_entry, upload=False)


def get_cached_directory(
    kind: str, key: object, build: Callable[[Path], None], upload: bool = True
) -> Path:
    """Returns the entry for the JSON-serializable `key`; calls `build` if missing or corrupt."""
    remote = _get_remote_entry(kind, key)
    if remote and (remote / _MANIFEST).exists():
        return _ensure_local_entry(
            get_entry_name(kind, key), functools.partial(_download_entry, remote)
        )
    directory = _ensure_local_entry(get_entry_name(kind, key), build)
    if remote and upload:
        # Upload the manifest last: it marks the entry as complete.
        for name in [*_get_file_sizes(directory), _MANIFEST]:
            storage.upload_file(directory / name, remote / name)
    return directory


def _download_entry(remote: Path, directory: Path) -> None:
    sizes = json.loads((remote / _MANIFEST).read_bytes())
    for name in sizes:
        storage.download_file(remote / name, directory / Path(name).name)
    if _get_file_sizes(directory) != sizes:
        raise UserError(f"the cache entry {remote} is damaged. Delete it")


def _ensure_local_entry(entry: str, build: Callable[[Path], None]) -> Path:
    directory = get_cache_root() / entry
    if _is_complete(directory):
        return directory
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_builds(directory.parent)
        with _create_lock(directory):
            if not _is_complete(directory):
                _build_atomically(directory, build)
    except OSError as error:
        raise UserError(
            f"{get_cache_root()}: cannot write the cache: {error.strerror}. "
            "Set LONGSEQ_CACHE to a writable directory with free space"
        ) from None
    return directory


def _create_lock(directory: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(directory.with_suffix(".lock"))


def _get_file_sizes(directory: Path) -> dict[str, int]:
    sizes = {
        str(x.relative_to(directory)): x.stat().st_size for x in directory.rglob("*") if x.is_file()
    }
    return {name: size for name, size in sizes.items() if name != _MANIFEST}


def _is_complete(directory: Path) -> bool:
    try:
        return (
            json.loads((directory / _MANIFEST).read_bytes()).items()
            <= _get_file_sizes(directory).items()
        )
    except (OSError, ValueError):
        return False


def _remove_abandoned_builds(parent: Path) -> None:
    """Removes unlocked temporary directories. The OS releases the lock of a killed process."""
    for temp_directory in parent.glob("*.partial"):
        with (
            contextlib.suppress(filelock.Timeout),
            _create_lock(temp_directory).acquire(blocking=False),
        ):
            shutil.rmtree(temp_directory, ignore_errors=True)


def _build_atomically(directory: Path, build: Callable[[Path], None]) -> None:
    if directory.exists():
        _log.warning("Rebuilding the damaged cache entry %s", directory)
        shutil.rmtree(directory)
    temp_directory = directory.with_suffix(".partial")
    shutil.rmtree(temp_directory, ignore_errors=True)  # Left by a killed builder.
    temp_directory.mkdir()
    try:
        build(temp_directory)
        (temp_directory / _MANIFEST).write_text(json.dumps(_get_file_sizes(temp_directory)))
        for file in filter(Path.is_file, temp_directory.iterdir()):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        temp_directory.rename(directory)
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)
