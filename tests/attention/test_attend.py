"""The arguments of `attend`."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from longseq import attention
from longseq.attention import ETC, BigBird, ClusterFormer, Combiner, Dense, attend
from longseq.errors import SettingError
from tests.attention.oracles import compute_oracle
from tests.kernels.checks import add_gradient_outputs, assert_close, sample_normal

SHAPE = (1, 21, 2, 4)
Q, K, V = sample_normal(SHAPE, SHAPE, SHAPE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": Q[0]}, r"q must be a non-empty \[B, L, H, D\]"),
        ({"q": Q[:, :0]}, "q must be a non-empty"),
        ({"q": Q.astype(int)}, "q must have a floating-point dtype"),
        ({"k": K[:, :5]}, "k must have the shape of q"),
        ({"v": V[:, :, :1]}, "v must match k"),
        ({"scheme": "bigbird"}, "scheme must be an instance"),
        ({"scheme": BigBird}, "scheme must be an instance"),
        ({"mask": np.ones(21, bool)}, r"mask must be \(1, 21\)"),
        ({"mask": np.zeros((1, 21))}, "mask must be boolean"),
        ({"backend": "fast"}, "backend must be one of auto, xla"),
        ({"scheme": BigBird(pattern="official"), "causal": True}, "pattern .* cannot be causal"),
        ({"layer": -1}, "layer must be at least 0"),
        ({"layer": 2, "num_layers": 2}, "layer must be .* below num_layers"),
    ],
)
def test_attend_rejects_invalid_arguments(arguments, message):
    with pytest.raises(SettingError, match=message):
        attend(**{"q": Q, "k": K, "v": V, "scheme": Dense(), **arguments})


def test_traced_layer_requires_num_layers():
    with pytest.raises(SettingError, match="num_layers is required when layer is traced"):
        jax.jit(lambda layer: attend(Q, K, V, Dense(), layer=layer))(0)


def test_attend_accepts_integer_mask_and_smaller_value_dim():
    mask = (np.arange(21) < 9).astype(np.int32)[None]
    out = attend(Q, K, V[..., :3], Dense(), mask=mask)
    expected = jax.jit(compute_oracle, static_argnums=0)(
        Dense(), Q[0, :9], K[0, :9], V[0, :9, :, :3]
    )
    assert_close(out[0, :9], expected)


def test_explicit_head_sharding_preserves_random_blocks():
    scheme = BigBird(block_size=2, random_blocks=1)
    compute = jax.jit(add_gradient_outputs(lambda *qkv: attend(*qkv, scheme)))
    inputs = sample_normal(*[(2, *SHAPE[1:])] * 4)
    mesh = jax.make_mesh((2, 2), ("data", "tensor"), (AxisType.Explicit,) * 2)
    sharding = NamedSharding(mesh, P("data", None, "tensor"))
    results = compute(*jax.device_put(inputs, sharding))
    assert results[0].sharding.is_equivalent_to(sharding, 4)
    assert_close(results, compute(*inputs))


@pytest.mark.parametrize(
    "scheme",
    [BigBird(2, random_blocks=1), Combiner(span=4), ClusterFormer(6, 4, clusters=3), ETC(2, 3, 2)],
)
def test_left_padding_equals_right_padding(scheme):
    start = 2 if isinstance(scheme, ETC) else 0
    order = np.r_[:start, 16:21, start:16]
    mask, arrays = np.arange(21)[None] < 16, sample_normal(*[SHAPE] * 4)
    inputs = {"members": np.random.default_rng(0).random((1, 2, 19)) < 0.5} if start else {}

    @jax.jit
    def compute(arrays, mask, inputs):
        return add_gradient_outputs(lambda *qkv: attend(*qkv, scheme, mask=mask, **inputs))(*arrays)

    shifted = {name: x[..., order[start:] - start] for name, x in inputs.items()}
    actual = compute([x[:, order] for x in arrays], mask[:, order], shifted)
    assert_close(actual, tuple(x[:, order] for x in compute(arrays, mask, inputs)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_head_sharding_in_shard_map_requires_head_axes(check_vma):
    scheme, spec = BigBird(block_size=2, random_blocks=1), P(None, None, "x")

    def compute(**options):
        function = functools.partial(attend, scheme=scheme, **options)
        mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
        return jax.jit(
            jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)
        )(Q, K, V)

    with pytest.raises(SettingError, match=r"Pass head_axes=\('x',\)"):
        compute()
    assert_close(compute(head_axes=("x",)), attend(Q, K, V, scheme))


def test_x64_mode_preserves_pattern():
    def compute_gradient(q):
        scheme = BigBird(block_size=2, random_blocks=1)
        return jax.jit(jax.grad(lambda q: attend(q, K, V, scheme, causal=True).sum()))(q)

    with jax.enable_x64():
        float64_gradient = compute_gradient(Q.astype(np.float64))
    assert float64_gradient.dtype == np.float64
    assert_close(float64_gradient, compute_gradient(Q))


@pytest.mark.parametrize(
    ("scheme", "segment_ids", "expected"),
    [
        (attention.Combiner(), np.zeros((1, 8), int), "is not supported by 'combiner'"),
        (attention.Dense(), np.zeros((1, 8)), "must be integers of shape"),
        (attention.Dense(), np.zeros(8, int), "must be integers of shape"),
    ],
)
def test_invalid_segment_ids_are_rejected(scheme, segment_ids, expected):
    x = np.zeros((1, 8, 1, 4), np.float32)
    with pytest.raises(ValueError, match=f"segment_ids {expected}"):
        attention.attend(x, x, x, scheme, segment_ids=segment_ids)
