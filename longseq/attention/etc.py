"""BigBird-ETC (Ainslie et al., 2020): extra global tokens, and a learned term per edge label."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from longseq.attention.base import AttentionContext, Scheme
from longseq.attention.local import choose_block_size, make_band_table
from longseq.errors import SettingError, require_at_least
from longseq.kernels import NO_BLOCK, AttentionOutput, EdgeBias
from longseq.kernels.pattern import mask_padding

_TOKENS_PER_GLOBAL = 16
# Every block has edges to the globals, so a small radius must not make the blocks tiny.
_MIN_BLOCK_SIZE = 8


@dataclasses.dataclass(frozen=True)
class ETC(Scheme):
    """Global attention for the first `global_tokens` tokens, and local for the long input.

    The logit of an edge with label t is (q . (k + label_vectors[t]) + label_biases[t]) / sqrt(D).
    Global-to-global and long-to-long edges are labelled by clipped distance, other edges by
    `members` [B, global tokens, long tokens]. All three inputs default to 0.

    Attributes:
      global_tokens: the maximum number of global tokens per document.
      radius: the local attention radius of the long input, in tokens.
      max_distance: the distance at which relative positions are clipped.
      hard_mask: restricts global-to-long attention to the edges in `members`.
    """

    name = "etc"
    supports_grouped_queries = True

    global_tokens: int = 256
    radius: int = 84
    max_distance: int = 12
    hard_mask: bool = False

    def __post_init__(self) -> None:
        require_at_least(self, 1, "global_tokens", "max_distance")
        require_at_least(self, 0, "radius")

    @property
    def labels(self) -> int:
        return 2 * self.max_distance + 3

    def get_default_global_count(self, length: int) -> int:
        """Returns a global token count proportional to `length`, at most `global_tokens`."""
        return min(self.global_tokens, max(length // _TOKENS_PER_GLOBAL, 1))

    def check_causal(self) -> None:
        raise SettingError(
            "scheme", "'etc' cannot be causal, since global tokens attend to all positions"
        )

    def get_document_start(self, length: int) -> int:
        return min(self.global_tokens, length)

    def align_inputs(
        self, inputs: dict[str, Array], align: Callable[[Array], Array], order: Int[Array, "B L"]
    ) -> dict[str, Array]:
        inputs = super().align_inputs(inputs, align, order)
        if "members" not in inputs:
            return inputs
        start = self.get_document_start(order.shape[1])
        long_indices = order[:, None, start:] - start
        return inputs | {"members": jnp.take_along_axis(inputs["members"], long_indices, 2)}

    def get_input_shapes(
        self, batch_size: int, length: int, head_count: int, head_dim: int
    ) -> dict[str, tuple]:
        global_count = min(self.global_tokens, length)
        return {
            "members": (batch_size, global_count, length - global_count),
            "label_vectors": (head_count, self.labels, head_dim),
            "label_biases": (head_count, self.labels),
        }

    def sample_inputs(
        self, rng: np.random.Generator, batch_size: int, length: int, head_count: int, head_dim: int
    ) -> dict[str, np.ndarray]:
        shapes = self.get_input_shapes(batch_size, length, head_count, head_dim)
        inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        return inputs | {"members": inputs["members"] > 1}

    def keys_per_query(self, length: int, causal: bool) -> float:
        return min(2 * (self.get_default_global_count(length) + self.radius) + 1, length)

    def attend(self, q: Array, k: Array, v: Array, context: AttentionContext) -> AttentionOutput:
        shapes = self.get_input_shapes(*q.shape)
        members, vectors, biases = (context.inputs.get(n, jnp.zeros(s)) for n, s in shapes.items())
        length, global_count = q.shape[1], members.shape[1]
        finite_q = q if context.kernel.finite_padding else mask_padding(q, context.mask)
        logits = jnp.einsum(
            "BLHD,HTD->BLHT", finite_q, vectors.astype(q.dtype), preferred_element_type=jnp.float32
        )
        logits = (logits + biases) * q.shape[-1] ** -0.5

        radius = min(self.radius, length)
        block_size = choose_block_size(context, max(radius, _MIN_BLOCK_SIZE))
        global_blocks = math.ceil(global_count / block_size)
        band = make_band_table(length, block_size, radius, radius)
        global_table = jnp.broadcast_to(jnp.arange(global_blocks), (len(band), global_blocks))
        table = jnp.concatenate([global_table, jnp.where(band < global_blocks, NO_BLOCK, band)], 1)

        positions, members = jnp.arange(length), members.astype(bool)
        key_positions = (table[..., None] * block_size + jnp.arange(block_size)).reshape(
            len(table), -1
        )
        labels = self._label_edges(positions, key_positions[positions // block_size], members)
        global_queries = positions[: global_blocks * block_size]
        global_labels = self._label_edges(global_queries, positions[None], members)
        repeated_labels = self.max_distance, *range(2 * self.max_distance, self.labels)
        pattern = dataclasses.replace(
            context.pattern,
            table=table[None, None],
            block_size=block_size,
            global_blocks=global_blocks,
            edge_bias=EdgeBias(logits, labels, global_labels, repeated_labels),
        )
        return context.kernel(q, k, v, pattern)

    def _label_edges(
        self, queries: Int[Array, "Q"], keys: Int[Array, "#Q K"], members: Bool[Array, "B G L"]
    ) -> Int[Array, "B Q K"]:
        """Returns the label of each (query, key) edge, or -1 if the edge is masked."""
        queries, global_count = queries[:, None], members.shape[1]
        is_global_query, distance = queries < global_count, jnp.abs(keys - queries)
        distance_labels = jnp.minimum(distance, self.max_distance) + self.max_distance * (
            keys < queries
        )
        distance_labels = jnp.where(
            is_global_query | (distance <= self.radius), distance_labels, -1
        )
        members = jnp.pad(members, [(0, 0), (0, 0), (global_count, 0)])
        edges = jnp.minimum(queries, keys), jnp.maximum(queries, keys)
        is_member = jax.vmap(lambda x: x.at[edges].get(mode="clip"))(members)
        non_member_label = jnp.where(is_global_query & self.hard_mask, -1, self.labels - 1)
        membership_labels = jnp.where(is_member, self.labels - 2, non_member_label)
        labels = jnp.where(
            is_global_query == (keys < global_count), distance_labels, membership_labels
        )
        return labels.astype(jnp.int8 if self.labels <= 127 else jnp.int32)
