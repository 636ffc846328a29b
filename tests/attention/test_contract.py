"""Contract tests for all schemes and backends. Register new ones in CASES or FAST_BACKENDS.

Compilation dominates the run time. Every case runs the tests that share one compilation, and lists
the EXTRAS that cover code no other case covers.

CONTRACT_SMALL=1 uses fewer and shorter documents, for the slow GPU interpreter.

CONTRACT_BACKEND=gpu tests only that backend, in bfloat16, the only dtype it supports.
"""

import functools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from longseq.attention import (
    ETC,
    SCHEMES,
    BigBird,
    ClusterFormer,
    Combiner,
    Dense,
    Scheme,
    SlidingWindow,
    attend,
)
from tests.attention.oracles import compute_oracle_with_gradients
from tests.kernels.checks import NEEDS_NEW_JAX, add_gradient_outputs, assert_close, sample_normal

EXTRAS = "reference unpadded bfloat16 memory vmap shard_map sharded grouped packed"


class Case(NamedTuple):
    scheme: Scheme
    causal: bool = False
    memory_growth: float = 2.3  # allowed from 4,096 to 8,192 tokens
    extras: str = EXTRAS


def make_combiner_cases(plan, extras="", causal_extras=""):
    scheme = Combiner(plan, span=6, clusters=4)
    return {
        f"combiner-{plan}": Case(scheme, extras=extras),
        f"combiner-{plan}-causal": Case(scheme, causal=True, extras=causal_extras),
    }


CONTENT_BIGBIRD = BigBird(4, 1, 3, 1, trailing_blocks=1, content_blocks=2)
CASES = {
    "dense": Case(Dense()),
    "dense-causal": Case(Dense(), causal=True),
    "bigbird": Case(BigBird(block_size=4, random_blocks=2)),
    "bigbird-causal": Case(BigBird(block_size=4, random_blocks=2), causal=True),
    "bigbird-content": Case(CONTENT_BIGBIRD, extras="unpadded memory shard_map grouped packed"),
    "bigbird-content-causal": Case(CONTENT_BIGBIRD, causal=True, extras="vmap packed"),
    "bigbird-official": Case(BigBird(block_size=4, random_blocks=1, pattern="official")),
    **make_combiner_cases("fixed", "unpadded vmap memory grouped", "bfloat16"),
    **make_combiner_cases("logsparse", "unpadded shard_map", "bfloat16 memory"),
    **make_combiner_cases("axial_vertical", "reference", "shard_map bfloat16"),
    **make_combiner_cases("axial_horizontal"),
    **make_combiner_cases("axial_rowmajor", "bfloat16", "unpadded"),
    **make_combiner_cases("mixture"),
    **make_combiner_cases("learnable", "sharded grouped", "vmap shard_map bfloat16"),
    "clusters": Case(ClusterFormer(8, 6, clusters=3), extras="unpadded bfloat16 memory shard_map"),
    "clusters-causal": Case(ClusterFormer(8, 6, clusters=3), True, extras="memory vmap reference"),
    "clusters-sparse": Case(ClusterFormer(8, 6, "sparse"), extras="unpadded"),
    "windows": Case(ClusterFormer(9, 4, "none"), extras="unpadded bfloat16"),
    "windows-causal": Case(ClusterFormer(9, 4, "none"), causal=True, extras="sharded"),
    "etc": Case(ETC(7, 5, 3), extras="unpadded bfloat16 memory shard_map grouped"),
    "sliding": Case(SlidingWindow(5), extras="reference unpadded memory grouped packed"),
    "sliding-causal": Case(SlidingWindow(5), causal=True, extras="bfloat16 packed"),
}
SMALL, ON_DEVICE = os.environ.get("CONTRACT_SMALL"), os.environ.get("CONTRACT_BACKEND")
FAST_BACKENDS = [ON_DEVICE] if ON_DEVICE else ["xla", "gpu_interpreted", "tpu_interpreted"]

# One compiled shape holds documents of all these lengths.
LENGTHS = (6, 29, 1, 0) if SMALL else (45, 29, 28, 0, 44, 17, 6, 1)
SHAPE = (len(LENGTHS), max(LENGTHS), 2, 8)
INPUTS = sample_normal(*[SHAPE] * 4)  # q, k, v and the output's cotangent
if ON_DEVICE:
    # Use distinct bfloat16 values: at ties, a maximum has several valid subgradients.
    LEVELS = np.linspace(-1.75, 1.75, SHAPE[1]).astype(jnp.bfloat16).astype(np.float32)
    INPUTS = tuple(LEVELS[np.argsort(np.argsort(x, 1), 1)] for x in INPUTS)
    assert_close = functools.partial(assert_close, min_tolerance=4e-2)
MASK = np.arange(SHAPE[1]) < np.array(LENGTHS)[:, None]


