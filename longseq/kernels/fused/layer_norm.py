"""Dropout, residual add and LayerNorm or RMSNorm as one Mosaic GPU kernel in each direction.

Each warp holds one token in registers, so every array crosses device memory once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental.pallas import mosaic_gpu
from jaxtyping import Array

from longseq import sharding
from longseq.kernels.dropout import drop_features
from longseq.kernels.fused import GPU_TOKENS_PER_STEP, NormSettings

# Types are checked against the oldest JAX that longseq supports, which lacks parts of this API.
plgpu: Any = mosaic_gpu

_WARP_SIZE, _MAX_VECTOR_SIZE = 32, 4
MAX_FORWARD_PROGRAMS = 4096
# Each backward program writes one partial sum of the parameters' gradients.
MAX_BACKWARD_PROGRAMS = 528


class _TokenBlock:
    """Loads, stores and reductions for GPU_TOKENS_PER_STEP tokens, in float32."""

    def __init__(self, settings: NormSettings, width: int) -> None:
        self.settings, self.shape = settings, (GPU_TOKENS_PER_STEP, width)
        vector_size = math.gcd(width // _WARP_SIZE, _MAX_VECTOR_SIZE)
        tiling = plgpu.Tiling(((GPU_TOKENS_PER_STEP, _WARP_SIZE * vector_size), (vector_size,)))
        self.layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def load(self, ref: Any) -> Array:
        return plgpu.load(ref, layout=self.layout, optimized=False).astype(jnp.float32)

    def load_vector(self, ref: Any, axis: int) -> Array:
        """Broadcasts a vector that runs along `axis`."""
        vector = plgpu.load(ref, layout=self.layout.reduce(1 - axis), optimized=False)
        return lax.broadcast_in_dim(vector, self.shape, [axis])

    def average_features(self, x: Array) -> Array:
        return lax.broadcast_in_dim(x.sum(1) * (1 / self.shape[1]), self.shape, [0])

    def standardize(self, x: Array) -> tuple[Array, Array]:
        centered = x - self.average_features(x) if self.settings.is_centered else x
        variance = (centered * centered).sum(1) * (1 / self.shape[1])
        inv_std = lax.broadcast_in_dim(lax.rsqrt(variance + self.settings.epsilon), self.shape, [0])
        return centered * inv_std, inv_std

    def apply_dropout(self, x: Array, seeds_ref: Any) -> Array:
        features = plgpu.layout_cast(lax.broadcasted_iota(jnp.uint32, self.shape, 1), self.layout)
        return drop_features(
            x, self.settings.dropout_rate, self.load_vector(seeds_ref, 0), features
        )


def _scan_blocks(body: Callable[[Array, Any], Any], block_count: int, carry: Any) -> Any:
    """Applies `body` to this program's subset of the token blocks."""
    first, stride = lax.axis_index("program"), lax.axis_size("program")
    step_count = lax.div(block_count - first + stride - 1, stride)
    return lax.fori_loop(0, step_count, lambda i, carry: body(first + i * stride, carry), carry)


def _normalize_forward(settings: NormSettings, inputs: Any, params: Any, outputs: Any) -> None:
    (x_ref, update_ref, seeds_ref), (sum_ref, out_ref) = inputs, outputs
    block = _TokenBlock(settings, x_ref.shape[2])

    def process_block(index: Array, _: None) -> None:
        x = block.load(x_ref.at[index])
        if update_ref is not None:
            update = block.load(update_ref.at[index])
            if seeds_ref is not None:
                update = block.apply_dropout(update, seeds_ref.at[index])
            sum_ref[index] = rounded = (x + update).astype(sum_ref.dtype)
            x = rounded.astype(jnp.float32)  # The backward pass sees the rounded sum.
        scale, bias = (block.load_vector(ref, 1) for ref in params)
        out_ref[index] = (block.standardize(x)[0] * scale + bias).astype(out_ref.dtype)

    _scan_blocks(process_block, x_ref.shape[0], None)


