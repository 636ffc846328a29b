"""BigBird (Zaheer et al., 2020): global, window and random blocks under one softmax."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from longseq.attention.base import AttentionContext, Scheme, SegmentAlignment, get_sequence_lengths
from longseq.attention.block_selection import select_content_blocks
from longseq.attention.random_blocks import (
    PAPER_LENGTHS,
    make_official_general_plan,
    make_official_paper_plan,
    sample_without_replacement,
)
from longseq.errors import require, require_at_least, require_choice, require_seed
from longseq.kernels import NO_BLOCK, AttentionOutput, Pattern, Span


@dataclasses.dataclass(frozen=True)
class BigBird(Scheme):
    """Each query block attends to the global blocks, a sliding window and random blocks.

    Attributes:
      block_size: tokens in a block.
      global_blocks: blocks that attend to, and are attended to by, every block.
      window_blocks: the size of the sliding window, centered on the query block.
      random_blocks: random key blocks per query block, fixed for each head and layer.
      seed: fixes the random blocks.
      pattern: "default" has leading global blocks, and random blocks from the entire document.
        "official" has the first and last block global, and the random blocks of Google's
        release. "transformers" differs from that at length 2,048, as Transformers does.
      plan_length: the checkpoint's maximum length, for which the non-default patterns are sampled.
      trailing_blocks: a document's final blocks, to which every block attends. They hold [SEP],
        a pretrained encoder's attention sink. Causal attention has none.
      content_blocks: further key blocks per query block and head, selected by their content.
    """

    name = "bigbird"
    supports_grouped_queries = True

    block_size: int = 64
    global_blocks: int = 2
    window_blocks: int = 3
    random_blocks: int = 3
    seed: int = 0
    pattern: str = "default"
    plan_length: int = 4096
    trailing_blocks: int = 0
    content_blocks: int = 0

    def __post_init__(self) -> None:
        require_at_least(self, 1, "block_size", "plan_length")
        require_at_least(self, 0, "global_blocks", "window_blocks", "random_blocks", "seed")
        require_at_least(self, 0, "trailing_blocks", "content_blocks")
        require_seed("seed", self.seed)
        require_choice("pattern", self.pattern, ("default", *PAPER_LENGTHS))
        window = self.window_blocks
        require(window % 2 or not window, "window_blocks", f"must be odd or 0, got {window}")
        require(
            self.global_blocks + window + self.random_blocks,
            "window_blocks",
            "is 0, and so are global_blocks and random_blocks: at least one must be positive",
        )
        require(
            self.pattern == "default" or (self.global_blocks, window) == (2, 3),
            "pattern",
            f"{self.pattern!r} needs global_blocks=2 and window_blocks=3, "
            f"got {self.global_blocks} and {window}",
        )
        for key in "trailing_blocks", "content_blocks":
            message = f"must be 0 under pattern={self.pattern!r}, got {getattr(self, key)}"
            require(self.pattern == "default" or not getattr(self, key), key, message)

    def check_causal(self) -> None:
        require(
            self.pattern == "default",
            "pattern",
            f"{self.pattern!r} has a global last block, so it cannot be causal",
        )

    def keys_per_query(self, length: int, causal: bool) -> float:
        window = self.window_blocks / 2 if causal else self.window_blocks + self.global_blocks
        block_count = self.global_blocks + window + self.random_blocks + self.content_blocks
        block_count += 0 if causal else self.trailing_blocks
        return min(block_count * self.block_size, length / (1 + causal))

    def attend(self, q: Array, k: Array, v: Array, context: AttentionContext) -> AttentionOutput:
        if context.segments:
            return self._attend_segments(q, k, v, context, context.segments)
        if self.pattern != "default":
            return self._attend_official(q, k, v, context)
        # Up to this count, every query block has every key block. A causal one needs its window.
        dense_blocks = self.global_blocks + self.content_blocks * bool(self.window_blocks)
        if q.shape[1] <= dense_blocks * self.block_size:
            return context.attend_dense(q, k, v)
        # A causal global query attends only to global blocks, which the table lists.
        return self._attend_table(q, k, v, context, 0 if context.causal else self.global_blocks)

    @property
    def depends_on_head_index(self) -> bool:
        return self.random_blocks > 0

    @property
    def segment_alignment(self) -> SegmentAlignment:
        """A shorter document has no masked pair of blocks, so it needs no block table."""
        block_count = self.global_blocks + (self.window_blocks + 1) // 2 + self.random_blocks
        block_count += self.content_blocks * bool(self.window_blocks)
        block_count = block_count if self.pattern == "default" else self.max_dense_blocks
        return SegmentAlignment(self.block_size, block_count * self.block_size)

    @property
    def max_dense_blocks(self) -> int:
        """The block count up to which the non-default patterns use dense attention."""
        return 2 * self.random_blocks + 5

    def build_block_table(
        self, context: AttentionContext, head_count: int
    ) -> Int[Array, "B H N S"]:
        """Returns each query block's key blocks, without content blocks or a global query's."""
        row_count = math.ceil(context.mask.shape[1] / self.block_size)
        row = jnp.arange(row_count)[:, None]
        block_count = self._count_blocks(context)[:, None, None, None]
        if ranges := self._get_block_ranges(context):
            first_block, stop_block = (x[:, None, :, None] for x in ranges)
            row, block_count = row - first_block, stop_block - first_block
        head_indices = context.head_shard_index * head_count + jnp.arange(head_count)
        if self.pattern == "default":
            # A causal query samples only earlier blocks, so the document length cannot leak.
            trailing_start = (block_count - self.trailing_blocks).clip(self.global_blocks)
            end = row[..., 0] + 1 if context.causal else trailing_start[..., 0]
            global_, window, random = self._list_default_blocks(
                row[..., 0], end, head_indices, context.causal, context.layer
            )
            if self.trailing_blocks and not context.causal:
                window = jnp.where(window < trailing_start, window, NO_BLOCK)
                trailing = trailing_start + jnp.arange(self.trailing_blocks)
                global_ = jnp.concatenate(
                    [jnp.broadcast_to(global_, (*trailing.shape[:3], len(global_))), trailing], -1
                )
        else:
            global_, window = jnp.arange(2) * (block_count - 1), row + jnp.arange(-1, 2)
            window = jnp.where((window > 0) & (window < block_count - 1), window, NO_BLOCK)
            random = self._get_official_blocks(row, block_count, head_indices, context)
        shape = (len(block_count), head_count, row_count)
        parts = [jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in (global_, window, random)]
        table = jnp.concatenate(parts, -1)
        return jnp.where(table < 0, NO_BLOCK, table + first_block) if ranges else table

    def list_causal_keys(
        self, positions: Int[Array, "B"], length: int, layer: int, head_count: int
    ) -> list[Int[Array, "B #H N"]]:
        """Omits the content blocks, which the KV cache selects."""
        row = positions // self.block_size
        global_, window, random = self._list_default_blocks(
            row, row + 1, jnp.arange(head_count), True, layer
        )
        shared = jnp.concatenate([jnp.broadcast_to(global_, (len(row), len(global_))), window], 1)
        return [
            self.list_block_positions(blocks)
            for blocks in (shared[:, None], random[0].swapaxes(0, 1))
            if blocks.size
        ]

    def list_block_positions(self, blocks: Int[Array, "... S"]) -> Int[Array, "... S*block_size"]:
        positions = blocks[..., None] * self.block_size + jnp.arange(self.block_size)
        return jax.lax.collapse(positions, blocks.ndim - 1)

    def _count_blocks(self, context: AttentionContext) -> Int[Array, "B"]:
        return -(-get_sequence_lengths(context.mask) // self.block_size)

    def _get_block_ranges(self, context: AttentionContext) -> Span | None:
        """For each block of packed sequences, the blocks of its first token's document."""
        if not context.segments:
            return None
        start, stop = (x[:, :: self.block_size] for x in context.segments)
        return Span(start // self.block_size, -(-stop // self.block_size))

    def _attend_segments(
        self, q: Array, k: Array, v: Array, context: AttentionContext, segments: Span
    ) -> AttentionOutput:
        """Global queries and short documents attend to a range of keys, the rest to a table."""
        max_dense_length = self.segment_alignment.max_unaligned_length
        if q.shape[1] <= max_dense_length:
            return context.attend_dense(q, k, v)
        start, stop = segments
        block = (jnp.arange(q.shape[1]) - start) // self.block_size
        is_dense = stop - start <= max_dense_length
        if self.pattern != "default":
            is_dense |= (block == 0) | (block == (stop - start - 1) // self.block_size)
        elif not context.causal:
            is_dense |= block < self.global_blocks
        dense_pattern, table_pattern = (
            dataclasses.replace(
                context.pattern,
                query_mask=context.mask & is_selected,
                within=Span(start, jnp.where(is_selected, stop, start)),
            )
            for is_selected in (is_dense, ~is_dense)
        )
        dense_pattern = dataclasses.replace(dense_pattern, expected_keys_per_query=max_dense_length)
        table_pattern = dataclasses.replace(table_pattern, has_empty_chunks=True)
        return jax.tree.map(
            lambda x, y: jnp.where(jnp.expand_dims(is_dense, range(2, x.ndim)), x, y),
            context.kernel(q, k, v, dense_pattern),
            self._attend_table(q, k, v, context, 0, table_pattern),
        )

    def _attend_table(
        self,
        q: Array,
        k: Array,
        v: Array,
        context: AttentionContext,
        global_block_count: int,
        base_pattern: Pattern | None = None,
    ) -> AttentionOutput:
        table = self.build_block_table(context, q.shape[2])
        if self.content_blocks:
            options = self.block_size, self.content_blocks, context.causal
            ranges = self._get_block_ranges(context)
            content = select_content_blocks(q, k, context.mask, table, *options, ranges)
            table = jnp.concatenate(
                [jnp.broadcast_to(table, (len(q), *table.shape[1:])), content], -1
            )
        pattern = dataclasses.replace(
            base_pattern or context.pattern,
            table=table,
            block_size=self.block_size,
            global_blocks=global_block_count,
        )
        return context.kernel(q, k, v, pattern)

    def _list_default_blocks(
        self,
        row: Int[Array, "... N"],
        end: Array,
        head_indices: Array,
        causal: bool,
        layer: int | Array,
    ) -> tuple[Int[Array, "S"], Int[Array, "... N S"], Int[Array, "#B H N S"]]:
        """Returns the global, window and random blocks of the query blocks `row`.

        Random blocks are uniform over the other blocks before `end`, which broadcasts to
        [B, 1, N]. So does `row`.
        """
        first_block, radius = self.global_blocks, self.window_blocks // 2
        window = (
            row[..., None] + jnp.arange(-radius, 1 if causal else radius + 1)[: self.window_blocks]
        )
        end = end + jnp.zeros((1, 1, row.shape[-1]), jnp.int32)
        window_start = (row - radius).clip(first_block, end)
        window_size = (row + (self.window_blocks + 1) // 2).clip(first_block, end) - window_start
        samples = sample_without_replacement(
            end - first_block - window_size,
            self.random_blocks,
            head_indices,
            row,
            self.seed,
            layer,
        )
        block_indices = samples + first_block
        block_indices += jnp.where(
            block_indices >= window_start[..., None], window_size[..., None], 0
        )
        return (
            jnp.arange(first_block),
            jnp.where(window >= first_block, window, NO_BLOCK),
            jnp.where(samples == NO_BLOCK, NO_BLOCK, block_indices),
        )

    def _get_official_blocks(
        self, row: Array, block_count: Array, head_indices: Array, context: AttentionContext
    ) -> Array:
        block_size, sample_count, head_count = (
            self.block_size,
            self.random_blocks,
            len(head_indices) * context.num_head_shards,
        )
        row_count = row.shape[-2]
        seeds = range(self.seed, self.seed + context.num_layers)
        paper = [
            make_official_paper_plan(
                s, head_count, row_count, block_size, sample_count, self.plan_length
            )
            for s in seeds
        ]
        general = [
            make_official_general_plan(s, head_count, row_count, sample_count) for s in seeds
        ]
        plans = jnp.asarray(np.stack([paper, general], 1))[context.layer][:, head_indices]
        if context.segments:
            plans = plans[:, :, row[:, 0, :, 0]].swapaxes(1, 2)
        has_paper_length = jnp.isin(
            block_count * block_size, jnp.array(PAPER_LENGTHS[self.pattern])
        )
        has_paper_length &= block_count * block_size <= self.plan_length
        return jnp.where(has_paper_length, plans[0], plans[1])

    def _attend_official(
        self, q: Array, k: Array, v: Array, context: AttentionContext
    ) -> AttentionOutput:
        """Matches the official release's output for each document run alone, unpadded."""
        batch_size, length = q.shape[:2]
        block_size = self.block_size
        dense_blocks = self.max_dense_blocks
        if length <= dense_blocks * block_size:
            return context.attend_dense(q, k, v)
        mask = jnp.broadcast_to(context.mask, (batch_size, length))
        block_count = jnp.broadcast_to(self._count_blocks(context), batch_size)[:, None]
        example = jnp.arange(batch_size)[:, None]

        def attend_dense_at(
            out: AttentionOutput, positions: Array, is_selected: Array, key_count: int
        ) -> AttentionOutput:
            clipped_positions = positions.clip(0, length - 1)
            pattern = Pattern(
                query_mask=mask[example, clipped_positions] & is_selected,
                key_mask=mask[:, :key_count],
            )
            dense_out = context.kernel(
                q[example, clipped_positions], k[:, :key_count], v[:, :key_count], pattern
            )
            scatter_index = example, jnp.where(is_selected, positions, length)
            return jax.tree.map(
                lambda old, new: old.at[scatter_index].set(new, mode="drop"), out, dense_out
            )

        def attend_short_documents(out: AttentionOutput) -> AttentionOutput:
            positions = jnp.arange(dense_blocks * block_size)[None]
            return attend_dense_at(
                out, positions, block_count <= dense_blocks, dense_blocks * block_size
            )

        last_block = (block_count - 1) * block_size + jnp.arange(block_size)
        out = self._attend_table(q, k, v, context, global_block_count=1)
        out = attend_dense_at(out, last_block, block_count > dense_blocks, length)
        return jax.lax.cond(
            (block_count <= dense_blocks).any(), attend_short_documents, lambda x: x, out
        )
