"""A training step as a job to time, without the data pipeline."""

from typing import Any

import jax

from benchmarks.timing import BenchmarkFn
from longseq.attention import ETC, BigBird, ClusterFormer, Combiner
from longseq.data.batches import Example
from longseq.models.config import ModelConfig
from longseq.planning.plan import make_dummy_batch
from longseq.sharding import MeshConfig
from longseq.tasks import MaskedLM
from longseq.train.config import DataConfig, RunConfig, TrainConfig
from longseq.train.step import Trainer

# The settings of each model whose step is compared on accelerators.
MODELS: dict[str, dict[str, Any]] = {
    "bigbird": {"attention": BigBird()},
    "combiner": {"attention": Combiner()},
    "cluster_former": {"attention": ClusterFormer()},
    "lengthened": {"attention": BigBird(), "source_length": 512},
    "etc": {"attention": ETC(), "positions": "none"},
}


def make_mlm_config(model: ModelConfig, batch_size: int, is_packed: bool = False) -> RunConfig:
    train = TrainConfig(1e-4, 0, batch_size=batch_size)
    return RunConfig(
        MaskedLM(), model, DataConfig(join_documents=not is_packed), train, MeshConfig(data=1)
    )


def compile_step(config: RunConfig, example_batch: Example) -> tuple[BenchmarkFn, Any]:
    """Returns a single-device training step as a job, and its compiled program."""
    mesh = config.build_mesh()
    with jax.set_mesh(mesh):
        batch = jax.device_put(example_batch)
        trainer = Trainer(config, mesh)
        state = trainer.create_initial_state({})
        step = trainer.step.lower(state, batch).compile()

    def run_step() -> object:
        nonlocal state
        state, metrics = step(state, batch)
        return state, metrics

    return run_step, step


def create_mlm_step(model: ModelConfig, batch_size: int) -> tuple[BenchmarkFn, float]:
    """Returns a compiled single-device training step, and its model FLOPs."""
    config = make_mlm_config(model, batch_size)
    batch = make_dummy_batch(config.task, model, batch_size)
    return compile_step(config, batch)[0], config.task.estimate_training_flops(model, batch)
