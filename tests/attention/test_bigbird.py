"""BigBird's patterns and settings. Tests common to all schemes are in test_contract.py."""

import dataclasses
import functools
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from longseq.attention import BigBird, attend
from longseq.attention.base import AttentionContext
from longseq.errors import SettingError
from tests.attention import oracles
from tests.attention.oracles import get_fixed_blocks, get_random_blocks
from tests.kernels.checks import assert_close, sample_normal

OFFICIAL = BigBird(pattern="official")
HEADS = 2


def assert_equals_oracle(scheme, lengths, causal=False):
    qkv = sample_normal(*[(len(lengths), max(lengths), HEADS, 4)] * 3)
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    out = np.asarray(attend(*qkv, scheme, mask=mask, causal=causal))
    oracle = jax.jit(functools.partial(oracles.attend_bigbird, scheme, causal=causal))
    for row, length in enumerate(lengths):
        assert_close(out[row, :length], oracle(*(x[row, :length] for x in qkv)))


def count_attended_blocks(scheme, length):
    """[H, N, N]: how often `attend` counts each key block in each query block's softmax."""
    block_size = scheme.block_size
    zeros = np.zeros((1, length, HEADS, 1), np.float32)
    block_one_hot = np.eye(length // block_size, dtype=np.float32).repeat(block_size, 0)[
        None, :, None
    ]
    probs = np.asarray(attend(zeros, zeros, block_one_hot + zeros, scheme))[0, ::block_size]
    return np.rint(probs / probs[..., :1]).astype(int).swapaxes(0, 1)


@pytest.mark.parametrize("scheme", [BigBird(), BigBird(random_blocks=0), OFFICIAL], ids=repr)
def test_lengths_near_block_boundaries_and_dense_limit_match_oracle(scheme):
    assert_equals_oracle(scheme, (1, 63, 64, 65, 704, 705, 1000))


@pytest.mark.parametrize(
    ("global_", "window", "random", "causal"),
    [(0, 3, 2, False), (1, 0, 2, False), (3, 5, 0, False), (0, 0, 2, True), (1, 0, 0, True)],
)
def test_zero_block_counts_match_oracle(global_, window, random, causal):
    assert_equals_oracle(BigBird(3, global_, window, random), (40, 8), causal)


def test_pattern_covering_all_blocks_is_dense():
    assert (count_attended_blocks(BigBird(block_size=4), 28) == 1).all()


@pytest.mark.parametrize(
    ("scheme", "row_sizes"),
    [(BigBird(), [20, 20, 7, *[8] * 16, 7]), (OFFICIAL, [20, 7, *[8] * 16, 7, 20])],
    ids=["default", "official"],
)
def test_row_sizes_match_paper_and_two_layers_connect_all_blocks(scheme, row_sizes):
    counts = count_attended_blocks(scheme, 20 * 64)
    assert counts.max() == 1
    assert (counts.sum(-1) == row_sizes).all()
    assert (counts @ counts > 0).all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scheme", [BigBird(), BigBird(8, 0, 0, 4), BigBird(8, 1, 5, 2)], ids=repr)
def test_default_random_blocks_are_distinct_and_limited_by_candidates(scheme, causal):
    for block_count in [*range(1, 14), 64]:
        block_indices = get_random_blocks(
            scheme, block_count * scheme.block_size - 1, HEADS, causal
        )
        for row in range(scheme.global_blocks, block_count):
            candidates = set(range(row + 1 if causal else block_count)) - get_fixed_blocks(
                scheme, row, block_count
            )
            for head_indices in block_indices[:, row]:
                sampled = head_indices[head_indices >= 0]
                assert set(sampled) <= candidates
                assert (
                    len(sampled) == len(set(sampled)) == min(scheme.random_blocks, len(candidates))
                )


