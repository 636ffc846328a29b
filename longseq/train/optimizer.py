"""Learning-rate schedules and optimizers, from Optax."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from longseq.sharding import ParamSpec
from longseq.train.config import TrainConfig

# LoRA's default learning rate, as a multiple of that of full fine-tuning.
LORA_LEARNING_RATE_FACTOR = 10


def compute_learning_rate(config: TrainConfig, completed_steps: Array) -> Array:
    """The rate of the next step. It is above 0 on both the first and the last step."""
    warmup_steps, step = config.warmup_steps or 1, completed_steps + 1
    progress = (step - warmup_steps) / max(config.steps + 1 - warmup_steps, 1)
    decay_steps = min(round(config.decay_fraction * config.steps), config.steps - warmup_steps)
    decay = {
        "linear": 1 - progress,
        "cosine": (1 + jnp.cos(jnp.pi * progress)) / 2,
        "inverse_sqrt": jnp.sqrt(warmup_steps / step),
        "wsd": jnp.minimum((config.steps + 1 - step) / (decay_steps + 1), 1),
    }[config.schedule]
    return config.learning_rate * jnp.where(step < warmup_steps, step / warmup_steps, decay)


def _apply_per_layer(
    transform: optax.GradientTransformation, specs: Mapping[str, ParamSpec]
) -> optax.GradientTransformation:
    """Keeps the per-array norms of `transform` from spanning a stack of layers."""

    def update_stack(updates: Any, state: Any, params: Any = None) -> Any:
        return jax.vmap(transform.update)(updates, state, params)

    stacked = optax.GradientTransformation(jax.vmap(transform.init), update_stack)
    return optax.partition(
        {"stacked": stacked, "single": transform},
        lambda params: {name: "stacked" if specs[name].is_stacked else "single" for name in params},
    )


def _scale_by_adam(config: TrainConfig) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)

    def update_uncorrected(updates: Any, state: Any, params: Any = None) -> Any:
        state = adam.update(updates, state, params)[1]
        updates = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + config.epsilon), state.mu, state.nu)
        return updates, state

    if config.bias_correction:
        return adam
    return optax.GradientTransformation(adam.init, update_uncorrected)


def _scale_gates(factor: float) -> optax.GradientTransformation:
    """A gate's gain is calibrated for the learning rate of full fine-tuning."""
    return optax.masked(
        optax.scale(factor), lambda params: {name: name.endswith("/gate") for name in params}
    )


def create_optimizer(
    config: TrainConfig, specs: Mapping[str, ParamSpec]
) -> optax.GradientTransformation:
    adam = _scale_by_adam(config)
    decay = optax.add_decayed_weights(
        config.weight_decay, lambda params: {name: specs[name].has_weight_decay for name in params}
    )
    scaling = [optax.scale_by_param_block_rms()] if config.parameter_scaling else []
    adafactor = optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0), *scaling)
    direction = {
        "adamw": [adam, decay],
        "adafactor": [_apply_per_layer(adafactor, specs), decay],
        "lamb": [adam, decay, _apply_per_layer(optax.scale_by_trust_ratio(), specs)],
    }[config.optimizer]
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        *direction,
        *([_scale_gates(1 / LORA_LEARNING_RATE_FACTOR)] if config.lora_rank else []),
        optax.scale_by_learning_rate(
            lambda count: compute_learning_rate(config, jnp.asarray(count))
        ),
    )
