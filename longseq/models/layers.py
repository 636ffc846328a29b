"""Linear, embedding and normalization layers. Parameters are float32 for every dtype."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from longseq import sharding
from longseq.kernels import normalization
from longseq.kernels.cpu import dot_general
from longseq.kernels.dropout import apply_dropout
from longseq.models.config import ModelConfig


def _gelu(x: Array) -> Array:
    """jax.nn.gelu uses erfc, which XLA splits into several kernels."""
    x_float32 = x.astype(jnp.float32)
    return (x_float32 * (0.5 + 0.5 * jax.lax.erf(x_float32 * 0.5**0.5))).astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _gelu,
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}

# For elementwise operations, whose intermediates cost more to save than to recompute.
remat_elementwise = functools.partial(jax.checkpoint, prevent_cse=False)

WEIGHT_DECAY = {"has_weight_decay": True}
# The `tensor_axis` of a kernel under tensor parallelism, in Megatron's terms.
COLUMN_PARALLEL, ROW_PARALLEL = -1, -2


def _create_initializer(config: ModelConfig) -> nnx.Initializer:
    # This is BERT's 0.02 at width 1,000. At smaller widths, a larger stddev converges faster.
    return nnx.initializers.normal((2 / (5 * config.width)) ** 0.5)


class Linear(nnx.Linear):
    """Adds the product of `lora_a` and `lora_b` to its kernel, if `add_adapters` has set them."""

    lora_a: nnx.Param
    lora_b: nnx.Param

    def __call__(self, x: Array, out_sharding: Any = None) -> Array:
        y = super().__call__(x, out_sharding)
        if not hasattr(self, "lora_a"):
            return y
        for factor in self.lora_a, self.lora_b:
            dimensions = ((x.ndim - 1,), (0,)), ((), ())
            x = dot_general(x.astype(y.dtype), factor[...].astype(y.dtype), dimensions)
        return y + x


def create_linear(
    config: ModelConfig,
    in_features: int,
    out_features: int,
    rngs: nnx.Rngs,
    tensor_axis: int | None = None,
    bias_group: str | None = None,
) -> nnx.Linear:
    """It has a bias if `bias_group` is None or in `config.biases`."""
    return Linear(
        in_features,
        out_features,
        use_bias=bias_group in (None, *config.biases),
        dtype=config.dtype,
        kernel_init=_create_initializer(config),
        dot_general=dot_general,
        kernel_metadata=WEIGHT_DECAY | {"tensor_axis": tensor_axis},
        bias_metadata={"tensor_axis": tensor_axis if tensor_axis == COLUMN_PARALLEL else None},
        rngs=rngs,
    )


def create_qkv_projections(config: ModelConfig, rngs: nnx.Rngs) -> list[nnx.Linear]:
    return [
        create_linear(config, config.width, count * config.head_dim, rngs, COLUMN_PARALLEL, "qkv")
        for count in (config.num_heads, config.kv_head_count, config.kv_head_count)
    ]


def split_heads(config: ModelConfig, x: Float[Array, "B L H*D"]) -> Float[Array, "B L H D"]:
    return x.reshape(*x.shape[:2], -1, config.head_dim)


def create_embedding(
    config: ModelConfig,
    num_embeddings: int,
    rngs: nnx.Rngs,
    tensor_axis: int | None = None,
    initializer: nnx.Initializer | None = None,
) -> nnx.Embed:
    return nnx.Embed(
        num_embeddings,
        config.width,
        embedding_init=initializer or _create_initializer(config),
        embedding_metadata=WEIGHT_DECAY | {"tensor_axis": tensor_axis},
        rngs=rngs,
    )


def fold_in_optional(key: PRNGKeyArray | None, data: int | Array) -> PRNGKeyArray | None:
    """`key` is None outside training."""
    return None if key is None else jax.random.fold_in(key, data)


def gather_tokens(
    states: Float[Array, "B L E"], indices: Int[Array, "B T"]
) -> Float[Array, "B T E"]:
    """Also works on states that are sharded along the sequence."""
    return sharding.shard_map_over_features(
        lambda x, indices: jnp.take_along_axis(x, indices[..., None], 1, mode="clip"),
        states,
        indices,
    )


class LayerNorm(nnx.Module):
    """LayerNorm or RMSNorm, as `config.norm_type` selects."""

    def __init__(self, config: ModelConfig, feature_count: int | None = None) -> None:
        self.config, feature_count = config, feature_count or config.width
        self.scale = nnx.Param(jnp.ones(feature_count))
        has_bias = config.norm_type == "layer" and "norm" in config.biases
        self.bias = nnx.Param(jnp.zeros(feature_count)) if has_bias else None

    def _get_params(self) -> tuple[Array, Array]:
        scale = self.scale[...]
        return scale, jnp.zeros_like(scale) if self.bias is None else self.bias[...]

    def __call__(self, x: Float[Array, "... E"]) -> Array:
        config, params = self.config, self._get_params()
        return normalization.apply_layer_norm(config.norm_settings, x, *params).astype(config.dtype)

    def add_and_normalize(
        self, x: Float[Array, "B L E"], update: Array | None, key: PRNGKeyArray | None
    ) -> tuple[Array, Array]:
        """Returns `x + dropout(update)`, or `x` without an `update`, and its LayerNorm."""
        config, params = self.config, self._get_params()
        return normalization.add_and_normalize(
            config.kernel, config.norm_settings, x, update, key, *params
        )


def apply_input_norm(
    config: ModelConfig, norm: LayerNorm, x: Float[Array, "B L E"], key: PRNGKeyArray | None
) -> Array:
    """Dropout on the embeddings, and `norm` if the model is post-norm."""
    key = fold_in_optional(key, config.num_layers)
    if config.dropout_before_norm:
        x, key = apply_dropout(x, config.dropout, key), None
    x = norm(x) if config.norm == "post" else x.astype(config.dtype)
    return sharding.shard_activations(apply_dropout(x, config.dropout, key))


def apply_final_norm(config: ModelConfig, norm: LayerNorm, x: Float[Array, "B L E"]) -> Array:
    return norm.add_and_normalize(x, None, None)[1] if config.norm == "pre" else x
