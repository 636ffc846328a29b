"""Backward compatibility of stored models and runs. Add new fixtures; never regenerate these."""

import json
import shutil
from pathlib import Path

import pytest

import longseq
from tests.commands import read_run_metrics, run_cli

STORED = Path(__file__).parent / "version_1"
TEXT = "A stored model opens. It still computes the same."


def compute_outputs(model):
    """Returns a sample of the hidden states, followed by the task head's outputs."""
    heads = {
        "mlm": lambda: [model.fill_mask(TEXT + "[MASK]")[0][0].probability],
        "lm": lambda: [model.generate(TEXT[:9], max_tokens=4)],
        "qa": lambda: [model.answer("Who?", TEXT)[key] for key in ("prediction", "score")],
        "summarization": lambda: [model.summarize(TEXT)],
        "classification": lambda: list(model.classify(TEXT)["probabilities"].values()),
    }
    hidden_states = model.encode(TEXT[: model.config.max_length - 2])
    return [*hidden_states[::12, 0].tolist(), *heads[model.task.name]()]


@pytest.mark.parametrize("name", ["mlm", "qa", "summarization", "classification", "run"])
def test_stored_model_outputs_are_unchanged(name):
    expected = json.loads((STORED / "results.json").read_text())[name]
    assert compute_outputs(longseq.load(STORED / name)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["run", "qa_run", "summarization_run"])
def test_stored_run_resumes_with_same_losses(name, tmp_path, monkeypatch):
    """Each run contains the checkpoint of step 2, and the metrics of all four steps."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    run_cli("train", f"--config={name}/config.json", f"--workdir={name}")
    expected, actual = read_run_metrics(STORED / name), read_run_metrics(Path(name))
    # Only the repeated steps log new throughput values.
    assert actual[:2] == expected[:2] and actual[2] != expected[2]
    assert [x["loss"] for x in actual] == pytest.approx([x["loss"] for x in expected], abs=1e-4)


def test_stored_models_keep_their_prediction_rules(tmp_path):
    classification_task = longseq.load(STORED / "classification").task
    assert (classification_task.truncate, classification_task.weight_windows) == (True, False)
    qa_task = longseq.load(STORED / "qa").task
    assert (qa_task.abstain, qa_task.null_pooling) == (False, "mean")
    run_cli("export", f"--model={STORED}/qa", "--format=safetensors", f"--output={tmp_path}/a")
    assert longseq.load(tmp_path / "a").task == qa_task
