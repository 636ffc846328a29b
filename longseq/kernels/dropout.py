"""Dropout with a hash as its mask, which XLA and the fused kernels compute identically."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, UInt32

from longseq.array_ops import extend_hash, hash_words


def make_dropout_seeds(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """One seed for each feature vector of an array of `shape`."""
    return hash_words(*jax.random.key_data(key), *jnp.indices(shape[:-1], jnp.uint32, sparse=True))


def drop_features(x: Array, rate: float, seeds: Array, feature_indices: Array) -> Array:
    """`seeds` and `feature_indices` are uint32, and broadcast to `x`."""
    is_kept = extend_hash(seeds, feature_indices) >= jnp.uint32(int(rate * 2**32))
    return jnp.where(is_kept, x.astype(jnp.float32) * (1 / (1 - rate)), 0).astype(x.dtype)


def apply_dropout(x: Array, rate: float, key: PRNGKeyArray | None) -> Array:
    """The identity if `key` is None, as it is outside training."""
    if key is None or not rate:
        return x

    # A hash fuses with adjacent operations, and is cheaper to recompute than to save.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def drop(x: Array, seeds: Array) -> Array:
        return drop_features(x, rate, seeds[..., None], jnp.arange(x.shape[-1], dtype=jnp.uint32))

    return drop(x, make_dropout_seeds(key, x.shape))
