"""Rotary position embeddings (Su et al., 2021), and their scaling to longer contexts."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from longseq.kernels import cpu
from longseq.models.config import ModelConfig

# Between these counts of rotations in the original length, a pair goes from scaled to unscaled.
LLAMA3_ROTATIONS = 1, 4
YARN_ROTATIONS = 1, 32


def compute_frequencies(config: ModelConfig) -> np.ndarray:
    """Returns the angle per position of each of the D / 2 feature pairs."""
    head_dim, original_length = config.head_dim, config.rope_original_length or 0
    pairs = np.arange(head_dim // 2)
    frequencies = config.rope_base ** -(2 * pairs / head_dim)
    if original_length:
        # Imported models were trained with two roundings to float32. At position 8,192, one ulp
        # of a frequency changes an angle by up to 5e-4.
        frequencies = 1 / (1 / frequencies).astype(np.float32)
    scaled_fraction = np.ones(len(pairs))
    if config.rope_scaling == "llama3":
        rotations = original_length * frequencies / (2 * math.pi)
        scaled_fraction = np.interp(rotations, LLAMA3_ROTATIONS, (1, 0))
    elif config.rope_scaling == "yarn":  # Peng et al., 2023. Its ramp is linear in the pair index.
        last, first = (
            head_dim / 2 * math.log(original_length / (2 * math.pi * count), config.rope_base)
            for count in YARN_ROTATIONS
        )
        ramp = max(math.floor(first), 0), min(math.ceil(last), head_dim - 1)
        scaled_fraction = np.clip((pairs - ramp[0]) / (ramp[1] - ramp[0] or 1e-3), 0, 1)
    return frequencies * (1 + scaled_fraction * (1 / config.rope_factor - 1))


def apply_rope(
    config: ModelConfig, x: Float[Array, "B L H D"], positions: Int[Array, "#B L"]
) -> Array:
    """Rotates each feature i with feature i + D / 2, if the model has rotary positions."""
    if config.positions != "rotary":
        return x
    angles = positions[..., None, None] * compute_frequencies(config).astype(np.float32)
    tables = jnp.cos(angles), jnp.sin(angles)
    if config.rope_scaling == "yarn":
        tables = jax.tree.map(lambda x: x * (1 + 0.1 * math.log(config.rope_factor)), tables)
    # Without the barrier, XLA would recompute the sines for every head.
    return _rotate(x, *jax.lax.optimization_barrier(tables))


@jax.custom_vjp
def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    return cpu.rotate_halves(x, cos, sin).astype(x.dtype)


# The transpose is the opposite rotation, so the backward pass is one elementwise kernel too.
_rotate.defvjp(
    lambda x, cos, sin: (_rotate(x, cos, sin), (cos, sin)),
    lambda tables, d_out: (_rotate(d_out, tables[0], -tables[1]), None, None),
)
