import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from longseq.attention import Combiner
from longseq.kernels import cpu
from longseq.kernels.dropout import apply_dropout
from longseq.models.layers import LayerNorm, apply_input_norm
from tests.kernels.checks import assert_close
from tests.models.small import (
    make_abstract_model,
    make_random_ids,
    make_random_variables,
    make_small_config,
)


@pytest.mark.parametrize("shape", [(5, 16), (2, 7, 16)])
def test_layer_norm_matches_flax(shape):
    rng = np.random.default_rng(0)
    x, cotangent = 3 + rng.standard_normal((2, *shape), np.float32)
    scale, bias = rng.standard_normal((2, 16), np.float32)

    def compute_vjp(create_norm):
        def apply(x, scale, bias):
            norm = create_norm()
            norm.scale[...], norm.bias[...] = scale, bias
            return norm(x)

        out, vjp_fn = jax.vjp(apply, x, scale, bias)
        return out, *vjp_fn(cotangent)

    expected = compute_vjp(lambda: nnx.LayerNorm(16, use_fast_variance=False, rngs=nnx.Rngs(0)))
    for actual, expected_array in zip(
        compute_vjp(lambda: LayerNorm(make_small_config())), expected, strict=True
    ):
        np.testing.assert_allclose(actual, expected_array, atol=2e-5)


@pytest.mark.parametrize(("in_features", "out_features"), [(4, 9), (9, 4), (5, 5)])
def test_dot_general_gradients_match_matmul(in_features, out_features):
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.standard_normal((2, 3, in_features)),
        rng.standard_normal((in_features, out_features)),
    )

    def compute_gradients(multiply):
        return jax.grad(lambda *operands: jnp.sin(multiply(*operands)).sum(), (0, 1))(x, kernel)

    for actual, expected_array in zip(
        compute_gradients(cpu.dot_general), compute_gradients(jnp.matmul), strict=True
    ):
        np.testing.assert_allclose(actual, expected_array, atol=1e-5)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_matches_optax(smoothing):
    abstract_model = make_abstract_model(make_small_config())
    states, weights = np.random.default_rng(0).standard_normal((2, 2, 9, 16), np.float32)
    targets = make_random_ids(2, 9)

    def compute_expected(network):
        labels = optax.smooth_labels(jax.nn.one_hot(targets, 50), smoothing)
        return optax.softmax_cross_entropy(network.compute_logits(states, jnp.inner), labels)

    def compute_loss_and_gradients(get_losses):
        loss = jax.value_and_grad(
            lambda x: (get_losses(abstract_model.bind(x)) * weights[..., 0]).sum()
        )
        return jax.jit(loss)(make_random_variables(abstract_model))

    actual = compute_loss_and_gradients(
        lambda network: network.compute_cross_entropy(states, targets, smoothing)[0]
    )
    assert_close(actual, compute_loss_and_gradients(compute_expected))


def test_accelerator_path_matches_cpu_path(monkeypatch):
    def compute_gradients():
        abstract_model, ids = (
            make_abstract_model(make_small_config(attention=Combiner(span=4))),
            make_random_ids(2, 18),
        )

        def compute_loss(weights):
            network = abstract_model.bind(weights)
            return network.compute_cross_entropy(
                network.encoder({"ids": ids, "mask": ids > 0}).hidden_states, ids
            )[0].mean()

        jax.clear_caches()
        return jax.jit(jax.value_and_grad(compute_loss))(make_random_variables(abstract_model))

    expected = compute_gradients()
    monkeypatch.setattr(cpu, "hardware", types.SimpleNamespace(is_cpu_target=lambda: False))
    assert_close(compute_gradients(), expected)
    jax.clear_caches()


def test_dropout_is_uncorrelated_across_axes_and_keys():
    ones = jnp.ones((8, 256, 256))
    out, other_out = (apply_dropout(ones, 0.25, jax.random.key(seed)) for seed in (0, 1))
    np.testing.assert_allclose(np.unique(out), [0, 4 / 3], rtol=1e-6)
    assert abs(out.mean() - 1) < 0.004
    shifted = [np.roll(out, shift, axis) for axis in range(3) for shift in (1, 2, 4)]
    for second in other_out, out.swapaxes(1, 2), *shifted:
        assert abs(np.corrcoef(out.ravel(), second.ravel())[0, 1]) < 0.01
    gradient = jax.grad(lambda x: apply_dropout(x, 0.25, jax.random.key(0)).sum())(ones)
    np.testing.assert_array_equal(gradient, out)


@pytest.mark.parametrize("dropout_before_norm", [False, True])
def test_dropout_before_norm_selects_operation_order(dropout_before_norm):
    config = make_small_config(norm="post", dropout=0.5, dropout_before_norm=dropout_before_norm)
    x = np.random.default_rng(0).standard_normal((2, 64, 16), np.float32)
    out = apply_input_norm(config, LayerNorm(config), x, jax.random.key(0))
    assert not np.allclose(out, apply_input_norm(config, LayerNorm(config), x, None))
    # LayerNorm last gives unit variance. Dropout last leaves exact zeros.
    assert np.allclose(out.var(-1), 1, atol=1e-3) == dropout_before_norm
    assert (out == 0).mean() == pytest.approx(0 if dropout_before_norm else 0.5, abs=0.05)
