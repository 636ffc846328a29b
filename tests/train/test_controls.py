"""Longer runs, epochs, early stopping, mixtures and LoRA."""

import json
import shutil
import signal

import jax
import numpy as np
import pytest

import longseq
from longseq.checkpoint.saved_model import load_model
from longseq.cli.config_flag import read_run_config
from longseq.models.lora import merge_adapters
from longseq.train.config import TrainConfig
from longseq.train.metrics_writer import read_metrics
from longseq.train.optimizer import compute_learning_rate
from longseq.train.step import Trainer
from tests.commands import (
    make_train_command,
    read_losses,
    read_run_metrics,
    run_cli,
    run_cli_expect_error,
    signal_when,
    start_cli,
)
from tests.jobs import assert_same_losses, run_processes
from tests.models.small import make_random_ids, make_random_variables

DENSE = "mlm:dense,tiny"


def test_wsd_is_constant_until_its_linear_decay():
    config = TrainConfig(2.0, warmup_steps=2, steps=10, schedule="wsd", decay_fraction=0.3)
    rates = compute_learning_rate(config, np.arange(10))
    np.testing.assert_allclose(rates, [1, 2, 2, 2, 2, 2, 2, 1.5, 1, 0.5])


def test_extended_run_equals_a_longer_run(corpus, tmp_path):
    def make_command(name, steps):
        overrides = {"train.schedule": "wsd", "train.decay_fraction": 0, "train.warmup_steps": 2}
        return make_train_command(
            corpus, tmp_path / name, overrides | {"train.steps": steps}, DENSE
        )

    for name, steps in ("long", 40), ("extended", 20), ("extended", 40), ("extended", None):
        assert run_cli(*make_command(name, steps))["step"] == (steps or 40)
    assert read_losses(tmp_path / "extended") == read_losses(tmp_path / "long")
    assert "has reached step 40" in run_cli_expect_error(*make_command("extended", 30))


def test_extension_keeps_the_default_warmup(corpus, trained, tmp_path):
    workdir = shutil.copytree(trained, tmp_path / "run")
    assert run_cli(*make_train_command(corpus, workdir, {"train.steps": 71}))["step"] == 71
    assert json.loads((workdir / "config.json").read_text())["train"]["warmup_steps"] == 6
    command = make_train_command(corpus, workdir, {"train.steps": 80, "data.pack_documents": False})
    assert "data.pack_documents: was True, now False" in run_cli_expect_error(*command)


def test_first_record_is_the_initial_evaluation(trained):
    first, second = read_metrics(trained / "metrics.jsonl")[:2]
    assert (first["step"], second["step"], "loss" in first) == (0, 1, False)
    assert first["eval_loss"] == pytest.approx(np.log(400), abs=0.5)


def test_epochs_count_sequences_and_early_stopping_is_final(tmp_path):
    for name in "train", "eval":
        (tmp_path / f"{name}.jsonl").write_text((json.dumps({"text": "abc " * 15}) + "\n") * 16)
    overrides = {"train.steps": None, "train.epochs": 10.5, "train.eval_every": 3}
    overrides |= {
        "data.tokenizer": "bytes",
        "train.learning_rate": 0,
        "train.early_stopping_evals": 2,
    }
    command = make_train_command(tmp_path, tmp_path / "run", overrides, DENSE)
    for _ in range(2):
        result = run_cli(*command)
        assert (result["step"], result["model_step"]) == (9, 3)
    assert run_cli(*command, "--config.train.early_stopping_evals=None")["step"] == 21


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"train.epochs": 2}, "train.epochs replaces train.steps"),
        ({"train.lora_rank": 4}, "train.lora_rank requires init_from"),
        ({"train.early_stopping_evals": 1, "data.eval": None}, "requires data.eval"),
        ({"train.trackers": "('neptune',)"}, "must be one of wandb, mlflow"),
        ({"train.frozen_params": "('*',)"}, "matches every parameter"),
        ({"data.mixture": "(('a', 1),)"}, "data.mixture replaces data.train"),
        ({"data.mixture": "(('a', 0),)", "data.train": None}, "positive weight"),
        ({"data.mixture": "('a', 'b')", "data.train": None}, "positive weight"),
    ],
)
def test_invalid_controls_are_rejected(corpus, tmp_path, overrides, expected):
    assert expected in run_cli_expect_error(*make_train_command(corpus, tmp_path, overrides))
    assert not list(tmp_path.iterdir())


