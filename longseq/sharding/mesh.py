"""Resolves the mesh axis sizes and creates the device mesh."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from longseq.errors import require, require_at_least

# Ordered by increasing communication volume. The last axis maps to the closest devices.
AXES = "data", "fsdp", "sequence", "tensor"
BATCH_AXES = AXES[:2]
AXIS_TYPES = (AxisType.Auto,) * len(AXES)

_log = logging.getLogger(__name__)


def _format_divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, number + 1) if number % n == 0)


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """The device count along each axis. docs/pods.md describes what each axis shards."""

    data: int = -1
    fsdp: int = 1
    sequence: int = 1
    tensor: int = 1

    def __post_init__(self) -> None:
        require_at_least(self, 1, "fsdp", "sequence", "tensor")
        require(
            self.data >= 1 or self.data == -1,
            "data",
            f"must be positive, or -1 for all remaining devices; got {self.data}",
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return dataclasses.astuple(self)

    def resolve_axis_sizes(self, device_count: int, num_heads: int, max_length: int) -> Self:
        """Resolves `data=-1`, and validates that each axis divides the dimensions it shards."""
        remaining_devices, remaining_heads = device_count, num_heads
        for axis in reversed(AXES):
            size = remaining_devices if getattr(self, axis) == -1 else getattr(self, axis)
            description = f"{device_count} device(s)"
            if remaining_devices != device_count:
                description = f"{remaining_devices} of {description} remaining after later axes"
            dimensions = {f"the {description}": remaining_devices}
            if axis not in BATCH_AXES:
                suffix = "" if remaining_heads == num_heads else " per mesh.tensor shard"
                dimensions[f"the {remaining_heads} head(s){suffix}"] = remaining_heads
                remaining_heads //= size
            if axis == "sequence":
                dimensions[f"model.max_length, {max_length}"] = max_length
            common_divisor = math.gcd(*dimensions.values())
            message = f"is {size}, but must divide {' and '.join(dimensions)}"
            require(
                common_divisor % size == 0,
                axis,
                f"{message}. Valid values: {_format_divisors(common_divisor)}",
            )
            remaining_devices //= size
        return dataclasses.replace(self, data=size)

    def create_mesh(self, num_heads: int, max_length: int) -> Mesh:
        devices = jax.devices()
        shape = self.resolve_axis_sizes(len(devices), num_heads, max_length).shape
        if (used_count := math.prod(shape)) < len(devices):
            expected_size = len(devices) // math.prod(shape[1:])
            require(
                jax.process_count() == 1,
                "data",
                f"must be {expected_size} or -1 to use all hosts, got {self.data}",
            )
            _log.info("The mesh uses %d of the %d devices", used_count, len(devices))
        return Mesh(create_device_mesh(shape, devices[:used_count]), AXES, AXIS_TYPES)


def create_device_mesh(shape: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
    """Maps the DCN links between TPU slices or GPU nodes to the leading axes."""
    slice_count = len({getattr(device, "slice_index", 0) for device in devices})
    if slice_count == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    dcn_shape = []
    for size in shape:
        dcn_shape.append(math.gcd(size, slice_count))
        slice_count //= dcn_shape[-1]
    ici_shape = [size // n for size, n in zip(shape, dcn_shape, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        ici_shape, dcn_shape, devices, allow_split_physical_axes=True
    )


def get_batch_shard_count(mesh: Mesh | AbstractMesh) -> int:
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def get_batch_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    """Ids and masks are small, so each device of an example gets all of its tokens."""
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def get_replicated_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())
