"""Training and evaluation with the data, cache and workdir in a GCS bucket."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import bucket
from tests.commands import make_train_command, start_cli
from tests.jobs import assert_same_losses, run_processes

pytestmark = pytest.mark.pods


@pytest.fixture
def fake_bucket(tmp_path):
    with bucket.serve_bucket() as (objects, environment):
        yield (
            objects,
            environment
            | {"LONGSEQ_CACHE": "gs://runs/cache", "XDG_CACHE_HOME": str(tmp_path / "local_cache")},
        )


def test_multihost_bucket_run_resumes_on_one_host(corpus, trained, fake_bucket, tmp_path):
    objects, environment = fake_bucket
    lines = (corpus / "train.jsonl").read_bytes().splitlines(keepends=True)
    pq.write_table(pa.Table.from_pylist(list(map(json.loads, lines[20:]))), tmp_path / "b.parquet")
    objects["data/a.jsonl.gz"] = 1, gzip.compress(b"".join(lines[:20]))
    objects["data/b.parquet"] = 1, (tmp_path / "b.parquet").read_bytes()
    objects["data/.hidden"] = 1, b"\0"
    objects["eval.jsonl"] = 1, (corpus / "eval.jsonl").read_bytes()
    overrides = {
        "data.train": "gs://runs/data",
        "data.eval": "gs://runs/ev*.jsonl",
        "mesh.data": -1,
        "train.checkpoint_every": 50,
    }
    command = make_train_command(corpus, "gs://runs/first", overrides)
    run_processes(command, command, **environment)
    assert not [name for name in objects if name.startswith("cache/parts")]
    assert [name for name in objects if name.startswith("first/tensorboard/")]

    for name in [name for name in objects if name.startswith("first/checkpoints/60/commit")]:
        del objects[name]
    shutil.rmtree(tmp_path / "local_cache/longseq/tokens")
    log = start_cli(*command, JAX_NUM_CPU_DEVICES="1", **environment).communicate()[1]
    assert "Resuming from the checkpoint of step 50" in log
    assert "step 60/60" in log
    assert "Tokenizing" not in log
    (tmp_path / "metrics.jsonl").write_bytes(objects["first/metrics.jsonl"][1])
    assert_same_losses(tmp_path, trained)

    command = "evaluate", "--model=gs://runs/first", "--data=gs://runs/eval.jsonl"
    stdout, log = start_cli(*command, JAX_NUM_CPU_DEVICES="1", **environment).communicate()
    assert json.loads(stdout)["documents"] == 6, log


def test_train_rejects_unknown_bucket(corpus, fake_bucket):
    log = start_cli(*make_train_command(corpus, "gs://nuns/first"), **fake_bucket[1]).communicate()[
        1
    ]
    assert "cannot open the bucket gs://nuns" in log
    assert "Traceback" not in log


HOLD_LOCK = """
import sys
from longseq import locks, storage
locks.RENEWAL_SECONDS, locks.EXPIRY_SECONDS = 0.2, 3
with locks.acquire_lock(storage.resolve_path("gs://runs/a/.lock"), "busy"):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_bucket_lock_is_exclusive(fake_bucket):
    objects, environment = fake_bucket

    def start_holder():
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-c", HOLD_LOCK]
        return subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)

    with start_holder() as first:
        assert first.stdout.readline() == "held\n"
        assert "UserError: busy" in start_holder().communicate()[1]
        first.send_signal(signal.SIGSTOP)
        with start_holder() as second:
            assert second.stdout.readline() == "held\n"
            first.send_signal(signal.SIGCONT)
            assert first.wait(timeout=30) == 1
    assert not objects
