"""Helpers that run or compile the training step of a small model on a given mesh."""

import dataclasses

import jax
import numpy as np

from longseq.planning.plan import make_abstract_batch, make_dummy_batch
from longseq.sharding import MeshConfig
from longseq.train.config import DataConfig, RunConfig, TrainConfig
from longseq.train.step import Trainer
from tests.models.small import make_random_variables


def make_run_config(task, model, batch_size=4, accumulation=1, **axes):
    # A large epsilon makes Adam's update depend on the gradient's magnitude, not only its sign.
    train = TrainConfig(1.0, 0, batch_size=batch_size, accumulation=accumulation, epsilon=1.0)
    return RunConfig(task, model, DataConfig(), train, MeshConfig(**{"data": 1} | axes))


def make_batch(config):
    """Returns random token ids, with a different padding length for each example."""
    batch = jax.tree.map(
        np.array, make_dummy_batch(config.task, config.model, config.train.batch_size)
    )
    rng, (batch_size, length) = np.random.default_rng(0), batch["ids"].shape
    batch["ids"] = rng.integers(4, 260, (batch_size, length), np.int32)
    batch["mask"] &= np.arange(length) < np.linspace(length, length // 2, batch_size)[:, None]
    if "kind" not in batch and "is_target" not in batch:
        batch["targets"][:, 0] = True
    return batch


def run_two_steps(config, batch=None, **axes):
    """Returns the final variables, and the metrics of both steps."""
    config = dataclasses.replace(config, mesh=MeshConfig(**{"data": 1} | axes))
    mesh, batch = config.build_mesh(), batch or make_batch(config)
    with jax.set_mesh(mesh):
        trainer = Trainer(config, mesh)
        state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), trainer.abstract_state)
        variables = make_random_variables(trainer.abstract_model)
        state.weights.update({name: variables[name] for name in trainer.abstract_model.saved})
        state = jax.device_put(state, jax.tree.map(lambda x: x.sharding, trainer.abstract_state))
        state, first_metrics = trainer.step(state, batch)
        state, second_metrics = trainer.step(state, batch)
    return jax.device_get((state.weights, first_metrics, second_metrics))


def compile_step(config):
    mesh = config.build_mesh()
    with jax.set_mesh(mesh):
        trainer = Trainer(config, mesh)
        return trainer.step.lower(
            trainer.abstract_state, make_abstract_batch(config, mesh)
        ).compile()
