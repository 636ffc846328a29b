"""Helpers that run the CLI in this process or in a subprocess."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time

from longseq.cli.main import main

SMALL_RUN = {
    "model.max_length": 64,
    "model.width": 32,
    "model.num_heads": 2,
    "model.vocab_size": 400,
    "model.dropout": 0.1,
    "model.attention.block_size": 8,
    "model.attention.random_blocks": 1,
    "train.steps": 60,
    "train.batch_size": 8,
    "train.log_every": 1,
    "train.eval_every": 20,
    "train.checkpoint_every": 10,
    "mesh.data": 1,
}


def make_train_command(corpus, workdir, overrides=None, config="mlm:bigbird,tiny"):
    settings = {"data.train": corpus / "train.jsonl", "data.eval": corpus / "eval.jsonl"}
    settings |= SMALL_RUN | (overrides or {})
    if "bigbird" not in config:
        explicit_keys = overrides or {}
        settings = {
            k: v for k, v in settings.items() if ".attention." not in k or k in explicit_keys
        }
    flags = [f"--config.{key}={value}" for key, value in settings.items() if value is not None]
    return ["train", f"--config={config}", f"--workdir={workdir}", *flags]


def _call_main(argv):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        exit_code = main([str(argument) for argument in argv])
    return exit_code, stdout.getvalue(), stderr.getvalue()


def run_cli(*argv):
    exit_code, stdout, stderr = _call_main(argv)
    assert exit_code == 0, stderr
    return json.loads(stdout)


def run_cli_expect_error(*argv):
    """Asserts that the command exits with status 1 and one error, and returns its stderr."""
    exit_code, stdout, stderr = _call_main(argv)
    assert (exit_code, stdout) == (1, "")
    assert stderr.count("longseq: error: ") == 1
    return stderr


def start_cli(*argv, **environment):
    command = [sys.executable, "-m", "longseq", *map(str, argv)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def signal_when(condition, process, signal_number):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.001)
    process.send_signal(signal_number)
    return process.communicate()[1]


def read_run_metrics(workdir):
    """Returns the records of the training steps, without the evaluation at step 0."""
    records = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["step"]]


def read_losses(workdir):
    return [
        (record["step"], record["loss"], record.get("eval_loss"))
        for record in read_run_metrics(workdir)
    ]


def read_all_files(directory):
    files = [path for path in directory.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in files}