def test_mixture_has_the_labels_of_all_sources(tmp_path):
    for name, labels in ("first", "ab"), ("second", "bc"):
        records = ({"text": "word " * n, "label": labels[n % 2]} for n in range(1, 20))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    mixture = ((f"{tmp_path}/first.jsonl", 3), (f"{tmp_path}/second.jsonl", 1))
    overrides = {"data.train": None, "data.eval": None, "data.mixture": mixture, "train.steps": 1}
    run_cli(*make_train_command(tmp_path, tmp_path / "run", overrides, "classification:dense,tiny"))
    assert load_model(tmp_path / "run").task.labels == ("a", "b", "c")


def test_lora_trains_only_adapters_and_head_and_merges_exactly(trained):
    overrides = [
        f"--config.init_from={trained}",
        "--config.train.lora_rank=2",
        "--config.mesh.data=1",
    ]
    config, _ = read_run_config("mlm", overrides)
    trainer = Trainer(config, config.build_mesh())
    names = {name for name in trainer.trained_params if not name.startswith("token_head/")}
    assert len(names) == 4 and all(name.endswith(("lora_a", "lora_b")) for name in names)
    weights, optimizer = trainer.abstract_state[1:3]
    trained_size = sum(weights[name].size for name in trainer.trained_params)
    assert sum(x.size for x in jax.tree.leaves(optimizer) if x.ndim) == 2 * trained_size

    variables = make_random_variables(trainer.abstract_model)
    batch = {"ids": make_random_ids(1, 16), "mask": np.ones((1, 16), bool)}
    plain_model = config.task.create_abstract_model(config.model)
    actual, expected = (
        jax.jit(lambda x, model=model: model.bind(x).encoder(batch).hidden_states)(x)
        for model, x in [
            (plain_model, merge_adapters(variables)),
            (trainer.abstract_model, variables),
        ]
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.fixture(scope="module")
def make_lora_command(corpus, trained):
    mixture = ((f"{corpus}/train.jsonl", 3), (f"{corpus}/eval.jsonl", 1))
    overrides = {"data.train": None, "data.mixture": mixture, "init_from": trained}
    overrides |= {"train.lora_rank": 2, "train.steps": 30, "mesh.data": None}
    return lambda workdir, device_count=1: make_train_command(
        corpus, workdir, overrides | {"mesh.data": device_count, "model.size": None}
    )


@pytest.fixture(scope="module")
def lora_run(make_lora_command, tmp_path_factory):
    run_cli(*make_lora_command(workdir := tmp_path_factory.mktemp("lora")))
    return workdir


def test_lora_run_saves_a_merged_model(lora_run, trained, corpus):
    source, tuned = load_model(trained).weights, load_model(lora_run).weights
    assert source.keys() == tuned.keys()
    for name in (x for x in source if x.startswith("encoder/")):
        ranks = np.linalg.matrix_rank(np.atleast_2d(tuned[name] - source[name]), 1e-5)
        assert (ranks == 2 * name.endswith(("query/kernel", "value/kernel"))).all(), name
    losses = [x["eval_loss"] for x in read_run_metrics(lora_run) if "eval_loss" in x]
    assert longseq.load(lora_run).evaluate(corpus / "eval.jsonl")["loss"] == pytest.approx(
        min(losses)
    )


def kill_after_first_checkpoint(command, workdir):
    log = signal_when((workdir / "checkpoints/10").exists, start_cli(*command), signal.SIGKILL)
    assert "Packed" in log and not (workdir / "checkpoints/30").exists()


def test_killed_run_with_mixture_packing_and_lora_resumes_exactly(
    make_lora_command, lora_run, tmp_path
):
    kill_after_first_checkpoint(make_lora_command(tmp_path), tmp_path)
    run_cli(*make_lora_command(tmp_path))
    assert read_losses(tmp_path) == read_losses(lora_run)
    path = "model/weights.safetensors"
    assert (tmp_path / path).read_bytes() == (lora_run / path).read_bytes()


@pytest.mark.pods
def test_killed_run_with_mixture_packing_and_lora_resumes_on_two_hosts(
    make_lora_command, lora_run, tmp_path
):
    kill_after_first_checkpoint(make_lora_command(tmp_path), tmp_path)
    run_processes(*[make_lora_command(tmp_path, device_count=2)] * 2)
    assert_same_losses(tmp_path, lora_run)
