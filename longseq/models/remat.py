"""Which activations the backward pass recomputes, and whether layers run in a scan."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from longseq import hardware, sharding
from longseq.models.config import ModelConfig

# Saved activations may fill this fraction of a device's memory.
_MEMORY_FRACTION = 1 / 3
# What one layer saves under each policy, in multiples of its input. The fastest policy is first.
_ACTIVATION_MULTIPLIERS = {"none": 20, "mlp": 10, "full": 0}
REMAT_POLICIES = tuple(_ACTIVATION_MULTIPLIERS)
# Compile time grows with the number of unrolled layers.
_MAX_UNROLLED_LAYERS = 24


def choose_remat_policy(config: ModelConfig, x: Float[Array, "B L E"]) -> str:
    """Returns "none", "mlp" or "full" for layers whose global input is `x`."""
    if config.remat is not None:
        return (config.remat_policy or "full") if config.remat else "none"
    if config.remat_policy:
        return config.remat_policy
    state_bytes = x.size * jnp.dtype(config.dtype).itemsize / sharding.get_token_shard_count()
    capacity = _MEMORY_FRACTION * hardware.get_device_memory_bytes() / state_bytes
    return next(
        name
        for name, multiplier in _ACTIVATION_MULTIPLIERS.items()
        if multiplier * config.num_layers <= capacity
    )


def should_scan_layers(config: ModelConfig, remat_policy: str, training: bool) -> bool:
    """A scan copies every saved activation into a stack, an estimated sixth of a GPU step."""
    if config.scan_layers is not None:
        return config.scan_layers
    saves_activations = training and remat_policy != "full"
    is_gpu = hardware.get_target_device()[0] == "gpu"
    return not (is_gpu and saves_activations and config.num_layers <= _MAX_UNROLLED_LAYERS)
