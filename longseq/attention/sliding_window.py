"""Sliding-window attention with optional global tokens, as in Longformer (Beltagy et al., 2020)."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from longseq.attention.base import AttentionContext, Scheme, SegmentAlignment, list_key_range
from longseq.attention.local import attend_in_band
from longseq.errors import require_at_least
from longseq.kernels import AttentionOutput, Pattern, Span, merge


@dataclasses.dataclass(frozen=True)
class SlidingWindow(Scheme):
    """Query i attends to the keys j with |i - j| <= `radius`.

    The tokens in the input `global_indices` attend to every token, and every token attends to them.
    Global queries use the inputs `global_q`, `global_k` and `global_v` instead of q, k and v.

    Attributes:
      global_projections: whether a model has a second set of projections for those three inputs.
    """

    name = "sliding_window"
    supports_grouped_queries = True
    segment_alignment = SegmentAlignment()

    radius: int = 256
    global_projections: bool = False

    def __post_init__(self) -> None:
        require_at_least(self, 0, "radius")

    def get_document_start(self, length: int) -> int:
        return length

    def get_input_shapes(
        self, batch_size: int, length: int, head_count: int, head_dim: int
    ) -> dict[str, tuple]:
        return {
            "global_indices": (batch_size, None),
            "global_q": (batch_size, length, head_count, head_dim),
            "global_k": (batch_size, length, None, head_dim),
            "global_v": (batch_size, length, None, None),
        }

    def list_causal_keys(
        self, positions: Int[Array, "B"], length: int, layer: int, head_count: int
    ) -> list[Int[Array, "B 1 N"]]:
        radius = min(self.radius, length)
        return [list_key_range(positions - radius, radius + 1)]

    def keys_per_query(self, length: int, causal: bool) -> float:
        return min((2 - causal) * self.radius + 1, length / (1 + causal))

    def attend(self, q: Array, k: Array, v: Array, context: AttentionContext) -> AttentionOutput:
        indices = context.inputs.get("global_indices", jnp.zeros(0))
        if not indices.size:
            return self._attend_in_window(q, k, v, context, context.mask)
        is_global = _mark_indices(indices, q.shape[1]) & context.mask
        # Sorted and without duplicates. An unused slot has the index L.
        sort_indices = jax.vmap(lambda x: jnp.nonzero(x, size=indices.shape[1], fill_value=len(x)))
        (indices,) = sort_indices(is_global)
        is_used, example = indices < q.shape[1], jnp.arange(len(q))[:, None]

        def gather_globals(x: Array) -> Array:
            return x.at[example, indices].get(mode="clip")

        def make_range(bounds: Span | None, causal_stop: Array) -> Span | None:
            if not context.causal:
                return bounds
            start = bounds.start if bounds else jnp.zeros_like(causal_stop)
            return Span(start, jnp.minimum(bounds.stop, causal_stop) if bounds else causal_stop)

        def count_globals_before(stops: Array) -> Array:
            return jnp.take_along_axis(jnp.pad(is_global.cumsum(1), [(0, 0), (1, 0)]), stops, 1)

        global_ranges = jax.tree.map(count_globals_before, context.segments)
        pattern = Pattern(context.mask, is_used, make_range(global_ranges, is_global.cumsum(1)))
        output = merge(
            self._attend_in_window(q, k, v, context, context.mask & ~is_global),
            context.kernel(q, gather_globals(k), gather_globals(v), pattern),
        )
        q, k, v = (
            context.inputs.get(f"global_{name}", x).astype(x.dtype)
            for name, x in zip("qkv", (q, k, v), strict=True)
        )
        segments = jax.tree.map(lambda x: gather_globals(x) * is_used, context.segments)
        pattern = Pattern(is_used, context.mask, make_range(segments, indices + 1))
        return jax.tree.map(
            lambda x, rows: x.at[example, indices].set(rows, mode="drop"),
            output,
            context.kernel(gather_globals(q), k, v, pattern),
        )

    def _attend_in_window(
        self, q: Array, k: Array, v: Array, context: AttentionContext, mask: Bool[Array, "#B L"]
    ) -> AttentionOutput:
        context, radius = dataclasses.replace(context, mask=mask), min(self.radius, q.shape[1])
        positions, right_radius = jnp.arange(q.shape[1])[None], 0 if context.causal else radius
        span = Span(positions - radius, positions + right_radius + 1)
        return attend_in_band(q, k, v, context, span, radius, right_radius)


def _mark_indices(indices: Int[Array, "B G"], length: int) -> Bool[Array, "B L"]:
    """A comparison is fastest for a few indices, but is quadratic in a packed sequence's."""
    if indices.shape[1] < length:
        return (indices[..., None] == jnp.arange(length)).any(1)
    index = jnp.arange(len(indices))[:, None], jnp.where(indices < 0, length, indices)
    return jnp.zeros((len(indices), length), bool).at[index].set(True, mode="drop")
