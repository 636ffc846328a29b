"""Creates compile-only devices, which XLA can target without attached hardware."""

import math
from typing import Any

import jax
from jax.experimental import topologies

from longseq.errors import UserError, require
from longseq.hardware import DeviceSpec, Topology

_GPUS_PER_HOST = 8
# XLA's GpuTargetConfigProto. The clock, bandwidth and cache are an H100's for every GPU, since
# only XLA's fusion cost model reads them.
_GPU_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "{spec.kind}"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  core_count: {spec.multiprocessor_count}
  device_memory_size: {spec.memory_bytes}
  shared_memory_per_core: {shared_bytes}
  shared_memory_per_block_optin: {shared_bytes_per_block}
  shared_memory_per_block: 49152
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: {threads_per_multiprocessor}
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
}}
"""
# The name in a TPU topology string, and the number of axes of its interconnect.
_TPU_GENERATIONS = {
    "TPU v4": ("v4", 3),
    "TPU v5 lite": ("v5e", 2),
    "TPU v5": ("v5p", 3),
    "TPU v6 lite": ("v6e", 2),
}


def create_devices(topology: Topology) -> list[Any]:
    spec, device_count = topology
    require(spec.platform != "cpu", "--compile", "needs a GPU or TPU --topology, got a CPU")
    is_gpu = spec.platform == "gpu"
    options = (_describe_gpus if is_gpu else _describe_tpus)(spec, device_count)
    try:
        return topologies.get_topology_desc(**options).devices[:device_count]
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"XLA cannot describe {device_count} x {spec.kind}: {error}") from None
    except RuntimeError:  # Includes NotImplementedError.
        extra = "cuda" if is_gpu else "tpu"
        raise UserError(
            f"--compile for {spec.kind} needs the {extra!r} extra: pip install '.[{extra}]'"
        ) from None


def _describe_gpus(spec: DeviceSpec, device_count: int) -> dict[str, Any]:
    major, minor = spec.compute_capability
    target_config = _GPU_TARGET_CONFIG.format(
        spec=spec,
        major=major,
        minor=minor,
        features="ACCELERATED_FEATURES" if major >= 9 else "NONE",
        shared_bytes=spec.shared_memory_kib * 1024,
        shared_bytes_per_block=(spec.shared_memory_kib - 1) * 1024,
        threads_per_multiprocessor=1536 if minor else 2048,
    )
    topology_shape = (
        f"1x{math.ceil(device_count / _GPUS_PER_HOST)}x{min(device_count, _GPUS_PER_HOST)}"
    )
    return {"platform": "cuda", "target_config": target_config, "topology": topology_shape}


def _describe_tpus(spec: DeviceSpec, device_count: int) -> dict[str, Any]:
    """Selects the smallest near-cubic slice with `device_count` chips (at least 2 x 2)."""
    generation, axis_count = _TPU_GENERATIONS[spec.kind]
    shape = [2, 2, 1][:axis_count]
    while math.prod(shape) < device_count:
        shape = sorted([2 * min(shape), *sorted(shape)[1:]])
    return {
        "platform": "tpu",
        "topology_name": f"{generation}:{'x'.join(map(str, shape))}",
        "chip_config_name": "megacore" if spec.cores_per_chip == 2 else "default",
        "chips_per_host_bounds": (2, 2, 1),
        "num_slices": 1,
    }
