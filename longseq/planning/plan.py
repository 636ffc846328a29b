"""Estimates a training step's memory, FLOPs and communication without allocating arrays."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from longseq import sharding
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.hardware import USABLE_MEMORY_FRACTION, Topology
from longseq.models import flops
from longseq.models.config import ModelConfig
from longseq.planning import compile_only
from longseq.sharding.mesh import AXES, AXIS_TYPES, create_device_mesh
from longseq.tasks.features import FeatureConverter
from longseq.tasks.packing import PackedSequence, count_slot_lengths
from longseq.tasks.task import Example, Task
from longseq.train import memory
from longseq.train.config import RunConfig
from longseq.train.step import Trainer

_DUMMY_DOCUMENT_COUNT = 8


def make_dummy_batch(
    task: Task, model: ModelConfig, batch_size: int, is_packed: bool = False
) -> Example:
    """Returns broadcast views of one example, which allocate no memory."""
    example = task.make_dummy_example(FeatureConverter(ByteTokenizer(), model))
    if is_packed:
        repeated_count = (
            example["prefix"].sum() + 1 if "prefix" in example else 2 * (not task.causal)
        )
        window_counts = (
            np.array([len(example["window_stops"])]) if "window_stops" in example else None
        )
        (length,) = count_slot_lengths(
            model, np.array([model.max_length]), repeated_count, window_counts
        ).tolist()
        sequence = PackedSequence(
            model, task.causal, [example], [length], length, _DUMMY_DOCUMENT_COUNT
        )
        example = task.pack_sequence(sequence) or example
    return {name: np.broadcast_to(x, (batch_size, *x.shape)) for name, x in example.items()}


def create_abstract_mesh(config: RunConfig, topology: Topology) -> AbstractMesh:
    device = AbstractDevice(
        topology.device_spec.kind, num_cores=1, platform=topology.device_spec.platform
    )
    shape = config.resolve_mesh(topology.device_count).shape
    return AbstractMesh(shape, AXES, AXIS_TYPES, abstract_device=device)


def create_compile_only_mesh(config: RunConfig, topology: Topology) -> Mesh:
    shape = config.resolve_mesh(topology.device_count).shape
    devices = compile_only.create_devices(topology)[: math.prod(shape)]
    return Mesh(create_device_mesh(shape, devices), AXES, AXIS_TYPES)


def make_abstract_batch(config: RunConfig, mesh: Mesh | AbstractMesh) -> dict[str, Any]:
    """Returns the shapes and shardings of the largest batch."""
    batch = make_dummy_batch(
        config.task, config.model, config.train.batch_size, config.can_pack_documents
    )
    batch_sharding = sharding.get_batch_sharding(mesh)
    return {
        k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=batch_sharding) for k, x in batch.items()
    }


def compile_for_mesh(function: Any, mesh: Mesh, *arguments: Any) -> jax.stages.Compiled:
    """Compiles a jitted `function` for a mesh of compile-only devices."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = function.trace(*arguments)
        # Mosaic GPU takes the architecture from the default device.
        with jax.default_device(mesh.devices.flat[0]):
            return traced.lower().compile()


def compile_step(config: RunConfig, topology: Topology) -> jax.stages.Compiled:
    mesh = create_compile_only_mesh(config, topology)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        trainer = Trainer(config, mesh)
    batch = make_abstract_batch(config, mesh)
    return compile_for_mesh(trainer.step, mesh, trainer.abstract_state, batch)


def plan_run(
    config: RunConfig, topology: Topology, compiled: jax.stages.Compiled | None = None
) -> dict[str, Any]:
    """Returns the report of `longseq plan`. With `compiled`, "fits" uses XLA's memory analysis."""
    mesh, abstract_mesh = (
        config.resolve_mesh(topology.device_count),
        create_abstract_mesh(config, topology),
    )
    with jax.sharding.use_abstract_mesh(abstract_mesh):
        model = config.model.resolve_backend(config.task.causal)
        config = dataclasses.replace(config, mesh=mesh, model=model)
        trainer, batch = Trainer(config, abstract_mesh), make_abstract_batch(config, abstract_mesh)
        weights = trainer.abstract_state.weights
        parameter_count = sum(weights[name].size for name in trainer.abstract_model.trainable)
        bytes_by_category, remat_policy = memory.estimate_bytes_per_device(
            config, trainer.abstract_state, batch
        )
    step_flops, spec = (
        config.task.estimate_training_flops(config.model, batch),
        topology.device_spec,
    )
    total_bytes = sum(bytes_by_category.values())
    report = {
        "mesh": dataclasses.asdict(mesh),
        "dtype": model.dtype,
        "backend": model.backend,
        "parameters": parameter_count,
        "tokens_per_step": batch["mask"].size,
        "flops_per_step": int(step_flops),
        "seconds_per_step_at_peak": step_flops / spec.peak_flops / math.prod(mesh.shape),
        "remat": remat_policy != "none",
        "remat_policy": remat_policy,
        "memory_per_device": bytes_by_category
        | {"total": total_bytes, "capacity": spec.memory_bytes},
        "bytes_sent_per_device": _estimate_collective_bytes(
            config, parameter_count, remat_policy == "full"
        ),
    }
    if compiled is not None:
        report["compiled_memory_per_device"] = compiled_bytes = memory.get_compiled_memory(compiled)
        total_bytes = compiled_bytes["total"]
    return report | {"fits": total_bytes <= USABLE_MEMORY_FRACTION * spec.memory_bytes}


def _estimate_collective_bytes(
    config: RunConfig, parameter_count: int, remat: bool
) -> dict[str, int]:
    """Returns bytes sent per device and step by axis, for ring collectives. Omits the decoder."""
    mesh, model, microbatch_count = config.mesh, config.model, config.train.accumulation

    def get_remote_fraction(size: int) -> float:
        return (size - 1) / size

    token_count = config.train.batch_size * flops.estimate_encoder_length(model, model.max_length)
    token_count /= mesh.data * mesh.fsdp * mesh.sequence
    hidden_bytes = token_count * model.width * jax.numpy.dtype(model.dtype).itemsize
    layer_passes = model.num_layers * (3 if remat else 2)
    param_bytes = 4 * parameter_count / mesh.tensor * microbatch_count
    allreduce_bytes = 2 * param_bytes / mesh.fsdp
    # All-to-alls for q, k, v and the output, plus four to average overlapping windows.
    all_to_all_count = 4 / mesh.tensor + 4 * (
        flops.estimate_encoder_length(model, 2**20) > 1.01 * 2**20
    )
    bytes_by_axis = {
        "data": allreduce_bytes * get_remote_fraction(mesh.data),
        "fsdp": 3 * param_bytes * get_remote_fraction(mesh.fsdp),
        "sequence": (allreduce_bytes + all_to_all_count * hidden_bytes * layer_passes)
        * get_remote_fraction(mesh.sequence),
        "tensor": 4 * hidden_bytes * layer_passes * get_remote_fraction(mesh.tensor),
    }
    return {
        axis: int(size)
        for axis, size in (bytes_by_axis | {"total": sum(bytes_by_axis.values())}).items()
    }
