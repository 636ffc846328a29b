"""Block-sparse attention in XLA, which gathers key blocks for one chunk of queries at a time.

The forward pass saves only the output and the log-sum-exp; the backward pass recomputes each
chunk's scores from them. The softmax and all sums are float32 for every input dtype. The gradient
of an edge bias needs no scatter over the scores.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from longseq import hardware
from longseq.array_ops import repeat_heads, sum_head_groups
from longseq.kernels import cpu
from longseq.kernels.pattern import MASK_VALUE, NO_BLOCK, AttentionOutput, Pattern
from longseq.kernels.xla_tiling import (
    BatchHeadSlice,
    KeyBlockIndices,
    QueryChunkMask,
    Tiling,
    map_batch_heads,
)


def gather_bias(logits: Float[Array, "G n Q T"], labels: Array, key_axis: int) -> Array:
    """`labels` has the shape of the scores. A masked edge gets the bias of label 0."""
    *shape, label_count = logits.shape
    row_starts = jnp.arange(math.prod(shape)).reshape(shape) * label_count
    indices = jnp.expand_dims(row_starts, key_axis) + labels.clip(0)
    return logits.ravel().at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def find_label_columns(pattern: Pattern) -> Int[Array, "#B Q 1 T"] | None:
    """For each query and label, a column of `edge_bias.labels` that has the label, or -1."""
    if pattern.edge_bias is None:
        return None
    labels, label_count = pattern.edge_bias.labels, pattern.edge_bias.logits.shape[3]
    example, query, column = jnp.indices(labels.shape, sparse=True)
    columns = jnp.full((*labels.shape[:2], label_count), -1)
    index = example, query, labels.astype(jnp.int32)
    return columns.at[index].set(column, mode="drop", wrap_negative_indices=False)[:, :, None]


def sum_by_label(
    x: Float[Array, "G n K Q"],
    pattern: Pattern,
    chunk_mask: QueryChunkMask,
    key_blocks: KeyBlockIndices,
    label_columns: Int[Array, "G n Q T"],
) -> Float[Array, "G n Q T"]:
    """Repeated labels need a masked sum. A unique label has at most one edge, so it is gathered."""
    assert pattern.edge_bias is not None
    key_count, repeated_labels = x.shape[2], pattern.edge_bias.repeated_labels
    columns = label_columns - (0 if key_blocks.blocks.ndim else key_blocks.blocks * key_count)
    gathered = jnp.take_along_axis(x, columns.mT.clip(0), 2, mode="clip").mT
    sums = jnp.where((columns >= 0) & (columns < key_count), gathered, 0)
    labels = key_blocks.take_labels(chunk_mask).mT
    for label in range(sums.shape[3]) if repeated_labels is None else repeated_labels:
        sums = sums.at[..., label].set(jnp.where(labels == label, x, 0).sum(2))
    return sums


# Scores per chunk: small enough for a CPU's cache, and large on accelerators to reduce launches.
CPU_CHUNK_SIZE = 2**19
ACCELERATOR_CHUNK_SIZE = 2**26
# A head of up to this many chunks runs as one, since XLA overlaps operations only outside loops.
_CPU_MAX_MERGED_CHUNKS = 4

# row_max starts above MASK_VALUE, so exp(MASK_VALUE - row_max) is 0 in a fully masked row.
_INITIAL_ROW_MAX = MASK_VALUE / 2

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def attend_blocks(
    q: Array, k: Array, v: Array, pattern: Pattern, chunk_size: int | None = None
) -> AttentionOutput:
    if chunk_size is None:
        chunk_size = (
            _choose_cpu_chunk_size(pattern) if hardware.is_cpu_target() else ACCELERATOR_CHUNK_SIZE
        )
    return _attend(chunk_size, q, k, v, pattern)


def _choose_cpu_chunk_size(pattern: Pattern) -> int:
    block_count = 0 if pattern.table is None else math.prod(pattern.table.shape[2:])
    head_scores = block_count * pattern.block_size**2
    return (
        head_scores
        if 1 < head_scores / CPU_CHUNK_SIZE <= _CPU_MAX_MERGED_CHUNKS
        else CPU_CHUNK_SIZE
    )


def _plan_passes(
    q: Array, k: Array, pattern: Pattern, chunk_size: int
) -> list[tuple[Tiling, Pattern]]:
    """Returns a pass over all queries, then one over the leading global queries if any exist."""
    passes = [(q.shape[1], pattern)]
    if pattern.table is not None and pattern.global_blocks:
        table = pattern.table.at[:, :, : pattern.global_blocks].set(NO_BLOCK)
        global_rows = min(pattern.global_blocks * pattern.block_size, q.shape[1])
        bias: Any = pattern.edge_bias
        global_bias = bias and dataclasses.replace(bias, labels=bias.global_labels)
        passes = [
            (q.shape[1], dataclasses.replace(pattern, table=table)),
            (global_rows, dataclasses.replace(pattern, table=None, edge_bias=global_bias)),
        ]
    return [
        (Tiling.choose(query_count, k.shape[1], pass_pattern, chunk_size), pass_pattern)
        for query_count, pass_pattern in passes
    ]


def _compute_scores(
    q: Array,
    k: Array,
    key_mask: Array,
    chunk_mask: QueryChunkMask,
    key_blocks: KeyBlockIndices,
    axes: str,
) -> Array:
    """Returns masked logits: [G, n, Q, K] if `axes` is "QK", or [G, n, K, Q] if it is "KQ"."""
    query_axis, key_axis = 2 + axes.index("Q"), 2 + axes.index("K")
    operands = (q, k) if axes == "QK" else (k, q)
    scores = _einsum(f"Gn{axes[0]}D,Gn{axes[1]}D->Gn{axes}", *operands) * q.shape[-1] ** -0.5
    positions = key_blocks.get_key_positions()
    is_in_range = (positions >= 0) & (positions < key_blocks.tiling.key_count)
    is_visible = jnp.expand_dims(key_blocks.take(key_mask) & is_in_range, query_axis)
    key = jnp.expand_dims(positions, query_axis)
    for span, is_included in (chunk_mask.within, True), (chunk_mask.outside, False):
        if span is not None:
            start, stop = (jnp.expand_dims(bound, key_axis) for bound in span)
            is_visible &= ((start <= key) & (key < stop)) == is_included
    if chunk_mask.label_logits is not None:
        labels = jnp.moveaxis(key_blocks.take_labels(chunk_mask), 2, query_axis)
        is_visible &= labels >= 0
        scores += gather_bias(chunk_mask.label_logits, labels, key_axis)
    return scores + jnp.where(is_visible, 0.0, MASK_VALUE)


def _make_zeros(like: Array, shape: tuple[int, ...] | None = None) -> Array:
    # Unlike jnp.zeros, this preserves the axes over which `like` varies inside shard_map.
    return lax.full_like(like, 0, jnp.float32, shape)


def _run_forward_pass(
    tiling: Tiling, pattern: Pattern, group: BatchHeadSlice, *qkv: Array
) -> AttentionOutput:
    keys, values = map(tiling.split_keys, qkv[1:])
    key_mask = tiling.read_key_mask(group, pattern)
    parallelize = (lambda x: x) if pattern.table is None else cpu.parallelize_matmul

    def attend_chunk(chunk: tuple[Array, QueryChunkMask]) -> AttentionOutput:
        queries, chunk_mask = chunk

        def accumulate_blocks(
            key_blocks: KeyBlockIndices, state: tuple[Array, ...]
        ) -> tuple[Array, ...]:
            prev_row_max, row_sum, out = state
            scores = _compute_scores(
                queries, key_blocks.take(keys), key_mask, chunk_mask, key_blocks, "QK"
            )
            scores = parallelize(scores)
            row_max = jnp.maximum(prev_row_max, scores.max(-1))
            probs = jnp.exp(scores - row_max[..., None])
            correction = jnp.exp(prev_row_max - row_max)
            block_out = _einsum(
                "GnQK,GnKD->GnQD", probs.astype(values.dtype), key_blocks.take(values)
            )
            out = out * correction[..., None] + parallelize(block_out)
            return row_max, row_sum * correction + probs.sum(-1), out

        zero = _make_zeros(queries, queries.shape[:-1])
        initial_state = (
            zero + _INITIAL_ROW_MAX,
            zero,
            _make_zeros(queries, (*zero.shape, values.shape[-1])),
        )
        row_max, row_sum, out = tiling.scan_key_blocks(chunk_mask, accumulate_blocks, initial_state)
        is_empty = row_sum == 0
        out = (out / jnp.where(is_empty, 1, row_sum)[..., None]).astype(queries.dtype)
        return AttentionOutput(out, jnp.where(is_empty, MASK_VALUE, row_max + jnp.log(row_sum)))

    chunks = tiling.split_queries(qkv[0]), tiling.read_chunk_masks(group, pattern)
    return jax.tree.map(tiling.join_queries, lax.map(attend_chunk, chunks))


def _run_backward_pass(
    tiling: Tiling, pattern: Pattern, group: BatchHeadSlice, per_query: Any, kv: Any, d_kv: Any
) -> tuple[tuple[Array, Array | None], list[Array]]:
    """Returns dq and any bias gradient for this pass's queries, and `d_kv` with this pass added.

    dq and dk lack the softmax scale.
    """
    keys, values = map(tiling.split_keys, kv)
    key_mask = tiling.read_key_mask(group, pattern)

    def differentiate_chunk(d_kv_blocks: list[Array], chunk: Any) -> tuple[list[Array], Any]:
        (queries, d_out, lse, delta, label_columns), chunk_mask = chunk

        # With keys first, the products for dk and dv need no transposed scores.
        def accumulate_blocks(
            key_blocks: KeyBlockIndices, gradients: tuple[Any, ...]
        ) -> tuple[Any, ...]:
            dq, d_bias, dk, dv = gradients
            chunk_keys = key_blocks.take(keys)
            scores = _compute_scores(queries, chunk_keys, key_mask, chunk_mask, key_blocks, "KQ")
            probs = jnp.exp(scores - lse[:, :, None])
            d_probs = _einsum("GnKD,GnQD->GnKQ", key_blocks.take(values), d_out)
            d_scores = probs * (d_probs - delta[:, :, None])
            if d_bias is not None:
                d_bias += sum_by_label(d_scores, pattern, chunk_mask, key_blocks, label_columns)
            d_scores = d_scores.astype(keys.dtype)
            return (
                dq + _einsum("GnKQ,GnKD->GnQD", d_scores, chunk_keys),
                d_bias,
                key_blocks.add(dk, _einsum("GnKQ,GnQD->GnKD", d_scores, queries)),
                key_blocks.add(dv, _einsum("GnKQ,GnQD->GnKD", probs.astype(keys.dtype), d_out)),
            )

        zeros = jax.tree.map(_make_zeros, (queries, chunk_mask.label_logits))
        dq, d_bias, *d_kv_blocks = tiling.scan_key_blocks(
            chunk_mask, accumulate_blocks, (*zeros, *d_kv_blocks)
        )
        return d_kv_blocks, (dq, d_bias)

    chunks = jax.tree.map(tiling.split_queries, per_query), tiling.read_chunk_masks(group, pattern)
    d_kv, d_queries = lax.scan(differentiate_chunk, list(map(tiling.split_keys, d_kv)), chunks)
    return jax.tree.map(tiling.join_queries, d_queries), list(map(tiling.join_keys, d_kv))


@functools.partial(jax.jit, static_argnums=0)
def _compute_forward(
    chunk_size: int, q: Array, k: Array, v: Array, pattern: Pattern
) -> AttentionOutput:
    passes = _plan_passes(q, k, pattern, chunk_size)

    def attend_group(group: BatchHeadSlice) -> AttentionOutput:
        qkv = group.read(q), group.read(k, pattern.key_mask), group.read(v, pattern.key_mask)
        (out, lse), *global_outputs = (
            _run_forward_pass(*attention_pass, group, *qkv) for attention_pass in passes
        )
        for global_output in global_outputs:
            query_count = global_output.out.shape[1]
            out, lse = (
                out.at[:, :query_count].set(global_output.out),
                lse.at[:, :query_count].set(global_output.lse),
            )
        mask = pattern.query_mask
        return AttentionOutput(
            group.mask_padding(out, mask), group.mask_padding(lse, mask, MASK_VALUE)
        )

    out = lax.full_like(q, 0, shape=(*q.shape[:3], v.shape[-1]))
    return map_batch_heads(
        attend_group, AttentionOutput(out, _make_zeros(q, q.shape[:3])), passes[0][0].group_size
    )


@functools.partial(jax.jit, static_argnums=0)
def _attention_bwd(
    chunk_size: int, residuals: tuple[Any, ...], cotangent: AttentionOutput
) -> tuple[Any, ...]:
    q, k, v, pattern, result = residuals
    bias = pattern.edge_bias and pattern.edge_bias.logits
    passes = _plan_passes(q, k, pattern, chunk_size)
    scale = q.shape[-1] ** -0.5
    label_columns = [find_label_columns(pass_pattern) for _, pass_pattern in passes]

    def differentiate_group(group: BatchHeadSlice) -> tuple[Any, ...]:
        kv = [group.read(x, pattern.key_mask) for x in (k, v)]
        queries, d_out, d_lse = (group.read(x, pattern.query_mask) for x in (q, *cotangent))
        out, lse = map(group.read, result)
        # A fully masked row gets a huge lse, which makes all of its probs 0.
        lse = jnp.where(lse < _INITIAL_ROW_MAX, -MASK_VALUE, lse)
        per_query = queries, d_out, lse, cpu.rowwise_dot(d_out, out) - d_lse
        d_queries = jax.tree.map(lambda x: _make_zeros(group.read(x)), (q, bias))
        d_kv = list(map(_make_zeros, kv))
        for (tiling, pass_pattern), columns in zip(passes, label_columns, strict=True):
            inputs = *per_query, jax.tree.map(group.read, columns)
            d_pass_queries, d_kv = _run_backward_pass(tiling, pass_pattern, group, inputs, kv, d_kv)
            d_queries = jax.tree.map(
                lambda x, y: x.at[:, : y.shape[1]].add(y), d_queries, d_pass_queries
            )
        return d_queries[0] * scale, d_kv[0] * scale, d_kv[1], d_queries[1]

    zeros = jax.tree.map(lambda x: jnp.zeros_like(repeat_heads(x, q.shape[2])), (q, k, v, bias))
    dq, *d_kv, d_bias = map_batch_heads(differentiate_group, zeros, passes[0][0].group_size)
    d_qkv = dq, *(sum_head_groups(x, k.shape[2]) for x in d_kv)
    if bias is None:
        return *d_qkv, None
    d_pattern = jax.tree.map(lambda _: None, pattern)
    d_edge_bias = d_pattern.edge_bias.replace_logits(d_bias)
    return *d_qkv, dataclasses.replace(d_pattern, edge_bias=d_edge_bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(chunk_size: int, q: Array, k: Array, v: Array, pattern: Pattern) -> AttentionOutput:
    return _compute_forward(chunk_size, q, k, v, pattern)


def _attention_fwd(chunk_size: int, *inputs: Any) -> tuple[AttentionOutput, tuple[Any, ...]]:
    result = _compute_forward(chunk_size, *inputs)
    return result, (*inputs, result)


_attend.defvjp(_attention_fwd, _attention_bwd)
