"""The experiment trackers of `train.trackers`. Each is an optional extra of the same name."""

import importlib.util
import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from longseq import settings, storage
from longseq.errors import UserError, require

_PROJECT_NAME = "longseq"

_log = logging.getLogger(__name__)


class Tracker(Protocol):
    run_id: str

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None: ...

    def close(self, has_failed: bool) -> None: ...


class _WandbTracker:
    def __init__(self, workdir: Path, config: dict[str, Any], run_id: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT_NAME),
            name=os.environ.get("WANDB_NAME", workdir.name),
            dir=None if storage.is_remote(workdir) else workdir,
            id=run_id,
            resume="allow" if run_id else None,
            config=config,
            allow_val_change=True,
        )
        self.run_id: str = self._run.id

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step, commit=True)

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


class _MlflowTracker:
    def __init__(self, workdir: Path, config: dict[str, Any], run_id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._mlflow = mlflow
        if not (run_id or os.environ.get("MLFLOW_EXPERIMENT_ID")):
            mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT_NAME))
        self.run_id: str = mlflow.start_run(run_id, run_name=workdir.name).info.run_id
        if not run_id:  # MLflow's parameters are immutable.
            mlflow.log_params(settings.drop_none(settings.flatten_dict(config)))

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._mlflow.log_metrics(metrics, step, run_id=self.run_id)

    def close(self, has_failed: bool) -> None:
        self._mlflow.end_run("FAILED" if has_failed else "FINISHED")


TRACKERS: dict[str, Callable[[Path, dict[str, Any], str | None], Tracker]] = {
    "wandb": _WandbTracker,
    "mlflow": _MlflowTracker,
}


def require_installed(names: Sequence[str]) -> None:
    for name in names:
        # A directory of that name, such as wandb's logs, is a namespace package with no origin.
        spec = importlib.util.find_spec(name)
        message = f"has {name!r}, which is not installed. Run: pip install 'longseq[{name}]'"
        require(spec and spec.origin, "train.trackers", message)


class Trackers:
    """A resumed run continues its tracker runs, whose ids are in `ids_path`.

    A tracker that fails after its start is dropped, and training continues.
    """

    def __init__(self, names: Sequence[str], ids_path: Path, config: dict[str, Any]) -> None:
        self._trackers: dict[str, Tracker] = {}
        run_ids = json.loads(ids_path.read_bytes()) if names and ids_path.exists() else {}
        for name in dict.fromkeys(names):
            try:
                self._trackers[name] = TRACKERS[name](ids_path.parent, config, run_ids.get(name))
            except Exception as error:  # Login, HTTP and database errors share no base class.
                self.close(has_failed=True)
                raise UserError(f"cannot start the tracker {name}: {error}") from None
            run_ids[name] = self._trackers[name].run_id
            storage.write_text_atomically(ids_path, json.dumps(run_ids) + "\n")

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._call_each(lambda tracker: tracker.log_metrics(step, metrics))

    def close(self, has_failed: bool) -> None:
        self._call_each(lambda tracker: tracker.close(has_failed))

    def _call_each(self, call: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                call(tracker)
            except Exception as error:
                _log.warning("Continuing without the tracker %s, which failed: %s", name, error)
                del self._trackers[name]
