"""Local attention patterns: banded, chunked, strided and prefix attention."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from longseq.array_ops import pad_to_multiple
from longseq.attention.base import AttentionContext, Scheme
from longseq.kernels import GPU_TILE_SIZE, NO_BLOCK, AttentionOutput, Pattern, Span

_MAX_BLOCK_SIZE = 64


def choose_block_size(context: AttentionContext, radius: int) -> int:
    """Returns the GPU tile size, or else the block size that minimizes padding of `radius`."""
    if context.kernel.is_fused_gpu:
        return GPU_TILE_SIZE
    radius = max(radius, 1)
    return math.ceil(radius / math.ceil(radius / _MAX_BLOCK_SIZE))


def make_band_table(
    length: int, block_size: int, left_radius: int, right_radius: int
) -> Int[Array, "N S"]:
    """Returns the indices of the key blocks within the radii of each query block."""
    offsets = jnp.arange(
        -math.ceil(left_radius / block_size), math.ceil(right_radius / block_size) + 1
    )
    return (jnp.arange(math.ceil(length / block_size))[:, None] + offsets).clip(NO_BLOCK)


def attend_in_band(
    q: Array,
    k: Array,
    v: Array,
    context: AttentionContext,
    span: Span,
    left_radius: int = 0,
    right_radius: int = 0,
) -> AttentionOutput:
    """Attends to `span`, which must lie within `left_radius` and `right_radius` of its query."""
    length = q.shape[1]
    left_radius, right_radius = min(left_radius, length), min(right_radius, length)
    block_size = choose_block_size(context, max(left_radius, right_radius))
    table = make_band_table(length, block_size, left_radius, right_radius)[None, None]
    if segments := context.segments:
        span = Span(jnp.maximum(span.start, segments.start), jnp.minimum(span.stop, segments.stop))
    pattern = dataclasses.replace(context.pattern, within=span, table=table, block_size=block_size)
    return context.kernel(q, k, v, pattern)


def split_into_blocks(
    x: Shaped[Array, "B L ..."], block_size: int
) -> Shaped[Array, "B N block_size ..."]:
    """Splits axis 1 into blocks of `block_size`, zero-padding the last block."""
    x = pad_to_multiple(x, block_size)
    return x.reshape(len(x), -1, block_size, *x.shape[2:])


def attend_in_chunks(
    q: Array, k: Array, v: Array, context: AttentionContext, chunk_size: int, strided: bool = False
) -> AttentionOutput:
    """Attends within chunks or, if `strided`, among positions equal modulo `chunk_size`."""
    batch_size, length = q.shape[:2]
    chunk_size = min(chunk_size, length)
    if context.kernel.is_fused_gpu and not strided and chunk_size < length:
        # A block-diagonal mask needs no padded copy of each chunk.
        start = jnp.arange(length)[None] // chunk_size * chunk_size
        right_radius = 0 if context.causal else chunk_size - 1
        return attend_in_band(
            q, k, v, context, Span(start, start + chunk_size), chunk_size - 1, right_radius
        )

    def split_chunks(x: Array) -> Array:
        x = split_into_blocks(x, chunk_size).swapaxes(1, 2 if strided else 1)
        return x.reshape(-1, *x.shape[2:])

    def join_chunks(x: Array) -> Array:
        grid = x.reshape(batch_size, -1, *x.shape[1:]).swapaxes(1, 2 if strided else 1)
        return grid.reshape(batch_size, -1, *x.shape[2:])[:, :length]

    mask = split_chunks(jnp.broadcast_to(context.mask, (batch_size, length)))
    chunk_context = dataclasses.replace(context, mask=mask)
    return jax.tree.map(
        join_chunks, chunk_context.attend_dense(split_chunks(q), split_chunks(k), split_chunks(v))
    )


@dataclasses.dataclass(frozen=True)
class PrefixAttention(Scheme):
    """Every token attends to the leading tokens selected by the input mask `prefix` [B, Q]."""

    name = "to_prefix"
    supports_grouped_queries = True

    def keys_per_query(self, length: int, causal: bool) -> float:
        return 0  # The prefix length is negligible relative to `length`.

    def attend(self, q: Array, k: Array, v: Array, context: AttentionContext) -> AttentionOutput:
        prefix = context.inputs["prefix"][:, : k.shape[1]]
        prefix_length = prefix.shape[1]
        return context.kernel(
            q, k[:, :prefix_length], v[:, :prefix_length], Pattern(context.mask, prefix)
        )
