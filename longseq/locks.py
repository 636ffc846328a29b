"""Exclusive locks on local paths and in buckets."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from longseq import storage
from longseq.errors import UserError

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 60.0

_log = logging.getLogger(__name__)


def acquire_lock(path: Path, busy_message: str) -> contextlib.AbstractContextManager:
    """Raises UserError(`busy_message`) if another live process holds the lock at `path`."""
    if storage.is_remote(path):
        return _hold_lease(path, busy_message)
    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(busy_message) from None


@contextlib.contextmanager
def _hold_lease(directory: Path, busy_message: str) -> Iterator[None]:
    """A lease is a numbered object that its holder keeps rewriting. The highest number is valid.

    Only one process can create the next number, and expiry needs no synchronized clocks.
    """
    if leases := storage.list_generations(directory):
        _log.info("Waiting up to %d s for the lease in %s to expire", EXPIRY_SECONDS, directory)
    deadline = time.monotonic() + EXPIRY_SECONDS
    while leases and time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 5)
        previous, leases = leases, storage.list_generations(directory)
        if leases and leases != previous:
            raise UserError(busy_message)
    lease = directory / str(max(map(int, leases), default=-1) + 1)
    try:
        storage.write_empty_object(lease, exclusive=True)
    except FileExistsError:
        raise UserError(busy_message) from None
    for name in leases:
        (directory / name).unlink(missing_ok=True)
    is_released = threading.Event()
    renewer = threading.Thread(target=_renew_lease, args=(lease, is_released), daemon=True)
    renewer.start()
    try:
        yield
    finally:
        is_released.set()
        renewer.join()
        lease.unlink(missing_ok=True)


def _renew_lease(lease: Path, is_released: threading.Event) -> None:
    while not is_released.wait(RENEWAL_SECONDS):
        try:
            if max(storage.list_generations(lease.parent), key=int, default=None) != lease.name:
                _log.error("longseq: error: another process took over the lease %s", lease)
                os._exit(1)  # Saving first would overwrite that process's files.
            storage.write_empty_object(lease)
        except Exception as error:  # HTTP and network errors share no base class.
            _log.warning("Cannot renew the lease %s: %s", lease, error)