def parametrize_cases(extra=None, causal_only=False):
    """Runs a test on the cases that name `extra`, or else on all, and on their backends."""
    parameters = []
    for name, case in CASES.items():
        extras = case.extras.split()
        backends = FAST_BACKENDS + ["reference"] * (extra is None and "reference" in extras)
        if extra in (None, *extras) and (case.causal or not causal_only):
            parameters += [
                pytest.param(
                    case,
                    backend,
                    id=f"{name}-{backend}",
                    marks=get_marks(name, backend, extra or causal_only),
                )
                for backend in backends
            ]
    return pytest.mark.parametrize(("case", "backend"), parameters)


def get_marks(name, backend, is_extra):
    """Marks interpreter tests as slow, except the main tests of one case."""
    is_quick = name == "bigbird-causal" and is_extra in (False, "grouped", "packed")
    slow = backend.endswith("interpreted") and not ON_DEVICE and not is_quick
    return [pytest.mark.slow] * bool(slow) + [NEEDS_NEW_JAX] * backend.startswith("gpu")


def make_attention_fn(case, backend):
    def compute(q, k, v, mask=None, segment_ids=None):
        qkv = (x.astype(jnp.bfloat16 if ON_DEVICE else x.dtype) for x in (q, k, v))
        out = attend(
            *qkv,
            case.scheme,
            mask=mask,
            segment_ids=segment_ids,
            causal=case.causal,
            backend=backend,
        )
        return out.astype(q.dtype) if ON_DEVICE else out

    return compute


@functools.cache
def get_compiled_fn(case, backend):
    return jax.jit(add_gradient_outputs(make_attention_fn(case, backend)))


@functools.cache
def compute_expected(case):
    """The oracle's output and gradients for each document alone, with zeros for padding."""
    results = np.zeros((4, *SHAPE), np.float32)
    for batch_index, length in enumerate(LENGTHS):
        if length:
            document = (x[batch_index, :length] for x in INPUTS)
            results[:, batch_index, :length] = compute_oracle_with_gradients(
                case.scheme, *document, case.causal
            )
    return tuple(results)


def test_every_scheme_has_a_case():
    assert {type(case.scheme) for case in CASES.values()} == set(SCHEMES.values())
    for case in CASES.values():
        assert bool(case.scheme.segment_alignment) == ("packed" in case.extras.split())
    assert {extra for case in CASES.values() for extra in case.extras.split()} == {*EXTRAS.split()}


@parametrize_cases()
def test_values_and_gradients_match_oracle(case, backend):
    assert_close(get_compiled_fn(case, backend)(*INPUTS, MASK), compute_expected(case))


@parametrize_cases()
@pytest.mark.parametrize("padding_value", [np.nan, np.inf])
def test_non_finite_padding_is_ignored(case, backend, padding_value):
    inputs = [np.where(MASK[..., None, None], x, np.float32(padding_value)) for x in INPUTS]
    assert_close(get_compiled_fn(case, backend)(*inputs, MASK), compute_expected(case))


@parametrize_cases()
def test_output_is_invariant_to_batch_composition(case, backend):
    batch_indices = np.array([3, 3, 1, 7, 1, 3, 3, 5][: len(LENGTHS)]) % len(LENGTHS)
    results = get_compiled_fn(case, backend)(
        *(x[batch_indices] for x in INPUTS), MASK[batch_indices]
    )
    assert_close(results, tuple(x[batch_indices] for x in compute_expected(case)))


@parametrize_cases("unpadded")
@pytest.mark.parametrize("length", [1, 29])
def test_unpadded_document_without_mask_matches_oracle(case, backend, length):
    document = np.s_[None, LENGTHS.index(length), :length]
    out = make_attention_fn(case, backend)(*(x[document] for x in INPUTS[:3]))
    assert_close(out, compute_expected(case)[0][document])


@parametrize_cases("grouped")
def test_grouped_queries_match_repeated_keys(case, backend):
    q, cotangent = (np.concatenate([x, -x[:, ::-1], x[..., ::-1]], 2) for x in INPUTS[::3])

    def attend_repeated(q, k, v, mask):
        k, v = (jnp.repeat(x, 3, 2) for x in (k, v))
        return make_attention_fn(case, "xla")(q, k, v, mask)

    inputs = q, *INPUTS[1:3], cotangent, MASK
    expected = jax.jit(add_gradient_outputs(attend_repeated))(*inputs)
    assert_close(get_compiled_fn(case, backend)(*inputs), expected)


def pack_documents(x):
    """Joins the documents without alignment, in two orders. The longest has padding at each end."""
    documents = [x[index, :length] for index, length in enumerate(LENGTHS)]
    documents[np.argmax(LENGTHS)] = np.pad(
        documents[np.argmax(LENGTHS)], [(3, 2)] + [(0, 0)] * (x.ndim - 2)
    )
    return np.stack([np.concatenate(documents), np.concatenate(documents[::-1])])


