"""Cluster-Former and ETC from their definitions, for one unpadded document."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def _attend_masked(q, k, v, visible, bias=0):
    scores = (jnp.einsum("QHD,KHD->HQK", q, k) + bias) / math.sqrt(q.shape[-1])
    return jnp.einsum("HQK,KHD->QHD", jax.nn.softmax(scores, where=visible), v)


def get_window_starts(length, window, stride, causal):
    """Without causality, a window that would add no token is left out."""
    starts = range(0, length, stride)
    return [s for s in starts if causal or s == 0 or s - stride + window < length] or [0]


def make_cluster_mask(scheme, states, centroids, causal):
    """Returns the [L, L] attention mask of a cluster layer."""
    cosines = states @ centroids.T / jnp.linalg.norm(centroids, axis=1)
    ids, position = cosines.argmax(1), np.arange(len(states))
    same_cluster, earlier = ids[:, None] == ids, position <= position[:, None]
    if causal:
        rank = (same_cluster & earlier).sum(1)
        return same_cluster & earlier & (rank[:, None] - rank < scheme.stride)
    sorted_index = ((ids < ids[:, None]) | same_cluster & earlier).sum(1) - 1
    return sorted_index[:, None] // scheme.stride == sorted_index // scheme.stride


def attend_cluster_former(scheme, q, k, v, causal, states=None, centroids=None):
    position = np.arange(len(q))
    allowed = (position <= position[:, None]) | (not causal)
    if scheme.routing == "sparse":
        return _attend_masked(
            q, k, v, allowed & ((position[:, None] - position) % scheme.stride == 0)
        )
    if scheme.routing == "none":
        starts = get_window_starts(len(q), scheme.window, scheme.stride, causal)
        window_masks = np.array([(s <= position) & (position < s + scheme.window) for s in starts])
        window_outputs = jax.vmap(lambda keys: _attend_masked(q, k, v, allowed & keys))(
            window_masks
        )
        return jnp.einsum("WQ,WQHD->QHD", window_masks / window_masks.sum(0), window_outputs)
    states = k.reshape(len(k), -1) if states is None else states
    if centroids is None:
        centroids = np.random.RandomState(scheme.seed).randn(scheme.clusters, states.shape[1])
    return _attend_masked(q, k, v, make_cluster_mask(scheme, states, centroids, causal))


def make_etc_edges(scheme, length, members):
    """Returns the [L, L] edge labels and attention mask."""
    global_count, max_distance = scheme.global_tokens, scheme.max_distance
    labels, visible = np.zeros((length, length), int), np.ones((length, length), bool)
    for i, j in np.ndindex(length, length):
        if (i < global_count) == (j < global_count):
            labels[i, j] = (
                min(j - i, max_distance) if j >= i else max_distance + min(i - j, max_distance)
            )
            visible[i, j] = i < global_count or abs(i - j) <= scheme.radius
        else:
            is_member = members is not None and members[min(i, j), max(i, j) - global_count]
            labels[i, j] = 2 * max_distance + (1 if is_member else 2)
            visible[i, j] = is_member or j < global_count or not scheme.hard_mask
    return labels, visible


def attend_etc(scheme, q, k, v, causal, members=None, label_vectors=None, label_biases=None):
    labels, visible = make_etc_edges(scheme, len(q), members)
    if label_vectors is None:
        return _attend_masked(q, k, v, visible)
    bias = jnp.einsum("QHD,HQKD->HQK", q, label_vectors[:, labels]) + label_biases[:, labels]
    return _attend_masked(q, k, v, visible, bias)
