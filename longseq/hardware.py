"""Device specifications, from vendor data sheets, and queries about the target device."""

import functools
import os
import re
import timeit
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.backend import get_default_device

from longseq.errors import require, require_choice


class DeviceSpec(NamedTuple):
    """The specification of one device kind.

    Attributes:
      kind: JAX's `device_kind`.
      peak_flops: peak FLOP/s of dense bfloat16 matmuls.
      cores_per_chip: the count per chip in a topology name. TPU v4 and v5p names count cores.
      compute_capability, multiprocessor_count, shared_memory_kib: GPU only, for `--compile`.
    """

    kind: str
    platform: str
    peak_flops: float
    memory_bytes: int
    cores_per_chip: int = 1
    compute_capability: tuple[int, int] = (0, 0)
    multiprocessor_count: int = 0
    shared_memory_kib: int = 0

    @property
    def default_dtype(self) -> str:
        return "float32" if self.platform == "cpu" else "bfloat16"


_GIB = 2**30
# The remaining device memory is reserved for the runtime and the executable.
USABLE_MEMORY_FRACTION = 0.9
DEVICE_SPECS = {
    "v4": DeviceSpec("TPU v4", "tpu", 275e12, 32 * _GIB, cores_per_chip=2),
    "v5e": DeviceSpec("TPU v5 lite", "tpu", 197e12, 16 * _GIB),
    "v5p": DeviceSpec("TPU v5", "tpu", 459e12, 95 * _GIB, cores_per_chip=2),
    "v6e": DeviceSpec("TPU v6 lite", "tpu", 918e12, 32 * _GIB),
    "a100_40gb": DeviceSpec("NVIDIA A100-SXM4-40GB", "gpu", 312e12, 40 * _GIB, 1, (8, 0), 108, 164),
    "a100": DeviceSpec("NVIDIA A100-SXM4-80GB", "gpu", 312e12, 80 * _GIB, 1, (8, 0), 108, 164),
    "l4": DeviceSpec("NVIDIA L4", "gpu", 121e12, 24 * 10**9, 1, (8, 9), 58, 100),
    "h100": DeviceSpec("NVIDIA H100 80GB HBM3", "gpu", 989e12, 80 * _GIB, 1, (9, 0), 132, 228),
    "h200": DeviceSpec("NVIDIA H200", "gpu", 989e12, 141 * 10**9, 1, (9, 0), 132, 228),
    "b200": DeviceSpec("NVIDIA B200", "gpu", 2250e12, 180 * 10**9, 1, (10, 0), 148, 228),
}


class Topology(NamedTuple):
    device_spec: DeviceSpec
    device_count: int

    @classmethod
    def from_name(cls, name: str) -> "Topology":
        """Parses a name such as "v5p-512". "cpu-N" is this host, as N virtual devices."""
        kind, _, count = name.lower().replace("v5litepod", "v5e").partition("-")
        require_choice("--topology's chip", kind, [*DEVICE_SPECS, "cpu"])
        cores_per_chip = DEVICE_SPECS[kind].cores_per_chip if kind in DEVICE_SPECS else 1
        count = count or "1"
        is_valid_count = count.isdecimal() and int(count) and int(count) % cores_per_chip == 0
        require(
            is_valid_count,
            "--topology",
            f"must end in a positive multiple of {cores_per_chip}, got {name!r}",
        )
        device_count = int(count) // cores_per_chip
        if kind in DEVICE_SPECS:
            return cls(DEVICE_SPECS[kind], device_count)
        memory_bytes = get_host_memory_bytes()
        return cls(
            DeviceSpec(
                "cpu",
                "cpu",
                measure_matmul_flops("float32") / device_count,
                memory_bytes // device_count,
            ),
            device_count,
        )


def get_target_device() -> tuple[str, str]:
    """Returns the platform and device kind of the compilation target, attached or not."""
    device = jax.sharding.get_abstract_mesh().abstract_device or get_default_device()
    return {"cuda": "gpu"}.get(device.platform, device.platform), device.device_kind


def is_cpu_target() -> bool:
    return get_target_device()[0] == "cpu"


def _find_device_spec() -> DeviceSpec | None:
    kind = get_target_device()[1]
    # Some runtimes report "TPU v5e", for example.
    alias = DEVICE_SPECS.get(kind.removeprefix("TPU "))
    return next((spec for spec in DEVICE_SPECS.values() if spec.kind == kind), alias)


def get_attached_device() -> Any | None:
    """A local device of the target's kind, or None when compiling for other hardware."""
    device = jax.local_devices()[0]
    return device if device.device_kind == get_target_device()[1] else None


def get_compute_capability() -> tuple[int, ...]:
    """Returns the target's CUDA compute capability, or (0, 0) if it is not an NVIDIA GPU."""
    if spec := _find_device_spec():
        return spec.compute_capability
    # ROCm devices report a name, such as "gfx942".
    version = re.fullmatch(
        r"(\d+)\.(\d+)", getattr(get_attached_device(), "compute_capability", "")
    )
    return tuple(map(int, version.groups())) if version else (0, 0)


def has_bfloat16_matmul() -> bool:
    return get_target_device()[0] == "tpu" or get_compute_capability() >= (8, 0)


def get_default_dtype() -> str:
    return "bfloat16" if has_bfloat16_matmul() else "float32"


def get_host_memory_bytes() -> int:
    """Physical memory, or the container's limit if that is lower."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return physical_bytes


def get_device_memory_bytes() -> int:
    """Returns JAX's allocation limit for one device, or 12 GiB for a CPU."""
    device = get_attached_device()
    if limit := ((device and device.memory_stats()) or {}).get("bytes_limit"):
        return max(limit // _GIB, 1) * _GIB  # Rounded, so that all hosts compile the same program.
    return (
        int(spec.memory_bytes * USABLE_MEMORY_FRACTION)
        if (spec := _find_device_spec())
        else 12 * _GIB
    )


def get_compiler_options(autotune: bool = True) -> dict[str, Any]:
    """XLA options for the target."""
    if get_target_device()[0] != "gpu":
        return {}
    options: dict[str, Any] = {
        # Autotuning Triton matmuls against cuBLAS would be most of the compile time.
        "xla_gpu_enable_triton_gemm": False,
        # Merging the q, k and v projections would add a concatenation of their gradients.
        "xla_gpu_dot_merger_threshold_mb": 0,
    }
    return (
        options if autotune and get_attached_device() else options | {"xla_gpu_autotune_level": 0}
    )


def get_peak_flops(device_count: int, dtype: str) -> float:
    """Returns the total peak FLOP/s of `device_count` devices. Unlisted kinds are measured."""
    if spec := _find_device_spec():
        return spec.peak_flops * device_count
    # A host's virtual CPU devices share its cores.
    return (
        jax.process_count() * measure_matmul_flops("float32")
        if is_cpu_target()
        else device_count * measure_matmul_flops(dtype)
    )


@functools.cache
def measure_matmul_flops(dtype: str) -> float:
    """Measures the FLOP/s of a large matmul on one device."""
    size = 1536 if is_cpu_target() else 8192
    with jax.set_mesh(
        jax.sharding.Mesh(jax.local_devices()[:1], "device", (jax.sharding.AxisType.Auto,))
    ):
        x, matmul = jnp.ones((size, size), dtype), jax.jit(jnp.matmul)
        seconds = timeit.repeat(lambda: matmul(x, x).block_until_ready(), number=1, repeat=5)
    return 2 * size**3 / min(seconds)
