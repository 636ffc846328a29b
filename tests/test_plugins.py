import dataclasses
import importlib.metadata
import json
import shutil

import pytest

import longseq
from longseq import plugins
from longseq.attention import SCHEMES, Dense
from longseq.errors import UserError
from longseq.tasks import TASKS, MaskedLM
from tests.commands import make_train_command, run_cli, run_cli_expect_error

CLASSES = """
import dataclasses

from longseq import attention, tasks

@dataclasses.dataclass(frozen=True)
class Cloze(tasks.MaskedLM):
    name = "cloze"
    note: str = ""

@dataclasses.dataclass(frozen=True)
class Full(attention.Scheme):
    name = "full"

    def keys_per_query(self, length, causal):
        return length

    def attend(self, q, k, v, context):
        return context.attend_dense(q, k, v)
"""
CONFIG = """
import longseq
from longseq.config import task_config

longseq.register_task(Cloze)
longseq.register_scheme(Full)

def get_config():
    return task_config("cloze", "full,tiny")
"""


def unregister_plugins():
    TASKS.pop("cloze", None)
    SCHEMES.pop("full", None)
    plugins.load_entry_points.cache_clear()


@pytest.fixture(autouse=True)
def _restore_registries():
    yield
    unregister_plugins()


@pytest.fixture(scope="module")
def directory(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugins")
    (directory / "mine.py").write_text(CLASSES + CONFIG)
    overrides = {"train.steps": 1, "task.note": "stored"}
    run_cli(*make_train_command(corpus, directory / "run", overrides, str(directory / "mine.py")))
    unregister_plugins()
    return directory


def test_model_directory_runs_no_code(directory, corpus, tmp_path, monkeypatch):
    model = shutil.copytree(directory / "run/model", tmp_path / "model")
    for name in "mine.py", "cloze.py", "__init__.py":
        (model / name).write_text("raise SystemExit")
    monkeypatch.chdir(model)
    message = run_cli_expect_error("evaluate", "--model=.", f"--data={corpus}/eval.jsonl")
    assert "the task 'cloze' is not registered" in message and "--plugin" in message


def test_plugin_flag_loads_the_model_in_every_command(directory, corpus, tmp_path):
    model, data = f"--model={directory}/run", f"--data={corpus}/eval.jsonl"
    for argv in [
        ("evaluate", model, data),
        ("inspect", model, data),
        ("embed", model, data, f"--output={tmp_path}/a.npy"),
        ("export", model, "--format=safetensors", f"--output={tmp_path}/exported"),
        ("convert", f"--source={directory}/run", f"--output={tmp_path}/converted"),
        ("plan", f"--config={directory}/run/config.json"),
    ]:
        unregister_plugins()
        assert run_cli(*argv, f"--plugin={directory}/mine.py")
    assert json.loads((tmp_path / "converted/longseq.json").read_text())["task"]["note"] == "stored"


def test_entry_points_register_classes(directory, tmp_path, monkeypatch):
    (tmp_path / "my_package.py").write_text(CLASSES)
    (metadata := tmp_path / "my_package-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[longseq.tasks]\ncloze = my_package:Cloze\n[longseq.schemes]\nfull = my_package:Full\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.metadata.version("my_package") == "1"
    assert longseq.load(directory / "run").task.note == "stored"
    unregister_plugins()
    assert run_cli("plan", "--config=cloze:full,tiny", "--config.task.note=a")["parameters"]


def test_conflicting_classes_are_rejected():
    def make_class(base, name, *fields):
        return dataclasses.make_dataclass(
            "Mine", fields, bases=(base,), namespace={"name": name}, frozen=True
        )

    with pytest.raises(UserError, match="no built-in Task has, got 'mlm'"):
        longseq.register_task(make_class(MaskedLM, "mlm"))
    with pytest.raises(UserError, match="radius must be of type int"):
        longseq.register_scheme(make_class(Dense, "full", ("radius", float, 1.0)))
    with pytest.raises(UserError, match="subclasses Task"):
        longseq.register_task(Dense)
