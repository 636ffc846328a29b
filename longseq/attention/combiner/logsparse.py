"""Logsparse: a query attends to itself and to the sibling of its span at each level.

The spans of level l are the aligned runs of 2**l tokens. If causal, only earlier siblings count.
Spans are numbered as in a heap: 1 is the root, n has children 2n and 2n + 1, and n ^ 1 is
the sibling of n.

Level by level, this would be many passes of vector products. Instead, each tile attends to
the spans that overlap it, of all levels, in one matrix product.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from longseq.attention.combiner.ops import (
    KeyValues,
    PlanContext,
    attend_masked,
    from_blocks,
    gather_tokens,
    mask_to_neg_inf,
    replace_neg_inf,
    select_max,
    to_blocks,
)
from longseq.kernels import AttentionOutput, merge
from longseq.kernels.cpu import rowwise_dot, scale_rows

# A power of two. It affects only speed.
TILE_SIZE = 16


class _Overlaps(NamedTuple):
    """The S spans that overlap each tile, and the mask of the tile's tokens in each span."""

    spans: Int[np.ndarray, "N S"]
    contains: Bool[np.ndarray, "S TILE_SIZE"]

    @classmethod
    def create(cls, tile_count: int, leaf_count: int, levels: range) -> "_Overlaps":
        level, offset = np.array([(n, t) for n in levels for t in range(0, TILE_SIZE, 2**n)]).T
        spans = (leaf_count + TILE_SIZE * np.arange(tile_count)[:, None] + offset) >> level
        return cls(spans, (np.arange(TILE_SIZE)[:, None] >> level == offset >> level).T)


def attend(context: PlanContext, q: Array, tokens: KeyValues) -> AttentionOutput:
    length = q.shape[1]
    depth = (max(length, TILE_SIZE) - 1).bit_length()
    queries, tiles = to_blocks((q, tokens), TILE_SIZE)
    leaf_queries, leaves = from_blocks(to_blocks((q, tokens), 2**depth), 2**depth)
    last_index = _pool_spans(jnp.where(leaves.mask, jnp.arange(2**depth), -1))
    if context.summaries:
        overlaps = _Overlaps.create(queries.shape[1], 2**depth, range(1, depth))
        region_query, region_key = (
            replace_neg_inf(_pool_spans(mask_to_neg_inf(x, leaves.mask)))
            for x in (leaf_queries, leaves.k)
        )
        partial_outputs = attend_masked(region_query[:, overlaps.spans], tiles, overlaps.contains)
        region_value = _merge_partial_outputs(partial_outputs, overlaps.spans, 2**depth)
        spans = KeyValues(region_key, jnp.concatenate([region_value, leaves.v], 1), last_index >= 0)
    else:
        spans = gather_tokens(leaves, last_index.clip(0))._replace(mask=last_index >= 0)

    ancestors = _Overlaps.create(queries.shape[1], 2**depth, range(depth))
    siblings = jax.tree.map(lambda x: x[:, ancestors.spans ^ 1], spans)
    if context.causal:
        siblings = siblings._replace(mask=siblings.mask & (ancestors.spans % 2 == 1))
    summary_out = from_blocks(attend_masked(queries, siblings, ancestors.contains.T), length)
    return merge(
        AttentionOutput(tokens.v, rowwise_dot(q, tokens.k) * q.shape[-1] ** -0.5), summary_out
    )


def _pool_spans(leaves: Array) -> Array:
    """Returns the maximum of every span, by heap index. Indices 0 and 1 are never read."""
    levels = [leaves]
    while levels[0].shape[1] > 2:
        levels.insert(0, select_max(*jnp.unstack(to_blocks(levels[0], 2), axis=2)))
    return jnp.concatenate([levels[0], *levels], 1)


def _merge_partial_outputs(
    partial_outputs: AttentionOutput, spans: np.ndarray, span_count: int
) -> Float[Array, "G span_count D"]:
    """Merges the per-tile partial softmaxes of each span into the span's value."""
    shape = len(partial_outputs.lse), span_count
    max_lse = jnp.full(shape, -jnp.inf).at[:, spans].max(lax.stop_gradient(partial_outputs.lse))
    partial_sums = jnp.exp(partial_outputs.lse - max_lse[:, spans])
    weights = partial_sums / jnp.zeros(shape).at[:, spans].add(partial_sums)[:, spans]
    values = (
        jnp.zeros((*shape, partial_outputs.out.shape[-1]))
        .at[:, spans]
        .add(scale_rows(partial_outputs.out, weights))
    )
    return values.astype(partial_outputs.out.dtype)
