"""Cluster-Former (Wang et al., 2021): attention within chunks of tokens sorted by cluster."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from longseq.attention import routing
from longseq.attention.base import AttentionContext, Scheme
from longseq.attention.local import attend_in_band, attend_in_chunks
from longseq.attention.windows import WindowLayout
from longseq.errors import require, require_at_least, require_choice, require_seed
from longseq.kernels import AttentionOutput, Span


@dataclasses.dataclass(frozen=True)
class ClusterFormer(Scheme):
    """In a model, sliding-window layers with a few cluster layers among them.

    `attend` computes a cluster layer's attention. It routes `states` [B, L, E], by default the
    keys of all heads, to `centroids` [P, E], by default random ones. Or it takes each
    token's centroid as `groups` [B, L].

    Attributes:
      window: document tokens in a window.
      stride: the distance between windows, and the size of a cluster layer's chunks.
      routing: what a cluster layer groups by. "kmeans": fitted centroids; "lsh": random ones;
        "sparse": the offset in the window; "none": nothing, so that all layers are window layers.
      clusters: the number of centroids.
      cluster_layers: their indices from 0; by default at the paper's relative depths.
      bank_size: the capacity of each cluster layer's memory bank for K-means, in hidden states.
      refresh_every: training steps between runs of K-means.
      seed: fixes the random centroids.
    """

    name = "cluster_former"
    supports_grouped_queries = True

    window: int = 256
    stride: int = 224
    routing: str = "kmeans"
    clusters: int = 64
    cluster_layers: tuple[int, ...] | None = None
    bank_size: int = 32_768
    refresh_every: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least(self, 1, "window", "stride", "clusters", "refresh_every")
        require_seed("seed", self.seed)
        require_choice("routing", self.routing, ("kmeans", "lsh", "sparse", "none"))
        require(
            self.stride <= self.window,
            "stride",
            f"must be at most window, {self.window}, or tokens are skipped; got {self.stride}",
        )
        require(
            self.bank_size >= self.clusters,
            "bank_size",
            f"must be at least clusters, {self.clusters}; got {self.bank_size}",
        )
        require(
            self.routing != "none" or not self.cluster_layers,
            "cluster_layers",
            f"must be empty with routing='none', got {self.cluster_layers}",
        )

    @property
    def overlap(self) -> int:
        return self.window - self.stride

    def get_routed_layers(self, num_layers: int) -> list[int]:
        if self.routing == "none":
            return []
        if self.cluster_layers is None:
            return sorted({num_layers * 15 // 24, num_layers * 20 // 24})
        require(
            all(type(i) is int and 0 <= i < num_layers for i in self.cluster_layers),
            "cluster_layers",
            f"must be layer indices from 0 to {num_layers - 1}, got {self.cluster_layers}",
        )
        return sorted(set(self.cluster_layers))

    def get_input_shapes(
        self, batch_size: int, length: int, head_count: int, head_dim: int
    ) -> dict[str, tuple]:
        if self.routing in ("sparse", "none"):
            return {}
        return {
            "states": (batch_size, length, None),
            "centroids": (None, None),
            "groups": (batch_size, length),
        }

    def keys_per_query(self, length: int, causal: bool) -> float:
        key_counts = {"none": self.window**2 / self.stride, "sparse": length / self.stride}
        return min(key_counts.get(self.routing, self.stride), length) / (1 + causal)

    def attend(self, q: Array, k: Array, v: Array, context: AttentionContext) -> AttentionOutput:
        context = dataclasses.replace(context, mask=jnp.broadcast_to(context.mask, q.shape[:2]))
        if self.routing == "none":
            return self._attend_in_windows(q, k, v, context)
        if self.routing == "sparse":
            return attend_in_chunks(q, k, v, context, self.stride, strided=True)
        permutation = routing.SortPermutation.from_ids(self._assign_clusters(k, context))
        q, k, v, mask = map(permutation.sort, (q, k, v, context.mask))
        context = dataclasses.replace(context, mask=mask)
        if context.causal:
            # Chunk boundaries depend on later tokens, so use a sliding window within each cluster.
            stop = jnp.arange(1, q.shape[1] + 1)[None]
            key_range = Span(
                jnp.maximum(permutation.get_cluster_ranges().start, stop - self.stride), stop
            )
            result = attend_in_band(q, k, v, context, key_range, left_radius=self.stride - 1)
        else:
            result = attend_in_chunks(q, k, v, context, self.stride)
        return jax.tree.map(permutation.unsort, result)

    def _assign_clusters(self, k: Array, context: AttentionContext) -> Array:
        if "groups" in context.inputs:
            return jnp.where(
                context.mask, context.inputs["groups"], context.inputs["groups"].max() + 1
            )
        states = context.inputs.get("states", k.reshape(*k.shape[:2], -1))
        state_dim = states.shape[-1]
        centroids = context.inputs.get("centroids")
        if centroids is None:
            centroids = jnp.asarray(
                routing.make_random_centroids(self.seed, (self.clusters, state_dim))
            )
        require(
            centroids.shape[1] == state_dim,
            "centroids",
            f"must have the feature size of states, {state_dim}; got {centroids.shape[1]}",
        )
        return routing.find_nearest_centroid(states, centroids, context.mask)

    def _attend_in_windows(
        self, q: Array, k: Array, v: Array, context: AttentionContext
    ) -> AttentionOutput:
        windows = WindowLayout.create_sliding(
            context.mask, self.window, self.overlap, context.causal
        )
        q, k, v = map(windows.tokens.gather, (q, k, v))
        context = dataclasses.replace(context, mask=windows.mask)
        return jax.tree.map(
            windows.tokens.scatter_mean, attend_in_chunks(q, k, v, context, windows.width)
        )
