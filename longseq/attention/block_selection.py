"""Selects key blocks by content: the dot product of a block's mean query and their mean keys."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from longseq.array_ops import pad_to_multiple
from longseq.kernels import NO_BLOCK, Span
from longseq.kernels.pattern import mask_padding

# Scoring all pairs of blocks at once would take quadratic memory.
_ROWS_PER_CHUNK = 256


def sum_blocks(
    x: Float[Array, "B L H D"], mask: Bool[Array, "#B L"], block_size: int
) -> Float[Array, "B N H D"]:
    """Sums each block's non-padding tokens, in float32."""
    x = pad_to_multiple(mask_padding(x, mask), block_size)
    return x.reshape(len(x), -1, block_size, *x.shape[2:]).sum(2, jnp.float32)


def find_top_blocks(
    queries: Float[Array, "... H D"],
    keys: Float[Array, "... H_kv N D"],
    is_candidate: Bool[Array, "... #H N"],
    count: int,
) -> Int[Array, "... H count"]:
    """Returns the highest-scoring candidates of each query, padded with NO_BLOCK."""
    grouped_queries = queries.reshape(*keys.shape[:-2], -1, queries.shape[-1])
    scores = jnp.matmul(grouped_queries, keys.mT, precision="highest")
    scores = jnp.where(is_candidate, scores.reshape(*queries.shape[:-1], -1), -jnp.inf)
    top_scores, indices = jax.lax.top_k(scores, min(count, scores.shape[-1]))
    return jnp.where(top_scores > -jnp.inf, indices, NO_BLOCK)


def find_unlisted_blocks(table: Int[Array, "... S"], block_count: int) -> Bool[Array, "... N"]:
    return (table[..., None] != jnp.arange(block_count)).all(-2)


def select_content_blocks(
    q: Float[Array, "B L H D"],
    k: Float[Array, "B L H_kv D"],
    mask: Bool[Array, "#B L"],
    table: Int[Array, "#B #H N S"],
    block_size: int,
    count: int,
    causal: bool,
    block_ranges: Span | None = None,
) -> Int[Array, "B H N count"]:
    """Returns `count` more key blocks for each row of `table`. The selection has no gradient.

    If `causal`, a row uses the previous block's queries, so that no later token affects it.
    `block_ranges` restricts each row to the blocks of its document.
    """
    queries, keys = (sum_blocks(jax.lax.stop_gradient(x), mask, block_size) for x in (q, k))
    token_counts = sum_blocks(mask[..., None, None], mask, block_size)
    keys = (keys / jnp.maximum(token_counts, 1)).swapaxes(1, 2)
    columns = jnp.arange(keys.shape[2])

    def select_for_row(inputs: tuple[Any, ...]) -> Int[Array, "B H count"]:
        row, row_queries, row_table, bounds = inputs
        is_candidate = find_unlisted_blocks(row_table, len(columns))
        is_candidate &= (token_counts[:, None, :, 0, 0] > 0) & (columns < row if causal else True)
        if bounds:
            start, stop = (x[:, None, None] for x in bounds)
            is_candidate &= (start <= columns) & (columns < stop)
        return find_top_blocks(row_queries, keys, is_candidate, count)

    queries = jnp.roll(queries, int(causal), 1)
    bounds = jax.tree.map(jnp.transpose, block_ranges)
    inputs = columns, jnp.moveaxis(queries, 1, 0), jnp.moveaxis(table, 2, 0), bounds
    return jnp.moveaxis(jax.lax.map(select_for_row, inputs, batch_size=_ROWS_PER_CHUNK), 0, 2)
