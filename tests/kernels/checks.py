"""Inputs and comparisons that the kernel and attention tests share."""

import jax
import numpy as np
import pytest

NEEDS_NEW_JAX = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")


def sample_normal(*shapes, seed=0):
    generator = np.random.default_rng(seed)
    return tuple(generator.standard_normal(shape, np.float32) for shape in shapes)


def add_gradient_outputs(function):
    """Wraps f(q, k, v, *rest) as g(q, k, v, cotangent, *rest) -> (out, dq, dk, dv)."""

    def compute_gradients(q, k, v, cotangent, *rest):
        out, vjp_fn = jax.vjp(lambda *qkv: function(*qkv, *rest), q, k, v)
        return out, *vjp_fn(cotangent)

    return compute_gradients


def assert_close(actual, expected, tolerance=1e-5, min_tolerance=0):
    tolerance = max(tolerance, min_tolerance)

    def assert_leaf_close(a, b):
        assert a.shape == b.shape
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)

    jax.tree.map(assert_leaf_close, actual, expected)
