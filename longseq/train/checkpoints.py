"""Asynchronous Orbax checkpoints of the training state, and saving of the best model."""

import contextlib
import importlib.metadata
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from orbax.checkpoint import v1 as ocp

from longseq import multihost, storage
from longseq.checkpoint import saved_model
from longseq.errors import UserError
from longseq.models.abstract_model import Variables
from longseq.train.inputs import RunInputs
from longseq.train.step import TrainState

# The subdirectory of a checkpoint. Orbax's default name for it differs between releases.
_STATE_NAME = "state"

_log = logging.getLogger(__name__)


def _convert_to_tree(state: TrainState) -> dict:
    # Optax state is stored as a list of leaves, so the format is independent of its class names.
    optimizer = jax.tree.leaves(state.optimizer)
    return {"step": state.step, "weights": state.weights, "optimizer": optimizer}


@jax.jit
def _compute_checksums(tree: dict) -> jax.Array:
    """Sums each array's bit patterns modulo 2**32. The result is independent of the sharding."""
    words = (jax.lax.bitcast_convert_type(x, jnp.uint32) for x in jax.tree.leaves(tree))
    return jax.lax.with_sharding_constraint(jnp.stack([x.sum() for x in words]), jax.P())


class Checkpoints:
    """Manages committed checkpoints. Opening the directory removes uncommitted ones."""

    def __init__(self, directory: Path, max_to_keep: int) -> None:
        self._directory = directory
        self._checkpointer = ocp.training.Checkpointer(
            directory if storage.is_remote(directory) else directory.resolve(),
            preservation_policy=ocp.training.preservation_policies.LatestN(max_to_keep),
            cleanup_tmp_directories=True,
        )
        if importlib.metadata.version("orbax-checkpoint").startswith("0.11."):
            # Before each save, it queries JAX's preemption service, which longseq turns off.
            self._checkpointer._manager.reached_preemption = lambda step: False

    def restore(self, abstract_state: TrainState) -> TrainState | None:
        """Loads the latest valid checkpoint with the shardings of `abstract_state`."""
        failures = []
        for step in sorted((x.step for x in self._checkpointer.checkpoints), reverse=True):
            try:
                state = self._load_and_verify(step, abstract_state)
            except Exception as error:  # Orbax and TensorStore raise many exception types.
                if "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, MemoryError):
                    raise
                cause = str(error.__cause__ or error).partition("\n")[0][:300]
                cause = (
                    "its files are corrupt or incomplete" if "handler" in cause.lower() else cause
                )
                failures.append(
                    f"cannot read the checkpoint {self._directory / str(step)}: {cause}"
                )
                continue
            for failure in failures:
                _log.warning("Skipping a corrupt checkpoint: %s", failure)
            _log.info("Resuming from the checkpoint of step %d", step)
            return state
        if failures:
            raise UserError(f"{failures[0]}. No earlier checkpoint is valid")
        return None

    def _load_and_verify(self, step: int, abstract_state: TrainState) -> TrainState:
        abstract_trees = {_STATE_NAME: _convert_to_tree(abstract_state)}
        tree = self._checkpointer.load_checkpointables(step, abstract_trees)[_STATE_NAME]
        # The first release stored no checksums.
        metadata = self._checkpointer.checkpointables_metadata(step).custom_metadata
        expected = (metadata or {}).get("checksums")
        if expected is not None and _compute_checksums(tree).tolist() != expected:
            raise ValueError("its arrays do not match their checksums")
        optimizer = jax.tree.unflatten(
            jax.tree.structure(abstract_state.optimizer), tree["optimizer"]
        )
        return TrainState(tree["step"], tree["weights"], optimizer)

    def save(self, state: TrainState) -> None:
        """Overwrites a checkpoint of the same step, which `restore` skipped as corrupt."""
        step, tree = int(state.step), _convert_to_tree(state)
        metadata = {"checksums": _compute_checksums(tree).tolist()}
        is_replacing = any(x.step == step for x in self._checkpointer.checkpoints)
        with self._report_write_errors():
            self._checkpointer.save_checkpointables_async(
                step,
                {_STATE_NAME: tree},
                force=True,
                overwrite=is_replacing,
                custom_metadata=metadata,
            )

    def close(self) -> None:
        """Waits for the save in progress, and raises if it failed."""
        with self._report_write_errors():
            self._checkpointer.wait()
            self._checkpointer.close()

    @contextlib.contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore raises ValueError, also for a full disk.
            raise UserError(
                f"cannot write a checkpoint to {self._directory}. Rerun the command to resume "
                f"from the last committed checkpoint. Cause: {str(error).splitlines()[0][:400]}"
            ) from error


class BestModel:
    """Saves the model with the best evaluation metric, or the latest one until an evaluation."""

    def __init__(self, inputs: RunInputs, path: Path) -> None:
        self._inputs, self._path = inputs, path
        with multihost.synchronize_errors():
            self.metadata = multihost.allgather_json(
                saved_model.read_metadata(path) if multihost.is_main_process() else None
            )[0]

    def save_if_best(self, variables: Variables, metadata: dict[str, Any]) -> None:
        task, model = self._inputs.config.task, self._inputs.config.model
        metric = f"eval_{task.metric_for_best_model}"
        sign = -1 if task.metric_for_best_model in ("loss", "mse") else 1
        best_score = self.metadata.get(metric)
        if best_score is None or (
            metric in metadata and sign * metadata[metric] > sign * best_score
        ):
            renamed_fields = self._inputs.config.data.get_source("").renamed_fields
            model_to_save = saved_model.SavedModel(
                task,
                model,
                self._inputs.tokenizer,
                multihost.allgather_to_host(variables),
                renamed_fields,
            )
            with multihost.synchronize_errors():
                if multihost.is_main_process():
                    saved_model.save_model(self._path, model_to_save, metadata)
            self.metadata = metadata
