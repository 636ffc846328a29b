"""The launcher scripts, with stubs for gcloud and sbatch."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
COMMAND = ["train", "--config=mlm", "--config.data.train=my books/*; $(date) 'x"]


@pytest.mark.parametrize(
    ("script", "flags", "tool", "wrapper"),
    [
        (
            "tpu",
            ["--tpu=pod", "--zone=a"],
            "gcloud compute tpus tpu-vm ssh pod --zone=a --worker=all",
            "--command=",
        ),
        (
            "tpu",
            ["--tpu=pod", "--zone=a", "--multislice"],
            "gcloud compute tpus queued-resources ssh pod --zone=a --node=all --worker=all",
            "--command=",
        ),
        ("slurm", ["--nodes=2"], "sbatch --job-name=longseq --nodes=2", "--wrap="),
    ],
)
def test_launcher_preserves_arguments(script, flags, tool, wrapper, tmp_path):
    stub = tmp_path / tool.split()[0]
    stub.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    stub.chmod(0o755)

    def run_launcher(*extra_flags):
        command = [
            sys.executable,
            SCRIPTS / f"launch_{script}.py",
            *flags,
            *extra_flags,
            "--",
            *COMMAND,
        ]
        return subprocess.check_output(command, env=os.environ | {"PATH": str(tmp_path)}, text=True)

    dry_run_output = run_launcher("--dry_run")
    assert dry_run_output.startswith(tool)
    assert shlex.split(dry_run_output)[1:] == json.loads(run_launcher())
    remote_command = shlex.split(shlex.split(dry_run_output)[-1].removeprefix(wrapper))
    assert remote_command[-6:] == ["-m", "longseq", *COMMAND, "--distributed"]
