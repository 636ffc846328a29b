"""Converts a Pattern to a block-sparse index: the pairs of tiles that have an unmasked score."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from longseq.array_ops import pad_to_multiple
from longseq.kernels.pattern import Pattern

# A half-open interval of key positions: (start, stop).
_Interval = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class TileLayout:
    """Each block of `block_size` tokens is padded to a multiple of `tile_size`."""

    tile_size: int
    block_size: int

    @property
    def tiles_per_block(self) -> int:
        return math.ceil(self.block_size / self.tile_size)

    def pad_to_tiles(self, x: Array, fill: float = 0, axis: int = 1) -> Array:
        """A no-op if `block_size` is a multiple of `tile_size` and divides `x.shape[axis]`."""
        leading, trailing = x.shape[:axis], x.shape[axis + 1 :]
        blocks = pad_to_multiple(x, self.block_size, axis, fill)
        blocks = blocks.reshape(*leading, -1, self.block_size, *trailing)
        return pad_to_multiple(blocks, self.tile_size, axis + 1, fill).reshape(
            *leading, -1, *trailing
        )

    def unpad_from_tiles(self, x: Array, length: int) -> Array:
        """The inverse of `pad_to_tiles` on axis 1."""
        blocks = x.reshape(len(x), -1, self.tiles_per_block * self.tile_size, *x.shape[2:])
        return blocks[:, :, : self.block_size].reshape(len(x), -1, *x.shape[2:])[:, :length]


class TileRanges(NamedTuple):
    """Outer tile n has the entries `start[n] : stop[n]`.

    Those in `full_start[n] : full_stop[n]` have no masked score, so a kernel can skip their mask.
    """

    start: Int[Array, "#B #H N"]
    stop: Int[Array, "#B #H N"]
    full_start: Int[Array, "#B #H N"]
    full_stop: Int[Array, "#B #H N"]


class LabelTiles(NamedTuple):
    """Edge labels. Entry e uses `tiles[tile_ids[e]]`, whose labels are in `start[e] : stop[e]`."""

    tiles: Int[Array, "B entries outer inner"]
    tile_ids: Int[Array, "B #H entries"]
    start: Int[Array, "B #H entries"]
    stop: Int[Array, "B #H entries"]


class BlockSparseIndex(NamedTuple):
    """A CSR matrix of tiles. `inner_tiles` holds the column index of each entry."""

    ranges: TileRanges
    inner_tiles: Int[Array, "#B #H entries"]
    labels: LabelTiles | None = None


class BlockMask(NamedTuple):
    """A Pattern as the kernels read it. Positions are float32, which is exact up to 2**24.

    Attributes:
      key_positions: each key's position, or -1 for padding.
      key_ranges: each query's start and stop of `within`, and then of `outside` if that is set.
      by_query, by_key: the index with query tiles as rows, and its transpose.
    """

    key_positions: Float[Array, "B 1 K"]
    key_ranges: Float[Array, "B C Q"]
    by_query: BlockSparseIndex
    by_key: BlockSparseIndex


class _QuerySummary(NamedTuple):
    """For each query tile, bounds on its queries' `within` and `outside` ranges."""

    union: _Interval
    intersection: _Interval
    excluded: _Interval


class _KeySummary(NamedTuple):
    positions: _Interval
    has_padding: Array


