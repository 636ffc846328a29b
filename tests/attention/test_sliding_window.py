"""Global tokens that differ between the examples of a batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longseq.attention import SlidingWindow, attend
from tests.attention.oracles import attend_sliding_window
from tests.kernels.checks import assert_close, sample_normal

SCHEME, LENGTHS = SlidingWindow(3), (30, 21, 9)
# Unsorted, repeated, unused, and in the padding.
GLOBAL_INDICES = np.array([[17, 0, 17, 29], [-1, 5, 25, 6], [-1, -1, -1, -1]])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("has_projections", [False, True])
def test_global_tokens_match_oracle(causal, has_projections):
    *arrays, cotangent = sample_normal(*[(3, 30, 2, 8)] * (4 + 3 * has_projections))
    mask = np.arange(30) < np.array(LENGTHS)[:, None]

    def attend_batch(q, k, v, *global_qkv):
        inputs = dict(zip(("global_q", "global_k", "global_v"), global_qkv, strict=False))
        return attend(
            q, k, v, SCHEME, mask=mask, causal=causal, global_indices=GLOBAL_INDICES, **inputs
        )

    def attend_each_document(*arrays):
        outputs = []
        for index, length in enumerate(LENGTHS):
            q, k, v, *global_qkv = (x[index, :length] for x in arrays)
            out = attend_sliding_window(SCHEME, q, k, v, causal, GLOBAL_INDICES[index], global_qkv)
            outputs.append(jnp.pad(out, [(0, 30 - length), (0, 0), (0, 0)]))
        return jnp.stack(outputs)

    def differentiate(function, *arrays):
        out, vjp_fn = jax.vjp(function, *arrays)
        return out, vjp_fn(cotangent)

    poisoned = [np.where(mask[..., None, None], x, np.float32(np.nan)) for x in arrays]
    differentiate = jax.jit(differentiate, static_argnums=0)
    assert_close(
        differentiate(attend_batch, *poisoned), differentiate(attend_each_document, *arrays)
    )
