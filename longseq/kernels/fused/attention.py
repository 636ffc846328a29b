"""Attention and its VJP as three kernel launches, on any platform."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from longseq.array_ops import pad_to_multiple, sum_head_groups
from longseq.kernels.fused.block_index import (
    BlockMask,
    BlockSparseIndex,
    TileLayout,
    build_block_mask,
)
from longseq.kernels.fused.flash import (
    LOG2_E,
    BackwardDkv,
    BackwardDq,
    Forward,
    KernelBody,
    Operands,
)
from longseq.kernels.pattern import MASK_VALUE, AttentionOutput, Pattern

# The bias gradient has one column for each label, padded to whole 128-byte cache lines.
_LABEL_MULTIPLE = 32


class Platform(Protocol):
    @property
    def feature_multiple(self) -> int:
        """The head dimension is padded to a multiple of this."""

    def get_tile_layout(self, pattern: Pattern, max_length: int) -> TileLayout: ...

    def launch_kernel(
        self,
        body: KernelBody,
        tile_size: int,
        index: BlockSparseIndex,
        outer: Operands,
        inner: Operands,
    ) -> list[Array]:
        """Returns `body`'s [B, L, H, D] outputs, and then any [B, H, L] lse.

        H is the number of query heads, for dk and dv too.
        """


@functools.partial(jax.jit, static_argnums=0)
def attend_tiles(
    platform: Platform, q: Array, k: Array, v: Array, pattern: Pattern
) -> AttentionOutput:
    """Padding must be finite, in `q`, `k`, `v` and the cotangents."""
    (batch_size, query_count, _, head_dim), key_count = q.shape, k.shape[1]
    layout = platform.get_tile_layout(pattern, max(query_count, key_count))
    qkv = [layout.pad_to_tiles(pad_to_multiple(x, platform.feature_multiple, 3)) for x in (q, k, v)]
    mask = build_block_mask(pattern, layout, batch_size, query_count, key_count)
    bias = None
    if pattern.edge_bias is not None:
        bias = layout.pad_to_tiles(pattern.edge_bias.logits)
    out, lse = _attend(platform, layout.tile_size, head_dim**-0.5, *qkv, bias, mask)
    out, lse = (layout.unpad_from_tiles(x, query_count) for x in (out, lse.mT))
    return AttentionOutput(out[..., : v.shape[3]], lse)


def _get_label_logits(bias: Float[Array, "B Q H T"] | None, scale: float) -> Array | None:
    return None if bias is None else jnp.moveaxis(bias.astype(jnp.float32) / scale, 1, 3)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _attend(
    platform: Platform,
    tile_size: int,
    scale: float,
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    mask: BlockMask,
) -> list[Array]:
    queries = Operands([q], mask.key_ranges, label_logits=_get_label_logits(bias, scale))
    keys, body = Operands([k, v], mask.key_positions), Forward(scale, (v.shape[3],))
    return platform.launch_kernel(body, tile_size, mask.by_query, queries, keys)


def _attention_fwd(*arguments: Any) -> tuple[list[Array], Any]:
    outputs = _attend(*arguments)
    return outputs, (*arguments[3:], *outputs)


def _attention_bwd(
    platform: Platform, tile_size: int, scale: float, residuals: Any, cotangents: list[Array]
) -> tuple[Any, ...]:
    (q, k, v, bias, mask, out, lse), (d_out, d_lse) = residuals, cotangents
    # A fully masked row gets a huge lse, which makes all of its probs 0.
    lse = jnp.where(lse > MASK_VALUE / 2, lse * LOG2_E, -MASK_VALUE)
    delta = (d_out.astype(jnp.float32) * out).sum(3).mT - d_lse
    stats = jnp.stack([lse, delta], 2)
    queries = Operands([q, d_out], mask.key_ranges, stats, _get_label_logits(bias, scale))
    keys = Operands([k, v], mask.key_positions)
    bias_dims = () if bias is None else (bias.shape[3] + -bias.shape[3] % _LABEL_MULTIPLE,)
    dq_body = BackwardDq(scale, (q.shape[3], *bias_dims))
    dq, *d_biases = platform.launch_kernel(dq_body, tile_size, mask.by_query, queries, keys)
    dkv_body = BackwardDkv(scale, (k.shape[3], v.shape[3]))
    d_kv = platform.launch_kernel(dkv_body, tile_size, mask.by_key, keys, queries)
    dk, dv = (sum_head_groups(x, k.shape[2]) for x in d_kv)
    d_bias = None if bias is None else d_biases[0][..., : bias.shape[3]].astype(bias.dtype)
    return dq, dk, dv, d_bias, None


_attend.defvjp(_attention_fwd, _attention_bwd)
