"""Resolution of model.dtype and model.backend: device defaults, overrides and resumed runs."""

import json
import shutil

import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

import longseq
from longseq import hardware
from longseq.kernels import xla
from tests.commands import make_train_command, read_losses, run_cli, run_cli_expect_error
from tests.stored.test_formats import STORED

SHORT_RUN = {"train.steps": 4, "train.checkpoint_every": 2, "data.eval": None}


def read_json(path):
    return json.loads(path.read_text())


def resume_from_step_2(command, workdir):
    shutil.rmtree(workdir / "checkpoints/4")
    run_cli(*command)


@pytest.mark.parametrize(
    ("topology", "settings", "dtype", "backend"),
    [
        ("cpu", [], "float32", "xla"),
        ("v5e-1", [], "bfloat16", "tpu"),
        ("v5e-1", ["model.dtype=float32"], "float32", "xla"),
        ("v5e-1", ["model.attention.block_size=8", "model.max_length=262144"], "bfloat16", "xla"),
        ("a100", ["model.width=512", "model.num_heads=2"], "bfloat16", "cudnn"),
    ],
)
def test_default_dtype_and_backend_depend_on_device(topology, settings, dtype, backend):
    overrides = (f"--config.{setting}" for setting in settings)
    report = run_cli("plan", "--config=mlm:bigbird,tiny", f"--topology={topology}", *overrides)
    assert (report["dtype"], report["backend"]) == (dtype, backend)


@pytest.mark.parametrize(
    ("kind", "peak_flops"),
    [("TPU v5 lite", 197e12), ("TPU v5e", 197e12), ("TPU v5p", 459e12), ("TPU v6e", 918e12)],
)
def test_tpu_kind_aliases_have_data_sheet_flops(kind, peak_flops):
    device = AbstractDevice(kind, 1, "tpu")
    with use_abstract_mesh(AbstractMesh((1,), ("data",), (AxisType.Auto,), abstract_device=device)):
        assert hardware.get_peak_flops(1, "bfloat16") == peak_flops


def test_resume_preserves_dtype_unless_overridden(corpus, tmp_path, monkeypatch):
    command = make_train_command(corpus, tmp_path, SHORT_RUN)
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "has_bfloat16_matmul", lambda: True)
        run_cli(*command)
    expected = read_losses(tmp_path)
    resume_from_step_2(command, tmp_path)
    assert read_json(tmp_path / "config.json")["model"]["dtype"] == "bfloat16"
    assert read_losses(tmp_path) == expected

    resume_from_step_2([*command, "--config.model.dtype=float32"], tmp_path)
    assert read_json(tmp_path / "config.json")["model"]["dtype"] == "float32"
    assert read_losses(tmp_path)[3][1] != expected[3][1]
    assert read_losses(tmp_path)[3][1] == pytest.approx(expected[3][1], abs=0.05)


def test_resume_preserves_backend(corpus, tmp_path, register_backends):
    def get_backends():
        return read_json(tmp_path / "run/inputs.json")["backends"]

    command = make_train_command(corpus, tmp_path / "run", SHORT_RUN)
    register_backends(older=xla.attend_blocks)
    run_cli(*command)
    assert get_backends() == {"cpu, float32": "older"}
    assert read_json(tmp_path / "run/config.json")["model"]["backend"] == "auto"
    register_backends(newer=xla.attend_blocks, older=xla.attend_blocks)
    resume_from_step_2(command, tmp_path / "run")
    assert get_backends() == {"cpu, float32": "older"}
    resume_from_step_2([*command, "--config.model.backend=xla"], tmp_path / "run")
    assert get_backends() == {"cpu, float32": "older"}


def test_load_ignores_stored_dtype(monkeypatch):
    assert read_json(STORED / "mlm/longseq.json")["model"]["dtype"] == "float32"
    monkeypatch.setattr(hardware, "has_bfloat16_matmul", lambda: True)
    assert longseq.load(STORED / "mlm").config.dtype == "bfloat16"
    assert longseq.load(STORED / "mlm", dtype="float32").config.dtype == "float32"


def test_evaluate_accepts_dtype_flag(corpus, trained):
    command = "evaluate", f"--model={trained}", f"--data={corpus / 'eval.jsonl'}"
    difference = run_cli(*command, "--dtype=bfloat16")["loss"] - run_cli(*command)["loss"]
    assert 0 < np.abs(difference) < 0.02
    assert "float32|bfloat16" in run_cli_expect_error(*command, "--dtype=float16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--topology=v5e-8", "--compile"], "needs the 'tpu' extra"),
        (["--topology=h100", "--compile"], "needs the 'cuda' extra"),
        (["--topology=cpu", "--compile"], "needs a GPU or TPU --topology"),
        (["--hlo_output=step.hlo"], "--hlo_output needs --compile"),
    ],
)
def test_plan_reports_missing_compile_requirement(arguments, message):
    assert message in run_cli_expect_error("plan", "--config=mlm:bigbird,tiny", *arguments)
