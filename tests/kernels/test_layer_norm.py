"""Dropout, residual add and LayerNorm in one operation, against Flax's norms."""

import jax
import pytest
from flax import nnx

from longseq.kernels import Backend
from longseq.kernels.dropout import apply_dropout
from longseq.kernels.normalization import NormSettings, add_and_normalize
from tests.kernels.checks import NEEDS_NEW_JAX, assert_close, sample_normal

SETTINGS = NormSettings(epsilon=1e-3, dropout_rate=0.25)


def add_and_normalize_reference(is_centered, x, update, key, scale, bias):
    if update is not None:
        x = x + apply_dropout(update, SETTINGS.dropout_rate, key)
    norm = nnx.LayerNorm(len(scale), epsilon=1e-3, use_fast_variance=False, rngs=nnx.Rngs(0))
    norm = norm if is_centered else nnx.RMSNorm(len(scale), epsilon=1e-3, rngs=nnx.Rngs(0))
    return x, norm(x) * scale + bias


@pytest.mark.parametrize("backend", ["xla", pytest.param("gpu_interpreted", marks=NEEDS_NEW_JAX)])
@pytest.mark.parametrize(
    ("has_update", "has_dropout", "outputs", "width", "is_centered"),
    [
        (True, True, slice(0, 2), 192, True),
        (True, True, slice(0, 2), 192, False),
        (True, True, slice(1, 2), 128, True),
        (True, False, slice(0, 2), 64, True),
        (False, True, slice(0, 2), 256, True),
        (False, False, slice(0, 1), 64, True),
    ],
)
def test_add_and_normalize_matches_reference(
    backend, has_update, has_dropout, outputs, width, is_centered, monkeypatch
):
    if backend != "xla":  # Five blocks of tokens are then divided unevenly.
        monkeypatch.setattr("longseq.kernels.fused.layer_norm.MAX_FORWARD_PROGRAMS", 3)
        monkeypatch.setattr("longseq.kernels.fused.layer_norm.MAX_BACKWARD_PROGRAMS", 2)
    x, update, d_sum, d_out, scale, bias = sample_normal(*[(2, 10, width)] * 4, width, width)
    key = jax.random.key(3) if has_dropout else None

    def differentiate(function):
        def apply(x, update, scale, bias):
            return function(x, update, key, scale, bias)[outputs]

        results, vjp_fn = jax.vjp(apply, 3 + x, update if has_update else None, scale, bias)
        return results, vjp_fn((d_sum, d_out)[outputs])

    settings = SETTINGS._replace(is_centered=is_centered)
    actual = differentiate(lambda *x: add_and_normalize(Backend(backend), settings, *x))
    assert_close(actual, differentiate(lambda *x: add_and_normalize_reference(is_centered, *x)))
