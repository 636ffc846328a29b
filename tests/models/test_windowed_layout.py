import itertools

import jax
import numpy as np
import pytest

from longseq.attention import BigBird, ClusterFormer, Dense
from tests.attention.routed_oracles import get_window_starts, make_cluster_mask
from tests.models import numpy_encoder
from tests.models.small import (
    make_abstract_model,
    make_random_ids,
    make_random_variables,
    make_small_config,
)

IDS, LENGTHS, QUESTION_LENGTHS = (
    make_random_ids(4, 40),
    np.array([40, 27, 6, 0]),
    np.array([3, 1, 2, 0]),
)
BATCH = {"ids": IDS, "mask": np.arange(40) < LENGTHS[:, None]}
PREFIX = {"prefix": np.arange(3) < QUESTION_LENGTHS[:, None]}


def encode(config, batch, causal=False, overrides=None):
    abstract_model = make_abstract_model(config, causal)
    weights = make_random_variables(abstract_model) | (overrides or {})
    states = jax.jit(lambda weights: abstract_model.bind(weights).encoder(batch).hidden_states)(
        weights
    )
    return np.asarray(states), weights


def encode_reference(ids, question_length, weights, config, causal):
    """A token key is (window, position) in the question, and (-1, position) in the body."""
    scheme, body_length = config.attention, len(ids) - question_length
    windows = [
        [(k, i) for i in range(question_length)]
        + [(-1, question_length + i) for i in range(start, min(start + scheme.window, body_length))]
        for k, start in enumerate(
            get_window_starts(body_length, scheme.window, scheme.stride, causal)
        )
    ]

    def get_offset(token_key):
        return (
            token_key[1]
            if token_key[0] >= 0
            else question_length + (token_key[1] - question_length) % scheme.stride
        )

    def get_sort_key(token_key):
        return token_key[0] if token_key[0] >= 0 else (
            token_key[1] - question_length
        ) // scheme.stride, get_offset(token_key)

    def average_copies(keyed_states, key=lambda token_key: token_key):
        copies = {}
        for token_key, state in keyed_states:
            copies.setdefault(key(token_key), []).append(state)
        return {token_key: np.mean(states, 0) for token_key, states in copies.items()}

    def apply_layer(x, index, positions, attention_mask):
        attention_mask = np.tril(attention_mask) if causal else attention_mask
        return numpy_encoder.apply_layer(
            x, weights, index, config, positions, np.where(attention_mask, 0, -np.inf)
        )

    states = [
        numpy_encoder.embed_tokens(
            ids[[i for _, i in token_keys]], np.arange(len(token_keys)), weights, config
        )
        for token_keys in windows
    ]
    for index in range(config.num_layers):
        if index in scheme.cluster_layers:
            merged = average_copies(zip(sum(windows, []), np.concatenate(states), strict=True))  # noqa: RUF017
            token_keys = sorted(merged, key=get_sort_key)
            x = np.array([merged[token_key] for token_key in token_keys])
            if scheme.routing == "sparse":
                attention_mask = np.equal.outer(
                    *[[get_offset(token_key) for token_key in token_keys]] * 2
                )
            else:
                centroids = weights.get(f"encoder/clusters/layer_{index}/centroids")
                if scheme.routing == "lsh":
                    centroids = np.random.RandomState(index).randn(scheme.clusters, config.width)
                attention_mask = np.asarray(make_cluster_mask(scheme, x, centroids, causal))
            x = apply_layer(x, index, np.array([i for _, i in token_keys]), attention_mask)
        else:
            token_keys = sum(windows, [])  # noqa: RUF017
            x = np.concatenate(
                [
                    apply_layer(x, index, np.arange(len(x)), np.ones((len(x),) * 2, bool))
                    for x in states
                ]
            )
        merged = average_copies(zip(token_keys, x, strict=True))
        states = [
            np.array([merged[token_key] for token_key in token_keys]) for token_keys in windows
        ]
    normalized = (
        (token_key, numpy_encoder.apply_final_norm(x, weights, config))
        for token_key, x in merged.items()
    )
    by_position = average_copies(normalized, key=lambda token_key: token_key[1])
    return np.array([by_position[i] for i in range(len(ids))])


