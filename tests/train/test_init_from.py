"""Training with `init_from` set to another run's model."""

import json
import shutil

import numpy as np
import pytest

from longseq.checkpoint import saved_model
from tests.commands import make_train_command, read_losses, run_cli, run_cli_expect_error

OVERRIDES = {"data.eval": None, "train.steps": 4, "train.checkpoint_every": 2, "model.width": None}


@pytest.fixture
def source(trained, tmp_path):
    return shutil.copytree(trained / "model", tmp_path / "source")


@pytest.mark.parametrize("event", ["deleted", "moved", "first release"])
def test_resume_does_not_require_source_model(corpus, source, tmp_path, event):
    workdir, overrides = tmp_path / "run", OVERRIDES | {"init_from": source}
    run_cli(*make_train_command(corpus, workdir, overrides))
    expected = read_losses(workdir)
    shutil.rmtree(workdir / "checkpoints/4")
    moved_source = source.rename(tmp_path / "moved")
    if event == "moved":
        overrides["init_from"] = moved_source
    if event == "first release":
        inputs = json.loads((workdir / "inputs.json").read_text())
        del inputs["data_seed"], inputs["digests"]["init_from"]
        (workdir / "inputs.json").write_text(json.dumps(inputs))
        shutil.rmtree(workdir / ".tokenizer")
    else:
        shutil.rmtree(workdir / "model")
    run_cli(*make_train_command(corpus, workdir, overrides))
    # The first release seeded the data order with `seed` only.
    assert (read_losses(workdir) == expected) == (event != "first release")
    assert "init_from: was" in run_cli_expect_error(
        *make_train_command(corpus, workdir, overrides | {"init_from": workdir})
    )


def test_init_from_changes_data_order(corpus, tmp_path):
    overrides = {"data.eval": None, "train.steps": 2, "train.learning_rate": 0}
    run_cli(*make_train_command(corpus, tmp_path / "a", overrides))
    run_cli(*make_train_command(corpus, tmp_path / "b", overrides | {"init_from": tmp_path / "a"}))
    assert not set(read_losses(tmp_path / "a")) & set(read_losses(tmp_path / "b"))


def test_frozen_params_are_not_updated(corpus, source, tmp_path):
    overrides = OVERRIDES | {"init_from": source, "train.accumulation": 2}
    command = make_train_command(corpus, tmp_path / "run", overrides)
    assert "matches no parameter" in run_cli_expect_error(
        *command, "--config.train.frozen_params=('nothing',)"
    )
    run_cli(*command, "--config.train.frozen_params=('*/tokens/*',)")
    before, after = (saved_model.load_model(path).weights for path in (source, tmp_path / "run"))
    unchanged = [name for name in before if np.array_equal(before[name], after[name])]
    assert unchanged == ["encoder/embeddings/tokens/embedding"]
