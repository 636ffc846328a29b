import jax
import numpy as np
import pytest

from longseq.attention import ETC, Dense, attend
from tests.attention.routed_oracles import attend_etc
from tests.kernels.checks import assert_close, sample_normal


@pytest.mark.parametrize("scheme", [ETC(5, 7, 3), ETC(5, 2, 4, hard_mask=True)], ids=str)
def test_labelled_edges_and_gradients_match_oracle(scheme):
    *arrays, cotangent = sample_normal(
        *[(31, 2, 4)] * 3, (2, scheme.labels, 4), (2, scheme.labels), (31, 2, 4)
    )
    members = np.random.default_rng(0).random((5, 26)) < 0.3

    def compute_actual(q, k, v, vectors, biases):
        inputs = {"members": members[None], "label_vectors": vectors, "label_biases": biases}
        return attend(q[None], k[None], v[None], scheme, **inputs)[0]

    def compute_expected(q, k, v, vectors, biases):
        return attend_etc(scheme, q, k, v, False, members, vectors, biases)

    def compute_vjp(function):
        out, vjp_fn = jax.vjp(function, *arrays)
        return out, vjp_fn(cotangent)

    compute = jax.jit(compute_vjp, static_argnums=0)
    assert_close(compute(compute_actual), compute(compute_expected))


def test_full_radius_without_labels_matches_dense():
    q, k, v = sample_normal(*[(1, 20, 2, 4)] * 3)
    assert_close(attend(q, k, v, ETC(3, 20, 2)), attend(q, k, v, Dense()))