@parametrize_cases("packed")
def test_packed_document_matches_oracle_and_ignores_its_neighbors(case, backend):
    document_ids = pack_documents(MASK * np.arange(1, len(LENGTHS) + 1)[:, None])
    segment_ids = np.where(document_ids > 0, document_ids, np.argmax(LENGTHS) + 1)
    compute, inputs = get_compiled_fn(case, backend), list(map(pack_documents, INPUTS))
    results = compute(*inputs, document_ids > 0, segment_ids)
    assert_close(results, tuple(map(pack_documents, compute_expected(case))))
    for changed_id in 1, 2:
        is_changed = (document_ids == changed_id)[..., None, None]
        changed_inputs = (np.where(is_changed, 1 - 2 * x, x) for x in inputs)
        changed_results = compute(*changed_inputs, document_ids > 0, segment_ids)
        for x, y in zip(results, changed_results, strict=True):
            assert not np.array_equal(x, y)
            np.testing.assert_array_equal(np.where(is_changed, 0, x), np.where(is_changed, 0, y))


@parametrize_cases(causal_only=True)
def test_causal_output_is_independent_of_later_tokens(case, backend):
    compute = get_compiled_fn(case, backend)
    *qkv, cotangent = INPUTS
    for prefix_length in [14] if SMALL else range(1, SHAPE[1]):
        earlier = (np.arange(SHAPE[1]) < prefix_length)[:, None, None]
        out, *gradients = map(np.asarray, compute(*qkv, cotangent * earlier, MASK))
        assert not np.stack(gradients)[:, :, prefix_length:].any()
        # A pattern can leak what no gradient shows: through routing, or the document's length.
        perturbed_qkv = [np.where(earlier, x, -2 * x) for x in qkv]
        for mask in MASK, MASK & earlier[:, 0, 0]:
            changed = np.asarray(compute(*perturbed_qkv, cotangent, mask)[0])
            np.testing.assert_allclose(
                changed[:, :prefix_length], out[:, :prefix_length], 1e-6, 1e-6, equal_nan=False
            )


@parametrize_cases("bfloat16")
def test_bfloat16_is_close_to_float32_and_finite_at_large_logits(case, backend):
    compute = get_compiled_fn(case, backend)
    q, k, v, cotangent = (x.astype(jnp.bfloat16) for x in INPUTS)
    results = compute(q, k, v, cotangent, MASK)
    assert {x.dtype for x in results} == {q.dtype}
    # Rounding the inputs can move a maximum or a token's cluster, so both runs get them rounded.
    float32_results = compute(*(x.astype(np.float32) for x in (q, k, v, cotangent)), MASK)
    assert_close(results, float32_results, 4e-2)
    large = [(100 * x).astype(jnp.bfloat16) for x in (q, k)]
    assert np.isfinite(np.array(compute(*large, v, cotangent, MASK), np.float32)).all()


@parametrize_cases("memory")
def test_training_memory_is_subquadratic(case, backend):
    if backend == "gpu_interpreted" and isinstance(case.scheme, Dense):
        pytest.skip("this would measure the quadratic fallback for cuDNN")

    def measure_temp_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 1, 16), jnp.float32)
        program = get_compiled_fn(case, backend).lower(x, x, x, x).compile()
        return program.memory_analysis().temp_size_in_bytes

    temp_bytes = measure_temp_bytes(8192)
    assert temp_bytes <= case.memory_growth * measure_temp_bytes(4096)
    # Fused kernels pad these small blocks and heads to full tiles, so check only growth.
    assert temp_bytes < 8192**2 or backend != "xla"


@parametrize_cases("vmap")
def test_vmap_matches_oracle(case, backend):
    if backend == "gpu_interpreted" and case is CASES["bigbird-official"]:
        pytest.skip("the interpreter's callbacks cannot be in a branch under vmap")

    def reshape_to_pairs(x):
        return x.reshape(-1, 2, *x.shape[1:])

    compute = jax.jit(add_gradient_outputs(jax.vmap(make_attention_fn(case, backend))))
    assert_close(
        compute(*map(reshape_to_pairs, (*INPUTS, MASK))),
        tuple(map(reshape_to_pairs, compute_expected(case))),
    )


def shard_batch(axis_type, backend):
    # The GPU's interpreter cannot run on two devices at once.
    devices = 1 if backend == "gpu_interpreted" else min(jax.device_count(), 4)
    mesh = jax.make_mesh((devices,), ("data",), (axis_type,))
    return mesh, jax.device_put((*INPUTS, MASK), NamedSharding(mesh, P("data")))


@parametrize_cases("shard_map")
def test_shard_map_matches_oracle(case, backend):
    mesh, inputs = shard_batch(AxisType.Auto, backend)
    compute = jax.shard_map(
        make_attention_fn(case, backend),
        mesh=mesh,
        in_specs=P("data"),
        out_specs=P("data"),
        check_vma=backend == "xla",
    )
    assert_close(jax.jit(add_gradient_outputs(compute))(*inputs), compute_expected(case))


@parametrize_cases("sharded")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_batch_sharded_inputs_match_oracle(case, backend, axis_type):
    _, (q, k, v, _, mask) = shard_batch(axis_type, backend)
    assert_close(make_attention_fn(case, backend)(q, k, v, mask), compute_expected(case)[0])
