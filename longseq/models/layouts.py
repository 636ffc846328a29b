"""How an encoder arranges a batch's tokens for its layers: as they are, or in windows."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from longseq import sharding
from longseq.array_ops import pad_to_multiple
from longseq.attention import Dense
from longseq.attention.segments import find_segments, get_positions
from longseq.attention.windows import BlockDiagonalAttention, GatherIndex, Prefix, WindowLayout
from longseq.kernels import GPU_TILE_SIZE, Span
from longseq.models.branches import Branch, SchemeBranch
from longseq.models.config import ModelConfig
from longseq.models.embeddings import Embeddings

Batch = Mapping[str, Array]
LayerFn = Callable[[Array, Sequence[Branch], Array, PRNGKeyArray | None], Array]


class WindowStarts(NamedTuple):
    """The state of each window's first token, which is a copy of [CLS], and its length.

    In packed sequences K is L, and the positions that start no window have the length 0.
    """

    states: Float[Array, "B K E"]
    token_counts: Int[Array, "B K"]


class EncoderOutput(NamedTuple):
    hidden_states: Float[Array, "B L E"]
    global_hidden_states: Float[Array, "B G E"] | None = None
    window_starts: WindowStarts | None = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """One position for each token. `branch` is the first attention branch of every layer."""

    batch: Batch
    branch: SchemeBranch
    extra_branches: tuple[Branch, ...] = dataclasses.field(default=(), kw_only=True)

    def embed_batch(self, embeddings: Embeddings) -> Array:
        return embeddings(self.batch["ids"], self.branch.positions, self._get_token_type_ids())

    def apply_layer(
        self, layer: LayerFn, x: Array, index: Array, key: PRNGKeyArray | None
    ) -> Array:
        return layer(x, (self.branch, *self.extra_branches), index, key)

    def restore_tokens(self, x: Array) -> EncoderOutput:
        return EncoderOutput(x)

    def arrange_tokens(self, states: EncoderOutput) -> Array:
        """The inverse of `restore_tokens`."""
        return states.hidden_states

    def _get_token_type_ids(self) -> Array:
        return self.batch.get("segments", jnp.zeros_like(self.batch["ids"]))


@dataclasses.dataclass(frozen=True)
class WindowedLayout(Layout):
    """Positions restart in each window. Overlapping copies are averaged after each layer."""

    windows: WindowLayout

    def embed_batch(self, embeddings: Embeddings) -> Array:
        windows = self.windows
        ids, type_ids = map(windows.tokens.gather, (self.batch["ids"], self._get_token_type_ids()))
        return embeddings(ids, windows.positions, type_ids, windows.window_ids)

    def apply_layer(
        self, layer: LayerFn, x: Array, index: Array, key: PRNGKeyArray | None
    ) -> Array:
        x, deduplicated = super().apply_layer(layer, x, index, key), self.windows.deduplicated
        return deduplicated.gather(deduplicated.scatter_mean(x)) if self.windows.has_overlap else x

    def restore_tokens(self, x: Array) -> EncoderOutput:
        windows = self.windows
        mask = pad_to_multiple(windows.mask, windows.width).reshape(len(x), -1, windows.width)
        starts = WindowStarts(x[:, :: windows.width], mask.sum(2))
        return EncoderOutput(windows.tokens.scatter_mean(x), window_starts=starts)

    def arrange_tokens(self, states: EncoderOutput) -> Array:
        return self.windows.tokens.gather(states.hidden_states)


@dataclasses.dataclass(frozen=True)
class PackedWindowLayout(Layout):
    """The windows of packed documents, without padding. A document starts where its tokens do."""

    tokens: GatherIndex

    def embed_batch(self, embeddings: Embeddings) -> Array:
        ids, type_ids = map(self.tokens.gather, (self.batch["ids"], self._get_token_type_ids()))
        window_ids = (self.batch["window_numbers"] - 1).clip(0)
        return embeddings(ids, self.branch.positions, type_ids, window_ids)

    def restore_tokens(self, x: Array) -> EncoderOutput:
        assert self.branch.segments
        start, stop = self.branch.segments
        starts = WindowStarts(x, jnp.where(self.branch.positions == 0, stop - start, 0))
        return EncoderOutput(self.tokens.scatter_mean(x), window_starts=starts)

    def arrange_tokens(self, states: EncoderOutput) -> Array:
        return self.tokens.gather(states.hidden_states)


@dataclasses.dataclass(frozen=True)
class OverrideLayout(Layout):
    """Runs a layer on the plain token sequence, between layers that use `outer`."""

    outer: Layout

    def apply_layer(
        self, layer: LayerFn, x: Array, index: Array, key: PRNGKeyArray | None
    ) -> Array:
        states = self.outer.restore_tokens(x)
        x = super().apply_layer(layer, states.hidden_states, index, key)
        return self.outer.arrange_tokens(states._replace(hidden_states=x))


def create_windowed_layout(
    config: ModelConfig, batch: Batch, causal: bool, window_size: int, overlap: int = 0
) -> WindowedLayout:
    """Each window repeats the batch's `prefix`, or else [CLS]. Any `window_stops` end them."""
    prefix = Prefix(0, 0) if causal else Prefix(1, 1)
    if "prefix" in batch:
        prefix = Prefix(batch["prefix"].shape[1], batch["prefix"].sum(1))
    # Full tiles save the GPU kernel a padded copy of q, k and v in every layer.
    options = prefix, config.source_length, GPU_TILE_SIZE if config.kernel.is_fused_gpu else 1
    if "window_stops" in batch:
        windows = WindowLayout.create_from_stops(batch["mask"], batch["window_stops"], *options)
    else:
        windows = WindowLayout.create_sliding(batch["mask"], window_size, overlap, causal, *options)
    tokens, deduplicated = (
        _ShardedGatherIndex(**vars(x)) for x in (windows.tokens, windows.deduplicated)
    )
    windows = dataclasses.replace(windows, tokens=tokens, deduplicated=deduplicated)
    branch = SchemeBranch(
        config,
        BlockDiagonalAttention(windows.width),
        windows.mask,
        windows.positions,
        causal,
        token_indices=tokens.index,
        right_padded=True,
    )
    return WindowedLayout(batch, branch, windows)


