"""The training loop for all tasks, with signal handling and divergence checks."""

import contextlib
import dataclasses
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from longseq import hardware, multihost
from longseq.checkpoint.formats import describe_export_formats
from longseq.checkpoint.saved_model import SavedModel
from longseq.errors import Interrupted, UserError
from longseq.inference import Evaluator
from longseq.progress import create_progress_bar
from longseq.tasks.features import FeatureConverter
from longseq.tasks.task import Batch, LossSums
from longseq.train import memory
from longseq.train.checkpoints import BestModel, Checkpoints
from longseq.train.input_pipeline import MultiHostIterator
from longseq.train.inputs import RunInputs
from longseq.train.metrics_writer import MetricsWriter
from longseq.train.step import Trainer, TrainState
from longseq.train.trackers import Trackers
from longseq.train.workdir import Workdir

# Warm-up steps that the profile excludes.
_STEPS_BEFORE_PROFILING = 2

_log = logging.getLogger(__name__)


class DivergenceError(UserError):
    def __init__(self, reason: str, step: int) -> None:
        super().__init__(
            f"training diverged: {reason} at step {step}. Nothing from that "
            "step was saved. Retry with a lower train.learning_rate in a new --workdir."
        )


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Records SIGTERM, SIGINT and SIGHUP in the yielded list. A second SIGINT is not deferred."""
    received_signals: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        if signal_number == signal.SIGINT:
            signal.signal(signal_number, previous_handlers[signal.SIGINT])

    # Only the main thread may handle signals.
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [signal.SIGTERM, signal.SIGINT] if is_main_thread else []
    # Under nohup, SIGHUP must remain ignored.
    if is_main_thread and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal_numbers.append(signal.SIGHUP)
    previous_handlers = {
        signal_number: signal.signal(signal_number, record_signal)
        for signal_number in signal_numbers
    }
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def train(inputs: RunInputs, workdir: Workdir, profile_steps: int = 0) -> dict[str, Any]:
    """Runs or resumes training, and returns the last logged metrics."""
    with contextlib.ExitStack() as stack:
        with multihost.synchronize_errors():
            if multihost.is_main_process():
                run_metadata = inputs.digests, inputs.backend, inputs.tokenizer, inputs.sampler.seed
                stack.enter_context(workdir.acquire_lock(inputs.config, *run_metadata))
        workdir.require_shared_storage()
        signals = stack.enter_context(defer_signals())
        stack.enter_context(jax.set_mesh(inputs.mesh))
        loop = _TrainingLoop(inputs, workdir, stack)
        loop.run(signals, profile_steps)
    model_metadata = {f"model_{name}": value for name, value in loop.best_model.metadata.items()}
    return {
        **(loop.metrics_writer.latest_record if loop.metrics_writer else {}),
        "model": str(workdir.model),
        **model_metadata,
    }


def _fetch_validated_metrics(
    metrics: dict[str, Any], step: int, max_loss: float
) -> dict[str, float]:
    values = {name: np.asarray(x).item() for name, x in jax.device_get(metrics).items()}
    for name in sorted(values, key=lambda name: name != "loss"):
        if not math.isfinite(values[name]):
            raise DivergenceError(f"the {name.replace('_', ' ')} is not finite", step)
        if name in ("loss", "eval_loss") and values[name] > max_loss:
            raise DivergenceError(f"the {name.replace('_', ' ')} is {values[name]:.3g}", step)
    return values


@jax.jit
def _is_state_finite(state: TrainState) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(state)]).all()


class _ThroughputMeter:
    """Accumulates tokens and FLOPs since the last `reset`."""

    def __init__(self, peak_flops: float) -> None:
        self._peak_flops = peak_flops
        self.reset()

    def reset(self) -> None:
        self.token_count, self.flops, self.start_time = 0.0, 0.0, time.perf_counter()

    def compute_rates(self) -> dict[str, float]:
        seconds = time.perf_counter() - self.start_time
        return {
            "tokens_per_second": self.token_count / seconds,
            "mfu": self.flops / seconds / self._peak_flops,
        }


class _TrainingLoop:
    def __init__(self, inputs: RunInputs, workdir: Workdir, stack: contextlib.ExitStack) -> None:
        config = inputs.config
        self.inputs, self.workdir, self.train_config = inputs, workdir, config.train
        model = dataclasses.replace(config.model, backend=inputs.backend)
        self.trainer = Trainer(
            dataclasses.replace(config, model=model), inputs.mesh, inputs.teacher
        )
        self.features = FeatureConverter(inputs.tokenizer, config.model)
        self.evaluator = Evaluator(config.task, model, inputs.mesh)
        self.compiled_steps: dict[tuple, Any] = {}
        length = inputs.sampler.min_length
        min_bytes = memory.estimate_min_bytes(config, self.trainer.abstract_state, length)
        memory.require_host_memory(min_bytes, inputs.mesh, "training")
        self.checkpoints = Checkpoints(workdir.checkpoints, self.train_config.keep_checkpoints)
        stack.callback(self.checkpoints.close)
        restored_state = self.checkpoints.restore(self.trainer.abstract_state)
        state = restored_state or self.trainer.create_initial_state(inputs.initial_weights)
        self.state = self.trainer.add_teacher(state)
        self.step = int(self.state.step)
        self.best_model = BestModel(inputs, workdir.model)
        self.metrics_writer: MetricsWriter | None = None
        with multihost.synchronize_errors():
            if multihost.is_main_process():
                self.metrics_writer = MetricsWriter(
                    workdir.metrics, workdir.events_directory, self.step, self.train_config.steps
                )
                stack.callback(self.metrics_writer.close)
                self.trackers = Trackers(
                    config.train.trackers, workdir.tracker_ids, config.to_dict()
                )
                stack.push(lambda error_type, *_: self.trackers.close(error_type is not None))
        self.batches = MultiHostIterator(
            inputs.sampler.create_stream(), inputs.mesh, self.train_config.batch_size, self.step
        )
        stack.callback(self.batches.close)
        self.profiler = stack.enter_context(contextlib.ExitStack())
        self.progress = stack.enter_context(
            create_progress_bar("Training", config.train.steps, self.step, is_logged=False)
        )

    def run(self, signals: list[int], profile_steps: int) -> None:
        has_eval_data = self.inputs.eval_data is not None
        if self.step == self.train_config.steps or self._should_stop_early():
            if not self.best_model.metadata:
                _log.warning("%s is missing; restoring it from the last step", self.workdir.model)
                weights = self.trainer.get_model_weights(self.state)
                self.best_model.save_if_best(weights, self._evaluate(has_eval_data)[1])
            return
        config, device_count = self.inputs.config, self.inputs.mesh.size
        self.batches.prefetch()
        batch, _ = self.batches.get_batch()
        self._log_setup()
        if has_eval_data and self.train_config.eval_at_start and not self.step:
            self._write_metrics(self._evaluate(True)[0])
        meter = _ThroughputMeter(hardware.get_peak_flops(device_count, config.model.dtype))
        # Under LoRA, the backward pass has no gradients of kernels.
        flop_fraction = 2 / 3 if config.train.lora_rank else 1
        profile_start_step = min(self.step + _STEPS_BEFORE_PROFILING, self.train_config.steps - 1)
        previous_metrics: LossSums = {}
        while self.step < self.train_config.steps:
            shape = tuple(x.shape for x in batch.values())
            if shape not in self.compiled_steps:
                meter.start_time += self._compile_step(shape, batch)
            if profile_steps and self.step - profile_start_step in (0, profile_steps):
                self._set_profiling(self.step == profile_start_step)
            self.batches.prefetch(signals[0] if signals else 0)
            self.state, metrics = self.compiled_steps[shape](self.state, batch)
            self.step += 1
            meter.flops += flop_fraction * config.task.estimate_training_flops(
                config.model, batch, self.inputs.sampler.document_length
            )
            batch, signal_number = self.batches.get_batch()
            # Block on the previous step's metrics, so that this step runs asynchronously.
            values = _fetch_validated_metrics(previous_metrics, self.step - 1, config.task.max_loss)
            meter.token_count += values.get("tokens", 0)
            previous_metrics = metrics
            should_evaluate = has_eval_data and self._is_interval_end(config.train.eval_every)
            should_log = should_evaluate or self._is_interval_end(self.train_config.log_every)
            should_save = bool(signal_number) or self._is_interval_end(
                config.train.checkpoint_every
            )
            if should_log or should_save:
                values = _fetch_validated_metrics(metrics, self.step, config.task.max_loss)
                previous_metrics = {}
                meter.token_count += values.pop("tokens")
                self._record_step(
                    values | meter.compute_rates(), should_evaluate, should_log, should_save
                )
                meter.reset()
            if should_evaluate and self._should_stop_early():
                return
            self.progress.update()
            if signal_number and self.step < self.train_config.steps:
                raise Interrupted(signal_number, self.step)

    def _log_setup(self) -> None:
        config, trainer = self.inputs.config, self.trainer
        total_count, trained_count = (
            sum(self.state.weights[name].size for name in names)
            for names in (trainer.abstract_model.trainable, trainer.trained_params)
        )
        _log.info(
            "Training %s model of %s parameters on %d x %s",
            "a" if trained_count == total_count else f"{trained_count:,} parameters in a",
            f"{total_count:,}",
            self.inputs.mesh.size,
            hardware.get_target_device()[1],
        )
        _log.info("Computing in %s with the backend %r", config.model.dtype, self.inputs.backend)
        model = SavedModel(config.task, config.model, self.inputs.tokenizer, weights={})
        _log.info("%s", describe_export_formats(model))

    def _is_past_best_step(self) -> bool:
        """Whether `train.early_stopping_evals` evaluations have passed since the best one."""
        count, interval = self.train_config.early_stopping_evals, self.train_config.eval_every
        best_step = self.best_model.metadata.get("step", self.step)
        is_evaluated = any(key.startswith("eval_") for key in self.best_model.metadata)
        return bool(count and is_evaluated and self.step - best_step >= count * interval)

    def _should_stop_early(self) -> bool:
        if should_stop := self._is_past_best_step():
            best_step = self.best_model.metadata["step"]
            _log.info(
                "Stopping early at step %d. The best model is of step %d", self.step, best_step
            )
        return should_stop

    def _compile_step(self, shape: tuple, batch: Batch) -> float:
        """Compiles the step for `shape`, and returns the compilation time in seconds."""
        jax.block_until_ready(self.state)
        start_time = time.perf_counter()
        _log.info("Compiling the step for sequence length %d", batch["mask"].shape[1])
        self.compiled_steps[shape] = self.trainer.step.lower(self.state, batch).compile()
        step_bytes = memory.get_compiled_memory(self.compiled_steps[shape])["total"]
        memory.require_host_memory(step_bytes, self.inputs.mesh, "the compiled step")
        return time.perf_counter() - start_time

    def _set_profiling(self, is_enabled: bool) -> None:
        jax.block_until_ready(self.state)
        self.profiler.close()
        if is_enabled and self.metrics_writer:
            _log.info("Writing a profile to %s", self.workdir.events_directory)
            self.profiler.enter_context(jax.profiler.trace(self.metrics_writer.events_directory))

    def _is_interval_end(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step == self.train_config.steps

    def _evaluate(self, should_evaluate: bool) -> tuple[dict[str, float], dict[str, Any]]:
        """Returns the scores to log, and the metadata to save with this step's model."""
        if not should_evaluate:
            return {}, {"step": self.step}
        task = self.inputs.config.task
        inference_fn = self.evaluator.bind_variables(self.trainer.get_model_weights(self.state))
        scores, settings = task.calibrate(inference_fn, self.inputs.eval_data, self.features)
        eval_metrics = {
            f"eval_{name}": x for name, x in scores.items() if isinstance(x, int | float)
        }
        best_score = {f"eval_{task.metric_for_best_model}": scores[task.metric_for_best_model]}
        metadata = {"step": self.step, "settings": settings} | best_score
        return _fetch_validated_metrics(eval_metrics, self.step, task.max_loss), metadata

    def _record_step(
        self, values: dict[str, float], should_evaluate: bool, should_log: bool, should_save: bool
    ) -> None:
        """Saves the checkpoint last, so that its step's metrics and model are already written."""
        if (should_evaluate or should_save) and not _is_state_finite(self.state):
            raise DivergenceError("the updated state is not finite", self.step)
        scores, metadata = self._evaluate(should_evaluate)
        if should_log:
            self._write_metrics(values | scores)
        # On preemption, skip the model to save the checkpoint within the grace period.
        if should_evaluate or self._is_interval_end(self.train_config.checkpoint_every):
            self.best_model.save_if_best(self.trainer.get_model_weights(self.state), metadata)
        if should_save or (should_evaluate and self._is_past_best_step()):
            with multihost.synchronize_errors():
                if self.metrics_writer:
                    self.metrics_writer.flush()
            self.checkpoints.save(self.state)

    def _write_metrics(self, values: dict[str, float]) -> None:
        with multihost.synchronize_errors():
            if self.metrics_writer:
                self.metrics_writer.write(self.step, values)
                self.trackers.log_metrics(self.step, values)
