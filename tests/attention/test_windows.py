"""GatherIndex, against a dense one-hot matrix."""

import jax
import numpy as np
import pytest

from longseq.attention.windows import Prefix, WindowLayout
from tests.kernels.checks import assert_close


@pytest.mark.parametrize("seed", range(24))
def test_gather_and_scatter_mean_match_one_hot_matmuls(seed):
    rng = np.random.default_rng(seed)
    length, window, max_prefix = rng.integers(6, 60), rng.integers(7, 14), rng.integers(0, 4)
    source_length, causal = rng.choice([0, window + 1]), bool(rng.integers(2))
    lengths = np.array([length, rng.integers(max_prefix, length), max(max_prefix, 1), 0])
    prefix = Prefix(max_prefix, rng.integers(min(max_prefix, 1), max_prefix + 1, 4))
    layout_args = int(window), int(rng.integers(4)), causal, prefix, int(source_length)

    @jax.jit
    def compute_results(mask):
        windows, results = (
            WindowLayout.create_sliding(mask, *layout_args, pad_multiple=1 + seed % 5),
            [],
        )
        for index in windows.tokens, windows.deduplicated:
            one_hot = jax.nn.one_hot(index.index, index.input_count) * index.mask[..., None]
            averaging = one_hot.mT / one_hot.sum(1)[..., None].clip(1)
            for function, matrix in (index.gather, one_hot), (index.scatter_mean, averaging):
                x, d_out = (rng.standard_normal((4, n, 2), np.float32) for n in matrix.shape[:0:-1])
                out, vjp_fn = jax.vjp(function, x)
                results.append(((out, *vjp_fn(d_out)), (matrix @ x, matrix.mT @ d_out)))
        return results, windows.tokens.counts

    mask = np.arange(length) < lengths[:, None]
    results, counts = compute_results(mask)
    np.testing.assert_array_equal(counts > 0, mask)
    for actual, expected in results:
        assert_close(actual, expected)
