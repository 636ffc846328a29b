import jax
import numpy as np

from longseq.attention import ClusterFormer
from longseq.models.schemes.cluster_former import MemoryBank, fit_centroids, sort_centroids


def make_unit_vectors(angles):
    return np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)


def test_sort_centroids_orders_half_circle():
    angles = np.r_[0, np.random.default_rng(0).uniform(0, np.pi, 11)]
    np.testing.assert_array_equal(
        sort_centroids(make_unit_vectors(angles)), make_unit_vectors(np.sort(angles))
    )


def test_fit_centroids_ignores_masked_points():
    angles = np.repeat([0.0, 2.0, 4.0], 50) + np.tile([-0.1, 0.1], 75)
    previous = make_unit_vectors([1.0, 4.1])  # The second is nearest to masked points only.
    centroids = fit_centroids(
        make_unit_vectors(angles), np.arange(150) < 100, previous, jax.random.key(0)
    )
    np.testing.assert_allclose(sorted(centroids.tolist()), make_unit_vectors([2.0, 0.0]), atol=1e-5)


def test_fit_centroids_is_idempotent():
    points, mask = make_unit_vectors(np.arange(120) * np.pi / 60), np.ones(120, bool)
    previous = make_unit_vectors((np.arange(6) * 20 + 0.5) * np.pi / 60)
    for seed in range(3):
        refitted = fit_centroids(points, mask, previous, jax.random.key(seed))
        np.testing.assert_allclose(refitted, previous, atol=1e-5)


def test_enqueue_evicts_oldest_and_skips_padding():
    memory = MemoryBank(ClusterFormer(clusters=2, bank_size=64), 2, 0)
    mask = np.array([[0, 1, 0, 1, 1, 1], [0, 0, 1, 0, 0, 0]], bool)
    for batch in range(30):
        memory.enqueue(np.where(mask[..., None], make_unit_vectors(batch / 10), np.nan), mask)
        assert memory.filled[...] == min(3 * batch + 3, 64)
    batches = np.sort(np.round(np.arctan2(*memory.bank[...].T[::-1]) * 10))
    assert batches.tolist() == np.repeat(np.arange(30), 3)[-64:].tolist()


def test_centroid_update_schedule():
    memory = MemoryBank(ClusterFormer(clusters=3, bank_size=32, refresh_every=6), 2, 0)
    rng, update_steps = np.random.default_rng(0), []
    for step in range(1, 14):
        before = memory.centroids[...]
        memory.enqueue(make_unit_vectors(rng.uniform(0, 6, (1, 2))), np.ones((1, 2), bool))
        memory.update_centroids(np.int32(step))
        update_steps += [step] * bool((memory.centroids[...] != before).any())
    assert update_steps == [2, 4, 7, 13]
