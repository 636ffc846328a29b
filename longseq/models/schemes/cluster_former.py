"""Cluster-Former in a model: windowed layers, cluster layers, and their k-means centroids."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from longseq import settings
from longseq.attention import ClusterFormer
from longseq.attention.routing import find_nearest_centroid, l2_normalize, make_random_centroids
from longseq.errors import require
from longseq.models.abstract_model import Buffer, TrainOnlyState
from longseq.models.branches import GatedBranch, SchemeBranch
from longseq.models.layers import gather_tokens
from longseq.models.layouts import Batch, LayerFn, Layout, WindowedLayout, create_windowed_layout
from longseq.models.schemes.base import SchemeAdapter

_KMEANS_ITERATIONS = 10
# One batch of long sequences could fill the memory bank, so each contributes only a sample.
_BATCHES_PER_BANK = 16


def fit_centroids(
    points: Float[Array, "M E"],
    mask: Bool[Array, "M"],
    previous: Float[Array, "P E"],
    key: PRNGKeyArray,
) -> Float[Array, "P E"]:
    """Spherical k-means on normalized `points`, starting from the `previous` centroids.

    Layers adapt to the cluster assignment, so only unused centroids are reinitialized.
    """
    count = len(previous)
    assigned = find_nearest_centroid(points, previous, mask)
    is_used = jnp.zeros((count, 1), bool).at[assigned].set(True, mode="drop")
    _, sampled = jax.lax.top_k(jnp.where(mask, jax.random.uniform(key, mask.shape), -1), count)

    def run_iteration(_: int, centroids: Array) -> Array:
        cluster_ids = find_nearest_centroid(points, centroids, mask)
        sums = jnp.einsum("MP,ME->PE", jax.nn.one_hot(cluster_ids, count), points)
        return jnp.where(sums.any(-1, keepdims=True), l2_normalize(sums), centroids)

    initial = jnp.where(is_used, previous, points[sampled])
    return jax.lax.fori_loop(0, _KMEANS_ITERATIONS, run_iteration, initial)


def sort_centroids(centroids: Float[Array, "P E"]) -> Float[Array, "P E"]:
    """A greedy nearest-neighbor order from the first, since a chunk may span adjacent clusters."""
    similarity = l2_normalize(centroids) @ l2_normalize(centroids).T

    def visit_next(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        current, is_unvisited = carry
        is_unvisited = is_unvisited.at[current].set(False)
        nearest = jnp.where(is_unvisited, similarity[current], -jnp.inf).argmax()
        return (nearest, is_unvisited), current

    initial = jnp.int32(0), jnp.ones(len(centroids), bool)
    return centroids[jax.lax.scan(visit_next, initial, length=len(centroids))[1]]


class MemoryBank(nnx.Module):
    """The centroids of one cluster layer, and the ring buffer of states that they are fitted to."""

    def __init__(self, scheme: ClusterFormer, width: int, layer_index: int) -> None:
        self.scheme = scheme
        initial = make_random_centroids(scheme.seed + layer_index, (scheme.clusters, width))
        self.centroids = Buffer(l2_normalize(jnp.asarray(initial)))
        self.bank = TrainOnlyState(jnp.zeros((scheme.bank_size, width)))
        self.filled = TrainOnlyState(jnp.int32(0))
        self.cursor = TrainOnlyState(jnp.int32(0))

    def enqueue(self, states: Float[Array, "B L E"], mask: Bool[Array, "B L"]) -> None:
        """Overwrites the oldest entries with evenly spaced unmasked states of each example."""
        capacity = self.scheme.bank_size
        sample_count = min(mask.shape[1], math.ceil(capacity / _BATCHES_PER_BANK / len(mask)))
        lengths, sample_ids = mask.sum(1, keepdims=True), jnp.arange(sample_count)
        ranks = ((sample_ids + 0.5) * jnp.maximum(lengths / sample_count, 1)).astype(jnp.int32)
        indices = jax.vmap(jnp.searchsorted)(mask.cumsum(1), ranks + 1)
        samples = gather_tokens(jax.lax.stop_gradient(states), indices)
        samples = l2_normalize(samples).reshape(-1, states.shape[-1])

        is_valid = (sample_ids < lengths).ravel()
        is_valid &= is_valid.cumsum() <= capacity
        slots = jnp.where(is_valid, (self.cursor[...] + is_valid.cumsum() - 1) % capacity, capacity)
        self.bank[...] = self.bank[...].at[slots].set(samples, mode="drop")
        self.cursor[...] = (self.cursor[...] + is_valid.sum()) % capacity
        self.filled[...] = jnp.minimum(self.filled[...] + is_valid.sum(), capacity)

    def update_centroids(self, step: Array) -> None:
        scheme = self.scheme

        def refit_centroids(bank: Array, entry_count: Array, previous: Array) -> Array:
            key = jax.random.fold_in(jax.random.key(scheme.seed), step)
            mask = jnp.arange(len(bank)) < entry_count
            return sort_centroids(fit_centroids(bank, mask, previous, key))

        # Updates at powers of two serve short runs, and track the states while they change fastest.
        is_warmup_update = (step < scheme.refresh_every) & (step & (step - 1) == 0)
        # Evaluation falls on multiples of the interval, when the model has adapted the longest.
        is_periodic_update = (step - 1) % scheme.refresh_every == 0
        is_due = (is_warmup_update | is_periodic_update) & (self.filled[...] >= scheme.clusters)
        operands = self.bank[...], self.filled[...], self.centroids[...]
        self.centroids[...] = jax.lax.cond(is_due, refit_centroids, lambda *x: x[-1], *operands)


class _ClusterLayout(WindowedLayout):
    """Runs a layer on the deduplicated tokens, with `branch` instead of windowed attention."""

    def apply_layer(
        self, layer: LayerFn, x: Array, index: Array, key: PRNGKeyArray | None
    ) -> Array:
        deduplicated = self.windows.deduplicated
        return deduplicated.gather(layer(deduplicated.scatter_mean(x), [self.branch], index, key))


class ClusterFormerAdapter(SchemeAdapter):
    """A cluster layer's edges replace the windows' edges, or join them under context extension."""

    scheme_class = ClusterFormer
    supports_layer_override = False
    window_settings = "window", "stride"

    def __post_init__(self) -> None:
        super().__post_init__()
        with settings.prefix_error_key("model.attention"):
            self.get_routed_layers()
            if self.extension:
                overlap, max_overlap = self.scheme.overlap, self.extension.window_length // 3
                message = f"leaves an overlap of {overlap}, above source_length / 3 = {max_overlap}"
                require(overlap <= max_overlap, "stride", message)

    @classmethod
    def get_scheme_defaults(
        cls, overrides: dict[str, Any], max_length: int, source_length: int
    ) -> dict[str, Any]:
        window_size = overrides.get("window", source_length)
        return dict.fromkeys(cls.window_settings, window_size) if source_length else {}

    def supports_window_stops(self) -> bool:
        if not self.extension:
            return False
        return not self.scheme.overlap and self.scheme.window >= self.extension.window_length

    def create_routing_state(self) -> dict[str, Any]:
        indices = self.get_routed_layers() if self.scheme.routing == "kmeans" else ()
        return {f"layer_{i}": MemoryBank(self.scheme, self.config.width, i) for i in indices}

    def create_layout(self, batch: Batch, causal: bool) -> Layout:
        return create_windowed_layout(
            self.config, batch, causal, self.scheme.window, self.scheme.overlap
        )

    def get_routed_layers(self) -> tuple[int, ...]:
        """Without `cluster_layers`, it counts only the layers that have this scheme."""
        indices = [index for index, x in enumerate(self.config.layer_overrides) if x is None]
        if self.scheme.cluster_layers is None:
            return tuple(indices[rank] for rank in self.scheme.get_routed_layers(len(indices)))
        routed = tuple(self.scheme.get_routed_layers(self.config.num_layers))
        message = f"must be among {indices}, given model.layer_attention; got {routed}"
        require(set(routed) <= set(indices), "cluster_layers", message)
        return routed

    def route_tokens(
        self, layout: Layout, layer_index: int, x: Array, state: nnx.Dict, training: bool
    ) -> Layout:
        if layer_index not in self.get_routed_layers():
            return layout
        assert isinstance(layout, WindowedLayout)
        scheme, windows, inputs = self.scheme, layout.windows, {}
        states, mask = windows.deduplicated.scatter_mean(x), windows.deduplicated.counts > 0
        if scheme.routing == "sparse":
            scheme = dataclasses.replace(scheme, window=windows.period, stride=windows.period)
        elif scheme.routing == "lsh":
            shape = scheme.clusters, self.config.width
            centroids = jnp.asarray(make_random_centroids(scheme.seed + layer_index, shape))
            inputs["groups"] = find_nearest_centroid(states, centroids, mask)
        else:
            bank = state[f"layer_{layer_index}"]
            inputs["groups"] = find_nearest_centroid(states, bank.centroids[...], mask)
            if training:
                bank.enqueue(states, mask)
        positions = windows.deduplicated.scatter_mean(windows.tokens.index.astype(jnp.float32))
        branch = SchemeBranch(
            self.config,
            scheme,
            mask,
            positions.round().astype(jnp.int32),
            layout.branch.causal,
            inputs,
            right_padded=bool(inputs),  # Sorting by cluster moves the padding to the end.
        )
        if not self.extension:
            return _ClusterLayout(layout.batch, branch, windows)
        return dataclasses.replace(
            layout, extra_branches=(GatedBranch(branch, windows.deduplicated),)
        )

    def estimate_layout_length(self, length: int) -> float:
        scheme = self.scheme
        if length <= scheme.window:
            return length
        return length + scheme.overlap * (math.ceil((length - scheme.overlap) / scheme.stride) - 1)

    def estimate_flops(self, length: int, causal: bool) -> float:
        window_keys = min(self.scheme.window, length) / (1 + causal)
        window_flops = self.estimate_layer_flops(self.estimate_layout_length(length), window_keys)
        cluster_keys = self.scheme.keys_per_query(length, causal)
        cluster_flops = self.estimate_layer_flops(length, cluster_keys)
        if self.extension:
            cluster_flops = window_flops + 4 * length * self.config.width * cluster_keys
        routed_count = len(self.get_routed_layers())
        return (self.layer_count - routed_count) * window_flops + routed_count * cluster_flops
