"""Timing and reporting for all benchmarks."""

import importlib.metadata
import math
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from longseq.metrics.statistics import Groups, compute_interval

BenchmarkFn = Callable[[], object]
Key = TypeVar("Key", bound=Hashable)

# PyTorch's threads spin for a while after a call, and would slow whichever job came next.
_SETTLE_SECONDS = 0.25
# Short jobs are repeated for this long, since the first call after a pause runs with cold caches.
_ROUND_SECONDS = 0.3
# A process inherits its parent's peak memory, so measure from a small intermediate process.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(f"\\n{time.perf_counter() - started}", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def wait_for_result(result: object) -> None:
    """Waits for JAX's arrays in `result`, and for all of PyTorch's GPU work."""
    jax.block_until_ready(result)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def measure_queued_seconds(jobs: Mapping[Key, BenchmarkFn], rounds: int = 3) -> dict[Key, float]:
    """Returns the minimum mean time of asynchronously dispatched calls, as in training."""

    def measure_mean(job: BenchmarkFn, call_count: int) -> float:
        started = time.perf_counter()
        for _ in range(call_count):
            result = job()
        wait_for_result(result)
        return (time.perf_counter() - started) / call_count

    def measure_best(job: BenchmarkFn) -> float:
        measure_mean(job, 1)
        call_count = math.ceil(_ROUND_SECONDS / measure_mean(job, 1))
        return min(measure_mean(job, call_count) for _ in range(rounds))

    return {name: measure_best(job) for name, job in jobs.items()}


def measure_min_seconds(jobs: Mapping[Key, BenchmarkFn], rounds: int) -> dict[Key, float]:
    """Returns minimum times after a warm-up. Rounds are interleaved to equalize drift."""
    for job in jobs.values():
        wait_for_result(job())
    min_seconds = dict.fromkeys(jobs, math.inf)
    for _ in range(rounds):
        for name, job in jobs.items():
            time.sleep(_SETTLE_SECONDS)
            round_end = time.perf_counter() + _ROUND_SECONDS
            while (start := time.perf_counter()) < round_end:
                wait_for_result(job())
                min_seconds[name] = min(min_seconds[name], time.perf_counter() - start)
    return min_seconds


class ProcessCost(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def run_module(*arguments: str, **environment: str) -> ProcessCost:
    return run_python("-m", *arguments, **environment)


def run_python(*arguments: str, **environment: str) -> ProcessCost:
    """Runs a Python subprocess, and returns its wall time, peak memory and stdout."""
    command = [sys.executable, "-c", _MEASUREMENT_SCRIPT, sys.executable, *arguments]
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    output, _, cost = output.rstrip().rpartition("\n")
    seconds, peak = cost.split()
    return ProcessCost(
        float(seconds), int(peak) * (1 if platform.system() == "Darwin" else 1024), output
    )


def describe_machine(*packages: str) -> str:
    """The device, and the versions of JAX and `packages`."""
    device = jax.devices()[0].device_kind if jax.default_backend() != "cpu" else _describe_cpu()
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", *packages))
    return f"{device}; {', '.join(versions)}"


def _describe_cpu() -> str:
    if platform.system() != "Linux":
        return f"{platform.machine()}, {os.cpu_count()} cores"
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {len(os.sched_getaffinity(0))} cores"


def format_gain(differences: np.ndarray, groups: Groups = None) -> str:
    """The mean of paired `differences`, and its 95% interval."""
    low, high = compute_interval(differences, groups)
    return f"{np.mean(differences):+.1f} ({low:+.1f} to {high:+.1f})"


def format_markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Rows map column names to cells. A row need not have every column."""

    def format_line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    columns = list(dict.fromkeys(column for row in rows for column in row))
    body = (format_line(row.get(column, "") for column in columns) for row in rows)
    return "\n".join([format_line(columns), format_line("---" for _ in columns), *body])
