import json
import math
import re
import shutil

import filelock
import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

from longseq.checkpoint import saved_model
from longseq.errors import UserError, report_out_of_memory
from longseq.tasks import MaskedLM
from tests.commands import (
    make_train_command,
    read_all_files,
    read_losses,
    read_run_metrics,
    run_cli,
    run_cli_expect_error,
)


def test_train_reduces_loss_and_writes_outputs(trained):
    records = read_run_metrics(trained)
    assert [record["step"] for record in records] == list(range(1, 61))
    assert records[0]["loss"] == pytest.approx(math.log(400), abs=0.5)
    assert records[-1]["eval_loss"] < records[0]["loss"] - 1
    assert all(record["tokens_per_second"] > 0 for record in records)
    assert b"eval_loss" in next((trained / "tensorboard").iterdir()).read_bytes()
    assert sorted(path.name for path in (trained / "checkpoints").iterdir()) == ["50", "60"]


def test_saved_config_reproduces_losses(trained, tmp_path):
    run_cli("train", f"--config={trained / 'config.json'}", f"--workdir={tmp_path}")
    assert read_losses(tmp_path) == read_losses(trained)


def test_rerun_of_finished_run_preserves_metrics(corpus, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    result = run_cli(
        *make_train_command(shutil.copytree(corpus, tmp_path / "moved"), tmp_path / "run")
    )
    assert result["step"] == 60
    assert read_run_metrics(tmp_path / "run") == read_run_metrics(trained)


def test_train_rejects_run_with_deleted_checkpoints(corpus, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    before = read_all_files(tmp_path / "run")
    assert "reached step 60" in run_cli_expect_error(*make_train_command(corpus, tmp_path / "run"))
    assert read_all_files(tmp_path / "run") == before


def test_run_killed_before_first_checkpoint_restarts(corpus, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    log = tmp_path / "run/metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:20]))
    saved_model.save_model(tmp_path / "run/model", saved_model.load_model(trained), {"step": 20})
    run_cli(*make_train_command(corpus, tmp_path / "run"))
    assert read_losses(tmp_path / "run") == read_losses(trained)


@pytest.mark.parametrize("content", [b"", b"\xff" * 100])
def test_train_reports_corrupt_model_and_restores_missing_model(corpus, trained, tmp_path, content):
    workdir = shutil.copytree(trained, tmp_path / "run")
    (workdir / "model/weights.safetensors").write_bytes(content)
    assert "model/weights.safetensors" in run_cli_expect_error(*make_train_command(corpus, workdir))
    shutil.rmtree(workdir / "model")
    assert run_cli(*make_train_command(corpus, workdir))["model_step"] == 60
    np.testing.assert_equal(
        saved_model.load_model(workdir).weights, saved_model.load_model(trained).weights
    )
    assert read_run_metrics(workdir) == read_run_metrics(trained)


def test_resume_preserves_best_model(corpus, tmp_path, monkeypatch):
    scores = iter([0.1, 0.6, 0.2, 0.4, 0.4])  # The first is of step 0, which is never the best.
    monkeypatch.setattr(MaskedLM, "evaluate", lambda *_: {"loss": next(scores)})
    assert run_cli(*make_train_command(corpus, tmp_path))["model_step"] == 40
    best_model_files = read_all_files(tmp_path / "model")
    shutil.rmtree(tmp_path / "checkpoints/60")
    assert run_cli(*make_train_command(corpus, tmp_path))["model_step"] == 40
    assert read_all_files(tmp_path / "model") == best_model_files


def test_divergence_aborts_without_saving_non_finite_state(corpus, tmp_path):
    overrides = {"train.learning_rate": 1e5, "train.checkpoint_every": 1, "data.eval": None}
    message = run_cli_expect_error(*make_train_command(corpus, tmp_path, overrides))
    step = int(re.search(r"diverged: .* at step (\d+)", message)[1])
    assert read_run_metrics(tmp_path)[-1]["step"] == step - 1
    with ocp.training.Checkpointer(tmp_path / "checkpoints") as checkpoints:
        assert checkpoints.latest.step == step - 1
        state = checkpoints.load_checkpointables()["state"]
    saved = [*state["weights"].values(), *saved_model.load_model(tmp_path).weights.values()]
    assert all(np.isfinite(x).all() for x in [*saved, *state["optimizer"]])


def test_resume_rejects_changed_config_or_data(corpus, trained, tmp_path):
    before = read_all_files(trained)
    message = run_cli_expect_error(
        *make_train_command(corpus, trained, {"seed": 1, "model.attention.block_size": 4})
    )
    assert "seed: was 0, now 1" in message
    assert "model.attention.block_size: was 8, now 4" in message
    (tmp_path / "other.jsonl").write_text(json.dumps({"text": "Some other text."}))
    message = run_cli_expect_error(
        *make_train_command(corpus, trained, {"data.train": tmp_path / "other.jsonl"})
    )
    assert "data.train: the content differs" in message
    assert read_all_files(trained) == before


@pytest.mark.parametrize("name", ["config.json", "inputs.json"])
def test_train_rejects_workdir_with_unrelated_files(corpus, tmp_path, name):
    (tmp_path / name).write_text("[1]")
    assert "is not a run" in run_cli_expect_error(*make_train_command(corpus, tmp_path))
    assert read_all_files(tmp_path) == {tmp_path / name: b"[1]"}


def test_train_rejects_locked_workdir(corpus, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        assert "another process is training" in run_cli_expect_error(
            *make_train_command(corpus, tmp_path)
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.warmup_steps": 61}, "train.warmup_steps must be at most train.steps, 60"),
        ({"train.learning_rate": 1e3, "train.steps": 2}, "training diverged: the loss is"),
        ({"model.width": 2**18}, "GB of memory, and this machine has"),
        ({"train.batch_size": 2**30}, "Lower train.batch_size"),
    ],
)
def test_invalid_run_reports_single_error(corpus, tmp_path, overrides, message):
    assert message in run_cli_expect_error(*make_train_command(corpus, tmp_path, overrides))
    assert not (tmp_path / "model").exists()


def test_out_of_memory_error_names_config_keys():
    with (
        pytest.raises(UserError, match=r"out of memory.*train\.accumulation"),
        report_out_of_memory(True),
    ):
        jax.numpy.zeros((2**24, 2**24)).block_until_ready()
