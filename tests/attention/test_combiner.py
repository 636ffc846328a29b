"""Combiner-specific tests. Most share one compilation per (plan, causal) pair."""

import functools
import math

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from longseq import kernels
from longseq.attention import Combiner, Dense, attend
from longseq.attention.base import AttentionContext
from longseq.attention.combiner import PLANS, ops
from longseq.errors import SettingError
from tests.attention import combiner_oracle as oracle
from tests.kernels.checks import add_gradient_outputs, assert_close, sample_normal

# LENGTH is 2**5 + 1 and not a multiple of SPAN. It is also the value dimension.
LENGTH, SPAN = 33, 5
SHAPE = (3, LENGTH, 2, 4)
Q, K, V, D_OUT, D_LSE = sample_normal(SHAPE, SHAPE, *[(*SHAPE[:3], LENGTH)] * 2, SHAPE[:3])
IDENTITY = np.broadcast_to(np.eye(LENGTH, dtype=np.float32)[:, None], V.shape)
POSITION = np.arange(LENGTH)
# Three documents: unpadded, with one row and one column masked, and randomly masked.
MASK = np.stack(
    [POSITION >= 0, (POSITION // SPAN != 2) & (POSITION % SPAN != 0), Q[0, :, 0, 0] > 0]
)

parametrize_plan = pytest.mark.parametrize("plan", PLANS)
parametrize_causal = pytest.mark.parametrize(
    "causal", [False, True], ids=["bidirectional", "causal"]
)


def make_scheme(plan, **settings):
    return Combiner(plan, **{"span": SPAN, "clusters": 5, "seed": 1} | settings)


def make_context(mask, causal=False, **inputs):
    return AttentionContext(kernels.Backend("xla"), jnp.asarray(mask), causal, 0, 1, inputs)


def fill_padding_with_nan(x):
    return np.where(MASK.reshape(MASK.shape + (1,) * (x.ndim - 2)), x, np.float32(np.nan))


@functools.cache
def get_compiled_fn(plan, causal):
    def compute(q, k, v, mask):
        return make_scheme(plan).attend(q, k, v, make_context(mask, causal))

    return jax.jit(add_gradient_outputs(compute))


def compute_probs(plan, causal, q=Q):
    """Returns the implied attention probabilities, as [B, H, Q, K]."""
    result = get_compiled_fn(plan, causal)(
        q, K, IDENTITY, kernels.AttentionOutput(D_OUT, D_LSE), MASK
    )[0]
    return np.asarray(result.out).swapaxes(1, 2)


def make_term_masks(scheme, causal, centroids=None):
    documents = zip(Q, K, MASK, strict=True)
    document_masks = [
        oracle.make_term_masks(scheme, q, k, causal, mask, centroids) for q, k, mask in documents
    ]
    return jax.tree.map(lambda *masks: np.stack(masks), *document_masks)


@jax.jit
def compute_oracle(q, k, v, *rest):
    out, lse = jax.vmap(oracle.attend_to_terms)(q, k, v, *rest)
    return kernels.AttentionOutput(out, jnp.where(MASK[..., None], lse, kernels.MASK_VALUE))


compute_oracle_with_gradients = jax.jit(add_gradient_outputs(compute_oracle))


@parametrize_plan
@parametrize_causal
def test_oracle_index_sets_partition_support(plan, causal):
    for i in range(LENGTH):
        direct, regions = oracle.get_index_sets(make_scheme(plan), i, LENGTH, causal, POSITION % 4)
        key_counts = np.bincount(np.concatenate([direct, *regions]), minlength=LENGTH)
        # Mixture reaches a token through its row and through its column.
        expected_counts = np.where(np.isin(POSITION, direct), 1, 2 if plan == "mixture" else 1)
        assert (key_counts == expected_counts * ((i >= POSITION) | (not causal))).all()


@parametrize_plan
@parametrize_causal
def test_output_lse_and_gradients_match_oracle_with_nan_padding(plan, causal):
    q, k, v, *cotangent = map(fill_padding_with_nan, (Q, K, V, D_OUT, D_LSE))
    results = get_compiled_fn(plan, causal)(q, k, v, kernels.AttentionOutput(*cotangent), MASK)
    terms = make_term_masks(make_scheme(plan), causal)
    expected = compute_oracle_with_gradients(Q, K, V, kernels.AttentionOutput(D_OUT, D_LSE), *terms)
    assert_close(results, expected, 3e-5)


@parametrize_plan
@parametrize_causal
def test_probabilities_sum_to_one_and_are_positive_on_support(plan, causal):
    support = MASK[:, None, :, None] & MASK[:, None, None, :]
    support = support & np.tri(LENGTH, dtype=bool) if causal else support
    probs = compute_probs(plan, causal)
    assert ((probs > 0) == support).all()
    assert_close(probs.sum(-1), np.stack([MASK, MASK], 1))


@parametrize_plan
@parametrize_causal
def test_zero_queries_weight_regions_and_direct_keys_equally(plan, causal):
    direct, regions, _ = oracle.make_term_masks(make_scheme(plan), 0 * Q[0], K[0], causal)
    terms = direct.sum(-1) + regions.any(-1).sum(-1)
    unnormalized_probs = direct + (regions / regions.sum(-1, keepdims=True).clip(1)).sum(-2)
    assert_close(compute_probs(plan, causal, 0 * Q)[0], unnormalized_probs / terms[..., None])


def test_causal_logsparse_term_count_is_popcount_plus_one():
    self_probs = compute_probs("logsparse", True, 0 * Q)[0, 0].diagonal()
    assert_close(1 / self_probs, np.array([1 + i.bit_count() for i in range(LENGTH)]))


@parametrize_causal
def test_fixed_region_distribution_is_shared_by_queries(causal):
    first_span = compute_probs("fixed", causal)[0, 0, SPAN:, :SPAN]
    proportions = first_span / first_span.sum(-1, keepdims=True)
    assert proportions[0].std() > 0.01
    assert_close(proportions, np.broadcast_to(proportions[0], proportions.shape))


@pytest.mark.parametrize(
    ("scheme", "causal"),
    [
        (Combiner("fixed", span=1), False),
        (Combiner("fixed", span=1000), True),
        (Combiner("axial_vertical", span=17), True),
        (Combiner("axial_rowmajor", span=LENGTH), False),
        (Combiner("learnable", clusters=1), True),
    ],
    ids=str,
)
def test_singleton_regions_match_dense(scheme, causal):
    compute = functools.partial(attend, Q, K, V, mask=MASK, causal=causal)
    assert_close(compute(scheme), compute(Dense()))


@pytest.mark.parametrize(("plan", "causal"), [("mixture", False), ("learnable", True)])
def test_single_token_output_equals_value(plan, causal):
    q, k, v = (x[:, :1] for x in (Q, K, V))
    assert_close(attend(q, k, v, Combiner(plan), causal=causal), v)


@pytest.mark.parametrize("plan", ["fixed", "logsparse", "axial_rowmajor", "mixture", "learnable"])
@parametrize_causal
def test_disabled_summaries_match_sparse_baseline(plan, causal):
    scheme = make_scheme(plan, summaries=False)
    out = attend(*map(fill_padding_with_nan, (Q, K, V)), scheme, mask=MASK, causal=causal)
    assert_close(out, compute_oracle(Q, K, V, *make_term_masks(scheme, causal)).out)


def test_rowmajor_uses_input_summaries_with_small_head_groups(monkeypatch):
    monkeypatch.setattr(ops, "CPU_GROUP_ELEMENTS", 1)
    scheme, summaries = make_scheme("axial_rowmajor"), sample_normal(K.shape, V.shape, seed=1)
    terms = make_term_masks(scheme, True)

    def compute(q, keys, values):
        return attend(q, K, V, scheme, mask=MASK, causal=True, row_keys=keys, row_values=values)

    def compute_expected(q, keys, values):
        return compute_oracle(q, K, V, *terms, keys, values).out

    results = jax.jit(add_gradient_outputs(compute))(
        Q, *map(fill_padding_with_nan, summaries), D_OUT
    )
    assert_close(
        results, jax.jit(add_gradient_outputs(compute_expected))(Q, *summaries, D_OUT), 3e-5
    )


def test_row_values_are_non_causal_row_attention():
    scheme = make_scheme("axial_rowmajor")
    values = jax.jit(lambda *qkv: scheme.row_values(*qkv, make_context(MASK, causal=True)))
    direct, regions, in_column = make_term_masks(scheme, False)
    expected = compute_oracle(Q, K, V, direct, regions & False, in_column & False).out
    assert_close(values(*map(fill_padding_with_nan, (Q, K, V))), expected)


def test_learnable_routes_by_cosine_to_input_centroids():
    # The norms differ, and the last centroid duplicates the first, so its cluster is empty.
    centroids = sample_normal((2, 3, 4))[0][:, [0, 1, 2, 0]] * np.float32([1, 16, 0.25, 1])[:, None]
    scheme = make_scheme("learnable")
    out = attend(Q, K, V, scheme, mask=MASK, centroids=centroids)
    assert_close(out, compute_oracle(Q, K, V, *make_term_masks(scheme, False, centroids)).out)

    def compute_sums(q, k):
        return scheme.centroid_sums(q, k, make_context(MASK, centroids=centroids))

    cluster_ids = [
        oracle.find_nearest_centroids(scheme, q, k, centroids) for q, k in zip(Q, K, strict=True)
    ]
    members = np.eye(4)[np.stack(cluster_ids)] * MASK[:, None, :, None]
    normalized = (Q + K) / np.linalg.norm(Q + K, axis=-1, keepdims=True)
    assert_close(
        jax.jit(compute_sums)(fill_padding_with_nan(Q), K),
        np.einsum("BHLP,BLHD->BHPD", members, normalized),
    )
    assert not jax.jit(jax.grad(lambda q: compute_sums(q, K).sum()))(Q).any()


def get_max_array_size(jaxpr):
    sizes = [math.prod(out.aval.shape) for equation in jaxpr.eqns for out in equation.outvars]
    return max([0, *sizes, *map(get_max_array_size, jax.extend.core.subjaxprs(jaxpr))])


@pytest.mark.parametrize(
    ("plan", "causal"),
    [("fixed", True), ("logsparse", False), ("axial_rowmajor", True), ("mixture", False)]
    + [("learnable", causal) for causal in (False, True)],
)
def test_max_array_size_is_bounded_by_plan_complexity(plan, causal):
    length = 2**16
    scheme = Combiner(plan, span=2**8, clusters=2**8)
    x = jax.ShapeDtypeStruct((1, length, 1, 4), jnp.float32)
    compute = add_gradient_outputs(functools.partial(attend, scheme=scheme, causal=causal))
    per_token = math.log2(length) if plan == "logsparse" else math.sqrt(length)
    assert (
        x.size
        <= get_max_array_size(jax.make_jaxpr(compute)(x, x, x, x).jaxpr)
        <= 3 * per_token * length
    )


@pytest.mark.parametrize(
    ("key", "value"), [("plan", "axial"), ("span", 0), ("clusters", 0), ("seed", -1)]
)
def test_combiner_rejects_invalid_settings(key, value):
    with pytest.raises(SettingError, match=f"^{key} "):
        Combiner(**{key: value})


@pytest.mark.parametrize(
    ("scheme", "key", "shape"),
    [
        (make_scheme("fixed"), "centroids", (2, 5, 4)),
        (make_scheme("learnable"), "centroids", (5, 4)),
        (make_scheme("learnable"), "centroids", (2, 0, 4)),
        (make_scheme("axial_rowmajor"), "row_keys", V.shape),
        (make_scheme("axial_rowmajor"), "row_values", K.shape),
        (make_scheme("axial_rowmajor", summaries=False), "row_keys", K.shape),
    ],
)
def test_attend_rejects_invalid_combiner_inputs(scheme, key, shape):
    with pytest.raises(SettingError, match=f"^{key} "):
        attend(Q, K, V, scheme, **{key: np.zeros(shape, np.float32)})
