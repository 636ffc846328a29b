"""The reference kernel: attention over the full score matrix. It is quadratic, for tests only."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from longseq.array_ops import repeat_heads
from longseq.kernels.pattern import MASK_VALUE, AttentionOutput, Pattern, Span, mask_padding


def count_edges(pattern: Pattern, query_count: int, key_count: int) -> Int[Array, "#B #H Q K"]:
    """Returns the multiplicity of each key in each query's softmax."""
    key = jnp.arange(key_count)

    def contains_key(span: Span) -> Array:
        return (span.start[:, None, :, None] <= key) & (key < span.stop[:, None, :, None])

    counts = jnp.ones((1, 1, query_count, key_count), jnp.int32)
    if pattern.table is not None:
        table_rows = pattern.table[:, :, jnp.arange(query_count) // pattern.block_size]
        counts = (table_rows[..., None] == key // pattern.block_size).sum(-2)
        counts = counts.at[:, :, : pattern.global_blocks * pattern.block_size].set(1)
    if pattern.query_mask is not None:
        counts *= pattern.query_mask[:, None, :, None]
    if pattern.key_mask is not None:
        counts *= pattern.key_mask[:, None, None, :]
    if pattern.within is not None:
        counts *= contains_key(pattern.within)
    if pattern.outside is not None:
        counts *= ~contains_key(pattern.outside)
    return counts


def _get_edge_labels(pattern: Pattern, query_count: int, key_count: int) -> Int[Array, "#B #H Q K"]:
    """Each edge's label, from the first slot that lists its key block."""
    assert pattern.table is not None and pattern.edge_bias is not None
    labels, global_labels = pattern.edge_bias.labels, pattern.edge_bias.global_labels
    block_size, key = pattern.block_size, jnp.arange(key_count)
    table_rows = pattern.table[:, :, jnp.arange(query_count) // block_size]
    columns = (table_rows[..., None] == key // block_size).argmax(
        -2
    ) * block_size + key % block_size
    labels = jnp.take_along_axis(labels[:, None], columns, 3)
    if global_labels is None:
        return labels
    is_global = jnp.arange(query_count)[:, None] < global_labels.shape[1]
    padding = (0, 0), (0, query_count - global_labels.shape[1]), (0, 0)
    return jnp.where(is_global, jnp.pad(global_labels, padding)[:, None], labels)


def attend_blocks(q: Array, k: Array, v: Array, pattern: Pattern) -> AttentionOutput:
    def zero_padding(x: Array, mask: Array | None) -> Array:
        return mask_padding(x.astype(jnp.float32), mask)

    k, v = (repeat_heads(x, q.shape[2]) for x in (k, v))
    counts = count_edges(pattern, q.shape[1], k.shape[1])
    scores = jnp.einsum(
        "BQHD,BKHD->BHQK", zero_padding(q, pattern.query_mask), zero_padding(k, pattern.key_mask)
    )
    scores = scores / q.shape[-1] ** 0.5
    if pattern.edge_bias is not None:
        labels = _get_edge_labels(pattern, q.shape[1], k.shape[1])
        logits = zero_padding(pattern.edge_bias.logits, pattern.query_mask).swapaxes(1, 2)
        scores += jnp.take_along_axis(logits, labels.clip(0), 3)
        counts *= labels >= 0
    scores = jnp.where(counts > 0, scores + jnp.log(jnp.maximum(counts, 1)), MASK_VALUE)
    probs = jax.nn.softmax(scores) * (counts > 0)
    out = jnp.einsum("BHQK,BKHD->BQHD", probs, zero_padding(v, pattern.key_mask))
    out = zero_padding(out, pattern.query_mask)  # Blocks NaN in the padding's cotangent.
    return AttentionOutput(out.astype(q.dtype), jax.nn.logsumexp(scores, -1).swapaxes(1, 2))
