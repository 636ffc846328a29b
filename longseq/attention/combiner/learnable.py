"""The learnable plan: the query's cluster is direct, and other clusters are regions.

Tokens are assigned to the nearest centroid. If causal, clusters are truncated at the query.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from longseq.attention import routing
from longseq.attention.combiner import ops
from longseq.attention.combiner.ops import (
    KeyValues,
    PlanContext,
    attend_masked,
    concatenate_kv,
    from_blocks,
    gather_tokens,
    segmented_cummax,
    to_blocks,
)
from longseq.kernels import AttentionOutput, Span, merge
from longseq.kernels.xla_tiling import BatchHeadSlice, map_batch_heads


def _compute_routing_vectors(q: Array, k: Array) -> Array:
    """Returns q + k, since a token has one cluster as both query and key."""
    return lax.stop_gradient(q.astype(jnp.float32) + k)


def assign_clusters(
    q: Array, k: Array, centroids: Float[Array, "H P D"], mask: Bool[Array, "#B L"]
) -> Int[Array, "B L H"]:
    """Returns each token's cluster id. Padding gets P."""
    q, k, centroids = lax.stop_gradient((q, k, centroids.swapaxes(0, 1)[None]))

    def assign_group(group: BatchHeadSlice) -> Array:
        x = _compute_routing_vectors(group.read(q), group.read(k))
        return routing.find_nearest_centroid(x, group.read(centroids), group.read(mask[:, :, None]))

    return map_batch_heads(
        assign_group, lax.full_like(q, 0, jnp.int32, q.shape[:3]), ops.get_group_size(q)
    )


def compute_centroid_sums(
    q: Array, k: Array, centroids: Array, mask: Array
) -> Float[Array, "B H P D"]:
    clusters = centroids.shape[1]
    # Padding's id is out of range, so segment_sum drops it.
    sum_by_cluster = jax.vmap(jax.vmap(lambda x, ids: jax.ops.segment_sum(x, ids, clusters), 1))
    return sum_by_cluster(
        routing.l2_normalize(_compute_routing_vectors(q, k)), assign_clusters(q, k, centroids, mask)
    )


def attend(
    context: PlanContext, q: Array, tokens: KeyValues, ids: Int[Array, "G L"]
) -> AttentionOutput:
    ids = jnp.where(tokens.mask, ids, context.clusters)  # Padding arrives as 0.
    permutation = routing.SortPermutation.from_ids(ids)
    queries, members = jax.tree.map(permutation.sort, (q, tokens))
    start, stop = permutation.get_cluster_ranges()
    if context.causal:
        stop = jnp.arange(1, q.shape[1] + 1)
    # An empty range lets the kernel skip padding, which may be the largest cluster.
    cluster_range = Span(start, jnp.where(members.mask, stop, start))
    attend_cluster = functools.partial(
        context.attend,
        keys=members,
        within=cluster_range,
        expected_keys_per_query=q.shape[1] // context.clusters,
    )
    direct = jax.tree.map(permutation.unsort, attend_cluster(queries))
    if not context.summaries:
        return direct
    if not context.causal:
        regions = _summarize_regions(context, queries, members, permutation.ids)
        return merge(direct, context.attend_other_blocks(q, regions, ids))
    region_query, region_key = (segmented_cummax(x, permutation.ids) for x in (queries, members.k))
    region_value = attend_cluster(region_query).out
    summaries = KeyValues(
        permutation.unsort(region_key), permutation.unsort(region_value), tokens.mask
    )
    return merge(direct, _attend_latest_summaries(q, summaries, ids, permutation, context.clusters))


def _summarize_regions(context: PlanContext, q: Array, members: KeyValues, ids: Array) -> KeyValues:
    """Returns one summary per cluster, from tokens sorted by `ids`."""
    cluster_ids = jnp.arange(context.clusters + 1)
    boundaries = jax.vmap(jnp.searchsorted, (0, None))(ids, cluster_ids)
    ranges = Span(boundaries[:, :-1], boundaries[:, 1:])
    last = (ranges.stop - 1).clip(0)
    region_query, region_key = (
        gather_tokens(segmented_cummax(x, ids), last) for x in (q, members.k)
    )
    region_value = context.attend(region_query, members, ranges).out
    return KeyValues(region_key, region_value, ranges.start < ranges.stop)


def _attend_latest_summaries(
    q: Array, summaries: KeyValues, ids: Array, permutation: routing.SortPermutation, clusters: int
) -> AttentionOutput:
    """Attends to each other cluster's summary at its last token before the query.

    A tile of P queries has 2P candidates: P carried from earlier tiles, and P from its tokens.
    """
    length = q.shape[1]
    position = to_blocks(jnp.broadcast_to(jnp.arange(length), ids.shape), clusters)
    ids, mask = to_blocks((ids, summaries.mask), clusters)
    is_member = (ids[..., None] == jnp.arange(clusters)) & mask[..., None]
    latest = jnp.where(is_member, position[..., None], -1).max(2)
    carried_positions = jnp.roll(lax.cummax(latest, 1), 1, 1).at[:, 0].set(-1)
    carried_summaries = gather_tokens(summaries, carried_positions.clip(0))
    keys = concatenate_kv(
        carried_summaries._replace(mask=carried_positions >= 0), to_blocks(summaries, clusters)
    )

    # A summary is valid until its cluster's next token, which attends to it directly.
    has_next = permutation.ids == jnp.roll(permutation.ids, -1, 1).at[:, -1].set(-1)
    next_member = permutation.unsort(
        jnp.where(has_next, jnp.roll(permutation.order, -1, 1), length)
    )
    start_positions = jnp.concatenate([carried_positions.clip(0), position], 2)
    stop_positions = gather_tokens(next_member, start_positions)
    is_current = (start_positions[:, :, None] < position[..., None]) & (
        position[..., None] < stop_positions[:, :, None]
    )
    return from_blocks(attend_masked(to_blocks(q, clusters), keys, is_current), length)
