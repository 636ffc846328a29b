"""Splits the longest rows of an index, so that a global block does not serialize a GPU's grid."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from longseq.kernels.fused.block_index import TileRanges
from longseq.kernels.pattern import AttentionOutput, merge

# BigBird has two global blocks. Any further long row is not split, which costs only time.
_SPLIT_ROW_COUNT, _SPLITS_PER_ROW = 2, 8
MIN_TILE_COUNT = 16


class WorkItems(NamedTuple):
    """The splits of the longest rows, and then every row, with empty ranges for the split ones."""

    outer_tiles: Int[Array, "B H items"]
    ranges: TileRanges


def split_rows(ranges: TileRanges, batch_size: int, head_count: int) -> WorkItems:
    shape = batch_size, head_count, ranges.start.shape[2]
    ranges = TileRanges(*(jnp.broadcast_to(x, shape) for x in ranges))
    rows = WorkItems(jnp.broadcast_to(jnp.arange(shape[2]), shape), ranges)
    if shape[2] < MIN_TILE_COUNT:
        return rows
    sizes, split_tiles = jax.lax.top_k(ranges.stop - ranges.start, _SPLIT_ROW_COUNT)
    indices = jnp.repeat(split_tiles, _SPLITS_PER_ROW, 2)
    splits = jax.tree.map(lambda x: jnp.take_along_axis(x, indices, 2, mode="clip"), rows)
    offsets = sizes[..., None] * jnp.arange(_SPLITS_PER_ROW + 1) // _SPLITS_PER_ROW
    start, stop = (
        splits.ranges.start + x.reshape(indices.shape)
        for x in (offsets[..., :-1], offsets[..., 1:])
    )
    is_split = (rows.outer_tiles[..., None] == split_tiles[:, :, None]).any(3)
    return jax.tree.map(
        lambda *parts: jnp.concatenate(parts, 2),
        splits._replace(ranges=splits.ranges._replace(start=start, stop=stop)),
        rows._replace(ranges=ranges._replace(stop=jnp.where(is_split, ranges.start, ranges.stop))),
    )


def combine_splits(
    outputs: list[Array], splits: list[Array], outer_tiles: Array, tile_size: int
) -> list[Array]:
    """Writes the split rows into [B, L, H, ...] `outputs`: gradient sums, or a merged softmax."""
    batch_size, head_count, _ = outer_tiles.shape
    shape = batch_size, _SPLIT_ROW_COUNT, _SPLITS_PER_ROW, tile_size
    splits = [x.astype(jnp.float32).reshape(*shape, *x.shape[2:]) for x in splits]
    totals = [x.sum(2) for x in splits]
    if outputs[-1].ndim == 3:
        totals = list(merge(*map(AttentionOutput, *(jnp.unstack(x, axis=2) for x in splits))))
    tiles = outer_tiles[..., ::_SPLITS_PER_ROW].mT
    index = jnp.arange(batch_size)[:, None, None], tiles, slice(None), jnp.arange(head_count)

    def scatter(x: Array, total: Array) -> Array:
        by_tile = x.reshape(batch_size, -1, tile_size, *x.shape[2:])
        updates = total.swapaxes(2, 3).astype(x.dtype)
        updated = by_tile.at[index].set(updates, unique_indices=True, mode="promise_in_bounds")
        return updated.reshape(x.shape)

    return list(map(scatter, outputs, totals))
