import functools

import jax
import numpy as np
import pytest

from longseq.sharding import MeshConfig
from longseq.tasks.mlm import MaskedLM
from longseq.train.config import DataConfig, RunConfig, TrainConfig
from longseq.train.step import Trainer
from tests.models.small import make_random_ids, make_random_variables, make_small_config

MODEL = make_small_config(width=64)


def make_uneven_batch():
    """Examples with different target counts, including an empty one and one without targets."""
    lengths, targets = np.array([64, 3, 0, 64, 20, 64, 50, 9]), np.array([9, 1, 0, 0, 2, 9, 5, 1])
    return {
        "ids": make_random_ids(8, 64),
        "mask": np.arange(64) < lengths[:, None],
        "positions": np.tile(np.arange(9, dtype=np.int32), (8, 1)),
        "targets": make_random_ids(8, 9, seed=1),
        "is_target": np.arange(9) < targets[:, None],
    }


@functools.cache
def run_one_step(data=1, fsdp=1, accumulation=1):
    # A large epsilon makes Adam's update depend on the gradient's magnitude, not only its sign.
    train = TrainConfig(1.0, 0, epsilon=1.0, accumulation=accumulation)
    config = RunConfig(MaskedLM(), MODEL, DataConfig("unused"), train, MeshConfig(data, fsdp))
    mesh = config.mesh.create_mesh(MODEL.num_heads, MODEL.max_length)
    with jax.set_mesh(mesh):
        trainer = Trainer(config, mesh)
        state = trainer.create_initial_state(make_random_variables(trainer.abstract_model))
        return trainer.step(state, make_uneven_batch())


def test_loss_is_mean_over_all_targets():
    abstract_model, batch = MaskedLM().create_abstract_model(MODEL), make_uneven_batch()

    @jax.jit
    def compute_log_probs(variables):
        model = abstract_model.bind(variables)
        return jax.nn.log_softmax(model.compute_logits(model.encoder(batch).hidden_states))

    log_probs = np.asarray(compute_log_probs(make_random_variables(abstract_model)))
    target_log_probs = [
        log_probs[example, i, batch["targets"][example, i]]
        for example, i in np.argwhere(batch["is_target"])
    ]
    state, metrics = run_one_step()
    assert metrics["loss"] == pytest.approx(-np.mean(target_log_probs), abs=1e-5)
    assert all(np.isfinite(x).all() for x in state.weights.values())


@pytest.mark.parametrize("parallelism", [(1, 4, 1), (2, 2, 2)])
def test_step_is_invariant_to_mesh_and_accumulation(parallelism):
    (state, metrics), (expected_state, expected_metrics) = (
        run_one_step(*parallelism),
        run_one_step(),
    )
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5),
        (state.weights, metrics),
        (expected_state.weights, expected_metrics),
    )


def test_fsdp_shards_params_and_optimizer_state():
    arrays = jax.tree.leaves(run_one_step(1, 4, 1)[0])
    shard_size = sum(x.addressable_shards[0].data.size for x in arrays)
    assert shard_size < 0.3 * sum(x.size for x in arrays)
