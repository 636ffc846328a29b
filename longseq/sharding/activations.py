"""Sharding of activations on the current mesh, along the batch and sequence dimensions.

Sequence parallelism follows DeepSpeed-Ulysses: an all_to_all over `sequence` reshards
[B, L/n, H, D] to [B, L, H/n, D] before attention, and back after it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from longseq.array_ops import pad_to_multiple, repeat_heads
from longseq.sharding.mesh import AXES, BATCH_AXES


def get_axis_size(*axes: str) -> int:
    sizes = jax.sharding.get_abstract_mesh().shape
    return math.prod(sizes.get(axis, 1) for axis in axes)


def get_token_shard_count() -> int:
    """Returns the product of the batch and sequence axis sizes."""
    return get_axis_size(*BATCH_AXES, "sequence")


def _constrain_sharding(arrays: Any, spec: P) -> Any:
    return arrays if get_axis_size(*AXES) == 1 else lax.with_sharding_constraint(arrays, spec)


def replicate(arrays: Any) -> Any:
    return _constrain_sharding(arrays, P())


def shard_batch(arrays: Any) -> Any:
    return _constrain_sharding(arrays, P(BATCH_AXES))


def shard_activations(arrays: Any) -> Any:
    """Constrains [B, L, ...] arrays, so that XLA reshards parameters instead of activations."""
    return _constrain_sharding(arrays, P(BATCH_AXES, "sequence"))


def shard_map_over_tokens(function: Callable[..., Any], per_token: Any, replicated: Any) -> Any:
    """Calls `function(per_token, replicated)` on each shard of the [B, L, ...] arrays."""
    if get_axis_size(*AXES) == 1:
        return function(per_token, replicated)
    spec = P(BATCH_AXES, "sequence")
    mapped = jax.shard_map(function, in_specs=(spec, P()), out_specs=spec, check_vma=False)
    return mapped(per_token, replicated)


def shard_map_over_heads(
    function: Callable[..., Any], per_token: Any, per_example: Any, per_head: Any, replicated: Any
) -> Any:
    """Calls `function` on each device's examples and heads, with full sequences.

    Args:
      function: takes shards of the four arguments below and the head shard index. Returns
        [B, L', H, ...] arrays.
      per_token: [B, L, H, ...] arrays. Grouped keys are repeated until the shards divide them.
      per_example: small [B, ...] arrays.
      per_head: [H, ...] arrays.
      replicated: arrays that are not sharded.
    """
    if get_axis_size(*AXES) == 1:
        return function(per_token, per_example, per_head, replicated, 0)
    head_axes = "tensor", "sequence"
    per_token = jax.tree.map(
        lambda x: repeat_heads(x, math.lcm(x.shape[2], get_axis_size(*head_axes))), per_token
    )

    def run_shard(*arguments: Any) -> Any:
        return function(*arguments, lax.axis_index(head_axes))

    arguments_with_specs = (per_example, P(BATCH_AXES)), (per_head, P(head_axes)), (replicated, P())
    return _shard_map_with_all_to_all(run_shard, per_token, "tensor", *arguments_with_specs)


def shard_map_over_features(
    function: Callable[..., Any], per_token: Any, per_example: Any = None
) -> Any:
    """Calls a `function` that gathers or scatters along L of [B, L, ...], sharded by feature.

    Automatic partitioning would all-gather the activations on every device.
    """
    rank = jax.tree.leaves(per_token)[0].ndim
    if get_axis_size("sequence") == 1 or rank == 2:
        return function(per_token, per_example)
    tensor_axis = "tensor" if rank == 4 else None
    return _shard_map_with_all_to_all(
        function, per_token, tensor_axis, (per_example, P(BATCH_AXES))
    )


def _shard_map_with_all_to_all(
    function: Callable[..., Any],
    per_token: Any,
    tensor_axis: str | None,
    *arguments_with_specs: tuple[Any, P],
) -> Any:
    shard_count, output_lengths = get_axis_size("sequence"), []
    pad_to_shards = functools.partial(pad_to_multiple, multiple=shard_count)

    def all_to_all(x: Array, split_axis: int, concat_axis: int) -> Array:
        if shard_count == 1:
            return x
        return lax.all_to_all(x, "sequence", split_axis, concat_axis, tiled=True)

    def run_shard(shards: Any, *arguments: Any) -> Any:
        sequences = jax.tree.map(
            lambda x, unpadded: all_to_all(x, 2, 1)[:, : unpadded.shape[1]], shards, per_token
        )
        results = function(sequences, *arguments)
        output_lengths.append(jax.tree.map(lambda x: x.shape[1], results))
        return jax.tree.map(lambda x: all_to_all(pad_to_shards(x), 1, 2), results)

    spec = P(BATCH_AXES, "sequence", tensor_axis)
    arguments, specs = zip(
        (jax.tree.map(pad_to_shards, per_token), spec), *arguments_with_specs, strict=True
    )
    results = jax.shard_map(run_shard, in_specs=specs, out_specs=spec, check_vma=False)(*arguments)
    return jax.tree.map(lambda x, length: x[:, :length], results, output_lengths[0])
