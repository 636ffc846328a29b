"""An encoder with a language-model head, and its cross-entropy."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from longseq import hardware, sharding
from longseq.array_ops import pad_to_multiple
from longseq.kernels.cpu import sum_columns
from longseq.models import layers
from longseq.models.config import ModelConfig
from longseq.models.encoder import Encoder
from longseq.models.heads import HeadTransform


def get_max_logits() -> int:
    """Returns the per-device logit count above which logits are chunked and rematerialized."""
    return 2**26 if hardware.is_cpu_target() else hardware.get_device_memory_bytes() // 64


@jax.custom_vjp
def _compute_logits(
    x: Float[Array, "... E"], table: Float[Array, "V E"], bias: Float[Array, "V"]
) -> Float[Array, "... V"]:
    return jnp.inner(x, table, preferred_element_type=jnp.float32) + bias


def _logits_bwd(inputs: tuple[Array, Array], d_logits: Array) -> tuple[Array, ...]:
    """The logits are float32, but their gradient is stored and multiplied in the model's dtype."""
    d_logits = d_logits.astype(inputs[0].dtype)
    return *jax.vjp(jnp.inner, *inputs)[1](d_logits), sum_columns(d_logits.astype(jnp.float32))


_compute_logits.defvjp(lambda *inputs: (_compute_logits(*inputs), inputs[:2]), _logits_bwd)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_cross_entropy(
    smoothing: float, logits: Float[Array, "... V"], targets: Int[Array, "..."]
) -> Float[Array, "..."]:
    """Its gradient is one elementwise pass over the logits, with no scatter."""
    return _cross_entropy_fwd(smoothing, logits, targets)[0]


def _cross_entropy_fwd(smoothing: float, logits: Array, targets: Array) -> tuple[Array, tuple]:
    lse = jax.nn.logsumexp(logits, -1)
    expected_logit = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    if smoothing:
        expected_logit += smoothing * (logits.mean(-1) - expected_logit)
    return lse - expected_logit, (logits, targets, lse)


def _cross_entropy_bwd(smoothing: float, residuals: tuple, d_loss: Array) -> tuple[Array, None]:
    logits, targets, lse = residuals
    labels = optax.smooth_labels(jax.nn.one_hot(targets, logits.shape[-1]), smoothing)
    return (jnp.exp(logits - lse[..., None]) - labels) * d_loss[..., None], None


_compute_cross_entropy.defvjp(_cross_entropy_fwd, _cross_entropy_bwd)


class LMHead(HeadTransform):
    def __init__(self, config: ModelConfig, has_transform: bool, rngs: nnx.Rngs) -> None:
        super().__init__(config, config.activation if has_transform else None, True, rngs)
        if "logits" in config.biases:
            self.bias = nnx.Param(jnp.zeros(config.vocab_size), tensor_axis=layers.COLUMN_PARALLEL)
        if not config.tie_embeddings:
            self.output = layers.create_embedding(
                config, config.vocab_size, rngs, layers.ROW_PARALLEL
            )


class LanguageModel(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        rngs: nnx.Rngs,
        causal: bool = False,
        has_transform: bool = True,
        has_global_prefix: bool = False,
    ) -> None:
        self.config = config
        self.encoder = Encoder(config, rngs, causal, has_global_prefix)
        self.token_head = LMHead(config, has_transform, rngs)

    def compute_logits(
        self, states: Float[Array, "... E"], matmul: Callable[..., Array] | None = None
    ) -> Float[Array, "... V"]:
        """`matmul` replaces `jnp.inner` of the states and the embedding table."""
        config, head, x = self.config, self.token_head, self.token_head.transform_states(states)
        bias = head.bias[...] if "logits" in config.biases else jnp.zeros(config.vocab_size)
        output = self.encoder.embeddings.tokens if config.tie_embeddings else head.output
        table = output.embedding[...].astype(x.dtype)
        if matmul is None:
            return _compute_logits(x, table, bias)
        return matmul(x, table, preferred_element_type=jnp.float32) + bias

    def compute_cross_entropy(
        self, states: Float[Array, "B T E"], targets: Int[Array, "B T"], smoothing: float = 0.0
    ) -> tuple[Float[Array, "B T"], Bool[Array, "B T"]]:
        """Each target's cross-entropy, and whether it is the argmax."""

        def compute_chunk(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            logits, targets = self.compute_logits(sharding.shard_activations(inputs[0])), inputs[1]
            return _compute_cross_entropy(smoothing, logits, targets), logits.argmax(-1) == targets

        batch_size, target_count = targets.shape
        logits_per_device = targets.size * self.config.vocab_size / sharding.get_token_shard_count()
        chunk_count = min(target_count, math.ceil(logits_per_device / get_max_logits()))
        if chunk_count <= 1:
            return compute_chunk((states, targets))

        # A chunk takes every n-th token, so that each token stays on its device.
        def split_chunks(x: Array) -> Array:
            x = pad_to_multiple(x, chunk_count * sharding.get_axis_size("sequence"))
            return jnp.moveaxis(x.reshape(batch_size, -1, chunk_count, *x.shape[2:]), 2, 0)

        results = jax.lax.map(
            jax.checkpoint(compute_chunk), (split_chunks(states), split_chunks(targets))
        )
        return jax.tree.map(
            lambda x: jnp.moveaxis(x, 0, 2).reshape(batch_size, -1)[:, :target_count], results
        )
