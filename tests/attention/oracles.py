"""Reference implementations of the schemes, for one unpadded document of [L, H, D] arrays.

Nothing here uses longseq.kernels. To add a scheme, add its function to ORACLES.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from longseq.attention import ETC, BigBird, ClusterFormer, Combiner, Dense, SlidingWindow
from longseq.attention.base import AttentionContext
from tests.attention.combiner_oracle import attend_combiner, compute_combiner_with_gradients
from tests.attention.routed_oracles import attend_cluster_former, attend_etc
from tests.kernels.checks import add_gradient_outputs


def attend_with_counts(q, k, v, counts, causal):
    """Key j enters the softmax of query i in head h `counts[h, i, j]` times."""
    counts = jnp.tril(counts) if causal else counts
    scores = jnp.einsum("QHD,KHD->HQK", q, k) / math.sqrt(q.shape[-1])
    probs = jax.nn.softmax(scores + jnp.log(jnp.maximum(counts, 1)), where=counts > 0)
    return jnp.einsum("HQK,KHD->QHD", probs, v)


def attend_dense(scheme, q, k, v, causal):
    return attend_with_counts(q, k, v, np.ones((1, len(q), len(q))), causal)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _build_block_table(scheme, head_count, causal, num_layers, mask, layer):
    return scheme.build_block_table(
        AttentionContext(None, mask, causal, layer, num_layers), head_count
    )


def get_random_blocks(scheme, length, head_count, causal=False, layer=0):
    """[H, N, r] random blocks, negative where a row has none. test_bigbird.py checks them."""
    block_count = math.ceil(length / scheme.block_size)
    # Pad to a multiple of 64 blocks to limit recompilation.
    mask = np.arange(math.ceil(block_count / 64) * 64 * scheme.block_size)[None] < length
    with jax.core.eval_context():
        table = np.asarray(_build_block_table(scheme, head_count, causal, layer + 1, mask, layer))
    return table[0, :, :block_count, table.shape[-1] - scheme.random_blocks :]


def get_fixed_blocks(scheme, row, block_count):
    """Returns the global and window blocks that query block `row` attends to."""
    all_blocks = set(range(block_count))
    if scheme.pattern == "default":
        global_ = set(range(scheme.global_blocks))
    else:
        global_ = (
            all_blocks if block_count <= 2 * scheme.random_blocks + 5 else {0, block_count - 1}
        )
    if row in global_:
        return all_blocks
    return {b for b in all_blocks if b in global_ or 2 * abs(b - row) < scheme.window_blocks}


def find_content_blocks(scheme, q, k, is_candidate, causal):
    """[H, N, N]: a candidate is selected if few enough of the others have a higher score."""
    starts = range(0, len(q), scheme.block_size)
    mean_q, mean_k = (
        jnp.stack([x[start : start + scheme.block_size].mean(0) for start in starts])
        for x in (q, k)
    )
    if causal:
        mean_q = mean_q[np.arange(len(starts)) - 1]
        is_candidate = np.tril(is_candidate, -1)
    scores = jnp.einsum("QHD,KHD->HQK", mean_q, mean_k)
    is_better = is_candidate[:, :, None] & (scores[:, :, None] > scores[..., None])
    return is_candidate & (is_better.sum(-1) < scheme.content_blocks)


def attend_bigbird(scheme, q, k, v, causal, layer=0):
    length, head_count, _ = q.shape
    block_indices = get_random_blocks(scheme, length, head_count, causal, layer)
    block_count = block_indices.shape[1]
    counts = np.zeros((head_count, block_count, block_count))
    for row in range(block_count):
        fixed = get_fixed_blocks(scheme, row, block_count)
        for head in range(head_count):
            random = [b for b in block_indices[head, row] if b >= 0 and len(fixed) < block_count]
            if not causal:
                fixed = fixed | set(range(block_count)[::-1][: scheme.trailing_blocks])
            for block in [*fixed, *random]:
                counts[head, row, block] += 1
    if scheme.content_blocks:
        counts = counts + find_content_blocks(scheme, q, k, counts == 0, causal)
    token_blocks = np.arange(length) // scheme.block_size
    return attend_with_counts(q, k, v, counts[:, token_blocks][:, :, token_blocks], causal)


def attend_sliding_window(scheme, q, k, v, causal, global_indices=(), global_qkv=None):
    positions = np.arange(len(q))
    is_global = np.isin(positions, global_indices)
    counts = (np.abs(positions[:, None] - positions) <= scheme.radius) | is_global
    global_out = attend_dense(scheme, *(global_qkv or (q, k, v)), causal)
    return jnp.where(
        is_global[:, None, None], global_out, attend_with_counts(q, k, v, counts[None], causal)
    )


ORACLES = {
    Dense: attend_dense,
    BigBird: attend_bigbird,
    Combiner: attend_combiner,
    ClusterFormer: attend_cluster_former,
    ETC: attend_etc,
    SlidingWindow: attend_sliding_window,
}


def compute_oracle(scheme, q, k, v, causal=False):
    return ORACLES[type(scheme)](scheme, q, k, v, causal)


def compute_oracle_with_gradients(scheme, q, k, v, cotangent, causal=False):
    if isinstance(scheme, Combiner):  # Its index sets can depend on q and k, so jit cannot apply.
        return compute_combiner_with_gradients(scheme, q, k, v, cotangent, causal)
    compute = add_gradient_outputs(functools.partial(compute_oracle, scheme, causal=causal))
    return jax.jit(compute)(q, k, v, cotangent)
