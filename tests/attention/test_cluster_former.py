import numpy as np
import pytest

from longseq.attention import ClusterFormer, Dense, attend
from longseq.attention.routing import SortPermutation
from longseq.errors import SettingError
from tests.attention.routed_oracles import attend_cluster_former
from tests.kernels.checks import assert_close, sample_normal

Q, K, V, STATES, CENTROIDS = sample_normal(*[(1, 23, 2, 4)] * 3, (1, 23, 6), (3, 6))
SCHEME = ClusterFormer(window=5, stride=5)


def test_routing_uses_cosine_similarity():
    expected = attend_cluster_former(SCHEME, Q[0], K[0], V[0], False, STATES[0], CENTROIDS)
    scales = np.random.default_rng(0).uniform(0.1, 10, (26, 1)).astype(np.float32)
    out = attend(Q, K, V, SCHEME, states=STATES * scales[:23], centroids=CENTROIDS * scales[23:])
    assert_close(out[0], expected)


def test_single_chunk_is_dense_and_single_cluster_is_block_local():
    assert_close(attend(Q, K, V, ClusterFormer(23, 23)), attend(Q, K, V, Dense()))
    local = attend(Q, K, V, ClusterFormer(5, 5, routing="none"))
    assert_close(attend(Q, K, V, ClusterFormer(5, 5, clusters=1)), local)


def test_causal_pattern_is_independent_of_later_tokens():
    # With sorted chunks of 2, the last id would decide whether position 1 sees position 0.
    centroids, identity = np.eye(2, dtype=np.float32), np.eye(4, dtype=np.float32)[None, :, None]
    for ids in [1, 1, 1, 1], [1, 1, 1, 0]:
        inputs = {"states": centroids[ids][None], "centroids": centroids}
        zero = 0 * identity
        probs = attend(zero, zero, identity, ClusterFormer(2, 2), causal=True, **inputs)[0, :, 0]
        np.testing.assert_allclose(probs[:3], [[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0, 0.5, 0.5, 0]])


def test_sort_permutation_is_stable_and_invertible():
    ids = np.random.default_rng(0).integers(0, 4, (1, 23))
    permutation = SortPermutation.from_ids(ids)
    assert permutation.order[0].tolist() == sorted(range(23), key=lambda i: ids[0, i])
    np.testing.assert_array_equal(permutation.unsort(permutation.sort(STATES)), STATES)


def test_default_cluster_layers_match_paper():
    assert [ClusterFormer().get_routed_layers(n) for n in (24, 12, 2, 1)] == [
        [15, 20],
        [7, 10],
        [1],
        [0],
    ]


@pytest.mark.parametrize(
    ("scheme", "inputs", "message"),
    [
        (SCHEME, {"centroids": CENTROIDS}, "centroids must have the feature size of states, 8"),
        (SCHEME, {"states": STATES[0]}, "states must have the shape"),
        (Dense(), {"states": STATES}, "states is not an argument"),
    ],
)
def test_attend_rejects_invalid_inputs(scheme, inputs, message):
    with pytest.raises(SettingError, match=message):
        attend(Q, K, V, scheme, **inputs)
