"""Training toward the hidden states of `train.distill_from`."""

import json
import shutil

import numpy as np
import pytest

import longseq
from tests.checkpoint.checkpoints import save_random_checkpoint
from tests.commands import read_run_metrics, run_cli, run_cli_expect_error

TEXT = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 64))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds a dense teacher, its sparse student, and one document of their full length."""
    root = tmp_path_factory.mktemp("distillation")
    save_random_checkpoint(root / "source", "Bert", "ForSequenceClassification")
    run_cli("convert", f"--source={root}/source", f"--output={root}/teacher")
    flags = "--attention=sliding_window", "--config.model.attention.radius=3", "--recipe=plain"
    run_cli(
        "convert", f"--source={root}/source", f"--output={root}/student", "--max_length=66", *flags
    )
    records = [{"text": TEXT, "label": f"LABEL_{n}"} for n in range(2)]
    (root / "train.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    return root


def make_command(root, workdir, task="classification", **overrides):
    settings = {"steps": 30, "batch_size": 2, "checkpoint_every": 20, "log_every": 1}
    settings |= {"learning_rate": 0.003, "distill_from": root / "teacher"} | overrides
    return [
        *("train", f"--config={task}", f"--workdir={workdir}", "--config.mesh.data=1"),
        *(f"--config.data.train={root}/train.jsonl", f"--config.init_from={root}/student"),
        *(f"--config.train.{key}={value}" for key, value in settings.items()),
    ]


def test_student_approaches_teacher_and_resumes_exactly(root, tmp_path):
    def compute_error(path):
        return np.square(longseq.load(path).encode(TEXT) - teacher_states).mean()

    teacher_states = longseq.load(root / "teacher").encode(TEXT)
    run_cli(*make_command(root, tmp_path))
    losses = [record["distill_loss"] for record in read_run_metrics(tmp_path)]
    initial_error = compute_error(root / "student")
    assert losses[0] == pytest.approx(initial_error, rel=1e-4)
    assert compute_error(tmp_path) < initial_error / 2

    shutil.rmtree(tmp_path / "checkpoints/30")
    message = run_cli_expect_error(*make_command(root, tmp_path, distill_from=root / "student"))
    assert "train.distill_from: was" in message
    run_cli(*make_command(root, tmp_path))
    assert [record["distill_loss"] for record in read_run_metrics(tmp_path)] == losses


def test_new_head_requires_the_task_loss(root, tmp_path):
    message = run_cli_expect_error(*make_command(root, tmp_path, "mlm"))
    assert "train.distill_weight" in message and "token_head" in message
    run_cli(*make_command(root, tmp_path, "mlm", distill_weight=0.5, accumulation=2))
    records = read_run_metrics(tmp_path)
    assert records[-1]["loss"] < 0.8 * records[0]["loss"]


def test_incompatible_teacher_is_rejected(root, trained, tmp_path):
    assert "tokenizer differs" in run_cli_expect_error(
        *make_command(root, tmp_path, distill_from=trained)
    )
    assert "causality" in run_cli_expect_error(
        *make_command(root, tmp_path, "lm", distill_weight=0.5)
    )
