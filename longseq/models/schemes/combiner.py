"""Combiner in a model: the parameters of two of its plans, and direct attention to a question."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from longseq.array_ops import repeat_heads
from longseq.attention import Combiner
from longseq.attention.base import AttentionContext
from longseq.attention.combiner.fixed import summarize_regions
from longseq.attention.combiner.ops import KeyValues, max_pool, to_blocks
from longseq.attention.local import PrefixAttention
from longseq.attention.routing import l2_normalize
from longseq.kernels import AttentionOutput, merge
from longseq.kernels.dropout import apply_dropout
from longseq.models.abstract_model import Buffer, TrainOnlyState
from longseq.models.branches import BranchInputs, SchemeBranch, SchemeParams
from longseq.models.config import ModelConfig
from longseq.models.kv_cache import Cache, CachedAttention, CacheSlots, allocate_slots
from longseq.models.layers import COLUMN_PARALLEL, LayerNorm, create_linear
from longseq.models.layouts import Batch, Layout
from longseq.models.schemes.base import SchemeAdapter

_CENTROID_DECAY = 0.95


class RowKeyParams(SchemeParams):
    """The row-major plan computes each row's summary key from that row's summary value."""

    def __init__(self, config: ModelConfig, scheme: Combiner, rngs: nnx.Rngs) -> None:
        self.scheme, self.dropout = scheme, config.dropout
        query_width = config.num_heads * config.head_dim
        self.row_mix = create_linear(config, query_width, config.width, rngs)
        self.row_norm = LayerNorm(config)
        self.row_key = create_linear(config, config.width, query_width, rngs, COLUMN_PARALLEL)

    def __call__(self, inputs: BranchInputs, branch: SchemeBranch) -> dict[str, Array]:
        x, key_shape = inputs.x, inputs.qkv[1].shape
        values = branch.call_sharded(self.scheme.row_values, inputs.qkv, inputs.layer_index)
        update = self.row_mix(values[..., : key_shape[-1]].reshape(*x.shape[:2], -1))
        keys = self.row_key(self.row_norm(x + apply_dropout(update, self.dropout, inputs.key)))
        return {"row_keys": branch.maybe_apply_rope(keys.reshape(key_shape)), "row_values": values}


class CentroidParams(SchemeParams):
    """The learnable plan's centroids: exponential moving averages of their assigned tokens."""

    def __init__(self, config: ModelConfig, scheme: Combiner, rngs: nnx.Rngs) -> None:
        self.scheme = scheme
        shape = config.num_heads, scheme.clusters, config.head_dim
        self.centroids = Buffer(l2_normalize(jax.random.normal(rngs.params(), shape)))
        self.sums = TrainOnlyState(jnp.zeros(shape))

    def __call__(self, inputs: BranchInputs, branch: SchemeBranch) -> dict[str, Array]:
        extra = {"centroids": self.centroids[...]}
        if inputs.key is not None:
            sums = branch.call_sharded(
                self._compute_sums, inputs.qkv[:2], inputs.layer_index, **extra
            )
            self.sums[...] += sums.sum(0).swapaxes(0, 1)
        return extra

    def _compute_sums(
        self, q: Array, k: Array, context: AttentionContext
    ) -> Float[Array, "B P H D"]:
        return self.scheme.centroid_sums(q, k, context).swapaxes(1, 2)

    def update_centroids(self) -> None:
        update = (1 - _CENTROID_DECAY) * l2_normalize(self.sums[...])
        self.centroids[...] = l2_normalize(_CENTROID_DECAY * self.centroids[...] + update)
        self.sums[...] = jnp.zeros_like(update)


class _SummaryCachedAttention(CachedAttention):
    """The fixed plan. Its cache also has each span's summary key, summary value and pooled query.

    The prompt has one such slot per span. A step's slot summarizes its span up to that step.
    """

    def create_cache(
        self, qkv: tuple[Array, ...], mask: Bool[Array, "B L"], slot_count: int
    ) -> Cache:
        def summarize_spans(q: Array, k: Array, v: Array) -> tuple[Array, ...]:
            queries, spans = to_blocks((q, KeyValues(k, v, mask)), self._span)
            return *summarize_regions(queries, spans)[:2], max_pool(queries, spans.mask)

        per_head = (repeat_heads(x, self.config.num_heads) for x in qkv)
        summaries = jax.vmap(summarize_spans, 2, 2)(*per_head)
        summary_cache = (allocate_slots(x.astype(qkv[0].dtype), slot_count) for x in summaries)
        return *super().create_cache(qkv, mask, slot_count), *summary_cache

    def update_cache(self, qkv: tuple[Array, ...], cache: Cache, slots: CacheSlots) -> Cache:
        token_cache, (q, k, _) = super().update_cache(qkv, cache[:2], slots), qkv
        previous_position = slots.positions[:, None, None] - 1
        is_span_start = (slots.positions % self._span == 0)[:, None, None, None]

        def update_maximum(x: Array, maxima: Array) -> Array:
            previous = slots.read(maxima, previous_position, self._span)[:, :, :, 0]
            return jnp.where(is_span_start, x, jnp.maximum(x, previous))

        key = update_maximum(repeat_heads(k, q.shape[2]), cache[2])
        query = update_maximum(q, cache[4])
        value = self.attend_to_positions(query, token_cache, slots, self.list_keys(slots, 0)[0]).out
        updates = (x.swapaxes(1, 2) for x in (key, value, query))
        return *token_cache, *map(slots.write, cache[2:], updates)

    def attend(
        self, q: Array, cache: Cache, slots: CacheSlots, layer_index: int
    ) -> AttentionOutput:
        direct, last_tokens = self.list_keys(slots, layer_index)
        return merge(
            self.attend_to_positions(q, cache, slots, direct),
            self.attend_to_positions(q, cache[2:], slots, last_tokens, self._span),
        )

    @property
    def _span(self) -> int:
        return cast(Combiner, self.config.attention).span


class CombinerAdapter(SchemeAdapter):
    scheme_class = Combiner

    @property
    def _has_row_keys(self) -> bool:
        return self.scheme.plan == "axial_rowmajor" and self.scheme.summaries

    @property
    def has_params(self) -> bool:
        return self._has_row_keys or self.scheme.plan == "learnable"

    def create_params(self, rngs: nnx.Rngs) -> SchemeParams:
        if self._has_row_keys:
            return RowKeyParams(self.config, self.scheme, rngs)
        if self.scheme.plan == "learnable":
            return CentroidParams(self.config, self.scheme, rngs)
        return SchemeParams()

    def create_layout(self, batch: Batch, causal: bool) -> Layout:
        layout = super().create_layout(batch, causal)
        if self.extension or "prefix" not in batch or not batch["prefix"].size:
            return layout
        prefix_branch = dataclasses.replace(
            layout.branch,
            scheme=PrefixAttention(),
            scheme_inputs={"prefix": batch["prefix"]},
            uses_scheme_params=False,
        )
        return dataclasses.replace(layout, extra_branches=(prefix_branch,))

    def create_cached_attention(self) -> CachedAttention | None:
        attention = super().create_cached_attention()
        has_summaries = attention and self.scheme.summaries
        return _SummaryCachedAttention(self.config) if has_summaries else attention

    def estimate_key_count(self, length: int, causal: bool) -> float:
        # Row keys cost two more projections, and attention within each row.
        row_key_cost = self._has_row_keys * (self.config.width + self.scheme.span)
        return super().estimate_key_count(length, causal) + row_key_cost
