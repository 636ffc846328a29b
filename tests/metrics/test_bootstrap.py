import numpy as np
import pytest

from longseq.metrics.statistics import compute_interval

VALUES = np.random.default_rng(1).normal(50, 10, 400)


def test_interval_is_deterministic_and_matches_normal_approximation():
    margin = 1.96 * VALUES.std() / 20
    expected = [VALUES.mean() - margin, VALUES.mean() + margin]
    assert (
        compute_interval(VALUES)
        == compute_interval(list(VALUES))
        == pytest.approx(expected, abs=0.15)
    )


def test_interval_is_invariant_to_duplicates_within_groups():
    groups = np.arange(400).repeat(9)
    assert compute_interval(VALUES.repeat(9), groups) == pytest.approx(compute_interval(VALUES))


def test_single_group_is_resampled_by_value():
    assert compute_interval(VALUES, ["same"] * 400) == compute_interval(VALUES)
