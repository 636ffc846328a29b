import numpy as np
import pytest

from longseq.tasks import features

DISTRIBUTIONS = {
    "uniform": lambda rng: rng.integers(1, 4096, 500),
    "skewed": lambda rng: rng.lognormal(7, 1, 500).clip(1, 4096).astype(int),
    "three_decades": lambda rng: np.exp(rng.uniform(3, 9.7, 500)).astype(int),
    "narrow": lambda rng: rng.integers(500, 530, 20),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("seed", range(3))
def test_buckets_are_few_and_limit_padding(distribution, seed):
    lengths = DISTRIBUTIONS[distribution](np.random.default_rng(seed))
    buckets = features.choose_bucket_lengths(lengths, features.round_up_fine)
    padded = [min(length for length in buckets if length >= size) for size in lengths]
    assert len(buckets) <= (14 if distribution == "three_decades" else 9)
    assert lengths.sum() > 0.85 * sum(padded)


def test_empty_input_has_no_buckets():
    assert features.choose_bucket_lengths(np.zeros(0, int), features.round_up_fine) == ()
