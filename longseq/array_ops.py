"""Array padding, head groups, and stateless integer hashing."""

import jax.numpy as jnp
from jaxtyping import Array, UInt32


def pad_to_multiple(x: Array, multiple: int, axis: int = 1, fill: float = 0) -> Array:
    pad_widths = [(0, 0)] * x.ndim
    pad_widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, pad_widths, constant_values=fill)


def hash_words(*words: int | Array) -> UInt32[Array, "..."]:
    """Hashes broadcastable uint32 `words` with the MurmurHash3 finalizer.

    It determines the random blocks of stored models, so its output must never change.
    `jax.random` has no such guarantee across releases.
    """
    state = jnp.uint32(0x9E3779B9)
    for word in words:
        state = extend_hash(state, jnp.asarray(word, jnp.uint32))
    return state


def extend_hash(state: UInt32[Array, "..."], word: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Satisfies `hash_words(*words, word) == extend_hash(hash_words(*words), word)`."""
    state = state * 31 + word
    state = (state ^ (state >> 16)) * jnp.uint32(0x85EBCA6B)
    state = (state ^ (state >> 13)) * jnp.uint32(0xC2B2AE35)
    return state ^ (state >> 16)


def repeat_heads(x: Array, head_count: int) -> Array:
    """Repeats each head of [B, L, H, ...] `x`, up to `head_count` heads in all."""
    return x if x.shape[2] == head_count else jnp.repeat(x, head_count // x.shape[2], 2)


def sum_head_groups(gradient: Array, head_count: int) -> Array:
    """The transpose of `repeat_heads`: sums consecutive heads, down to `head_count`."""
    if gradient.shape[2] == head_count:
        return gradient
    groups = gradient.reshape(*gradient.shape[:2], head_count, -1, *gradient.shape[3:])
    return groups.sum(3, jnp.float32).astype(gradient.dtype)
