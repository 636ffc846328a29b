"""FlashAttention's arithmetic for one pair of tiles: the forward pass, dq, and dk with dv.

A kernel keeps one outer tile in on-chip memory and loops over inner tiles. The outer tile's tokens
are the rows of the scores, and the inner tile's the columns. Exponentials are in base 2.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from longseq.kernels.pattern import MASK_VALUE

LOG2_E = math.log2(math.e)


class Operands(NamedTuple):
    """The query side or the key side of a kernel: full arrays, or references to one tile.

    Attributes:
      tensors: [B, L, H, D] arrays: q, q and d_out, or k and v.
      mask: `BlockMask.key_ranges` for queries, and `BlockMask.key_positions` for keys.
      softmax_stats: for queries in the backward pass, lse in base 2 and delta.
      label_logits: for queries under an edge bias, each label's bias divided by the softmax scale.
    """

    tensors: Sequence[Any]
    mask: Float[Any, "B C L"]
    softmax_stats: Float[Any, "B H 2 L"] | None = None
    label_logits: Float[Any, "B H T L"] | None = None


def count_query_heads(outer: Operands, inner: Operands) -> int:
    return max(x.tensors[0].shape[2] for x in (outer, inner))


class TileOps(Protocol):
    """The operations on one pair of tiles that differ between platforms."""

    def dot_qk(self, outer: Any, inner: Any) -> Array:
        """Returns `outer @ inner.T` in float32."""

    def dot_pv(
        self, accumulators: Sequence[Array], probs: Sequence[Array], inner: Sequence[Any]
    ) -> list[Array]:
        """Returns `accumulators[i] + probs[i] @ inner[i]`."""

    def reduce_rows(self, reduction: Callable[..., Array], x: Array) -> Array: ...

    def broadcast_rows(self, row_values: Array, like: Array) -> Array: ...

    def load_stat(self, ref: Any, index: int | Array, is_outer: bool, like: Array) -> Array:
        """Broadcasts one per-token statistic of the outer or inner tile to the shape of `like`."""

    def count_stats(self, ref: Any, is_outer: bool) -> int: ...

    def apply_if_masked(self, function: Callable[[Array], Array], scores: Array) -> Array:
        """Returns `function(scores)`, or may return `scores` if no score of the pair is masked."""

    def load_labels(self) -> Array:
        """Returns the pair's edge labels as int32."""

    def scan_labels(self, body: Callable[[Any, Array], Array], carry: Array) -> Array:
        """Applies `carry = body(label, carry)` for at least the labels that the pair has."""


@dataclasses.dataclass(frozen=True)
class KernelBody(abc.ABC):
    """Its state is one [tile_size, dim] accumulator for each of `output_dims`, then row vectors."""

    scale: float
    output_dims: tuple[int, ...]

    @property
    def initial_row_state(self) -> tuple[float, ...]:
        return ()

    @property
    def returns_lse(self) -> bool:
        return bool(self.initial_row_state)

    def get_output_types(self, dtype: Any) -> list[tuple[int, Any]]:
        """The last dimension and the dtype of each output tensor, for inputs of `dtype`."""
        return [(dim, dtype) for dim in self.output_dims]

    @abc.abstractmethod
    def accumulate_tile(
        self, ops: TileOps, state: Sequence[Array], outer: Operands, inner: Operands
    ) -> list[Array]: ...

    @abc.abstractmethod
    def finalize_state(self, ops: Any, state: Sequence[Array]) -> list[Array]:
        """Returns one tensor for each of `output_dims`, and then the lse if `returns_lse`."""


def _mask_scores(
    ops: TileOps, scores: Array, queries: Operands, keys: Operands, is_query_outer: bool
) -> Array:
    """Adds any edge bias to the unscaled `scores`, and sets masked scores to MASK_VALUE."""

    def apply_mask(scores: Array) -> Array:
        position = ops.load_stat(keys.mask, 0, not is_query_outer, scores)
        start, stop, *excluded = (
            ops.load_stat(queries.mask, index, is_query_outer, scores)
            for index in range(ops.count_stats(queries.mask, is_query_outer))
        )
        is_visible = (start <= position) & (position < stop)
        if excluded:
            is_visible &= (position < excluded[0]) | (excluded[1] <= position)
        return jnp.where(is_visible, scores, MASK_VALUE)

    def add_label_bias(label: Any, scores: Array) -> Array:
        bias = ops.load_stat(queries.label_logits, label, is_query_outer, scores)
        return jnp.where(labels == label, scores + bias, scores)

    if queries.label_logits is not None:
        labels = ops.load_labels()
        scores = ops.scan_labels(add_label_bias, jnp.where(labels < 0, MASK_VALUE, scores))
    return ops.apply_if_masked(apply_mask, scores)


