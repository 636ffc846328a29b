"""File operations on local and gs:// paths, including atomic writes."""

import contextlib
import errno
import functools
import os
import posixpath
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longseq.errors import UserError

_SCHEME = "gs://"


def is_remote(path: str | Path) -> bool:
    return str(path).startswith(_SCHEME)


def resolve_path(name: str | Path) -> Path:
    if not is_remote(name):
        return Path(name).expanduser()
    from etils import epath

    _require_bucket(str(name).split("/")[2])
    remote: Any = epath.Path(name)
    return remote


@functools.cache
def _get_gcs_filesystem() -> Any:
    import fsspec

    # Another host may have written since. Orbax and epath read these settings too.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return fsspec.filesystem("gcs")


@functools.cache
def _require_bucket(bucket: str) -> None:
    """Raises UserError if `bucket` is inaccessible. Otherwise mkdir would create the bucket."""
    try:
        _get_gcs_filesystem().info(bucket)
    except Exception as error:  # Credential, HTTP and network errors share no base class.
        raise UserError(f"cannot open the bucket {_SCHEME}{bucket}: {error!r:.300}") from None


def resolve_sibling(file: Path, relative: str) -> Path:
    """Resolves `relative` against the parent of `file`. In a bucket, ".." is resolved lexically."""
    if not is_remote(file):
        return file.parent / relative
    return resolve_path(
        _SCHEME + posixpath.normpath(f"{file.parent}/{relative}".removeprefix(_SCHEME))
    )


def list_remote_files(pattern: str) -> list[Path]:
    """Lists the objects of a file, directory or glob, except hidden files in directories."""
    resolve_path(pattern)
    matches = (
        [pattern] if _get_gcs_filesystem().exists(pattern) else _get_gcs_filesystem().glob(pattern)
    )
    roots = [match.removeprefix(_SCHEME).rstrip("/") for match in matches]
    return [
        resolve_path(_SCHEME + name)
        for root in roots
        for name in _get_gcs_filesystem().find(root)
        if "/." not in name.removeprefix(root) and not name.endswith("/")
    ]


def get_file_version(file: Path) -> list[object]:
    """Returns a cache key that changes whenever the content of `file` may have changed."""
    if is_remote(file):
        return [str(file), _get_gcs_filesystem().info(str(file))["generation"]]
    # Copying and unpacking can keep the modification time, but not the change time.
    stat = file.stat()
    return [str(file.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def list_generations(directory: Path) -> dict[str, str]:
    """The generation of each object in a bucket's `directory`, by name."""
    objects = _get_gcs_filesystem().find(f"{directory}/", detail=True)
    return {posixpath.basename(name): info["generation"] for name, info in objects.items()}


def write_empty_object(path: Path, exclusive: bool = False) -> None:
    """With `exclusive`, raises FileExistsError if the object exists."""
    _get_gcs_filesystem().pipe_file(str(path), b"", mode="create" if exclusive else "overwrite")


def upload_file(file: Path, target: Path) -> None:
    """Uploads `file` to `target`. GCS object writes are atomic."""
    _get_gcs_filesystem().put_file(str(file), str(target))


def download_file(source: Path, file: Path) -> None:
    _get_gcs_filesystem().get_file(str(source), str(file))


@contextlib.contextmanager
def open_local_copy(file: Path) -> Iterator[Path]:
    if not is_remote(file):
        yield file
        return
    with tempfile.TemporaryDirectory() as directory:
        download_file(file, Path(directory, file.name))
        yield Path(directory, file.name)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which atomically replaces `path` if the block does not raise."""
    if is_remote(path):
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory, path.name)
            upload_file(Path(directory, path.name), path)
        return
    temp_path = path.with_name(f".{path.name}.partial")
    try:
        with report_full_disk(path):
            yield temp_path
            with temp_path.open("rb+") as file:
                os.fsync(file.fileno())
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


@contextlib.contextmanager
def report_full_disk(path: Path) -> Iterator[None]:
    """Converts ENOSPC, EDQUOT and EFBIG to a UserError that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def write_text_atomically(path: Path, text: str) -> None:
    with atomic_write(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8")
