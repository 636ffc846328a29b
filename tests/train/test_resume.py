"""Resuming after signals, corrupt checkpoints and failed writes."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from tests.commands import (
    make_train_command,
    read_all_files,
    read_losses,
    read_run_metrics,
    run_cli,
    run_cli_expect_error,
    signal_when,
    start_cli,
)
from tests.jobs import assert_same_losses


def test_resume_is_exact_after_sigkill_and_sigterm(corpus, trained, tmp_path):
    command, checkpoints = make_train_command(corpus, tmp_path), tmp_path / "checkpoints"
    signal_when(lambda: any(checkpoints.glob("20.*tmp*")), start_cli(*command), signal.SIGKILL)
    assert not (checkpoints / "20").exists()

    process = start_cli(*command)
    log = signal_when((checkpoints / "20").exists, process, signal.SIGTERM)
    assert "Resuming from the checkpoint of step 10" in log
    last_step = read_run_metrics(tmp_path)[-1]["step"]
    assert process.returncode == 143
    assert f"stopped by SIGTERM, with step {last_step} saved" in log
    assert (checkpoints / str(last_step)).is_dir()

    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    run_cli(*command)
    assert read_losses(tmp_path) == read_losses(trained)
    weights_path = "model/weights.safetensors"
    assert (tmp_path / weights_path).read_bytes() == (trained / weights_path).read_bytes()


@pytest.fixture
def unfinished_workdir(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/60")
    return tmp_path / "run"


def test_corrupt_checkpoint_is_reported_and_not_modified(corpus, unfinished_workdir):
    for file in (unfinished_workdir / "checkpoints/50").rglob("d/*"):
        file.write_bytes(b"")
    before = read_all_files(unfinished_workdir)
    assert "cannot read the checkpoint" in run_cli_expect_error(
        *make_train_command(corpus, unfinished_workdir)
    )
    assert read_all_files(unfinished_workdir) == before


@pytest.mark.parametrize("pattern", ["*", "*_METADATA"])
def test_missing_checkpoint_metadata_is_named(corpus, unfinished_workdir, pattern):
    for file in (unfinished_workdir / "checkpoints/50").rglob(pattern):
        if file.is_file():
            file.unlink()
    error = run_cli_expect_error(*make_train_command(corpus, unfinished_workdir))
    assert "checkpoints/50: " in error
    assert "_METADATA" in error
    assert "handler" not in error.lower()


@pytest.mark.parametrize("corruption", ["flipped bit", "empty files"])
def test_resume_falls_back_from_corrupt_checkpoint(corpus, trained, tmp_path, corruption):
    workdir = shutil.copytree(trained, tmp_path / "run")
    files = sorted((workdir / "checkpoints/60").rglob("d/*"), key=lambda x: x.stat().st_size)
    if corruption == "flipped bit":
        content = bytearray(files[-1].read_bytes())
        content[len(content) // 2] ^= 1
        files[-1].write_bytes(content)
    else:
        for file in files:
            file.write_bytes(b"")
    run_cli(*make_train_command(corpus, workdir))
    # Repeated steps log different throughput values.
    repeated_steps = [
        a["step"]
        for a, b in zip(read_run_metrics(workdir), read_run_metrics(trained), strict=True)
        if a != b
    ]
    assert repeated_steps == list(range(51, 61))
    assert read_losses(workdir) == read_losses(trained)
    repaired_metrics = read_run_metrics(workdir)
    run_cli(*make_train_command(corpus, workdir))
    assert read_run_metrics(workdir) == repaired_metrics


def test_failed_save_preserves_previous_checkpoint(corpus, trained, unfinished_workdir):
    command = make_train_command(corpus, unfinished_workdir, {"train.keep_checkpoints": 1})
    before = read_all_files(unfinished_workdir / "checkpoints/50")
    # The file size limit admits the model file, but not a checkpoint with optimizer state.
    limited_command = [
        "bash",
        "-c",
        'ulimit -f 220; exec "$@"',
        "-",
        sys.executable,
        "-m",
        "longseq",
    ]
    result = subprocess.run([*limited_command, *command], capture_output=True, text=True)
    assert result.returncode == 1
    assert "cannot write a checkpoint" in result.stderr
    assert "Traceback" not in result.stderr
    assert read_all_files(unfinished_workdir / "checkpoints/50") == before
    run_cli(*command)
    assert read_losses(unfinished_workdir) == read_losses(trained)


def test_read_only_sharded_run_evaluates_on_one_device(corpus, trained, unfinished_workdir):
    axes = {"mesh.data": 1, "mesh.fsdp": 4, "mesh.tensor": 2}
    shutil.rmtree(unfinished_workdir / "model")
    run_cli(*make_train_command(corpus, unfinished_workdir, axes), "--profile_steps=2")
    assert_same_losses(unfinished_workdir, trained)
    assert list((unfinished_workdir / "tensorboard").rglob("*.xplane.pb"))
    subprocess.run(["chmod", "-R", "a-w", unfinished_workdir], check=True)
    before = read_all_files(unfinished_workdir)  # Root may write regardless.
    command = "evaluate", f"--model={unfinished_workdir}", f"--data={corpus}/eval.jsonl"
    stdout, log = start_cli(*command, JAX_NUM_CPU_DEVICES="1").communicate()
    assert json.loads(stdout)["loss"] == pytest.approx(
        read_run_metrics(trained)[-1]["eval_loss"], abs=1e-4
    ), log
    assert read_all_files(unfinished_workdir) == before
