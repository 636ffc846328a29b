"""End-to-end training of each attention scheme through the CLI."""

import json
import math
import shutil

import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import longseq
from longseq.checkpoint import saved_model
from longseq.data.corpus import tokenize_corpus
from longseq.data.records import DataSource
from tests.commands import (
    make_train_command,
    read_losses,
    read_run_metrics,
    run_cli,
    run_cli_expect_error,
)

CLUSTER_SETTINGS = {"window": 16, "stride": 12, "clusters": 4, "bank_size": 256, "refresh_every": 7}
SHARDED_OVERRIDES = {"mesh.data": 2, "mesh.fsdp": 2, "model.remat": True, "train.accumulation": 2}


def make_scheme_command(corpus, workdir, config, attention, overrides=None):
    attention_overrides = {f"model.attention.{key}": value for key, value in attention.items()}
    return make_train_command(
        corpus, workdir, attention_overrides | (overrides or {}), f"{config},tiny"
    )


@pytest.mark.parametrize(
    ("config", "attention", "overrides"),
    [
        ("lm:bigbird", {}, {}),
        ("lm:cluster_former", CLUSTER_SETTINGS, {}),
        ("lm:combiner", {"plan": "axial_rowmajor", "span": 8}, {}),
        (
            "mlm:etc",
            {"global_tokens": 12, "radius": 6, "max_distance": 3},
            {"task.cpc_weight": 0.2},
        ),
    ],
)
def test_training_reduces_eval_loss(corpus, tmp_path, config, attention, overrides):
    result = run_cli(*make_scheme_command(corpus, tmp_path, config, attention, overrides))
    first_record = read_run_metrics(tmp_path)[0]
    # Target leakage would reduce the loss far below the lower bound of 3.
    assert 3 < result["eval_loss"] < first_record["loss"] - 1
    assert ("cpc_loss" in first_record) == bool(overrides)
    assert np.isfinite(longseq.load(tmp_path).encode("A short text. It ends.")).all()


@pytest.mark.parametrize(
    ("config", "attention"),
    [
        ("mlm:cluster_former", CLUSTER_SETTINGS),
        ("mlm:combiner", {"plan": "learnable", "clusters": 4}),
    ],
)
def test_centroids_update_and_resume_is_exact(corpus, tmp_path, config, attention):
    def train_and_load_centroids(name):
        overrides = SHARDED_OVERRIDES | {
            "data.eval": None,
            "train.steps": 20,
            "train.learning_rate": 1e-4,
        }
        run_cli(*make_scheme_command(corpus, tmp_path / name, config, attention, overrides))
        weights = saved_model.load_model(tmp_path / name).weights
        assert not any("bank" in name for name in weights)
        return next(x for name, x in weights.items() if name.endswith("centroids"))

    centroids = train_and_load_centroids("uninterrupted")
    with ocp.training.Checkpointer(tmp_path / "uninterrupted/checkpoints") as checkpoints:
        step_10_weights = checkpoints.load_checkpointables(10)["state"]["weights"]
    step_10_centroids = next(x for name, x in step_10_weights.items() if name.endswith("centroids"))
    assert (np.abs(centroids - step_10_centroids).max(-1) > 1e-3).all()
    shutil.copytree(tmp_path / "uninterrupted", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/20")
    np.testing.assert_array_equal(train_and_load_centroids("resumed"), centroids)
    assert read_losses(tmp_path / "resumed") == read_losses(tmp_path / "uninterrupted")


def test_bits_per_byte_matches_byte_level_loss(corpus, tmp_path):
    overrides = {"data.tokenizer": "bytes", "model.vocab_size": None, "train.steps": 10}
    run_cli(*make_scheme_command(corpus, tmp_path / "run", "lm:dense", {}, overrides))
    (tmp_path / "text.txt").write_text("caf\u00e9 " * 20 + "end", encoding="utf-8")
    model = longseq.load(tmp_path / "run")
    assert (
        len(tokenize_corpus(DataSource(str(tmp_path / "text.txt")), model.tokenizer).tokens) == 123
    )
    scores = model.evaluate(tmp_path / "text.txt")
    assert scores["targets"] == 123
    assert scores["bits_per_byte"] == pytest.approx(scores["loss"] / math.log(2))
    assert scores["perplexity"] == pytest.approx(2 ** scores["bits_per_byte"])


def test_init_from_transfers_weights_across_schemes(corpus, trained, tmp_path):
    overrides = {"init_from": trained, "train.steps": 1, "train.learning_rate": 0}
    overrides |= dict.fromkeys(["model.width", "model.num_heads", "model.vocab_size"])
    result = run_cli(
        *make_scheme_command(corpus, tmp_path, "mlm:cluster_former", CLUSTER_SETTINGS, overrides)
    )
    assert result["eval_loss"] == pytest.approx(read_run_metrics(trained)[-1]["eval_loss"], abs=0.1)
    source, initialized = (
        saved_model.load_model(trained).weights,
        saved_model.load_model(tmp_path).weights,
    )
    assert all(np.array_equal(initialized[name], x) for name, x in source.items())
    assert json.loads((tmp_path / "config.json").read_text())["model"]["width"] == 32


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ("lm:etc", {}, "model.attention.scheme 'etc' cannot be causal"),
        ("lm:bigbird", {"model.attention.pattern": "official"}, "model.attention.pattern"),
        ("mlm:bigbird", {"task.cpc_weight": 0.2}, "task.cpc_weight must be 0"),
        ("lm:bigbird", {"task.mask_rate": 0.2}, "task.mask_rate is not a setting of lm"),
        ("mlm:combiner", {"model.attention.plan": "spiral"}, "model.attention.plan must be"),
        ("mlm:cluster_former", {"model.attention.stride": 300}, "model.attention.stride must"),
        ("mlm:cluster_former", {"model.attention.cluster_layers": "(2,)"}, "from 0 to 1"),
        ("mlm:bigbird", {"init_from": "/no/such/model"}, "/no/such/model"),
    ],
)
def test_invalid_scheme_config_error_names_key(corpus, tmp_path, config, overrides, message):
    assert message in run_cli_expect_error(
        *make_scheme_command(corpus, tmp_path, config, {}, overrides)
    )
