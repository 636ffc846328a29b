"""Every task and scheme trains, resumes after SIGKILL and predicts with the default backend.

On an accelerator: CONTRACT_BACKEND=gpu pytest -m slow tests/gpu/test_commands.py
"""

import json
import math
import os
import signal
from pydoc_data.topics import topics

import pytest

from longseq.attention import SCHEMES
from longseq.tasks import TASKS
from tests.commands import read_run_metrics, signal_when, start_cli

pytestmark = pytest.mark.slow

STEP_COUNT = 300


def write_records(path, names, length=3000):
    def make_record(name):
        text = topics[name][:length]
        return {
            "id": name,
            "text": text,
            "label": "statement" if "statement" in text else "other",
            "document": text,
            "summary": text[:40],
            "context": text,
            "query": name,
            "positive": text,
            "question": "What is the second word?",
            "answers": [text.split()[1]],
        }

    path.write_text("".join(json.dumps(make_record(name)) + "\n" for name in names))
    return path


def run_to_completion(*argv):
    process = start_cli(*argv)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert "Not using the backend" not in stderr
    return json.loads(stdout), stderr


@pytest.mark.parametrize(
    ("task", "scheme"),
    [(t, s) for s in SCHEMES for t in TASKS if not (TASKS[t].causal and s == "etc")],
)
def test_train_kill_resume_and_predict(task, scheme, tmp_path):
    names = sorted(topics)
    train_path = write_records(tmp_path / "train.jsonl", names[:40])
    eval_path = write_records(tmp_path / "eval.jsonl", names[40:44], 900)
    workdir = tmp_path / "run"
    settings = {
        "data.train": train_path,
        "data.tokenizer": "bytes",
        "train.steps": STEP_COUNT,
        "train.batch_size": 4,
        "train.log_every": 10,
        "train.checkpoint_every": 20,
        "mesh.data": 1,
    }
    command = ["train", f"--config={task}:{scheme},tiny", f"--workdir={workdir}"]
    command += [f"--config.{key}={value}" for key, value in settings.items()]

    def has_checkpoint():
        return any(x.name.isdecimal() for x in workdir.glob("checkpoints/*"))

    log = signal_when(has_checkpoint, start_cli(*command), signal.SIGKILL)
    assert "Not using the backend" not in log
    _, log = run_to_completion(*command)
    assert "esum" in log
    assert os.environ.get("CONTRACT_BACKEND", "xla") in log
    records = read_run_metrics(workdir)
    assert [x["step"] for x in records] == list(range(10, STEP_COUNT + 1, 10))
    losses = [x["loss"] for x in records]
    assert sum(losses[-10:]) < sum(losses[:10])

    output = tmp_path / "predictions.jsonl"
    arguments = [f"--model={workdir}", f"--data={eval_path}"]
    if task == "mlm":
        assert math.isfinite(run_to_completion("evaluate", *arguments)[0]["loss"])
    else:
        run_to_completion("predict", *arguments, f"--output={output}")
        assert len(output.read_text().splitlines()) == 4
