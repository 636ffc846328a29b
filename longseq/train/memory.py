"""Estimates a training step's memory from the residuals of its forward pass."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from longseq import hardware, sharding
from longseq.errors import TRAINING_MEMORY_ADVICE, UserError
from longseq.models import flops
from longseq.models.config import ModelConfig
from longseq.models.language_model import get_max_logits
from longseq.models.remat import REMAT_POLICIES, should_scan_layers
from longseq.models.schemes import create_adapter
from longseq.train.config import RunConfig
from longseq.train.step import TrainState

# Temporary memory of the backward pass, as a multiple of one layer's residuals, keyed by whether
# the layer is rematerialized. Both factors are fitted to XLA:CPU's memory analysis.
_TEMP_MEMORY_FACTORS = {False: 1.8, True: 2.5}


def estimate_bytes_per_device(
    config: RunConfig, state: TrainState, batch: dict[str, Any]
) -> tuple[dict[str, int], str]:
    """Returns the bytes per device by category on the current mesh, and the remat policy."""
    model, mesh = config.model, config.mesh

    @functools.cache
    def estimate_policy_bytes(policy: str, dtype: str) -> float:
        remat_options: dict[str, Any] = {
            "remat": policy != "none",
            "remat_policy": None if policy == "none" else policy,
        }
        return _estimate_residual_bytes(
            config, dataclasses.replace(model, dtype=dtype, **remat_options), batch
        )

    # The model selects its policy from activation shapes, and a decoder may rematerialize less
    # than its encoder. Report the policy whose residual size is closest.
    saved_bytes = _estimate_residual_bytes(config, model, batch)
    policy = min(
        REMAT_POLICIES, key=lambda x: abs(estimate_policy_bytes(x, model.dtype) - saved_bytes)
    )
    # XLA:CPU stores bfloat16 intermediates as float32.
    dtype = "float32" if hardware.is_cpu_target() else model.dtype
    abstract_model = config.create_abstract_model()
    params = {name: state.weights[name] for name in abstract_model.trainable}
    layer_bytes = (
        estimate_policy_bytes("none", dtype) - estimate_policy_bytes("full", dtype)
    ) / model.num_layers
    unrolled_bytes = _estimate_unrolled_bytes(config, dtype, batch) if policy == "none" else 0
    target_count = (
        batch["is_target"].size / config.train.accumulation if "is_target" in batch else 0
    )
    logit_count = target_count * model.vocab_size / sharding.get_token_shard_count()
    logit_bytes = (
        4 * (logit_count if logit_count <= get_max_logits() else 2 * get_max_logits()) / mesh.tensor
    )
    # FSDP temporarily all-gathers one layer's parameters and gradients.
    stacked_bytes = _count_shard_bytes(
        [x for name, x in params.items() if abstract_model.specs[name].is_stacked]
    )
    gathered_bytes = 2 * stacked_bytes / model.num_layers * (mesh.fsdp - 1)
    return {
        "weights": _count_shard_bytes(state.weights),
        "optimizer": _count_shard_bytes(state.optimizer),
        "gradients": _count_gradient_bytes(config, state) * min(config.train.accumulation, 2),
        "activations": int(estimate_policy_bytes(policy, dtype) + unrolled_bytes),
        "working": int(
            max(layer_bytes * _TEMP_MEMORY_FACTORS[policy == "full"] + gathered_bytes, logit_bytes)
        ),
    }, policy


def get_compiled_memory(compiled: Any) -> dict[str, int]:
    analysis = compiled.memory_analysis()
    sizes = {
        "arguments": analysis.argument_size_in_bytes,
        "outputs": analysis.output_size_in_bytes - analysis.alias_size_in_bytes,
        "temp": analysis.temp_size_in_bytes,
    }
    return sizes | {"total": sum(sizes.values())}


def require_host_memory(bytes_per_device: int, mesh: Mesh, description: str) -> None:
    """Raises UserError on a CPU, where an oversized allocation would hang or be OOM-killed."""
    byte_count, limit = bytes_per_device * len(mesh.local_devices), hardware.get_host_memory_bytes()
    if hardware.is_cpu_target() and byte_count > limit:
        raise UserError(
            f"{description} needs at least {byte_count / 1e9:,.1f} GB of memory, and this machine "
            f"has {limit / 1e9:,.1f} GB. {TRAINING_MEMORY_ADVICE}"
        )


def estimate_min_bytes(config: RunConfig, state: TrainState, length: int) -> int:
    """Returns a per-device lower bound: state, gradients and one microbatch's hidden states."""
    token_count = config.train.batch_size // config.train.accumulation * length
    hidden_bytes = 4 * token_count * config.model.width // sharding.get_token_shard_count()
    return _count_shard_bytes(state) + _count_gradient_bytes(config, state) + hidden_bytes


def _estimate_unrolled_bytes(config: RunConfig, dtype: str, batch: dict[str, Any]) -> float:
    """Outside a scan, XLA saves the MLP activation, although the jaxpr recomputes it."""
    model, (batch_size, length) = config.model, batch["mask"].shape
    layer_count = model.num_layers
    if should_scan_layers(model, "none", training=True):
        layer_count = (
            np.diff([*create_adapter(model).get_stack_starts(), layer_count]).tolist().count(1)
        )
    token_count = (
        batch_size / config.train.accumulation * flops.estimate_encoder_length(model, length)
    )
    layer_bytes = token_count * model.mlp_dim * jax.numpy.dtype(dtype).itemsize
    return layer_count * layer_bytes / sharding.get_token_shard_count() / config.mesh.tensor


def _count_gradient_bytes(config: RunConfig, state: TrainState) -> int:
    names = config.select_trained_params(config.create_abstract_model())
    return _count_shard_bytes([state.weights[name] for name in names])


def _count_shard_bytes(arrays: Any) -> int:
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _estimate_residual_bytes(config: RunConfig, model: ModelConfig, batch: dict[str, Any]) -> float:
    task, abstract_model = config.task, config.create_abstract_model(model)
    microbatch_size = config.train.batch_size // config.train.accumulation
    microbatch = {
        name: x.update(shape=(microbatch_size, *x.shape[1:])) for name, x in batch.items()
    }

    def compute_residuals(variables: dict[str, Any], batch: dict[str, Any]) -> Any:
        def compute_loss(params: dict[str, Any]) -> Any:
            return task.compute_loss_sums(
                abstract_model.bind(variables | params), batch, jax.random.key(0)
            )

        vjp_fn = jax.vjp(
            compute_loss,
            {name: variables[name] for name in config.select_trained_params(abstract_model)},
        )[1]
        variable_ids = {id(x) for x in variables.values()}
        return list(
            {id(x): x for x in jax.tree.leaves(vjp_fn) if id(x) not in variable_ids}.values()
        )

    residual_bytes = sum(
        x.size * x.dtype.itemsize / (1 if x.shape[-1:] == (model.width,) else config.mesh.tensor)
        for x in jax.eval_shape(compute_residuals, abstract_model.shapes, microbatch)
    )
    return residual_bytes / sharding.get_token_shard_count()