class Forward(KernelBody):
    """Online softmax over the key tiles of one query tile. Returns the output and the lse."""

    @property
    def initial_row_state(self) -> tuple[float, ...]:
        # row_max starts above a masked logit, so probs are 0 in a fully masked row.
        return MASK_VALUE * self.scale * LOG2_E / 2, 0.0

    def accumulate_tile(
        self, ops: TileOps, state: Sequence[Array], outer: Operands, inner: Operands
    ) -> list[Array]:
        (out, prev_row_max, row_sum), (k, v) = state, inner.tensors
        scores = _mask_scores(ops, ops.dot_qk(outer.tensors[0], k), outer, inner, True)
        log2_scale = self.scale * LOG2_E
        row_max = jnp.maximum(prev_row_max, ops.reduce_rows(jnp.max, scores) * log2_scale)
        probs = jnp.exp2(scores * log2_scale - ops.broadcast_rows(row_max, scores))
        correction = jnp.exp2(prev_row_max - row_max)
        row_sum = row_sum * correction + ops.reduce_rows(jnp.sum, probs)
        (out,) = ops.dot_pv([out * ops.broadcast_rows(correction, out)], [probs], [v])
        return [out, row_max, row_sum]

    def finalize_state(self, ops: Any, state: Sequence[Array]) -> list[Array]:
        out, row_max, row_sum = state
        divisor = jnp.where(row_sum > 0, row_sum, 1.0)
        lse = jnp.where(row_sum > 0, row_max * (1 / LOG2_E) + jnp.log(divisor), MASK_VALUE)
        return [out * ops.broadcast_rows(1 / divisor, out), lse]


class _Backward(KernelBody):
    def _recompute_probs(
        self, ops: TileOps, outer: Operands, inner: Operands, is_query_outer: bool
    ) -> tuple[Array, Array]:
        """Returns the probabilities, and the gradient of the scaled logits."""
        queries, keys = (outer, inner) if is_query_outer else (inner, outer)
        scores = ops.dot_qk(outer.tensors[0], inner.tensors[0])
        scores = _mask_scores(ops, scores, queries, keys, is_query_outer)
        lse = ops.load_stat(queries.softmax_stats, 0, is_query_outer, scores)
        probs = jnp.exp2(scores * (self.scale * LOG2_E) - lse)
        d_probs = ops.dot_qk(outer.tensors[1], inner.tensors[1])
        delta = ops.load_stat(queries.softmax_stats, 1, is_query_outer, scores)
        return probs, probs * (d_probs - delta)

    def finalize_state(self, ops: Any, state: Sequence[Array]) -> list[Array]:
        return [state[0] * self.scale, *state[1:]]


class BackwardDq(_Backward):
    """Returns dq and, under an edge bias, the gradient of the bias with one column per label."""

    def get_output_types(self, dtype: Any) -> list[tuple[int, Any]]:
        return list(zip(self.output_dims, (dtype, jnp.dtype(jnp.float32)), strict=False))

    def accumulate_tile(
        self, ops: TileOps, state: Sequence[Array], outer: Operands, inner: Operands
    ) -> list[Array]:
        _, d_logits = self._recompute_probs(ops, outer, inner, True)

        def accumulate_label(label: Any, d_bias: Array) -> Array:
            total = ops.reduce_rows(jnp.sum, jnp.where(labels == label, d_logits, 0.0))
            is_label = lax.broadcasted_iota(jnp.int32, d_bias.shape, 1) == label
            return jnp.where(is_label, d_bias + ops.broadcast_rows(total, d_bias), d_bias)

        d_biases = []
        if outer.label_logits is not None:
            labels = ops.load_labels()
            d_biases = [ops.scan_labels(accumulate_label, state[1])]
        return ops.dot_pv(state[:1], [d_logits], inner.tensors[:1]) + d_biases


class BackwardDkv(_Backward):
    """Returns dk and dv. The outer tile holds keys, so the scores are transposed."""

    def accumulate_tile(
        self, ops: TileOps, state: Sequence[Array], outer: Operands, inner: Operands
    ) -> list[Array]:
        probs, d_logits = self._recompute_probs(ops, outer, inner, False)
        return ops.dot_pv(state, [d_logits, probs], inner.tensors)
