"""Dense and causal attention through cuDNN and splash attention. Neither differentiates the lse."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from longseq.array_ops import pad_to_multiple
from longseq.kernels.pattern import Pattern, mask_padding

_MAX_HEAD_DIM = 128
_SPLASH_BLOCK_SIZES = 512, 256, 128

# Takes q, k, v, the key mask and whether attention is causal.
DenseKernel = Callable[[Array, Array, Array, Array, bool], Array]


def is_supported(q: Array, v: Array, pattern: Pattern) -> bool:
    head_dim = q.shape[3]
    has_supported_heads = head_dim == v.shape[3] <= _MAX_HEAD_DIM and head_dim % 8 == 0
    is_right_padded = pattern.right_padded or pattern.key_mask is None
    return pattern.is_dense and is_right_padded and has_supported_heads


def attend_dense(kernel: DenseKernel, q: Array, k: Array, v: Array, pattern: Pattern) -> Array:
    query_mask, key_mask = pattern.query_mask, pattern.key_mask
    q, k, v = map(mask_padding, (q, k, v), (query_mask, key_mask, key_mask))
    key_mask = jnp.broadcast_to(True if key_mask is None else key_mask, k.shape[:2])
    return mask_padding(kernel(q, k, v, key_mask, pattern.causal), query_mask)


def attend_cudnn(
    q: Array, k: Array, v: Array, key_mask: Array, causal: bool, interpret: bool = False
) -> Array:
    """With `interpret`, JAX's quadratic XLA implementation replaces cuDNN."""
    # An empty document gets one key. Its value is 0, and so is the output.
    lengths = jnp.maximum(key_mask.sum(1, jnp.int32), 1)
    # JAX's cuDNN backward pass rejects odd sequence lengths.
    out = jax.nn.dot_product_attention(
        pad_to_multiple(q, 2),
        pad_to_multiple(k, 2),
        pad_to_multiple(v, 2),
        is_causal=causal,
        key_value_seq_lengths=lengths,
        implementation="xla" if interpret else "cudnn",
    )
    return out[:, : q.shape[1]]


def attend_splash(
    q: Array, k: Array, v: Array, key_mask: Array, causal: bool, interpret: bool = False
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    pad = functools.partial(pad_to_multiple, multiple=_SPLASH_BLOCK_SIZES[-1])
    qkv = [pad(x).swapaxes(1, 2) for x in (q * q.shape[3] ** -0.5, k, v)]
    shape = qkv[0].shape[2], qkv[1].shape[2]
    q_block, kv_block = (
        next(n for n in _SPLASH_BLOCK_SIZES if length % n == 0) for length in shape
    )
    sizes = splash.BlockSizes(
        q_block, kv_block, kv_block, q_block, kv_block, kv_block, q_block, kv_block
    )
    mask = (splash.CausalMask if causal else splash.FullMask)(shape)
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * q.shape[2]), block_sizes=sizes, interpret=interpret
        )
    segments = splash.SegmentIds(
        jnp.ones((len(q), shape[0]), jnp.int32), pad(key_mask).astype(jnp.int32)
    )
    return jax.vmap(kernel)(*qkv, segments).swapaxes(1, 2)[:, : q.shape[1]]
