"""The XLA kernel against the reference, on random patterns."""

import functools

import jax
import numpy as np
import pytest

from longseq.kernels import MASK_VALUE, NO_BLOCK, Pattern, Span, reference, xla
from longseq.kernels.xla_tiling import Tiling
from tests.kernels.checks import assert_close, sample_normal
from tests.kernels.patterns import ALL_MASK_FIELDS, assert_matches_reference


@pytest.mark.parametrize(
    ("query_count", "key_count", "fields", "shared", "global_blocks", "chunk_size"),
    [
        pytest.param(23, 37, "", False, 0, 64, id="key loop"),
        pytest.param(37, 23, ALL_MASK_FIELDS, False, 0, 128, id="skipped key blocks"),
        pytest.param(23, 37, "outside key_mask", True, 0, 1, id="single scores"),
        pytest.param(3, 5, ALL_MASK_FIELDS, False, 0, 160, id="partial example group"),
        pytest.param(19, 37, "table", True, 0, 100, id="partial chunk"),
        pytest.param(19, 13, f"table {ALL_MASK_FIELDS}", False, 1, 500, id="partial head group"),
        pytest.param(37, 29, "table query_mask key_mask", False, 3, 40, id="global row loops"),
        pytest.param(7, 29, "table within", True, 2, None, id="only global rows"),
        pytest.param(19, 13, f"table edge_bias {ALL_MASK_FIELDS}", False, 0, 100, id="edge bias"),
        pytest.param(37, 29, "table edge_bias key_mask", True, 2, 40, id="global edge bias"),
    ],
)
def test_kernel_matches_reference(
    query_count, key_count, fields, shared, global_blocks, chunk_size
):
    kernel = functools.partial(xla.attend_blocks, chunk_size=chunk_size)
    assert_matches_reference(kernel, 10, query_count, key_count, fields, shared, global_blocks)


@pytest.mark.parametrize("kernel", [xla.attend_blocks, reference.attend_blocks])
def test_kernel_averages_visible_values_for_equal_scores(kernel):
    # With equal scores, the output is the mean of the visible values, and lse counts them.
    zeros = np.zeros((1, 6, 1, 1), np.float32)
    values = np.arange(6, dtype=np.float32).reshape(zeros.shape)
    pattern = Pattern(
        query_mask=np.array([[1, 0, 1, 1, 1, 1]], bool),
        key_mask=np.array([[1, 1, 1, 1, 1, 0]], bool),
        within=Span(np.array([[0, 0, 0, 1, 0, 0]]), np.array([[6, 6, 6, 4, 6, 6]])),
        outside=Span(np.array([[0, 0, 0, 0, 0, 2]]), np.array([[0, 0, 0, 0, 0, 4]])),
        table=np.array([[[[2, 2, 2], [0, 2, 2], [1, NO_BLOCK, NO_BLOCK]]]]),
        block_size=2,
        global_blocks=1,
    )
    visible_keys = [[0, 1, 2, 3, 4], [], [0, 1, 4, 4], [1], [2, 3], []]
    out, lse = jax.jit(kernel)(zeros, zeros, values, pattern)
    assert_close(
        np.ravel(out), np.array([np.mean(indices) if indices else 0 for indices in visible_keys])
    )
    assert_close(
        np.ravel(lse),
        np.array([np.log(len(indices)) if indices else MASK_VALUE for indices in visible_keys]),
    )


def test_expected_keys_per_query_changes_tiling_but_not_output():
    length, chunk_size = 40, 512
    unhinted, hinted = (
        Pattern(within=Span.causal(length), expected_keys_per_query=hint) for hint in (None, 2)
    )
    block_sizes = [
        Tiling.choose(length, length, x, chunk_size).key_block_size for x in (unhinted, hinted)
    ]
    assert block_sizes[1] < block_sizes[0]
    qkv = sample_normal(*[(1, length, 1, 4)] * 3)
    assert_close(
        xla.attend_blocks(*qkv, hinted, chunk_size), reference.attend_blocks(*qkv, unhinted)
    )
