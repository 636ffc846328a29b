"""LayerNorm and RMSNorm, alone or as one operation with dropout and the residual connection."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from longseq import sharding
from longseq.kernels import cpu
from longseq.kernels.backend import Backend
from longseq.kernels.dropout import apply_dropout, make_dropout_seeds
from longseq.kernels.fused import GPU_TOKENS_PER_STEP, NormSettings

_GPU_WIDTH_MULTIPLE, _GPU_MAX_WIDTH = 64, 1024


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply_layer_norm(settings: NormSettings, x: Array, scale: Array, bias: Array) -> Array:
    """Returns float32. The backward pass saves only `x`, its mean and its inverse deviation."""
    return _layer_norm_fwd(settings, x, scale, bias)[0]


def _layer_norm_fwd(
    settings: NormSettings, x: Array, scale: Array, bias: Array
) -> tuple[Array, tuple]:
    mean = x.mean(-1, jnp.float32, keepdims=True) if settings.is_centered else jnp.float32(0)
    # The mean of squares would lose digits on the outlier features of pretrained models.
    inv_std = jax.lax.rsqrt(jnp.square(x - mean).mean(-1, keepdims=True) + settings.epsilon)
    return (x - mean) * (inv_std * scale) + bias, (x, mean, inv_std, scale)


def _layer_norm_bwd(
    settings: NormSettings, residuals: tuple, d_out: Array
) -> tuple[Array, Array, Array]:
    x, mean, inv_std, scale = residuals
    x_hat = (x - mean) * inv_std

    def average_scaled(y: Array) -> Array:
        return cpu.dot_vector(y, scale / len(scale))[..., None]

    d_mean = average_scaled(d_out) if settings.is_centered else 0
    dx = inv_std * (d_out * scale - d_mean - x_hat * average_scaled(d_out * x_hat))
    return dx.astype(x.dtype), cpu.sum_columns(d_out * x_hat), cpu.sum_columns(d_out)


apply_layer_norm.defvjp(_layer_norm_fwd, _layer_norm_bwd)


def add_and_normalize(
    backend: Backend,
    settings: NormSettings,
    x: Float[Array, "B L E"],
    update: Float[Array, "B L E"] | None,
    key: PRNGKeyArray | None,
    scale: Float[Array, "E"],
    bias: Float[Array, "E"],
) -> tuple[Array, Array]:
    """Returns `x + dropout(update)`, or `x` without an `update`, and the LayerNorm of that."""
    if backend.is_fused_gpu and _fits_gpu_kernel(x):
        from longseq.kernels.fused.layer_norm import add_and_normalize_fused

        has_dropout = update is not None and key is not None and settings.dropout_rate
        seeds = make_dropout_seeds(key, x.shape) if has_dropout else None  # type: ignore[arg-type]
        interpret = backend.name == "gpu_interpreted"
        return add_and_normalize_fused(settings, interpret, x, update, seeds, scale, bias)
    if update is not None:
        x += apply_dropout(update, settings.dropout_rate, key)
    return x, apply_layer_norm(settings, x, scale, bias).astype(x.dtype)


def _fits_gpu_kernel(x: Array) -> bool:
    batch_size, length, width = x.shape
    sequence_shards = sharding.get_axis_size("sequence")
    return (
        width % _GPU_WIDTH_MULTIPLE == 0
        and width <= _GPU_MAX_WIDTH
        and length % sequence_shards == 0
        and batch_size * sequence_shards % sharding.get_token_shard_count() == 0
        and batch_size * length % (sharding.get_token_shard_count() * GPU_TOKENS_PER_STEP) == 0
    )


@dataclasses.dataclass(frozen=True)
class NormProbe:
    """The outputs and gradients of `add_and_normalize`, with and without an update."""

    settings: NormSettings
    dtype: str
    width: int

    def make_inputs(self) -> Any:
        rng, shape = np.random.default_rng(0), (2, 2500, self.width)
        activations = rng.standard_normal((4, *shape), np.float32).astype(jnp.dtype(self.dtype))
        return *activations, *rng.standard_normal((2, self.width), np.float32)

    def find_length_error(self, backend: Backend, length: int) -> None:
        return None

    def compute_outputs(self, backend: Backend, inputs: Any) -> Any:
        x, update, d_sum, d_out, scale, bias = inputs
        apply = functools.partial(add_and_normalize, backend, self.settings)

        def apply_twice(x: Array, update: Array, scale: Array, bias: Array) -> tuple[Array, Array]:
            x, normalized = apply(x, None, None, scale, bias)
            return apply(x, update + normalized, jax.random.key(0), scale, bias)

        outputs, vjp_fn = jax.vjp(apply_twice, x, update, scale, bias)
        return outputs, vjp_fn((d_sum, d_out))
