"""Chooses the backend for "auto": the fastest whose results equal XLA's on this device."""

import contextlib
import functools
import hashlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from longseq import hardware
from longseq.data.cache import get_cache_root
from longseq.kernels.backend import ACCELERATOR_BACKENDS, Backend

# On the L2 norm of each array. bfloat16 rounding alone gives less than 0.01.
MAX_RELATIVE_ERROR = 0.03
# A compiled probe runs in milliseconds. A more recent marker may belong to a concurrent process.
_MAX_RUN_SECONDS = 10

_log = logging.getLogger(__name__)


class Probe(Protocol):
    """A small computation with gradients. It is hashable, and its repr is its cache key."""

    def __hash__(self) -> int: ...

    def make_inputs(self) -> Any: ...

    def compute_outputs(self, backend: Backend, inputs: Any) -> Any: ...

    def find_length_error(self, backend: Backend, length: int) -> str | None:
        """Returns the reason that `backend` does not support `length` tokens, or None."""


def choose_backend(
    dtype: str,
    head_dim: int,
    length: int,
    probes: tuple[Probe, ...],
    first_candidate: str | None = None,
) -> str:
    """Tries the target's backends in order, from `first_candidate` on if that is one of them.

    When compiling for a device that is not attached, it assumes that the probes would pass.
    """
    platform, device_kind = hardware.get_target_device()
    names = (*ACCELERATOR_BACKENDS.get(platform, ()), "xla")
    candidates = names[names.index(first_candidate) if first_candidate in names else 0 : -1]
    return _choose_candidate(candidates, device_kind, dtype, head_dim, length, probes)


@functools.cache
def _choose_candidate(
    candidates: tuple[str, ...],
    device_kind: str,
    dtype: str,
    head_dim: int,
    length: int,
    probes: tuple[Probe, ...],
) -> str:
    for backend in map(Backend, candidates):
        reason = backend.get_unsupported_reason(dtype, head_dim, length)
        length_errors = (probe.find_length_error(backend, length) for probe in probes)
        if reason := reason or next(filter(None, length_errors), None):
            _log.info("Not using the backend %r on %s: it %s", backend.name, device_kind, reason)
        elif not hardware.get_attached_device() or _passes_probes(backend, probes):
            return backend.name
    return "xla"


def _passes_probes(backend: Backend, probes: tuple[Probe, ...]) -> bool:
    if unchecked := [x for x in probes if not _get_marker_path(backend, x).exists()]:
        _log.info("Checking the backend %r against 'xla' on this device", backend.name)
    # Other threads are outside the caller's trace and mesh, and compile in parallel.
    with ThreadPoolExecutor() as threads:
        return all(threads.map(functools.partial(_passes_probe, backend), unchecked))


@functools.cache
def _passes_probe(backend: Backend, probe: Probe) -> bool:
    marker = _get_marker_path(backend, probe)
    if failure_reason := _find_failure(backend, probe, marker.with_suffix(".running")):
        _log.warning("Not using the backend %r: on %s it %s", backend.name, probe, failure_reason)
        return False
    _create_marker(marker)
    return True


def _find_failure(backend: Backend, probe: Probe, running_marker: Path) -> str | None:
    """A kernel that hangs or corrupts the device's context leaves `running_marker` behind."""
    with contextlib.suppress(OSError):
        if time.time() - running_marker.stat().st_mtime > _MAX_RUN_SECONDS:
            return f"hung or crashed in an earlier check. Delete {running_marker} to check again"
    try:
        error = measure_error(backend, probe, functools.partial(_create_marker, running_marker))
        reason = None
        if not error <= MAX_RELATIVE_ERROR:
            reason = f"has a relative error of {error:.3g}, above {MAX_RELATIVE_ERROR}"
    except Exception as exception:  # A compiler or driver can fail in any way on unseen hardware.
        reason = f"failed with {type(exception).__name__}: {str(exception)[:300]}"
        if "RESOURCE_EXHAUSTED" not in reason:
            return reason
    with contextlib.suppress(OSError):
        running_marker.unlink()
    return reason


def _create_marker(path: Path) -> None:
    with contextlib.suppress(OSError):  # With a read-only cache, the next process checks again.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def measure_error(
    backend: Backend, probe: Probe, before_run: Callable[[], None] = lambda: None
) -> float:
    """Returns the largest relative error of any output against the "xla" backend's, or NaN."""
    inputs, options = jax.device_put(probe.make_inputs()), hardware.get_compiler_options(False)

    def compile_probe(backend: Backend) -> Any:
        function = functools.partial(probe.compute_outputs, backend)
        return jax.jit(function, compiler_options=options).lower(inputs).compile()

    def run_program(program: Any) -> list[np.ndarray]:
        return [np.asarray(x, np.float32) for x in jax.tree.leaves(program(inputs))]

    with ThreadPoolExecutor() as threads:
        candidate, reference = threads.map(compile_probe, (backend, Backend("xla")))
    expected = run_program(reference)
    before_run()
    pairs = zip(run_program(candidate), expected, strict=True)
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-9) for a, b in pairs]))


def _get_marker_path(backend: Backend, probe: Probe) -> Path:
    """The file that records a pass, for this device, driver, JAX and kernel source."""
    device = jax.local_devices()[0]
    key = backend.name, probe, device.device_kind, device.client.platform_version, jax.__version__
    digest = hashlib.sha256(repr(key).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return get_cache_root() / "backend_checks" / digest.hexdigest()[:32]
