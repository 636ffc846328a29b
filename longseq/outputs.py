"""Creates an output file or directory under a lock, without overwriting anything."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from longseq import storage
from longseq.errors import UserError
from longseq.locks import acquire_lock

_LOCK_NAME = ".lock"

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def create_output_directory(name: str) -> Iterator[Path]:
    """Locks and yields the new or empty directory `name`. Removes partial output on failure."""
    path = storage.resolve_path(name)
    existed = path.exists()

    def list_entries() -> list[Path]:
        entries = path.iterdir() if path.exists() else ()
        return [entry for entry in entries if entry.name != _LOCK_NAME]

    def require_empty() -> None:
        if path.is_file() or list_entries():
            raise UserError(f"the output {name} exists already. Specify a new or empty directory")

    require_empty()
    try:
        with _lock_output(path / _LOCK_NAME, path), storage.report_full_disk(path):
            require_empty()
            try:
                yield path
            except BaseException:
                for entry in list_entries():
                    if entry.is_file():
                        entry.unlink()
                    elif not storage.is_remote(entry):
                        shutil.rmtree(entry)
                raise
    finally:
        if not (existed or storage.is_remote(path)):
            with contextlib.suppress(OSError):  # It fails unless the directory is empty.
                path.rmdir()


@contextlib.contextmanager
def create_output_file(name: str) -> Iterator[Path]:
    """Yields a temporary path, which is atomically renamed to `name` on success."""
    with _lock_new_file(name) as output, storage.atomic_write(output) as temp_path:
        yield temp_path
        _require_absent(output, name)  # Other programs take no lock.


class ResumableFile:
    """Blocks of records that are appended to `path`, and survive a kill.

    Attributes:
      record_count: the number of records in the finished blocks.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._state_path = path, path.with_name(f"{path.name}.json")
        self.record_count, self._job_digest, self.final_path = 0, "", path

    def start(self, job_digest: str) -> None:
        """Keeps the finished blocks of an earlier start, if it had the same `job_digest`."""
        self._job_digest, byte_count = job_digest, 0
        if self._state_path.exists() and self.path.exists():
            state = json.loads(self._state_path.read_bytes())
            if state["job"] == job_digest and state["bytes"] <= self.path.stat().st_size:
                self.record_count, byte_count = state["records"], state["bytes"]
                _log.info("Resuming after %d records in %s", self.record_count, self.path)
            else:
                _log.warning(
                    "Discarding %s, which is truncated, or of another model, input or setting",
                    self.path,
                )
        if not byte_count:
            self.remove()
        with self.path.open("ab") as file:
            file.truncate(byte_count)

    def append(self, data: bytes, record_count: int) -> None:
        with storage.report_full_disk(self.path), self.path.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            self.record_count += record_count
            state = {"job": self._job_digest, "records": self.record_count, "bytes": file.tell()}
        storage.write_text_atomically(self._state_path, json.dumps(state))

    def set_final_content(self, data: bytes) -> None:
        """`data` becomes the output instead of the records, which are kept until then."""
        self.final_path = self.path.with_name(f"{self.path.name}.final")
        with storage.atomic_write(self.final_path) as temp_path:
            temp_path.write_bytes(data)

    @property
    def is_empty(self) -> bool:
        """Whether it has no finished block, from this start or an earlier one."""
        return not self._state_path.exists()

    def remove(self) -> None:
        for path in self._state_path, self.path, self.final_path:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def create_resumable_file(name: str, staging_directory: Path) -> Iterator[ResumableFile]:
    """The yielded file becomes `name` on success. A remote one is in `staging_directory`."""
    with _lock_new_file(name) as output:
        path = output.with_name(f".{output.name}.unfinished")
        if storage.is_remote(output):
            staging_directory.mkdir(parents=True, exist_ok=True)
            path = staging_directory / hashlib.sha256(name.encode()).hexdigest()
        file = ResumableFile(path)
        try:
            yield file
        except BaseException:
            if file.is_empty:
                file.remove()
            raise
        _require_absent(output, name)
        if storage.is_remote(output):
            storage.upload_file(file.final_path, output)
        else:
            file.final_path.replace(output)
        file.remove()


@contextlib.contextmanager
def _lock_new_file(name: str) -> Iterator[Path]:
    output = storage.resolve_path(name)
    _require_absent(output, name)
    with _lock_output(output.with_name(f".{output.name}{_LOCK_NAME}"), output):
        yield output


def _require_absent(output: Path, name: str) -> None:
    if output.exists():
        raise UserError(f"the output {name} exists already. Specify a new file")


@contextlib.contextmanager
def _lock_output(lock_path: Path, output: Path) -> Iterator[None]:
    """Acquires `lock_path`, which also fails early if its directory is not writable."""
    is_local = not storage.is_remote(lock_path)
    if is_local:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
    with acquire_lock(lock_path, f"another process is writing {output}. Specify another output"):
        try:
            yield
        finally:
            if is_local:
                lock_path.unlink(missing_ok=True)
