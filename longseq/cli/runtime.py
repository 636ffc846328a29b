"""Process setup: malloc tuning, multi-host initialization and the compilation cache."""

import contextlib
import ctypes
import logging
import mmap
import os
import platform
import re
import warnings
from pathlib import Path
from typing import Any

from absl import flags

from longseq.data.cache import get_cache_root
from longseq.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
# Only the main arena can hold large buffers, and with more cores threads would contend for it.
_MAX_CORE_COUNT = 16


def tune_malloc() -> None:
    """Configures glibc to reuse large buffers and back them with huge pages.

    XLA:CPU reallocates its temp buffers on every call. By default each page then faults again,
    which costs about 10% of the run time on a long document.
    """
    if platform.libc_ver()[0] != "glibc" or len(os.sched_getaffinity(0)) > _MAX_CORE_COUNT:
        return
    # In one arena, the threads of a Hugging Face tokenizer are slower than one thread.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    libc = ctypes.CDLL(None)
    for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1):
        libc.mallopt(option, value)
    # madvise applies only to the current heap, so grow it first. Untouched pages are not resident.
    heap_bytes = ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE)
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(heap_bytes):
        libc.madvise(
            ctypes.c_void_p(address - address % mmap.PAGESIZE), heap_bytes, mmap.MADV_HUGEPAGE
        )
        libc.free(ctypes.c_void_p(address))


_MANUAL_CLUSTER_FLAGS = "coordinator", "num_processes", "process_id"


def define_cluster_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "distributed", False, "auto-detect the hosts of a TPU pod or Slurm job", flag_values
    )
    flags.DEFINE_string(
        "coordinator", None, "HOST:PORT of process 0, instead of --distributed", flag_values
    )
    flags.DEFINE_integer(
        "num_processes", None, "with --coordinator: the process count", 1, None, flag_values
    )
    flags.DEFINE_integer(
        "process_id", None, "with --coordinator: this process's index, from 0", 0, None, flag_values
    )


def initialize_distributed(flag_values: flags.FlagValues) -> None:
    """Call before JAX's first computation. Without cluster flags it opens no connection."""
    cluster_args = [flag_values[name].value for name in _MANUAL_CLUSTER_FLAGS]
    if cluster_args == [None] * 3 and not flag_values.distributed:
        return
    import jax

    options: dict[str, Any] = {}
    if cluster_args != [None] * 3:
        if None in cluster_args or ":" not in flag_values.coordinator:
            raise UserError(
                "--coordinator=HOST:PORT, --num_processes and --process_id must be set together, "
                f"got {cluster_args}"
            )
        options["cluster_detection_method"] = "deactivate"
        if flag_values.coordinator.startswith(("127.", "localhost:")):
            options["coordinator_bind_address"] = flag_values.coordinator
    # The service would swallow a SIGTERM sent before the training loop installs its handler.
    jax.config.update("jax_enable_preemption_service", False)
    # Only process 0 writes the cache, so a host-local one would desynchronize the hosts.
    if jax.config.jax_compilation_cache_dir == str(get_cache_root() / "xla"):  # type: ignore[attr-defined]
        jax.config.update("jax_enable_compilation_cache", False)
    try:
        jax.distributed.initialize(*cluster_args, **options)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"jax.distributed.initialize failed: {error}") from None
    from longseq import multihost

    # Connections open on first use with a short timeout, so open them while hosts are in sync.
    multihost.allgather_json()
    if not multihost.is_main_process():
        logging.getLogger("longseq").setLevel(logging.ERROR)


MAX_CACHE_BYTES = 2**31

_READ_WARNING = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def enable_compile_cache(directory: Path) -> None:
    """Call before importing JAX. Does not manage a user-set JAX_COMPILATION_CACHE_DIR."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(directory)) != str(directory):
        return
    evict_entries(directory, MAX_CACHE_BYTES)
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *arguments: Any, **options: Any) -> None:
        if not (match := _READ_WARNING.match(str(message))):
            return show_warning(message, *arguments, **options)
        # JAX names only the module, and never replaces an existing entry.
        for entry in directory.glob(f"{match[1]}-*"):
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.showwarning = handle_warning


def evict_entries(directory: Path, max_bytes: int) -> None:
    """Evicts LRU entries above `max_bytes`. JAX's built-in limit scans the cache on every write."""
    with contextlib.suppress(OSError):  # Another process may be evicting too.
        entries = [(entry.stat(), entry) for entry in directory.iterdir()]
        excess_bytes = sum(stat.st_size for stat, _ in entries) - max_bytes
        for stat, entry in sorted(entries, key=lambda x: max(x[0].st_atime, x[0].st_mtime)):
            if excess_bytes <= 0:
                return
            entry.unlink()
            excess_bytes -= stat.st_size
