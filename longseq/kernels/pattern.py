"""The kernel interface: the attention mask `Pattern`, and the result `AttentionOutput`.

Axes, here and throughout: B batch, L length (Q of queries, K of keys), H heads, D head dimension,
E width, N blocks, S slots of a block table. `#B` may also be 1, to be shared by the batch.

Under grouped-query attention k and v have H / g heads, and query head h reads their head h // g.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from longseq.kernels.cpu import scale_rows

# The logit of a masked key. It is finite, so that a fully masked row produces no NaN.
MASK_VALUE = -1e30
NO_BLOCK = -1


class Span(NamedTuple):
    """For each query, the keys from `start` up to but excluding `stop`."""

    start: Int[Array, "#B Q"]
    stop: Int[Array, "#B Q"]

    @classmethod
    def causal(cls, length: int) -> "Span":
        positions = jnp.arange(length)[None]
        return cls(jnp.zeros_like(positions), positions + 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EdgeBias:
    """Adds `logits[b, q, h, t]` to the logit of each (query, key) edge with the label t.

    A label of -1 masks its edge. It needs a Pattern whose `table` lists no block twice in a row.

    Attributes:
      labels: for each query and each key of its table row, in the order of the slots.
      global_labels: for each query of the global blocks and each key; None if there are none.
      repeated_labels: the labels that may occur on several edges of one query. None allows any.
    """

    logits: Float[Array, "B Q H T"]
    labels: Int[Array, "#B Q S*block_size"]
    global_labels: Int[Array, "#B global_queries K"] | None = None
    repeated_labels: tuple[int, ...] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )

    def replace_logits(self, logits: Any) -> "EdgeBias":
        return dataclasses.replace(self, logits=logits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """A structured attention mask. A query attends to a key if every non-None field allows it.

    Attributes:
      query_mask: False for padding queries, which attend to no key.
      key_mask: False for padding keys, which no query attends to.
      within: the range of keys to which a query is restricted.
      outside: a range of keys that is masked for a query.
      table: the key blocks of each query block, with NO_BLOCK in unused slots. A block that
        is listed twice counts twice.
      block_size: tokens in a block of `table`.
      global_blocks: leading query blocks to which `table` does not apply.
      expected_keys_per_query: the approximate size of `within`, if known. It affects only speed.
      edge_bias: a differentiable bias on the logits.
      causal: masks the keys after each query's index. A Backend folds it into `within`.
      right_padded: a guarantee that no valid key follows padding, which cuDNN requires.
      has_empty_chunks: `within` may be empty for long runs of queries. It affects only speed.
    """

    query_mask: Bool[Array, "#B Q"] | None = None
    key_mask: Bool[Array, "#B K"] | None = None
    within: Span | None = None
    outside: Span | None = None
    table: Int[Array, "#B #H N S"] | None = None
    block_size: int = dataclasses.field(default=0, metadata={"static": True})
    global_blocks: int = dataclasses.field(default=0, metadata={"static": True})
    expected_keys_per_query: int | None = dataclasses.field(default=None, metadata={"static": True})
    edge_bias: EdgeBias | None = None
    causal: bool = dataclasses.field(default=False, metadata={"static": True})
    right_padded: bool = dataclasses.field(default=False, metadata={"static": True})
    has_empty_chunks: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def is_dense(self) -> bool:
        """Whether only padding and `causal` mask any key."""
        return all(x is None for x in (self.within, self.outside, self.table, self.edge_bias))

    def fold_causal_mask(self, query_count: int) -> "Pattern":
        """Returns the equivalent pattern whose `causal` is False."""
        if not self.causal:
            return self
        within = Span.causal(query_count)
        if self.within is not None:
            within = Span(self.within.start, jnp.minimum(self.within.stop, within.stop))
        return dataclasses.replace(self, within=within, causal=False)


class AttentionOutput(NamedTuple):
    """Attention over a subset of keys. A fully masked query has `out` 0 and `lse` MASK_VALUE."""

    out: Float[Array, "B Q H D"]
    lse: Float[Array, "B Q H"]

    def add_logit_bias(self, bias: Float[Array, "#B #Q #H"]) -> "AttentionOutput":
        """Returns the result of adding `bias` to all logits of a query."""
        return AttentionOutput(
            self.out, jnp.where(self.lse > MASK_VALUE / 2, self.lse + bias, MASK_VALUE)
        )

    def mask_queries(self, mask: Bool[Array, "#B Q"] | None) -> "AttentionOutput":
        return AttentionOutput(
            mask_padding(self.out, mask), mask_padding(self.lse, mask, MASK_VALUE)
        )


Kernel = Callable[[Array, Array, Array, Pattern], AttentionOutput]


def mask_padding(x: Array, mask: Bool[Array, "#B L"] | None, fill: float = 0) -> Array:
    """Sets the padding of [B, L, ...] `x` to `fill`, which blocks NaN in values and cotangents."""
    return x if mask is None else jnp.where(mask.reshape(mask.shape + (1,) * (x.ndim - 2)), x, fill)


def merge(*parts: AttentionOutput) -> AttentionOutput:
    """Combines attention over disjoint key sets into the exact softmax over their union."""
    if len(parts) == 1:
        return parts[0]
    max_lse = jax.lax.stop_gradient(jnp.stack([part.lse for part in parts]).max(0))
    row_sums = [jnp.exp(part.lse - max_lse) for part in parts]
    total_sum = jnp.asarray(sum(row_sums))
    out = sum(
        scale_rows(part.out, row_sum / total_sum)
        for row_sum, part in zip(row_sums, parts, strict=True)
    )
    return AttentionOutput(jnp.asarray(out, parts[0].out.dtype), max_lse + jnp.log(total_sum))
