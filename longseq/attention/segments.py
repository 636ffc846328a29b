"""Locates the documents of packed sequences, and aligns them to a scheme's blocks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from longseq.attention.base import SegmentAlignment
from longseq.attention.windows import GatherIndex
from longseq.kernels import Span


def find_segments(segment_ids: Int[Array, "B L"], mask: Bool[Array, "B L"]) -> Span:
    """Returns each token's document: its run of equal ids, without padding at either end.

    That padding gets an empty range at its own index.
    """
    length = segment_ids.shape[1]
    index = jnp.arange(length)

    def find_previous(condition: Array) -> Array:
        return jax.lax.cummax(jnp.where(condition, index, -1), 1)

    def find_next(condition: Array) -> Array:
        return jax.lax.cummin(jnp.where(condition, index, length), 1, reverse=True)

    is_first = (segment_ids != jnp.roll(segment_ids, 1, 1)) | (index == 0)
    start = jnp.take_along_axis(find_next(mask), find_previous(is_first), 1)
    stop = jnp.take_along_axis(find_previous(mask), find_next(jnp.roll(is_first, -1, 1)), 1) + 1
    is_inside = (start <= index) & (index < stop)
    return Span(jnp.where(is_inside, start, index), jnp.where(is_inside, stop, index))


def get_positions(segments: Span | None, length: int) -> Int[Array, "#B L"]:
    """Returns each token's index in its document."""
    index = jnp.arange(length)[None]
    return index if segments is None else index - segments.start


def align_segments(segments: Span, alignment: SegmentAlignment) -> tuple[GatherIndex, Span]:
    """Returns a gather to a longer sequence that satisfies `alignment`, and its segments."""
    length, (block_size, max_unaligned_length) = segments.start.shape[1], alignment
    aligned_length = length + (block_size - 1) * (length // (max_unaligned_length + 1))
    sizes, positions = segments.stop - segments.start, get_positions(segments, length)
    is_long = sizes > max_unaligned_length

    def find_offsets(sizes: Array) -> tuple[Array, Array]:
        """The start of each token's document if the documents have `sizes`, and their sum."""
        stops = jnp.where(positions == 0, sizes, 0).cumsum(1)
        return stops - sizes, stops[:, -1:]

    # The long documents come first.
    long_starts, long_total = find_offsets(is_long * (sizes + -sizes % block_size))
    starts = jnp.where(is_long, long_starts, long_total + find_offsets(~is_long * sizes)[0])
    targets = jnp.where(sizes > 0, starts + positions, aligned_length)

    def scatter(values: Array, fill: Array) -> Array:
        set_row = jax.vmap(lambda targets, values: fill.at[targets].set(values, mode="drop"))
        return set_row(targets, jnp.broadcast_to(values, targets.shape))

    aligned_index = jnp.arange(aligned_length)
    index = scatter(jnp.arange(length), jnp.full(aligned_length, length))
    aligned_segments = Span(scatter(starts, aligned_index), scatter(starts + sizes, aligned_index))
    return GatherIndex.create(index, index < length, length, 0), aligned_segments
