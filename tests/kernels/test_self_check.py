"""The backend "auto", with the CPU mocked as an accelerator with correct and faulty kernels."""

import dataclasses
import logging
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longseq import kernels
from longseq.attention import ETC, BigBird, attend
from longseq.attention.probe import AttentionProbe
from longseq.kernels import AttentionOutput, self_check, xla
from tests.kernels.checks import assert_close, sample_normal

PROBE = AttentionProbe(BigBird(), False, "float32", 8)


def scale_output(q, k, v, pattern):
    return xla.attend_blocks(q, k, 1.1 * v, pattern)


def drop_key_gradient(q, k, v, pattern):
    return xla.attend_blocks(q, jax.lax.stop_gradient(k), v, pattern)


def ignore_padding(q, k, v, pattern):
    return xla.attend_blocks(q, k, v, dataclasses.replace(pattern, key_mask=None))


def ignore_edge_bias(q, k, v, pattern):
    bias = pattern.edge_bias.replace_logits(0 * pattern.edge_bias.logits)
    return xla.attend_blocks(q, k, v, dataclasses.replace(pattern, edge_bias=bias))


def drop_lse_gradient(q, k, v, pattern):
    out, lse = xla.attend_blocks(q, k, v, pattern)
    return AttentionOutput(out, jax.lax.stop_gradient(lse))


def return_nan_gradient(q, k, v, pattern):
    return xla.attend_blocks(q, k, v + 0 * jnp.sqrt(v - v), pattern)


def raise_error(q, k, v, pattern):
    raise RuntimeError("out of shared memory")


def choose_backend(probe=PROBE, first_candidate=None):
    return self_check.choose_backend("float32", 8, 4096, (probe,), first_candidate)


@pytest.mark.parametrize(
    ("kernel", "probe", "reason"),
    [
        (scale_output, PROBE, "relative error of 0.1"),
        (drop_key_gradient, PROBE, "relative error of 1"),
        (ignore_padding, PROBE, "relative error"),
        (ignore_edge_bias, dataclasses.replace(PROBE, scheme=ETC(8, 8, 2)), "relative error"),
        (drop_lse_gradient, dataclasses.replace(PROBE, return_lse=True), "relative error"),
        (return_nan_gradient, PROBE, "relative error of nan"),
        (raise_error, PROBE, "RuntimeError: out of shared memory"),
    ],
)
def test_choose_backend_skips_incorrect_kernel_and_logs_reason(
    register_backends, caplog, kernel, probe, reason
):
    register_backends(wrong=kernel)
    with caplog.at_level(logging.WARNING):
        assert choose_backend(probe) == "xla"
    assert "'wrong'" in caplog.text and reason in caplog.text


def test_choose_backend_returns_first_correct_candidate(register_backends):
    register_backends(wrong=scale_output, first=xla.attend_blocks, second=xla.attend_blocks)
    assert choose_backend() == "first"
    assert choose_backend(first_candidate="second") == "second"
    assert choose_backend(first_candidate="xla") == "xla"
    assert choose_backend(first_candidate="wrong") == "first"


def test_probe_result_is_cached_by_probe_and_version(register_backends, monkeypatch):
    register_backends(candidate=xla.attend_blocks)
    assert choose_backend() == "candidate"
    register_backends(candidate=raise_error)
    assert choose_backend() == "candidate"
    assert choose_backend(dataclasses.replace(PROBE, causal=True)) == "xla"
    register_backends(candidate=raise_error)
    monkeypatch.setattr(jax, "__version__", "99.0")
    assert choose_backend() == "xla"


def test_choose_backend_skips_previously_crashed_kernel(register_backends, tmp_path, caplog):
    def crash_while_running(q, k, v, pattern):
        jax.debug.callback(raise_error, q, k, v, None)
        return xla.attend_blocks(q, k, v, pattern)

    register_backends(candidate=crash_while_running)
    assert choose_backend() == "xla"
    (marker,) = tmp_path.rglob("*.running")
    os.utime(marker, (0, 0))
    register_backends(candidate=xla.attend_blocks)
    assert choose_backend() == "xla"
    assert f"Delete {marker}" in caplog.text
    marker.unlink()
    register_backends(candidate=xla.attend_blocks)
    assert choose_backend() == "candidate"
    assert not list(tmp_path.rglob("*.running"))


@pytest.mark.parametrize("kernel", [scale_output, xla.attend_blocks])
def test_attend_checks_backend_during_tracing(register_backends, kernel):
    shapes = []

    def record_shape(q, k, v, pattern):
        shapes.append(q.shape)
        return kernel(q, k, v, pattern)

    register_backends(**{kernel.__name__: record_shape})
    q, k, v = sample_normal(*[(1, 700, 2, 8)] * 3)
    gradient = jax.grad(lambda q, backend: attend(q, k, v, BigBird(), backend=backend).sum())
    assert_close(jax.jit(gradient, static_argnums=1)(q, "auto"), gradient(q, "xla"))
    assert (q.shape in shapes) == (kernel is xla.attend_blocks)


def test_windowed_pattern_bypasses_dense_kernel():
    q, k, v = sample_normal(*[(1, 40, 1, 8)] * 3)
    positions = np.arange(40)[None]
    window = kernels.Span(positions - 3, positions + 3)
    pattern = kernels.Pattern(within=window, causal=True, right_padded=True)
    out = kernels.Backend("tpu_interpreted")(q, k, v, pattern, return_lse=False).out
    expected = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(3, 2))
    assert_close(out, expected)
