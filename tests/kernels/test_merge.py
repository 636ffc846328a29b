import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longseq.kernels import AttentionOutput, Backend, Pattern, merge
from tests.kernels.checks import add_gradient_outputs, assert_close, sample_normal

SHAPE = (3, 9, 2, 4)


@pytest.mark.parametrize("part_count", [1, 3])
def test_merge_matches_softmax_over_all_keys(part_count):
    def attend_all_keys(q, k, v, mask):
        return Backend("reference")(q, k, v, Pattern(key_mask=mask))

    def attend_and_merge(q, k, v, mask):
        part_ids = np.arange(SHAPE[1]) % part_count
        patterns = [Pattern(key_mask=mask & (part_ids == part)) for part in range(part_count)]
        return merge(*(Backend("xla")(q, k, v, pattern) for pattern in patterns))

    q, k, v, d_out, d_lse = sample_normal(*[SHAPE] * 4, SHAPE[:3])
    # The second example leaves one of three parts empty, and the last leaves all of them empty.
    mask = np.arange(SHAPE[1]) < np.array([[9], [2], [0]])
    inputs = q, k, v, AttentionOutput(d_out, d_lse), mask
    assert_close(
        jax.jit(add_gradient_outputs(attend_and_merge))(*inputs),
        jax.jit(add_gradient_outputs(attend_all_keys))(*inputs),
    )


def test_merge_avoids_overflow_and_preserves_dtype():
    def make_output(out, lse):
        return AttentionOutput(np.full((1, 1, 1, 1), out, jnp.bfloat16), np.full((1, 1, 1), lse))

    merged = jax.jit(merge)(make_output(1, 1e4), make_output(3, 1e4), make_output(100, -1e4))
    assert merged.out.dtype == jnp.bfloat16
    assert_close(merged, make_output(2, 1e4 + np.log(2)))