def test_default_random_blocks_are_uniform():
    block_indices = get_random_blocks(BigBird(), 4096, 12)[:, 2:]
    assert set(block_indices.ravel()) == set(range(2, 64))
    quarters = np.bincount(block_indices.ravel() // 16) / block_indices.size
    np.testing.assert_allclose(quarters, np.array([14, 16, 16, 16]) / 62, atol=0.03)


def test_default_random_blocks_match_stored_model_values():
    block_indices = get_random_blocks(BigBird(), 4096, HEADS)
    assert block_indices[:, [2, 30, 63]].tolist() == [
        [[11, 4, 36], [7, 2, 22], [3, 53, 28]],
        [[44, 45, 20], [13, 45, 19], [59, 7, 54]],
    ]
    block_indices = get_random_blocks(BigBird(seed=7), 1000, HEADS, causal=True, layer=5)
    assert block_indices[1, [5, 15]].tolist() == [[-1, 2, 3], [4, 2, 13]]


def test_official_random_blocks_match_release():
    block_indices = get_random_blocks(OFFICIAL, 4096, HEADS)
    assert block_indices[0, 1:5].tolist() == [[9, 14, 7], [9, 6, 7], [10, 5, 14], [6, 8, 12]]
    assert block_indices[0, 62].tolist() == [6, 12, 5]
    assert block_indices[1, 1].tolist() == [6, 11, 10]


@pytest.mark.parametrize(
    ("pattern", "length", "max_block_index"),
    [
        ("official", 768, 9),
        ("official", 1024, 15),
        ("official", 2048, 15),
        ("transformers", 2048, 9),
        ("official", 3072, 15),
        ("official", 4032, 9),
    ],
)
def test_official_random_blocks_are_bounded_and_repeat_only_at_1024(
    pattern, length, max_block_index
):
    block_indices = get_random_blocks(BigBird(pattern=pattern), length, HEADS)
    block_count = length // 64
    assert set(block_indices[:, 1:-1].ravel()) == set(range(1, max_block_index + 1))
    repeated = set()
    for row in range(1, block_count - 1):
        for head_indices in map(set, block_indices[:, row]):
            assert len(head_indices) == 3
            repeated |= head_indices & get_fixed_blocks(OFFICIAL, row, block_count)
    assert repeated == ({15} if length == 1024 else set())


@pytest.mark.parametrize("scheme", [BigBird(), OFFICIAL], ids=["default", "official"])
def test_random_blocks_differ_by_seed_head_and_layer(scheme):
    block_indices = get_random_blocks(scheme, 4096, HEADS)
    reseeded = get_random_blocks(dataclasses.replace(scheme, seed=1), 4096, HEADS)
    for other in reseeded, block_indices[::-1], get_random_blocks(scheme, 4096, HEADS, layer=1):
        assert (block_indices != other).mean() > 0.8


@pytest.mark.parametrize("pattern", ["default", "official"])
def test_traced_layer_selects_random_blocks(pattern):
    scheme = BigBird(block_size=8, random_blocks=1, pattern=pattern)
    qkv = sample_normal(*[(1, 80, HEADS, 4)] * 3)
    out = jax.jit(lambda layer: attend(*qkv, scheme, layer=layer, num_layers=3))(1)
    oracle = jax.jit(functools.partial(oracles.attend_bigbird, scheme, causal=False, layer=1))
    assert_close(out[0], oracle(*(x[0] for x in qkv)))


def test_random_blocks_are_independent_of_jit_process_and_prng_impl():
    block_indices = get_random_blocks(BigBird(), 4096, HEADS).tolist()
    eager = BigBird().build_block_table(
        AttentionContext(None, np.ones((1, 4096), bool), False, 0, 1), HEADS
    )
    assert eager[0, ..., -3:].tolist() == block_indices
    script = (
        "from tests.attention.oracles import BigBird, get_random_blocks;"
        f"print(get_random_blocks(BigBird(), 4096, {HEADS}).tolist())"
    )
    settings = {"JAX_DEFAULT_PRNG_IMPL": "rbg", "PYTHONPATH": os.pathsep.join(sys.path)}
    stdout = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)
    assert json.loads(stdout) == block_indices


def test_numpy_global_random_state_is_unchanged():
    initial_state = np.random.get_state()
    # No other test uses this seed, so the plan is drawn here and not taken from a cache.
    get_random_blocks(BigBird(seed=12345, pattern="official"), 1024, HEADS)
    np.testing.assert_equal(np.random.get_state(), initial_state)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_size": 0}, "block_size must be at least 1, got 0"),
        ({"global_blocks": -1}, "global_blocks must be at least 0"),
        ({"random_blocks": -1}, "random_blocks must be at least 0"),
        ({"window_blocks": 2}, "window_blocks must be odd or 0, got 2"),
        ({"seed": 2**31}, r"seed must be in \[0, 2\*\*31\)"),
        ({"pattern": "paper"}, "pattern must be one of default, official, transformers"),
        (
            {"global_blocks": 0, "window_blocks": 0, "random_blocks": 0},
            "at least one must be positive",
        ),
        ({"pattern": "official", "window_blocks": 5}, "needs global_blocks=2 and window_blocks=3"),
    ],
)
def test_bigbird_rejects_invalid_settings(settings, message):
    with pytest.raises(SettingError, match=message):
        BigBird(**settings)


def test_output_matches_transformers_in_train_mode():
    torch = pytest.importorskip("torch")
    from benchmarks.attention_peers import create_transformers_bigbird

    lengths = (768, 1024, 2048, 3072, 4096)
    qkv = sample_normal(*[(len(lengths), 4096, HEADS, 4)] * 3)
    mask = np.arange(4096) < np.array(lengths)[:, None]
    out = np.asarray(attend(*qkv, BigBird(pattern="transformers"), mask=mask))
    for row, length in enumerate(lengths):
        inputs = [torch.from_numpy(x[None, row, :length].swapaxes(1, 2).copy()) for x in qkv]
        assert_close(out[row, :length], create_transformers_bigbird(length)(*inputs)[0].numpy())
