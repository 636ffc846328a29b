"""Deterministic 95% percentile bootstrap intervals, and cumulative sums for threshold search."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 1000

Groups = Sequence[Hashable] | np.ndarray | None


def compute_interval(values: ArrayLike, groups: Groups = None) -> list[float]:
    """The interval of the mean. Values with the same group are resampled together."""
    return compute_ratio_interval(values, np.ones(np.shape(values)), groups)


def compute_ratio_interval(
    numerators: ArrayLike, denominators: ArrayLike, groups: Groups
) -> list[float]:
    """The interval of sum(numerators) / sum(denominators), with 0 / 0 defined as 0."""
    numerator_sums, denominator_sums = (
        np.asarray(numerators, float),
        np.asarray(denominators, float),
    )
    if not len(numerator_sums):
        raise ValueError("a bootstrap interval requires at least 1 value, got 0")
    index_by_group: dict[Hashable, int] = {}
    group_indices = (
        []
        if groups is None
        else [index_by_group.setdefault(x, len(index_by_group)) for x in groups]
    )
    # Resampling a single group gives a zero-width interval, so resample its values instead.
    if len(index_by_group) > 1:
        numerator_sums, denominator_sums = (
            np.bincount(group_indices, numerator_sums),
            np.bincount(group_indices, denominator_sums),
        )
    rng = np.random.default_rng(0)
    resamples = (
        rng.integers(len(numerator_sums), size=len(numerator_sums)) for _ in range(RESAMPLE_COUNT)
    )
    ratios = [
        numerator_sums[indices].sum() / (denominator_sums[indices].sum() or 1)
        for indices in resamples
    ]
    return np.percentile(ratios, [2.5, 97.5]).tolist()


def accumulate_by_threshold(scores: np.ndarray, *columns: np.ndarray) -> tuple[np.ndarray, ...]:
    """The distinct scores t in descending order, then `column[scores >= t].sum()` per column."""
    distinct, ranks = np.unique(-scores, return_inverse=True)
    return -distinct, *(np.bincount(ranks, x, len(distinct)).cumsum() for x in columns)