def build_block_mask(
    pattern: Pattern, layout: TileLayout, batch_size: int, query_count: int, key_count: int
) -> BlockMask:
    def split_into_tiles(
        x: Array, length: int, mask: Array | None, fill: int
    ) -> Int[Array, "#B N tile"]:
        x = jnp.where(jnp.ones((1, length), bool) if mask is None else mask, x, fill)
        return layout.pad_to_tiles(x, fill).reshape(len(x), -1, layout.tile_size)

    def get_hull(start: Array, stop: Array) -> _Interval:
        is_empty = start >= stop
        return jnp.where(is_empty, key_count, start).min(2), jnp.where(is_empty, 0, stop).max(2)

    def stack_columns(arrays: list[Array]) -> Array:
        return jnp.stack([broadcast_batch(x.reshape(len(x), -1)) for x in arrays], 1).astype(
            jnp.float32
        )

    def broadcast_batch(x: Array) -> Array:
        return jnp.broadcast_to(x, (batch_size, x.shape[1]))

    positions = split_into_tiles(jnp.arange(key_count), key_count, pattern.key_mask, -1)
    start, stop = pattern.within or (jnp.int32(0), jnp.int32(key_count))
    start, stop = (
        split_into_tiles(x.clip(0), query_count, pattern.query_mask, 0) for x in (start, stop)
    )
    outside = [split_into_tiles(x, query_count, None, 0) for x in pattern.outside or ()]
    queries = _QuerySummary(
        get_hull(start, stop), (start.max(2), stop.min(2)), get_hull(*outside or (stop, stop))
    )
    keys = _KeySummary(get_hull(positions.clip(0), positions + 1), (positions < 0).any(2))
    if pattern.table is None:
        indices = _index_from_ranges(queries, keys)
    else:
        indices = _index_from_block_table(
            pattern, layout, *jax.tree.map(broadcast_batch, (queries, keys))
        )
    return BlockMask(stack_columns([positions]), stack_columns([start, stop, *outside]), *indices)


def _classify_tile_pairs(queries: _QuerySummary, keys: _KeySummary) -> tuple[Array, Array]:
    """Returns whether a pair of tiles may have an unmasked score, and whether it has only those."""
    start, stop = keys.positions

    def overlaps_keys(interval: _Interval) -> Array:
        return jnp.maximum(interval[0], start) < jnp.minimum(interval[1], stop)

    is_contained = (queries.intersection[0] <= start) & (stop <= queries.intersection[1])
    return overlaps_keys(queries.union), is_contained & ~keys.has_padding & ~overlaps_keys(
        queries.excluded
    )


def _index_from_ranges(queries: _QuerySummary, keys: _KeySummary) -> list[BlockSparseIndex]:
    """Each row runs from its first active tile to its last, so all share one column list."""
    is_active, is_full = _classify_tile_pairs(
        jax.tree.map(lambda x: x[:, :, None], queries), jax.tree.map(lambda x: x[:, None], keys)
    )

    def build_index(is_active: Bool[Array, "B N M"], is_full: Array) -> BlockSparseIndex:
        columns = jnp.arange(is_active.shape[2])

        def find_first(condition: Array) -> Array:
            return jnp.where(condition, columns, len(columns)).min(2)

        stop, full_start = jnp.where(is_active, columns + 1, 0).max(2), find_first(is_full)
        full_stop = find_first(~is_full & (columns > full_start[..., None]))
        ranges = jnp.minimum(find_first(is_active), stop), stop, full_start, full_stop
        return BlockSparseIndex(TileRanges(*(x[:, None] for x in ranges)), columns[None, None])

    return [build_index(is_active, is_full), build_index(is_active.mT, is_full.mT)]


def _index_from_block_table(
    pattern: Pattern, layout: TileLayout, queries: _QuerySummary, keys: _KeySummary
) -> list[BlockSparseIndex]:
    (batch_size, row_count), column_count = queries.union[0].shape, keys.has_padding.shape[1]
    global_rows = min(pattern.global_blocks * layout.tiles_per_block, row_count)
    rows, columns = _list_entries(pattern, layout, batch_size, global_rows, row_count, column_count)
    gather = jax.vmap(lambda x, indices: x.at[indices].get(mode="clip"))
    is_active, is_full = _classify_tile_pairs(
        jax.tree.map(lambda x: gather(x, rows), queries),
        jax.tree.map(lambda x: gather(x, columns), keys),
    )
    is_active &= (columns >= 0) & (columns < column_count)
    labels = transposed_labels = None
    if pattern.edge_bias is not None:
        tiles = _tile_labels(pattern, layout, batch_size, global_rows)
        start = jnp.where(tiles < 0, jnp.iinfo(tiles.dtype).max, tiles).min((2, 3))[:, None]
        stop = tiles.max((2, 3))[:, None].astype(jnp.int32) + 1
        labels = LabelTiles(tiles, jnp.arange(tiles.shape[1]), start.astype(jnp.int32), stop)
        transposed_labels = labels._replace(tiles=tiles.mT)
        is_active &= stop > 0
    return [
        _sort_entries(rows, columns, is_active, is_full, labels, row_count),
        _sort_entries(columns, rows, is_active, is_full, transposed_labels, column_count),
    ]


