"""Axial plans: in rows of `span` tokens, the query's row and column are direct.

Vertical: its regions are the other columns, excluding the token in the query's row.
Horizontal: they are the parts of every other row to the left and right of the query's column.
Mixture: both kinds, under one softmax.

So each grid position holds summaries of its column, which the queries of its row read, and
summaries of its row, which the queries of its column read.
"""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from longseq.attention.combiner.ops import (
    KeyValues,
    PlanContext,
    concatenate_kv,
    exclusive_cummax,
    from_blocks,
    make_prefix_range,
    mask_to_neg_inf,
    replace_neg_inf,
    select_max,
    to_blocks,
    transpose_grid,
)
from longseq.kernels import MASK_VALUE, AttentionOutput, Span, merge


class Region(enum.Enum):
    """A region of a row or column, relative to one index in it."""

    BEFORE = enum.auto()
    AFTER = enum.auto()
    AROUND = enum.auto()


_HALVES = Region.BEFORE, Region.AFTER


def attend_vertical(context: PlanContext, q: Array, tokens: KeyValues) -> AttentionOutput:
    return _attend(context, q, tokens, [Region.BEFORE if context.causal else Region.AROUND], [])


def attend_horizontal(context: PlanContext, q: Array, tokens: KeyValues) -> AttentionOutput:
    return _attend(context, q, tokens, [], _HALVES)


def attend_mixture(context: PlanContext, q: Array, tokens: KeyValues) -> AttentionOutput:
    return _attend(context, q, tokens, [Region.BEFORE] if context.causal else _HALVES, _HALVES)


def _attend(
    context: PlanContext,
    q: Array,
    tokens: KeyValues,
    column_regions: Sequence[Region],
    row_regions: Sequence[Region],
) -> AttentionOutput:
    rows = to_blocks((q, tokens), context.span)
    columns = transpose_grid(rows)
    if not context.summaries:
        column_regions = row_regions = []
    along_row = _attend_row(
        context, *rows, transpose_grid(_summarize_regions(context, *columns, column_regions))
    )
    along_column = _attend_column(
        context, *columns, transpose_grid(_summarize_regions(context, *rows, row_regions))
    )
    return from_blocks(merge(along_row, transpose_grid(along_column)), q.shape[1])


def _attend_row(
    context: PlanContext, q: Array, row: KeyValues, summaries: list[KeyValues]
) -> AttentionOutput:
    """Attends to the query's row and to the summaries of the other columns."""
    if not summaries:
        return context.attend_within_block(q, row)
    column, summary_count = jnp.arange(q.shape[2]), len(summaries)
    query_column = Span(column * summary_count, (column + 1) * summary_count)
    causal_range = (
        make_prefix_range(len(column) * summary_count + column + 1) if context.causal else None
    )
    return context.attend(
        q, concatenate_kv(_interleave_kv(summaries), row), causal_range, outside=query_column
    )


def _attend_column(
    context: PlanContext, q: Array, column: KeyValues, summaries: list[KeyValues]
) -> AttentionOutput:
    """Attends to each other row's summaries and its token in the query's column."""
    keys = _interleave_kv([column, *summaries])
    return context.attend_other_blocks(q, keys, jnp.arange(q.shape[2]), 1 + len(summaries))


def _interleave_kv(key_values: list[KeyValues]) -> KeyValues:
    """Interleaves keys by position, so that a single key range can mask one position."""
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs, 3), *key_values)
    return jax.tree.map(lambda x: x.reshape(*x.shape[:2], -1, *x.shape[4:]), stacked)


def _summarize_regions(
    context: PlanContext, q: Float[Array, "G N K D"], lines: KeyValues, regions: Sequence[Region]
) -> list[KeyValues]:
    """Returns the summary of each of `regions` at every index of N rows or columns."""
    index = jnp.arange(q.shape[2])
    start, stop = jnp.zeros_like(index), jnp.full_like(index, len(index))
    excluded_ranges = {
        Region.BEFORE: Span(index, stop),
        Region.AFTER: Span(start, index + 1),
        Region.AROUND: Span(index, index + 1),
    }

    def summarize_region(region: Region) -> KeyValues:
        region_query, region_key = (
            replace_neg_inf(_max_pool_region(region, mask_to_neg_inf(x, lines.mask)))
            for x in (q, lines.k)
        )
        region_out = context.attend(region_query, lines, outside=excluded_ranges[region])
        return KeyValues(region_key, region_out.out, region_out.lse > MASK_VALUE / 2)

    return [summarize_region(region) for region in regions]


def _max_pool_region(region: Region, x: Float[Array, "G N K D"]) -> Float[Array, "G N K D"]:
    if region is Region.AROUND:
        return select_max(*(_max_pool_region(half, x) for half in _HALVES))
    return exclusive_cummax(x, axis=2, reverse=region is Region.AFTER)
