"""Runs a baseline in a subprocess, so that a crash or hang does not affect other measurements."""

import atexit
import contextlib
import multiprocessing
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import jax

from benchmarks import timing


class BaselineProcess:
    """Calls `create_jobs` and warms the jobs up concurrently with the caller's compilation."""

    def __init__(self, create_jobs: Callable[[], Mapping[Any, timing.BenchmarkFn]]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_jobs, args=(create_jobs, child_connection))
        self._process.start()
        child_connection.close()
        self.failure: str | None = None
        atexit.register(self._process.kill)  # Otherwise multiprocessing joins it at exit.

    def wait_until_ready(self, timeout: float) -> None:
        self._receive_message(timeout)

    def measure_seconds(self, timeout: float) -> dict[Any, float]:
        """Times every job and ends the process. After a failure it returns {}."""
        with contextlib.suppress(OSError):  # `_receive_message` reports an exited process.
            self._connection.send(None)
        seconds = self._receive_message(timeout) if self.failure is None else None
        self._process.kill()
        return seconds or {}

    def _receive_message(self, timeout: float) -> Any:
        try:
            if self._connection.poll(max(timeout, 0)):
                return self._connection.recv()
            self.failure = "timed out"
        except (EOFError, OSError):
            self._process.join()
            self.failure = f"failed with exit code {self._process.exitcode}; see its traceback"
        self._process.kill()
        return None


def _serve_jobs(
    create_jobs: Callable[[], Mapping[Any, timing.BenchmarkFn]], connection: Connection
) -> None:
    jax.config.update("jax_platforms", "cpu")  # JAX only prepares a baseline's inputs.
    jobs = create_jobs()
    for job in jobs.values():
        timing.wait_for_result(job())
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    connection.send(None)
    connection.recv()
    connection.send(timing.measure_queued_seconds(jobs))
