"""The fused kernels without an accelerator: interpreted, and lowered at production sizes."""

import contextlib
import functools
import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from longseq import hardware, kernels
from longseq.attention import ETC, BigBird, ClusterFormer, Combiner, Dense, attend
from longseq.errors import SettingError
from longseq.hardware import DEVICE_SPECS
from tests.kernels.checks import NEEDS_NEW_JAX, add_gradient_outputs
from tests.kernels.patterns import ALL_MASK_FIELDS, assert_matches_reference

PLATFORMS = pytest.mark.parametrize("platform", [pytest.param("gpu", marks=NEEDS_NEW_JAX), "tpu"])


@PLATFORMS
@pytest.mark.parametrize(
    ("query_count", "key_count", "fields", "shared", "global_blocks", "block_size"),
    [
        pytest.param(300, 280, ALL_MASK_FIELDS, False, 0, 0, id="skipped tiles"),
        pytest.param(23, 70, "outside key_mask", True, 0, 0, id="outside"),
        pytest.param(19, 13, f"table {ALL_MASK_FIELDS}", False, 1, 4, id="small blocks"),
        pytest.param(200, 150, "table query_mask key_mask", True, 1, 80, id="two tiles to a block"),
        pytest.param(23, 21, "table key_mask", False, 2, 4, id="split rows and columns"),
        pytest.param(23, 21, "table edge_bias query_mask", False, 2, 4, id="edge bias"),
        pytest.param(
            200, 170, "table edge_bias", True, 1, 80, id="edge bias, two tiles to a block"
        ),
        pytest.param(256, 256, "table", True, 1, 64, id="unmasked tiles"),
    ],
)
def test_kernel_matches_reference(
    platform, query_count, key_count, fields, shared, global_blocks, block_size, monkeypatch
):
    monkeypatch.setattr(
        "longseq.kernels.fused.split_kv.MIN_TILE_COUNT", 6 if global_blocks == 2 else 16
    )
    kernel = kernels.Backend(f"{platform}_interpreted")
    settings = query_count, key_count, fields, shared, global_blocks
    assert_matches_reference(
        kernel,
        1,
        *settings,
        block_size=block_size or 1,
        batch_size=2 if query_count == 19 else 1,
        head_count=2,
    )


@contextlib.contextmanager
def use_abstract_device(name):
    device = AbstractDevice(DEVICE_SPECS[name].kind, 1, DEVICE_SPECS[name].platform)
    with jax.sharding.use_abstract_mesh(
        AbstractMesh((2,), ("data",), (AxisType.Auto,), abstract_device=device)
    ):
        yield


def trace_attention(scheme, backend, causal=False, dtype=jnp.bfloat16):
    def attend_shard(q, k, v, mask):
        return attend(q, k, v, scheme, mask=mask, causal=causal, backend=backend)

    sharded = jax.shard_map(attend_shard, in_specs=P("data"), out_specs=P("data"))
    x = jax.ShapeDtypeStruct((4, 16384, 12, 64), dtype)
    return jax.jit(add_gradient_outputs(sharded)).trace(
        x, x, x, x, jax.ShapeDtypeStruct(x.shape[:2], bool)
    )


@PLATFORMS
@pytest.mark.parametrize(
    ("scheme", "causal"),
    [(BigBird(), False), (ClusterFormer(), True), (Combiner(span=128), False), (ETC(), False)],
)
def test_kernel_lowers_at_production_sizes(platform, scheme, causal):
    device_name, target, custom_call = {
        "gpu": ("h100", "cuda", "mosaic_gpu"),
        "tpu": ("v5p", "tpu", "tpu_custom_call"),
    }[platform]
    with use_abstract_device(device_name):
        program = trace_attention(scheme, platform, causal).lower(lowering_platforms=(target,))
    assert program.as_text().count(custom_call) >= 3


@pytest.mark.parametrize(
    ("device_name", "backend", "dtype", "reason"),
    [
        ("h100", "tpu", "bfloat16", "'tpu' needs a TPU, but the device is 'NVIDIA H100"),
        ("v4", "tpu", "float32", "needs bfloat16, got float32"),
        ("a100", "cudnn", "float32", "needs bfloat16, got float32"),
    ],
)
def test_unsupported_backend_reports_reason(device_name, backend, dtype, reason):
    with use_abstract_device(device_name), pytest.raises(SettingError, match=reason):
        trace_attention(BigBird(), backend, dtype=dtype)


@pytest.mark.parametrize("scheme", [BigBird(), Dense()], ids=lambda scheme: scheme.name)
@pytest.mark.parametrize("in_shard_map", [False, True])
def test_auto_backend_on_tpu_is_fused_only_in_shard_map(scheme, in_shard_map):
    function = functools.partial(attend, scheme=scheme)
    with use_abstract_device("v5e"):
        if in_shard_map:
            function = jax.shard_map(function, in_specs=P("data"), out_specs=P("data"))
        sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), P("data"))
        x = jax.ShapeDtypeStruct((2, 1024, 2, 64), jnp.bfloat16, sharding=sharding)
        program = jax.jit(add_gradient_outputs(function)).trace(x, x, x, x)
        assert (
            "tpu_custom_call" in program.lower(lowering_platforms=("tpu",)).as_text()
        ) == in_shard_map


@pytest.mark.parametrize(
    ("kind", "platform", "reason"),
    [("TPU v3", "tpu", "from v4 on"), ("Tesla T4", "gpu", "from Ampere on")],
)
def test_backend_rejects_old_accelerators(kind, platform, reason, monkeypatch):
    monkeypatch.setattr(hardware, "get_target_device", lambda: (platform, kind))
    backend = kernels.Backend({"gpu": "cudnn"}.get(platform, platform))
    assert reason in backend.get_unsupported_reason("bfloat16", 64, 4096)


def test_unlisted_gpu_reports_memory_and_architecture(monkeypatch):
    device = types.SimpleNamespace(
        device_kind="NVIDIA GeForce RTX 4090",
        compute_capability="8.9",
        memory_stats=lambda: {"bytes_limit": 21 * 2**30 + 12345},
    )
    monkeypatch.setattr(hardware, "get_target_device", lambda: ("gpu", device.device_kind))
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert hardware.get_device_memory_bytes() == 21 * 2**30
    assert (hardware.get_compute_capability(), hardware.get_default_dtype()) == ((8, 9), "bfloat16")
