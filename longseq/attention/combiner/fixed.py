"""The fixed and axial row-major plans: the query's span is direct, other spans are regions.

Fixed max-pools each region. Row-major does not pool: a row's summary for column c is the within-row
attention output of its token in column c.
"""

import jax.numpy as jnp
from jaxtyping import Array

from longseq.attention.combiner.ops import (
    KeyValues,
    PlanContext,
    attend_masked,
    from_blocks,
    max_pool,
    to_blocks,
    transpose_grid,
)
from longseq.kernels import AttentionOutput, merge


def attend(context: PlanContext, q: Array, tokens: KeyValues) -> AttentionOutput:
    length = q.shape[1]
    queries, spans = to_blocks((q, tokens), context.span)
    direct = from_blocks(context.attend_within_block(queries, spans), length)
    regions = summarize_regions(queries, spans) if context.summaries else _select_last_tokens(spans)
    return merge(
        direct, context.attend_other_blocks(q, regions, jnp.arange(length) // context.span)
    )


def summarize_regions(queries: Array, spans: KeyValues) -> KeyValues:
    region_query = max_pool(queries, spans.mask)[:, :, None]
    region_value = attend_masked(region_query, spans).out[:, :, 0]
    return KeyValues(max_pool(spans.k, spans.mask), region_value, spans.mask.any(-1))


def _select_last_tokens(spans: KeyValues) -> KeyValues:
    """Returns each span's last non-padding token, which replaces the summary in the baseline."""
    index = jnp.where(spans.mask, jnp.arange(spans.mask.shape[-1]), -1)
    is_last = (index == index.max(-1, keepdims=True))[..., None]
    k, v = (jnp.where(is_last, x, 0).sum(-2) for x in (spans.k, spans.v))
    return KeyValues(k, v, spans.mask.any(-1))


def attend_full_row(context: PlanContext, q: Array, tokens: KeyValues) -> AttentionOutput:
    """Attends within each row without a causal mask, since only later rows read the result."""
    return from_blocks(context.attend(*to_blocks((q, tokens), context.span)), q.shape[1])


def attend_rowmajor(
    context: PlanContext,
    q: Array,
    tokens: KeyValues,
    row_keys: Array | None = None,
    row_values: Array | None = None,
) -> AttentionOutput:
    length = q.shape[1]
    queries, rows = to_blocks((q, tokens), context.span)
    direct = from_blocks(context.attend_within_block(queries, rows), length)
    regions = rows
    if context.summaries:
        if row_values is None:
            row_values = (attend_full_row(context, q, tokens) if context.causal else direct).out
        summaries = tokens.k if row_keys is None else row_keys, row_values
        regions = _impute_padding(*to_blocks(summaries, context.span), rows)
    summary_out = context.attend_other_blocks(
        *transpose_grid((queries, regions)), jnp.arange(queries.shape[1])
    )
    return merge(direct, from_blocks(transpose_grid(summary_out), length))


def _impute_padding(k: Array, v: Array, rows: KeyValues) -> KeyValues:
    """Replaces summaries at padding with the row mean, so that every column attends to the row."""
    mask = rows.mask[..., None]
    token_count = mask.sum(2, keepdims=True)

    def impute(summary: Array, x: Array) -> Array:
        mean = x.sum(2, jnp.float32, keepdims=True) / jnp.maximum(token_count, 1)
        return jnp.where(mask, summary, mean.astype(x.dtype))

    has_tokens = jnp.broadcast_to(token_count[..., 0] > 0, rows.mask.shape)
    return KeyValues(impute(k, rows.k), impute(v, rows.v), has_tokens)
