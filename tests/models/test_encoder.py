import dataclasses

import jax
import numpy as np
import pytest

from longseq.attention import BigBird, Dense
from longseq.models import language_model
from longseq.models.config import SIZES, ModelConfig
from tests.models import numpy_encoder
from tests.models.small import (
    make_abstract_model,
    make_random_ids,
    make_random_variables,
    make_small_config,
)

IDS = make_random_ids(2, 64)
MASK = np.arange(64) < np.array([[64], [41]])


def encode(config, ids=IDS, mask=MASK, key=None):
    abstract_model = make_abstract_model(config)
    compute_hidden_states = jax.jit(
        lambda weights: (
            abstract_model.bind(weights).encoder({"ids": ids, "mask": mask}, key).hidden_states
        )
    )
    return np.asarray(compute_hidden_states(make_random_variables(abstract_model)), np.float32)


def compute_loss_and_gradients(config):
    abstract_model = make_abstract_model(config)

    def compute_loss(weights):
        network = abstract_model.bind(weights)
        states = network.encoder({"ids": IDS, "mask": MASK}, jax.random.key(0)).hidden_states
        return (network.compute_cross_entropy(states, IDS)[0] * MASK).mean()

    return jax.jit(jax.value_and_grad(compute_loss))(make_random_variables(abstract_model))


def assert_trees_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


@pytest.mark.parametrize(("norm", "positions"), [("pre", "rotary"), ("post", "learned")])
def test_encoder_matches_numpy_reference(norm, positions):
    config = make_small_config(attention=Dense(), norm=norm, positions=positions)
    expected = numpy_encoder.encode(
        IDS[1, :41], make_random_variables(make_abstract_model(config)), config
    )
    np.testing.assert_allclose(encode(config)[1, :41], expected, atol=2e-5)


def test_output_is_invariant_to_batching_and_train_mode():
    config = make_small_config()
    unbatched = encode(config, IDS[1:, :41], MASK[1:, :41], jax.random.key(0))
    np.testing.assert_allclose(encode(config)[1, :41], unbatched[0], atol=1e-5)


def test_dropout_requires_key():
    without_dropout = encode(make_small_config())
    np.testing.assert_array_equal(encode(make_small_config(dropout=0.3)), without_dropout)
    assert (
        np.abs(
            encode(make_small_config(dropout=0.3), key=jax.random.key(0)) - without_dropout
        ).mean()
        > 0.1
    )


def test_bfloat16_error_is_small():
    error = (encode(make_small_config(dtype="bfloat16")) - encode(make_small_config()))[MASK]
    assert 1e-4 < np.abs(error).mean() < 0.03


def test_gradients_are_invariant_to_scan_remat_and_logit_chunks(monkeypatch):
    config = make_small_config(dropout=0.1, remat=False, scan_layers=False)
    expected = compute_loss_and_gradients(config)
    monkeypatch.setattr(language_model, "get_max_logits", lambda: 1500)
    remat_config = dataclasses.replace(config, remat=True, scan_layers=True)
    assert_trees_close(compute_loss_and_gradients(remat_config), expected)
    assert_trees_close(
        compute_loss_and_gradients(dataclasses.replace(remat_config, remat_policy="mlp")), expected
    )


def measure_temp_bytes(config, length):
    abstract_model = make_abstract_model(config)
    ids = np.zeros((1, length), np.int32)
    grad_fn = jax.grad(
        lambda weights: (
            abstract_model.bind(weights).encoder({"ids": ids, "mask": ids == 0}).hidden_states.sum()
        )
    )
    return (
        jax.jit(grad_fn).lower(abstract_model.shapes).compile().memory_analysis().temp_size_in_bytes
    )


def test_training_memory_is_linear_and_reduced_by_remat():
    config = ModelConfig(**SIZES["base"], attention=BigBird(), remat=False)
    baseline_bytes = measure_temp_bytes(config, 4096)
    assert measure_temp_bytes(config, 8192) < 2.3 * baseline_bytes
    assert measure_temp_bytes(dataclasses.replace(config, remat=True), 4096) < baseline_bytes / 3
    selective = dataclasses.replace(config, remat=None, remat_policy="mlp")
    assert baseline_bytes / 3 < measure_temp_bytes(selective, 4096) < 0.8 * baseline_bytes


@pytest.mark.parametrize(("size", "millions"), [("base", 85), ("large", 302)])
def test_layer_parameter_count_matches_bert(size, millions):
    shapes = make_abstract_model(ModelConfig(**SIZES[size])).shapes
    assert sum(x.size for name, x in shapes.items() if "layers" in name) // 10**6 == millions
