"""Combiner from its index sets, for one unpadded document of [L, H, D] arrays.

Nothing here shares code with the scheme. `mask` is False for padding.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.kernels.checks import add_gradient_outputs


def get_index_sets(scheme, i, length, causal, cluster_ids=None):
    """The direct positions of query i, and its regions, which may be empty."""
    support = range(i + 1 if causal else length)
    width = scheme.span
    row, column = divmod(i, width)

    def split_support(label):
        """Partitions the support by `label`; positions labelled None are direct."""
        parts = {}
        for j in support:
            parts.setdefault(label(j), []).append(j)
        return parts.pop(None), list(parts.values())

    def split_off_axis(label):
        return split_support(
            lambda j: None if j // width == row or j % width == column else label(j)
        )

    if scheme.plan in ("fixed", "axial_rowmajor"):
        return split_support(lambda j: None if j // width == row else j // width)
    if scheme.plan == "logsparse":
        # The highest bit in which j differs from i is the level at which they are siblings.
        return split_support(lambda j: (i ^ j).bit_length() or None)
    if scheme.plan == "learnable":
        return split_support(lambda j: None if cluster_ids[j] == cluster_ids[i] else cluster_ids[j])
    direct, columns = split_off_axis(lambda j: j % width)
    _, half_columns = split_off_axis(lambda j: (j % width, j // width < row))
    _, half_rows = split_off_axis(lambda j: (j // width, j % width < column))
    regions = {"axial_vertical": columns, "axial_horizontal": half_rows}
    return direct, regions.get(scheme.plan, half_columns + half_rows)


def get_terms(scheme, i, mask, causal, cluster_ids=None):
    """Returns the index sets without padding and empty regions, or the sparse baseline."""
    direct, regions = get_index_sets(scheme, i, len(mask), causal, cluster_ids)
    direct, *regions = ([j for j in part if mask[j]] for part in (direct, *regions))
    regions = [region for region in regions if region]
    if scheme.summaries:
        return direct, regions
    if scheme.plan in ("fixed", "logsparse"):
        direct += [region[-1] for region in regions]
    if scheme.plan == "axial_rowmajor":
        direct += [j for region in regions for j in region if (i - j) % scheme.span == 0]
    return direct, []


def find_nearest_centroids(scheme, q, k, centroids=None):
    """Returns [H, L] cluster ids. q and k must be concrete."""
    if centroids is None:
        shape = q.shape[1], scheme.clusters, q.shape[2]
        centroids = np.random.RandomState(scheme.seed).standard_normal(shape)
    directions = centroids / np.linalg.norm(centroids, axis=-1, keepdims=True)
    return np.einsum("LHD,HPD->HLP", q + k, directions).argmax(-1)


def make_term_masks(scheme, q, k, causal, mask=None, centroids=None):
    """Returns the softmax terms of every query as masks.

    The masks are `direct` [H, L, L], `regions` [H, L, R, L] and, for row-major only, `regions`
    restricted to the query's column.
    """
    length, heads, _ = q.shape
    mask = np.ones(length, bool) if mask is None else mask
    learnable = scheme.plan == "learnable"
    cluster_ids = find_nearest_centroids(scheme, q, k, centroids) if learnable else [None] * heads
    direct = np.zeros((heads, length, length), bool)
    regions = np.zeros((heads, length, length, length), bool)
    for head in range(heads):
        for i in np.flatnonzero(mask):
            direct_indices, query_regions = get_terms(
                scheme, int(i), mask, causal, cluster_ids[head]
            )
            direct[head, i, direct_indices] = True
            for region_index, region in enumerate(query_regions):
                regions[head, i, region_index, region] = True
    column = np.arange(length) % scheme.span
    in_column = regions & (column[:, None, None] == column)
    return direct, regions, in_column if scheme.plan == "axial_rowmajor" else None


def attend_to_terms(q, k, v, direct, regions, in_column, row_keys=None, row_values=None):
    """The output and the log-sum-exp. Positions that are in no term are ignored."""
    scale = 1 / math.sqrt(q.shape[-1])
    is_nonempty = regions.any(-1)

    def max_pool(x):
        members = jnp.where(regions[..., None], x.swapaxes(0, 1)[:, None, None], -jnp.inf)
        return jnp.where(is_nonempty[..., None], members.max(-2), 0)

    def compute_expectation(region_query, x):
        logits = jnp.einsum("HQRD,KHD->HQRK", region_query, k) * scale
        return jnp.einsum("HQRK,KHD->HQRD", jax.nn.softmax(logits, where=regions), x)

    if in_column is not None:

        def select_column(x, default):
            selected = jnp.einsum("HQRK,KHD->HQRD", in_column, x)
            return jnp.where(in_column.any(-1)[..., None], selected, default)

        region_query = select_column(q, 0)
        region_key = select_column(
            k if row_keys is None else row_keys, compute_expectation(region_query, k)
        )
        region_value = compute_expectation(region_query, v)
        if row_values is not None:
            region_value = select_column(row_values, region_value)
    else:
        region_key, region_value = max_pool(k), compute_expectation(max_pool(q), v)

    logits = jnp.einsum("QHD,KHD->HQK", q, k), jnp.einsum("QHD,HQRD->HQR", q, region_key)
    logits, visible = (
        jnp.concatenate(logits, -1) * scale,
        jnp.concatenate([direct, is_nonempty], -1),
    )
    direct_probs, region_probs = jnp.split(jax.nn.softmax(logits, where=visible), [len(q)], -1)
    out = jnp.einsum("HQK,KHD->QHD", direct_probs, v)
    out += jnp.einsum("HQR,HQRD->QHD", region_probs, region_value)
    return out, jax.nn.logsumexp(logits, -1, where=visible).T


def attend_combiner(scheme, q, k, v, causal):
    return attend_to_terms(q, k, v, *make_term_masks(scheme, q, k, causal))[0]


_compute_gradients = jax.jit(add_gradient_outputs(lambda *arrays: attend_to_terms(*arrays)[0]))


def compute_combiner_with_gradients(scheme, q, k, v, cotangent, causal):
    """Pads the finished index sets, so that all plans and short lengths share a compilation."""
    length = len(q)
    padding = (0, -length % 48)

    def pad_mask(x):
        return np.pad(x, [(0, 0)] + [padding] * (x.ndim - 1))

    arrays = [np.pad(x, [padding, (0, 0), (0, 0)]) for x in (q, k, v, cotangent)]
    masks = jax.tree.map(pad_mask, make_term_masks(scheme, q, k, causal))
    return tuple(np.asarray(x)[:length] for x in _compute_gradients(*arrays, *masks))
