import functools

import jax
import numpy as np
import optax
import pytest

from longseq.sharding import ParamSpec
from longseq.train.config import TrainConfig
from longseq.train.optimizer import compute_learning_rate, create_optimizer

SPECS = {
    "encoder/layers/a/kernel": ParamSpec(is_stacked=True, has_weight_decay=True),
    "encoder/layers/a/bias": ParamSpec(is_stacked=True),
    "layers/kernel": ParamSpec(is_stacked=True),
    "bias": ParamSpec(),
}
make_optimizer = functools.partial(create_optimizer, specs=SPECS)
REFERENCES = {
    "adamw": lambda rate, decay: optax.adamw(rate, 0.9, 0.98, 1e-6, weight_decay=decay),
    "lamb": lambda rate, decay: optax.lamb(rate, 0.9, 0.98, 1e-6, weight_decay=decay),
    "adafactor": lambda rate, decay: optax.adafactor(
        rate, multiply_by_parameter_scale=False, weight_decay_rate=rate * decay
    ),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_stacked_update_matches_optax_per_layer(name):
    rng = np.random.default_rng(0)

    def sample_tree():
        scales = np.float32([1, 20])
        return {
            "encoder/layers/a/kernel": rng.normal(size=(2, 128, 130)) * scales[:, None, None],
            "encoder/layers/a/bias": rng.normal(size=(2, 130)) * scales[:, None],
        }

    params, gradients = jax.tree.map(np.float32, (sample_tree(), sample_tree()))
    config = TrainConfig(0.1, 0, optimizer=name, weight_decay=0.5, clip_norm=0)
    optimizer = make_optimizer(config)
    updates = jax.jit(optimizer.update)(gradients, optimizer.init(params), params)[0]
    for key, update in updates.items():
        reference = REFERENCES[name](0.1, 0.5 if key.endswith("kernel") else 0)
        for layer in range(2):
            weight, gradient = params[key][layer], gradients[key][layer]
            expected = jax.jit(reference.update)(gradient, reference.init(weight), weight)[0]
            np.testing.assert_allclose(update[layer], expected, rtol=1e-4, atol=1e-5)


def test_parameter_scaling_matches_optax_adafactor():
    params = {"layers/kernel": np.full((1, 3, 4), 0.02, np.float32)}
    gradients = {"layers/kernel": np.arange(12, dtype=np.float32).reshape(1, 3, 4)}
    config = TrainConfig(0.1, 0, optimizer="adafactor", parameter_scaling=True, weight_decay=0)
    actual, expected = (
        x.update(gradients, x.init(params), params)[0]["layers/kernel"]
        for x in (make_optimizer(config), optax.adafactor(0.1))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_adam_without_bias_correction():
    optimizer = make_optimizer(TrainConfig(1.0, 0, beta2=0.999, bias_correction=False, clip_norm=0))
    params = {"bias": np.zeros(1, np.float32)}
    update = optimizer.update({"bias": np.float32([2])}, optimizer.init(params), params)[0]
    np.testing.assert_allclose(update["bias"], [-0.1 / 0.001**0.5], rtol=1e-4)


def test_gradient_clipping():
    optimizer = make_optimizer(TrainConfig(1.0, 0, epsilon=1e6, clip_norm=0.5))
    params = {"bias": np.zeros(2, np.float32)}
    update = optimizer.update({"bias": np.float32([30, 40])}, optimizer.init(params), params)[0]
    np.testing.assert_allclose(update["bias"] * 1e6, [-0.3, -0.4], rtol=1e-4)


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [
        ("linear", [0.75, 0.5, 0.25]),
        ("cosine", [0.853553, 0.5, 0.146447]),
        ("inverse_sqrt", [0.816497, 0.707107, 0.632456]),
    ],
)
def test_learning_rate_schedules(schedule, after_warmup):
    config = TrainConfig(1.0, 2, steps=5, schedule=schedule)
    rates = compute_learning_rate(config, np.arange(5))
    np.testing.assert_allclose(rates, [0.5, 1, *after_warmup], atol=1e-6)
