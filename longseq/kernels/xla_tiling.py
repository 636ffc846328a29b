"""Partitions attention into groups of G (example, head) pairs, and each group into chunks.

Groups are sliced from [B, L, H, ...] arrays, which avoids transposed copies of the inputs.

A chunk is n query blocks with S key blocks per query block. A block table lists those key blocks.
Without a table, a chunk is one query block, and a loop iterates over its unmasked key blocks.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from longseq import hardware
from longseq.array_ops import pad_to_multiple
from longseq.kernels.pattern import Pattern, Span, mask_padding

# On a CPU, a sequence that spans this many square tiles of half a chunk gets larger tiles.
_MIN_LONG_SIDES = 4


def get_balanced_chunk_size(total: int, limit: int) -> int:
    """Returns the smallest size that covers `total` in as few chunks as the size `limit` does."""
    return math.ceil(total / math.ceil(total / max(limit, 1)))


def run_loop(start: Any, stop: Any, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    """`fori_loop`, inlined for a single iteration so that XLA can fuse across it."""
    if isinstance(stop, int) and stop == 1:
        return body(jnp.int32(0), carry)
    return lax.fori_loop(start, stop, body, carry)


@dataclasses.dataclass(frozen=True)
class BatchHeadSlice:
    """A slice of `shape` (examples, heads), starting at the indices `example` and `head`.

    An array with fewer than `total_head_count` heads shares each among consecutive heads.
    """

    shape: tuple[int, int]
    example: Array
    head: Array
    total_head_count: int

    def read(self, x: Array, mask: Array | None = None) -> Array:
        """Slices [#B, L, #H, ...] to [G, L, ...]. Zeroes padding, so that NaN cannot propagate."""
        example_count, head_count = self.shape
        x = lax.dynamic_slice_in_dim(x, self.example, min(example_count, x.shape[0]), 0)
        heads_per_kv = self.total_head_count // x.shape[2]
        if head_count == 1 or x.shape[2] in (1, self.total_head_count):
            x = lax.dynamic_slice_in_dim(
                x, self.head // heads_per_kv, min(head_count, x.shape[2]), 2
            )
        else:
            first_head = jnp.minimum(self.head, self.total_head_count - head_count)
            x = jnp.take(x, (first_head + jnp.arange(head_count)) // heads_per_kv, 2, mode="clip")
        x = x.swapaxes(1, 2)
        x = jnp.broadcast_to(x, self.shape + x.shape[2:]).reshape(-1, *x.shape[2:])
        return self.mask_padding(x, mask)

    def mask_padding(self, x: Array, mask: Array | None, fill: float = 0) -> Array:
        return x if mask is None else mask_padding(x, self.read(mask[:, :, None]), fill)

    def write(self, destination: Array, x: Array) -> Array:
        x = x.reshape(self.shape + x.shape[1:]).swapaxes(1, 2).astype(destination.dtype)
        zero = jnp.zeros_like(self.head)
        start_indices = (self.example, zero, self.head) + (zero,) * (x.ndim - 3)
        return lax.dynamic_update_slice(destination, x, start_indices)


def map_batch_heads(compute: Callable[[BatchHeadSlice], Any], outputs: Any, group_size: int) -> Any:
    """Fills the [B, L, H, ...] `outputs` with the [G, L, ...] results of each group.

    An out-of-bounds last group has its start clamped, so it rewrites some results.
    """
    batch_size, _, head_count = jax.tree.leaves(outputs)[0].shape[:3]
    shape = (
        get_balanced_chunk_size(batch_size, group_size // head_count),
        get_balanced_chunk_size(head_count, group_size),
    )
    head_group_count = math.ceil(head_count / shape[1])

    def write_group(step: Array, outputs: Any) -> Any:
        example, head = step // head_group_count * shape[0], step % head_group_count * shape[1]
        group = BatchHeadSlice(shape, example, head, head_count)
        return jax.tree.map(group.write, outputs, compute(group))

    return run_loop(0, math.ceil(batch_size / shape[0]) * head_group_count, write_group, outputs)


class QueryChunkMask(NamedTuple):
    """The per-query fields of a Pattern, as [chunks, G, n, ...] arrays.

    `labels` and `label_logits` are those of an edge bias.
    """

    within: Span | None
    outside: Span | None
    table: Int[Array, "... n S"] | None
    labels: Int[Array, "... n Q K"] | None = None
    label_logits: Float[Array, "... n Q T"] | None = None


def _pad_to(x: Array, length: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, length - x.shape[1])] + [(0, 0)] * (x.ndim - 2))


@dataclasses.dataclass(frozen=True)
class Tiling:
    query_count: int
    key_count: int
    query_block_size: int
    key_block_size: int
    blocks_per_chunk: int
    group_size: int
    has_empty_chunks: bool = False

    @classmethod
    def choose(
        cls, query_count: int, key_count: int, pattern: Pattern, chunk_size: int
    ) -> "Tiling":
        """Returns a tiling with about `chunk_size` scores per chunk."""
        side = math.isqrt(chunk_size // 2)
        if pattern.table is not None:
            query_block_size = key_block_size = pattern.block_size
            row_scores = query_block_size * key_block_size * pattern.table.shape[-1]
            blocks_per_chunk = get_balanced_chunk_size(
                math.ceil(query_count / query_block_size), chunk_size // row_scores
            )
        elif (
            hardware.is_cpu_target()
            and pattern.expected_keys_per_query is None
            and min(query_count, key_count) >= _MIN_LONG_SIDES * side > 0
        ):
            # XLA:CPU packs a matmul's keys once for all its queries, so one head's tall tile is
            # fastest. With `within`, a square one wastes less on the diagonal.
            sizes = (4 * side, side // 2) if pattern.within is None else (side, side)
            block_sizes = map(get_balanced_chunk_size, (query_count, key_count), sizes)
            return cls(query_count, key_count, next(block_sizes), next(block_sizes), 1, 1)
        else:
            # With `within`, smaller blocks skip more masked keys.
            tile_size = math.isqrt(chunk_size // (2 if pattern.within is None else 8))
            if (
                pattern.expected_keys_per_query is not None
                and pattern.expected_keys_per_query <= tile_size
            ):
                tile_size = math.ceil(tile_size / 2)
            query_block_size = get_balanced_chunk_size(query_count, tile_size)
            key_block_size = get_balanced_chunk_size(
                key_count, max(tile_size, tile_size * tile_size // query_block_size)
            )
            row_scores, blocks_per_chunk = query_block_size * key_block_size, 1
        group_size = chunk_size // (row_scores * blocks_per_chunk)
        shape = query_block_size, key_block_size, blocks_per_chunk, group_size
        return cls(query_count, key_count, *shape, pattern.has_empty_chunks)

    @property
    def chunk_count(self) -> int:
        return math.ceil(self.query_count / (self.query_block_size * self.blocks_per_chunk))

    @property
    def key_block_count(self) -> int:
        return math.ceil(self.key_count / self.key_block_size)

    def read_chunk_masks(self, group: BatchHeadSlice, pattern: Pattern) -> QueryChunkMask:
        within, outside = jax.tree.map(
            lambda x: self.split_queries(group.read(x[:, :, None])),
            (pattern.within, pattern.outside),
        )
        table = None
        if pattern.table is not None:
            table = group.read(pattern.table.swapaxes(1, 2))
            table = _pad_to(table, self.chunk_count * self.blocks_per_chunk)
            table = table.reshape(len(table), self.chunk_count, -1, table.shape[-1]).swapaxes(0, 1)
        if pattern.edge_bias is None:
            return QueryChunkMask(within, outside, table)
        logits = group.read(pattern.edge_bias.logits, pattern.query_mask).astype(jnp.float32)
        labels = pad_to_multiple(
            group.read(pattern.edge_bias.labels[:, :, None]), self.key_block_size, 2
        )
        return QueryChunkMask(within, outside, table, *map(self.split_queries, (labels, logits)))

    def read_key_mask(self, group: BatchHeadSlice, pattern: Pattern) -> Bool[Array, "G N K"]:
        mask = jnp.ones((1, self.key_count), bool) if pattern.key_mask is None else pattern.key_mask
        return self.split_keys(group.read(mask[:, :, None]))

    def split_queries(self, x: Float[Array, "G Q ..."]) -> Float[Array, "chunks G n Q ..."]:
        shape = (self.chunk_count, self.blocks_per_chunk, self.query_block_size)
        x = _pad_to(x[:, : self.query_count], math.prod(shape))
        return x.reshape(len(x), *shape, *x.shape[2:]).swapaxes(0, 1)

    def join_queries(self, x: Float[Array, "chunks G n Q ..."]) -> Float[Array, "G Q ..."]:
        return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[4:])[:, : self.query_count]

    def split_keys(self, x: Float[Array, "G K ..."]) -> Float[Array, "G N K ..."]:
        x = _pad_to(x, self.key_block_count * self.key_block_size)
        return x.reshape(len(x), self.key_block_count, self.key_block_size, *x.shape[2:])

    def join_keys(self, x: Float[Array, "G N K D"]) -> Float[Array, "G K D"]:
        return x.reshape(len(x), -1, x.shape[-1])[:, : self.key_count]

    def scan_key_blocks(
        self, chunk_mask: QueryChunkMask, body: Callable[["KeyBlockIndices", Any], Any], carry: Any
    ) -> Any:
        """Applies `carry = body(key_blocks, carry)` over the key blocks of one chunk."""
        if chunk_mask.table is not None:
            key_blocks, within = KeyBlockIndices(self, chunk_mask.table), chunk_mask.within
            if not (self.has_empty_chunks and within):
                return body(key_blocks, carry)
            # Unlike a conditional, a loop of at most one iteration updates `carry` in place.
            iteration_count = (within.start < within.stop).any().astype(jnp.int32)
            return lax.fori_loop(0, iteration_count, lambda _, x: body(key_blocks, x), carry)
        start_block: Any = 0
        stop_block: Any = self.key_block_count
        if chunk_mask.within is not None and self.key_block_count > 1:
            start, stop = chunk_mask.within
            min_start = jnp.where(start < stop, start, self.key_count).min().clip(0)
            start_block = min_start // self.key_block_size
            max_stop = jnp.where(start < stop, stop, 0).max().clip(0, self.key_count)
            stop_block = -(-max_stop // self.key_block_size)

        def apply_body(block_index: Array, carry: Any) -> Any:
            return body(KeyBlockIndices(self, block_index), carry)

        return run_loop(start_block, stop_block, apply_body, carry)


@dataclasses.dataclass(frozen=True)
class KeyBlockIndices:
    """The key blocks of one chunk: a [G, n, S] table, or a scalar index shared by all queries."""

    tiling: Tiling
    blocks: Array

    def take(self, x: Float[Array, "G N K ..."]) -> Float[Array, "G n SK ..."]:
        if self.blocks.ndim == 0:
            return lax.dynamic_slice_in_dim(x, self.blocks, 1, 1)
        gathered = (
            x.reshape(-1, *x.shape[2:]).at[self._get_flat_indices()].get(mode="promise_in_bounds")
        )
        return gathered.reshape(*self.blocks.shape[:2], -1, *x.shape[3:])

    def add(self, total: Float[Array, "G N K D"], x: Float[Array, "G n SK D"]) -> Array:
        """The transpose of `take`."""
        if self.blocks.ndim == 0:
            return lax.dynamic_update_slice_in_dim(total, self.take(total) + x, self.blocks, 1)
        flat = total.reshape(-1, *total.shape[2:])
        flat = flat.at[self._get_flat_indices()].add(
            x.reshape(-1, *flat.shape[1:]), mode="promise_in_bounds"
        )
        return flat.reshape(total.shape)

    def take_labels(self, chunk_mask: QueryChunkMask) -> Int[Array, "G n Q SK"]:
        assert chunk_mask.labels is not None
        if self.blocks.ndim:
            return chunk_mask.labels
        block_size = self.tiling.key_block_size
        return lax.dynamic_slice_in_dim(chunk_mask.labels, self.blocks * block_size, block_size, 3)

    def get_key_positions(self) -> Int[Array, "#G n SK"]:
        """The position of each key; negative in unused slots."""
        blocks = jnp.atleast_3d(self.blocks)
        block_size = self.tiling.key_block_size
        positions = blocks[..., None] * block_size + jnp.arange(block_size)
        return positions.reshape(*blocks.shape[:2], -1)

    def _get_flat_indices(self) -> Array:
        block_count = self.tiling.key_block_count
        offsets = jnp.arange(len(self.blocks))[:, None, None] * block_count
        return (self.blocks.clip(0, block_count - 1) + offsets).ravel()
