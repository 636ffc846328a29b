"""Splits a sequence into windows, each with its own copy of the prefix and suffix tokens."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from longseq.array_ops import pad_to_multiple
from longseq.attention.base import AttentionContext, Scheme, get_sequence_lengths
from longseq.attention.local import attend_in_chunks
from longseq.kernels import AttentionOutput


def _expand_like(x: Array, reference: Array) -> Array:
    return x.reshape(x.shape + (1,) * (reference.ndim - x.ndim))


def _gather_or_zero(x: Array, indices: Int[Array, "B N"]) -> Array:
    """Gathers along axis 1. An index out of bounds gives zeros."""
    gathered = jax.vmap(lambda x, indices: x.at[indices].get(mode="clip"))(x, indices)
    return jnp.where(_expand_like(indices < x.shape[1], gathered), gathered, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GatherIndex:
    """A gather from S inputs to R outputs, with a fast transpose.

    The transpose gathers each input's first output, and scatters only the M duplicates.

    Attributes:
      index: the input of each output. Outputs where `mask` is False are padding.
      counts: the number of outputs of each input.
      first_outputs: each input's first output, or R if it has none.
      duplicate_outputs: all other outputs, padded with R.
      duplicate_slots, input_slots: the slot in a buffer of size M that sums an input's
        duplicates, by duplicate and by input; M for none.
    """

    index: Int[Array, "B R"]
    mask: Bool[Array, "B R"]
    counts: Int[Array, "B S"]
    first_outputs: Int[Array, "B S"]
    duplicate_outputs: Int[Array, "B M"]
    duplicate_slots: Int[Array, "B M"]
    input_slots: Int[Array, "B S"]

    @classmethod
    def create(cls, index: Array, mask: Array, input_count: int, max_duplicates: int) -> Self:
        output_count = index.shape[1]

        def find_first(inputs: Array) -> Array:
            """The first index of each input in `inputs`, or else len(inputs)."""
            absent = jnp.full(input_count + 1, len(inputs))
            return absent.at[inputs].min(jnp.arange(len(inputs))).at[input_count].set(len(inputs))

        def invert_index(index: Array, mask: Array) -> tuple[Array, ...]:
            inputs = jnp.where(mask, index, input_count)
            first_outputs = find_first(inputs)
            is_duplicate = mask & (first_outputs[inputs] != jnp.arange(output_count))
            (duplicates,) = jnp.nonzero(is_duplicate, size=max_duplicates, fill_value=output_count)
            duplicated = inputs.at[duplicates].get(mode="fill", fill_value=input_count)
            slots, counts = find_first(duplicated), jnp.bincount(inputs, length=input_count)
            return counts, first_outputs[:-1], duplicates, slots[duplicated], slots[:-1]

        return cls(index, mask, *jax.vmap(invert_index)(index, mask))

    @property
    def input_count(self) -> int:
        return self.counts.shape[1]

    def gather(self, inputs: Float[Array, "B S ..."]) -> Float[Array, "B R ..."]:
        return _gather(self, inputs)

    def scatter_mean(self, outputs: Float[Array, "B R ..."]) -> Float[Array, "B S ..."]:
        """The mean of each input's outputs; 0 if it has none."""
        total = _scatter_sum(self, outputs.astype(jnp.float32))
        return (total / _expand_like(jnp.maximum(self.counts, 1), total)).astype(outputs.dtype)


# Each is the other's transpose. Autodiff would scatter every output instead.
@jax.custom_vjp
def _gather(index: GatherIndex, inputs: Array) -> Array:
    return _gather_or_zero(inputs, jnp.where(index.mask, index.index, index.input_count))


@jax.custom_vjp
def _scatter_sum(index: GatherIndex, outputs: Array) -> Array:
    total = _gather_or_zero(outputs, index.first_outputs)
    if not (slot_count := index.duplicate_outputs.shape[1]):
        return total
    duplicates = _gather_or_zero(outputs, index.duplicate_outputs).astype(jnp.float32)
    sum_segments = jax.vmap(jax.ops.segment_sum, (0, 0, None))
    sums = sum_segments(duplicates, index.duplicate_slots, slot_count)
    return (total + _gather_or_zero(sums, index.input_slots)).astype(outputs.dtype)