def _list_entries(
    pattern: Pattern,
    layout: TileLayout,
    batch_size: int,
    global_rows: int,
    row_count: int,
    column_count: int,
) -> tuple[Int[Array, "B #H entries"], Int[Array, "B #H entries"]]:
    """The query tile and key tile of each entry: the global rows' first, and then the table's."""
    assert pattern.table is not None
    repeats, shape = layout.tiles_per_block, (batch_size, pattern.table.shape[1])
    table = pattern.table[..., None] * repeats + jnp.arange(repeats)
    table = jnp.repeat(table.reshape(*table.shape[:3], -1), repeats, 2)[:, :, global_rows:]
    sections = [
        (jnp.arange(global_rows)[:, None], jnp.arange(column_count)[None, None, None]),
        (jnp.arange(global_rows, row_count)[:, None], table),
    ]
    flattened = [
        [
            jnp.broadcast_to(x, (*shape, len(rows), columns.shape[3])).reshape(*shape, -1)
            for x in (rows, columns)
        ]
        for rows, columns in sections
    ]
    rows, columns = (jnp.concatenate(parts, 2) for parts in zip(*flattened, strict=True))
    return rows, columns


def _tile_labels(
    pattern: Pattern, layout: TileLayout, batch_size: int, global_rows: int
) -> Int[Array, "B entries tile tile"]:
    """In the order of `_list_entries`."""
    assert pattern.edge_bias is not None
    size = layout.tile_size

    def split(labels: Array, first_row: int) -> Array:
        labels = layout.pad_to_tiles(layout.pad_to_tiles(labels, -1), -1, axis=2)
        tiles = labels.reshape(len(labels), -1, size, labels.shape[2] // size, size)[:, first_row:]
        tiles = jnp.broadcast_to(tiles, (batch_size, *tiles.shape[1:]))
        return tiles.swapaxes(2, 3).reshape(batch_size, -1, size, size)

    labels, global_labels = pattern.edge_bias.labels, pattern.edge_bias.global_labels
    global_tiles = [] if global_labels is None else [split(global_labels, 0)]
    return jnp.concatenate([*global_tiles, split(labels, global_rows)], 1)


def _sort_entries(
    rows: Array,
    columns: Array,
    is_active: Array,
    is_full: Array,
    labels: LabelTiles | None,
    row_count: int,
) -> BlockSparseIndex:
    """Sorts by row, with each row's full tiles first, and the inactive entries last."""
    sort_keys = jnp.where(is_active, 2 * rows + ~is_full, 2 * row_count)
    payloads = [jnp.broadcast_to(x, rows.shape) for x in (labels[1:] if labels else ())]
    sort_keys, columns, *payloads = jax.lax.sort((sort_keys, columns.clip(0), *payloads))
    # One fused reduction is fastest, until its quadratic work outweighs a binary search.
    method = "compare_all" if row_count <= 256 else "scan_unrolled"
    boundaries = jnp.arange(2 * row_count + 1)
    offsets = jax.vmap(jax.vmap(lambda x: jnp.searchsorted(x, boundaries, method=method)))(
        sort_keys
    )
    start, full_stop, stop = offsets[..., :-1:2], offsets[..., 1::2], offsets[..., 2::2]
    labels = LabelTiles(labels.tiles, *payloads) if labels else None
    return BlockSparseIndex(TileRanges(start, stop, start, full_stop), columns, labels)
