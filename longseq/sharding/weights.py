"""The shardings of a model's variables, and of optimizer state that is keyed by their names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

# Below this many elements, an all-gather costs more than replication.
_MIN_FSDP_SIZE = 2**12


class ParamSpec(NamedTuple):
    """What a variable declares about itself.

    Attributes:
      tensor_axis: the negative axis that the mesh axis `tensor` shards, if any.
      is_stacked: axis 0 runs over layers. It is never sharded, since a scan iterates over it.
      has_weight_decay: whether the optimizer decays it.
    """

    tensor_axis: int | None = None
    is_stacked: bool = False
    has_weight_decay: bool = False


def get_param_shardings(
    mesh: Mesh | AbstractMesh, tree: Any, specs: Mapping[str, ParamSpec]
) -> Any:
    """`fsdp` shards each large array along its longest divisible axis that `tensor` does not."""

    def get_sharding(path: tuple, array: Any) -> NamedSharding:
        spec = specs.get(getattr(path[-1], "key", ""), ParamSpec())
        free_axes = list(range(array.ndim > 2 or spec.is_stacked, array.ndim))
        partitions: list[str | None] = [None] * array.ndim

        def can_shard(axis: int, mesh_axis: str) -> bool:
            size = mesh.shape[mesh_axis]
            return axis in free_axes and size > 1 and array.shape[axis] % size == 0

        if spec.tensor_axis and can_shard(axis := array.ndim + spec.tensor_axis, "tensor"):
            partitions[axis] = "tensor"
            free_axes.remove(axis)
        if array.size >= _MIN_FSDP_SIZE and (
            axes := [x for x in free_axes if can_shard(x, "fsdp")]
        ):
            partitions[max(axes, key=lambda axis: array.shape[axis])] = "fsdp"
        return NamedSharding(mesh, PartitionSpec(*partitions))

    return jax.tree.map_with_path(get_sharding, tree)