def create_packed_window_layout(
    config: ModelConfig, batch: Batch, causal: bool
) -> PackedWindowLayout:
    numbers, length = batch["window_numbers"], batch["ids"].shape[1]
    mask = numbers > 0
    segments = find_segments(2 * batch["segment_ids"] + numbers % 2, mask)
    # A window that repeats its prefix and [SEP] follows one that is more than half full.
    repeated_count = config.source_length // 2 + 1 if "prefix" in batch else 2
    max_duplicates = min(2 * length // config.source_length * repeated_count, length)
    index = GatherIndex.create(batch["window_tokens"], mask, length, max_duplicates * (not causal))
    branch = SchemeBranch(
        config, Dense(), mask, get_positions(segments, length), causal, segments=segments
    )
    return PackedWindowLayout(batch, branch, _ShardedGatherIndex(**vars(index)))


def find_batch_segments(batch: Batch) -> Span | None:
    return find_segments(batch["segment_ids"], batch["mask"]) if "segment_ids" in batch else None


class _ShardedGatherIndex(GatherIndex):
    """For activations that may be sharded along the sequence."""

    def gather(self, inputs: Array) -> Array:
        return self._call_sharded(GatherIndex.gather, inputs)

    def scatter_mean(self, outputs: Array) -> Array:
        return self._call_sharded(GatherIndex.scatter_mean, outputs)

    def _call_sharded(self, method: Callable[[GatherIndex, Array], Array], x: Array) -> Array:
        index = GatherIndex(**vars(self))
        return sharding.shard_map_over_features(lambda x, index: method(index, x), x, index)