def _normalize_backward(settings: NormSettings, inputs: Any, scale_ref: Any, outputs: Any) -> None:
    (x_ref, d_sum_ref, d_out_ref, seeds_ref), (dx_ref, d_update_ref, d_params_ref) = inputs, outputs
    block = _TokenBlock(settings, x_ref.shape[2])

    def process_block(index: Array, d_params: list[Array]) -> list[Array]:
        x, d_out = block.load(x_ref.at[index]), block.load(d_out_ref.at[index])
        d_sum = 0.0 if d_sum_ref is None else block.load(d_sum_ref.at[index])
        x_hat, inv_std = block.standardize(x)
        d_x_hat = d_out * block.load_vector(scale_ref, 1)
        projection = x_hat * block.average_features(d_x_hat * x_hat)
        if settings.is_centered:
            projection += block.average_features(d_x_hat)
        dx = (d_x_hat - projection) * inv_std + d_sum
        dx_ref[index] = dx.astype(dx_ref.dtype)
        if seeds_ref is not None:
            d_update_ref[index] = block.apply_dropout(dx, seeds_ref.at[index]).astype(dx_ref.dtype)
        return [d_params[0] + d_out * x_hat, d_params[1] + d_out]

    zeros = plgpu.layout_cast(jnp.zeros(block.shape, jnp.float32), block.layout)
    for index, total in enumerate(_scan_blocks(process_block, x_ref.shape[0], [zeros, zeros])):
        d_params_ref[lax.axis_index("program"), index] = total.sum(0)


def _launch_kernel(
    body: Callable[..., None],
    settings: NormSettings,
    interpret: bool,
    program_count: int,
    inputs: Any,
    params: Any,
    output_types: Any,
) -> Any:
    return plgpu.kernel(
        lambda inputs, params, outputs: body(settings, inputs, params, outputs),
        out_type=[output_types],
        grid=(program_count,),
        grid_names=("program",),
        kernel_name=body.__name__.lstrip("_"),
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,  # No buffer is both read and written.
        ),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(inputs, params)[0]


def _split_into_blocks(arrays: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, GPU_TOKENS_PER_STEP, *x.shape[2:]), arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_forward(settings: NormSettings, interpret: bool, inputs: Any, params: Any) -> Any:
    x, update, _ = blocks = _split_into_blocks(inputs)
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    program_count, types = (
        min(len(x), MAX_FORWARD_PROGRAMS),
        (None if update is None else like_x, like_x),
    )
    outputs = _launch_kernel(
        _normalize_forward, settings, interpret, program_count, blocks, params, types
    )
    return jax.tree.map(lambda y: y.reshape(inputs[0].shape), outputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_backward(settings: NormSettings, interpret: bool, inputs: Any, scale: Array) -> Any:
    x, _, _, seeds = blocks = _split_into_blocks(inputs)
    like_x, program_count = (
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        min(len(x), MAX_BACKWARD_PROGRAMS),
    )
    partial_sums = jax.ShapeDtypeStruct((program_count, 2, len(scale)), jnp.float32)
    types = like_x, None if seeds is None else like_x, partial_sums
    *gradients, d_params = _launch_kernel(
        _normalize_backward, settings, interpret, program_count, blocks, scale, types
    )
    return *jax.tree.map(lambda y: y.reshape(inputs[0].shape), gradients), d_params[None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def add_and_normalize_fused(
    settings: NormSettings,
    interpret: bool,
    x: Array,
    update: Array | None,
    seeds: Array | None,
    scale: Array,
    bias: Array,
) -> tuple[Array, Array]:
    """`normalization.add_and_normalize`, with dropout if there are `seeds`."""
    run = functools.partial(_run_forward, settings, interpret)
    total, out = sharding.shard_map_over_tokens(run, (x, update, seeds), (scale, bias))
    return x if total is None else total, out


def _add_and_normalize_fwd(settings: NormSettings, interpret: bool, *primals: Any) -> Any:
    x, update, seeds, scale, bias = custom_vjp_primal_tree_values(primals)
    total, out = add_and_normalize_fused(settings, interpret, x, update, seeds, scale, bias)
    # Residuals must be arrays, so an empty tuple records that there was an update.
    return (total, out), (total, seeds, scale, None if update is None else ())


def _add_and_normalize_bwd(
    settings: NormSettings, interpret: bool, residuals: Any, cotangents: Any
) -> tuple[Any, ...]:
    total, seeds, scale, has_update = residuals
    d_sum, d_out = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    inputs = total, d_sum, jnp.zeros_like(total) if d_out is None else d_out, seeds
    run = functools.partial(_run_backward, settings, interpret)
    dx, d_update, d_params = sharding.shard_map_over_tokens(run, inputs, scale)
    if has_update is not None and d_update is None:
        d_update = dx
    return dx, d_update, None, *d_params.sum((0, 1))


add_and_normalize_fused.defvjp(_add_and_normalize_fwd, _add_and_normalize_bwd, symbolic_zeros=True)