@pytest.mark.parametrize(
    ("scheme", "causal", "overrides"),
    [
        (ClusterFormer(8, 6, "kmeans", 3, (1,)), False, {"positions": "learned", "norm": "post"}),
        (ClusterFormer(9, 4, "lsh", 3, (0, 2)), False, {}),
        (ClusterFormer(8, 6, "sparse", 3, (1,)), False, {}),
        (ClusterFormer(8, 8, "none", 3, ()), False, {}),
        (ClusterFormer(8, 3, "kmeans", 3, (1,)), True, {"positions": "learned"}),
    ],
)
def test_cluster_former_matches_numpy_reference(scheme, causal, overrides):
    config = make_small_config(attention=scheme, num_layers=3, **overrides)
    states, weights = encode(config, BATCH if causal else BATCH | PREFIX, causal)
    assert np.isfinite(states).all()
    for example_index, length in enumerate(LENGTHS[:3]):
        question_length = 0 if causal else QUESTION_LENGTHS[example_index]
        expected = encode_reference(
            IDS[example_index, :length], question_length, weights, config, causal
        )
        np.testing.assert_allclose(states[example_index, :length], expected, atol=5e-5)


def make_gates(value):
    zero_embeddings = np.zeros((12, 16), np.float32)
    return {
        "encoder/layers/attention/gate": np.full((2, 2), value, np.float32),
        "encoder/embeddings/windows/embedding": zero_embeddings,
    }


@pytest.mark.parametrize(
    "scheme", [BigBird(4, 1, 3, 1), ClusterFormer(12, 12, clusters=3)], ids=str
)
def test_closed_gates_match_source_on_windows(scheme):
    config = make_small_config(attention=scheme, source_length=12, positions="learned")
    states, weights = encode(config, BATCH | PREFIX, overrides=make_gates(-1))
    for example_index, length in enumerate(LENGTHS[:3]):
        question_length = QUESTION_LENGTHS[example_index]
        for start in range(question_length, length - 1, body_length := 11 - question_length):
            body = np.arange(start, min(start + body_length, length - 1))
            window = IDS[example_index, np.r_[:question_length, body, length - 1]]
            expected = numpy_encoder.encode(window, weights, config)[question_length:-1]
            np.testing.assert_allclose(states[example_index, body], expected, atol=5e-5)


@pytest.mark.parametrize(
    "scheme", [BigBird(4, 1, 3, 1), ClusterFormer(12, 12, clusters=3)], ids=str
)
def test_windows_end_at_window_stops(scheme):
    config = make_small_config(attention=scheme, source_length=12, positions="learned")
    batch = {"ids": IDS[:2], "mask": np.arange(IDS.shape[1]) < np.array([[21], [13]])}
    batch |= {
        "prefix": np.arange(6) < np.array([[3], [4]]),
        "window_stops": np.array([[6, 14, 17], [5, 8, 0]]),
    }
    states, weights = encode(config, batch, overrides=make_gates(-1))
    for example_index, question_length, boundaries in (0, 3, [3, 9, 17, 20]), (1, 4, [4, 9, 12]):
        for start, stop in itertools.pairwise(boundaries):
            window = IDS[example_index, np.r_[:question_length, start:stop, boundaries[-1]]]
            expected = numpy_encoder.encode(window, weights, config)[question_length:-1]
            np.testing.assert_allclose(states[example_index, start:stop], expected, atol=5e-5)


def test_open_gates_match_scheme():
    # With num_layers=1, all copies of a token have identical attention inputs.
    config = make_small_config(attention=Dense(), source_length=12, num_layers=1)
    overrides = make_gates(1) | {"encoder/layers/attention/gate": np.ones((1, 2), np.float32)}
    states, weights = encode(config, BATCH, overrides=overrides)
    expected = numpy_encoder.encode(IDS[1, :27], weights, config)
    np.testing.assert_allclose(states[1, :27], expected, atol=5e-5)