_gather.defvjp(
    lambda index, x: (_gather(index, x), index),
    lambda index, d_out: (None, _scatter_sum(index, d_out)),
)
_scatter_sum.defvjp(
    lambda index, x: (_scatter_sum(index, x), index),
    lambda index, d_out: (None, _gather(index, d_out)),
)


class Prefix(NamedTuple):
    """The leading tokens that every window repeats: [CLS], and any question."""

    max_length: int
    lengths: Int[Array, "B"] | int


class _Geometry(NamedTuple):
    """The static sizes of a WindowLayout. The two lengths are before padding."""

    window_count: int
    width: int
    period: int
    length: int
    deduplicated_length: int
    suffix_length: int
    overlap: int = 0


@dataclasses.dataclass(frozen=True)
class WindowLayout:
    """Concatenated windows of `width` positions: the prefix, a slice of the body, and any suffix.

    The last window is truncated where no sequence could fill it.

    Attributes:
      tokens: gathers the windows from the sequence.
      deduplicated: gathers them from a layout without overlaps, in which each window keeps its
        prefix and suffix and takes `period` positions.
    """

    tokens: GatherIndex
    deduplicated: GatherIndex
    width: int
    period: int
    has_overlap: bool

    @classmethod
    def create_sliding(
        cls,
        mask: Bool[Array, "B L"],
        window_size: int,
        overlap: int,
        causal: bool,
        prefix: Prefix = Prefix(0, 0),  # noqa: B008
        source_length: int = 0,
        pad_multiple: int = 1,
    ) -> Self:
        """Each window has `window_size` body tokens, and shares `overlap` with the previous one.

        Args:
          source_length: if not 0, windows are inputs for a model of that length. The body shrinks
            to fit and, unless `causal`, each ends in the sequence's last token, its [SEP].
          pad_multiple: both layouts are padded to a multiple of it.
        """
        length, suffix_length = mask.shape[1], int(bool(source_length) and not causal)
        # A window with no new token is omitted. If causal, that would leak the sequence's length.
        seen_count = 0 if causal else overlap
        # These tables are indexed by prefix length, so results do not depend on prefix.max_length.
        prefix_lengths = np.arange(prefix.max_length + 1).clip(min(prefix.max_length, 1))
        sizes = np.full_like(prefix_lengths, window_size)
        if source_length:
            sizes = np.minimum(sizes, source_length - prefix_lengths - suffix_length)
        strides, body_lengths = sizes - overlap, (length - prefix_lengths - suffix_length).clip(1)
        width, period = (
            min(int((prefix_lengths + x).max()) + suffix_length, length) for x in (sizes, strides)
        )
        window_count, period_count = (
            int(np.ceil(x.clip(1) / strides).max())
            for x in (body_lengths - seen_count, body_lengths)
        )
        # On a short input, the last window's padding would be most of the cost.
        min_stride = int(strides.min())
        last_width = max(
            length - (window_count - 1) * min_stride, prefix.max_length + suffix_length
        )
        layout_length = (window_count - 1) * width + min(width, last_width)
        deduplicated_length = period_count * period
        if not source_length:
            max_length = (period_count - 1) * (period - min_stride) + length
            deduplicated_length = min(deduplicated_length, max_length)
        geometry = _Geometry(
            window_count, width, period, layout_length, deduplicated_length, suffix_length, overlap
        )

        prefix_length = jnp.broadcast_to(prefix.lengths, len(mask))[:, None, None]
        size, stride = jnp.asarray(sizes)[prefix_length], jnp.asarray(strides)[prefix_length]
        window_id, offset = jnp.arange(window_count)[:, None], jnp.arange(width)
        start = window_id * stride
        index, is_valid, is_body = _locate_tokens(
            mask, geometry, prefix_length, start, size, seen_count
        )
        body_index = start + offset - prefix_length
        deduplicated = jnp.where(
            is_body,
            body_index // stride * period + prefix_length + body_index % stride,
            window_id * period + jnp.where(offset < prefix_length, offset, period - 1),
        )
        return cls._from_indices(
            mask, geometry, prefix, (index, deduplicated, is_valid), pad_multiple
        )

    @classmethod
    def create_from_stops(
        cls,
        mask: Bool[Array, "B L"],
        stops: Int[Array, "B K"],
        prefix: Prefix,
        source_length: int,
        pad_multiple: int = 1,
    ) -> Self:
        """Windows end at the body indices `stops`, 0 for unused ones, followed by [SEP]."""
        window_count, width = stops.shape[1], min(source_length, mask.shape[1])
        length = window_count * width
        geometry = _Geometry(window_count, width, width, length, length, suffix_length=1)
        prefix_length = jnp.broadcast_to(prefix.lengths, len(mask))[:, None, None]
        stop = jax.lax.cummax(stops, 1)[..., None]
        start = jnp.pad(stop[:, :-1], [(0, 0), (1, 0), (0, 0)])
        index, is_valid, _ = _locate_tokens(mask, geometry, prefix_length, start, stop - start)
        identity = jnp.broadcast_to(jnp.arange(length).reshape(-1, width), index.shape)
        return cls._from_indices(mask, geometry, prefix, (index, identity, is_valid), pad_multiple)

    @classmethod
    def _from_indices(
        cls, mask: Array, geometry: _Geometry, prefix: Prefix, indices: tuple, pad_multiple: int
    ) -> Self:
        """`indices` are [B, K, width]: the token, the deduplicated position, and the validity."""
        index, deduplicated_index, is_valid = (
            pad_to_multiple(x.reshape(len(mask), -1)[:, : geometry.length], pad_multiple)
            for x in indices
        )
        is_valid &= jnp.take_along_axis(mask, index, 1)
        window_count, overlap = geometry.window_count, geometry.overlap
        max_duplicates = window_count * (prefix.max_length + geometry.suffix_length + overlap)
        tokens = GatherIndex.create(index, is_valid, mask.shape[1], max_duplicates)
        length = geometry.deduplicated_length + -geometry.deduplicated_length % pad_multiple
        deduplicated = GatherIndex.create(
            deduplicated_index, is_valid, length, (window_count - 1) * overlap
        )
        return cls(tokens, deduplicated, geometry.width, geometry.period, overlap > 0)

    @property
    def mask(self) -> Bool[Array, "B R"]:
        return self.tokens.mask

    @property
    def positions(self) -> Int[Array, "1 R"]:
        return jnp.arange(self.mask.shape[1])[None] % self.width

    @property
    def window_ids(self) -> Int[Array, "1 R"]:
        return jnp.arange(self.mask.shape[1])[None] // self.width


