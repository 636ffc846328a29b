"""Runs each tracker offline, and reads its records back with its own library."""

import importlib.util
import json
import logging

import pytest

from longseq.train import trackers
from tests.commands import make_train_command, read_losses, run_cli, run_cli_expect_error


def train_twice(corpus, workdir, name):
    """Returns the tracker's run id, after a run that was extended."""
    run_ids = set()
    for steps in 2, 4:
        overrides = {"train.steps": steps, "train.trackers": (name,)}
        run_cli(*make_train_command(corpus, workdir, overrides, "mlm:dense,tiny"))
        run_ids.add(json.loads((workdir / "trackers.json").read_text())[name])
    (run_id,) = run_ids
    return run_id


@pytest.mark.trackers
def test_mlflow_has_the_config_and_every_step(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    import mlflow

    run_id, client = train_twice(corpus, tmp_path / "run", "mlflow"), mlflow.MlflowClient()
    history = sorted((x.step, x.value) for x in client.get_metric_history(run_id, "loss"))
    assert history == [record[:2] for record in read_losses(tmp_path / "run")]
    run = client.get_run(run_id)
    assert (run.info.status, run.data.params["model.width"]) == ("FINISHED", "32")


@pytest.mark.trackers
def test_wandb_has_every_step(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    run_id = train_twice(corpus, tmp_path / "run", "wandb")
    logs = b"".join(
        x.read_bytes() for x in tmp_path.glob(f"run/wandb/offline-*/run-{run_id}.wandb")
    )
    losses = [repr(loss).encode() for _, loss, _ in read_losses(tmp_path / "run")]
    assert [loss in logs for loss in losses] == [True] * 4


def test_missing_extra_is_reported_before_training(corpus, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda x, *rest: None if x == "wandb" else find_spec(x, *rest)
    )
    command = make_train_command(corpus, tmp_path, {"train.trackers": ("wandb",)})
    assert "pip install 'longseq[wandb]'" in run_cli_expect_error(*command)


def test_failing_tracker_is_dropped_with_one_warning(tmp_path, monkeypatch, caplog):
    class FailingTracker:
        run_id = "id"

        def log_metrics(self, step, metrics):
            raise ConnectionError("the server is down")

    monkeypatch.setitem(trackers.TRACKERS, "wandb", lambda *_: FailingTracker())
    group = trackers.Trackers(["wandb"], tmp_path / "trackers.json", {})
    with caplog.at_level(logging.WARNING):
        for step in range(2):
            group.log_metrics(step, {"loss": 1.0})
    assert caplog.text.count("the server is down") == 1
