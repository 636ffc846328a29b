"""The device mesh and the sharding rules for arrays. Model code names no mesh axis."""

from longseq.sharding.activations import (
    get_axis_size,
    get_token_shard_count,
    replicate,
    shard_activations,
    shard_batch,
    shard_map_over_features,
    shard_map_over_heads,
    shard_map_over_tokens,
)
from longseq.sharding.mesh import (
    MeshConfig,
    get_batch_shard_count,
    get_batch_sharding,
    get_replicated_sharding,
)
from longseq.sharding.weights import ParamSpec, get_param_shardings

__all__ = [
    "MeshConfig",
    "ParamSpec",
    "get_axis_size",
    "get_batch_shard_count",
    "get_batch_sharding",
    "get_param_shardings",
    "get_replicated_sharding",
    "get_token_shard_count",
    "replicate",
    "shard_activations",
    "shard_batch",
    "shard_map_over_features",
    "shard_map_over_heads",
    "shard_map_over_tokens",
]