def _locate_tokens(
    mask: Bool[Array, "B L"],
    geometry: _Geometry,
    prefix_length: Int[Array, "B 1 1"],
    start: Int[Array, "B K 1"],
    size: Int[Array, "B #K 1"],
    seen_count: int = 0,
) -> tuple[Array, Array, Array]:
    """For each window position: its token's index, whether it is valid, and whether it is body.

    A window takes `size` body tokens from `start`, and is omitted if it has only `seen_count`.
    """
    body_end = get_sequence_lengths(mask)[:, None, None] - geometry.suffix_length
    window_id, offset = jnp.arange(geometry.window_count)[:, None], jnp.arange(geometry.width)
    stop = prefix_length + (body_end - prefix_length - start).clip(0, size)
    is_body = (prefix_length <= offset) & (offset < stop)
    index = jnp.where(is_body, start + offset, jnp.where(offset < prefix_length, offset, body_end))
    is_valid = (offset < stop + geometry.suffix_length) & (body_end + geometry.suffix_length > 0)
    is_valid &= (window_id == 0) | (prefix_length + start + seen_count < body_end)
    return index.clip(0, mask.shape[1] - 1), is_valid, is_body


@dataclasses.dataclass(frozen=True)
class BlockDiagonalAttention(Scheme):
    """Dense attention inside each window of a WindowLayout."""

    name = "block_diagonal"
    supports_grouped_queries = True

    width: int

    def keys_per_query(self, length: int, causal: bool) -> float:
        return min(self.width, length) / (1 + causal)

    def attend(self, q: Array, k: Array, v: Array, context: AttentionContext) -> AttentionOutput:
        return attend_in_chunks(q, k, v, context, self.width)
