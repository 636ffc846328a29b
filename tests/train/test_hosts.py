import json
import shutil
import signal

import pytest

import longseq
from longseq.data.corpus import tokenize_corpus
from longseq.data.records import DataSource
from longseq.data.tokenizers.vocabulary import load_tokenizer
from tests.commands import (
    make_train_command,
    read_run_metrics,
    run_cli,
    run_cli_expect_error,
    signal_when,
)
from tests.jobs import assert_same_losses, run_processes, start_processes

pytestmark = pytest.mark.pods


@pytest.fixture(scope="module")
def killed_workdir(corpus, tmp_path_factory):
    """The workdir of a two-process run in which one process received SIGKILL."""
    workdir = tmp_path_factory.mktemp("killed")
    command = make_train_command(
        corpus, workdir, {"mesh.data": 1, "mesh.fsdp": 2, "mesh.sequence": 2}
    )
    with start_processes(command, command, device_count=2) as (_, second):
        signal_when((workdir / "checkpoints/20").exists, second, signal.SIGKILL)
    assert not (workdir / "checkpoints/60").exists()
    return workdir


def test_killed_job_resumes_on_one_process(corpus, trained, killed_workdir, tmp_path):
    shutil.copytree(killed_workdir, tmp_path / "run")
    run_cli(*make_train_command(corpus, tmp_path / "run"))
    assert_same_losses(tmp_path / "run", trained)


def test_sigterm_to_one_of_four_processes_saves_checkpoint(
    corpus, trained, killed_workdir, tmp_path
):
    workdir = shutil.copytree(killed_workdir, tmp_path / "run")
    command = make_train_command(corpus, workdir, {"mesh.data": 4, "train.checkpoint_every": 1000})
    min_record_count = len(read_run_metrics(workdir)) + 2
    with start_processes(*[command] * 4) as processes:
        count_records = lambda: (workdir / "metrics.jsonl").read_text().count("\n")  # noqa: E731
        log = signal_when(lambda: count_records() >= min_record_count, processes[2], signal.SIGTERM)
        assert [process.wait(60) for process in processes] == [143] * 4, log
    last_step = read_run_metrics(workdir)[-1]["step"]
    assert f"with step {last_step} saved" in log
    assert_same_losses(workdir, trained, last_step)
    assert max(int(x.name) for x in (workdir / "checkpoints").iterdir()) == last_step
    run_cli(*make_train_command(corpus, workdir))
    assert_same_losses(workdir, trained)


def test_multihost_tokenization_and_evaluation_match_single_host(
    corpus, trained, tmp_path, monkeypatch
):
    data = corpus / "train.jsonl"
    command = "evaluate", f"--model={trained}", f"--data={data}"
    (stdout, log), (second_stdout, _) = run_processes(command, command, LONGSEQ_CACHE=str(tmp_path))
    assert json.loads(stdout.splitlines()[-1]) == pytest.approx(
        longseq.load(trained).evaluate(data), abs=1e-5
    )
    assert "{" not in second_stdout
    assert log.count("Tokenizing") == 1
    single_host_corpus = tokenize_corpus(DataSource(str(data)), load_tokenizer(trained))
    monkeypatch.setenv("LONGSEQ_CACHE", str(tmp_path))
    assert (
        tokenize_corpus(DataSource(str(data)), load_tokenizer(trained)).digest
        == single_host_corpus.digest
    )
    assert len(list(tmp_path.rglob("tokens.bin"))) == 1


def test_multihost_variable_length_batches_match_single_host(tmp_path):
    records = [
        {"text": "ab"[n % 2] * size, "label": n % 2} for n, size in enumerate([5, 9, 7, 60, 50, 55])
    ]
    for name in "train", "eval":
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    overrides = {
        "data.tokenizer": "bytes",
        "train.steps": 6,
        "train.batch_size": 2,
        "model.dropout": 0,
        "model.num_layers": 1,
        "data.eval": None,
    }
    single_host_command, two_host_command = (
        make_train_command(
            tmp_path, tmp_path / f"on {n}", overrides | {"mesh.data": n}, "classification:dense"
        )
        for n in (1, 2)
    )
    run_cli(*single_host_command)
    run_processes(two_host_command, two_host_command)
    assert_same_losses(tmp_path / "on 2", tmp_path / "on 1")
    data, output = tmp_path / "eval.jsonl", tmp_path / "labels.jsonl"
    command = "predict", f"--model={tmp_path}/on 2", f"--data={data}", f"--output={output}"
    run_processes(command, command)
    expected = longseq.load(tmp_path / "on 1", {"data": 1}).predict(data)
    for line, record in zip(output.read_text().splitlines(), expected, strict=True):
        assert json.loads(line)["probabilities"] == pytest.approx(record["probabilities"], abs=1e-4)


@pytest.mark.parametrize(
    ("second_flag", "message"),
    [
        ("--config.data.eval=missing.jsonl", "missing.jsonl: no such file"),
        ("--config.seed=1", "seed differs between processes 0 and 1"),
        ("--workdir={}/unshared", "process 1 does not see"),
    ],
)
def test_error_on_one_host_is_reported_on_all_hosts(corpus, tmp_path, second_flag, message):
    command = make_train_command(
        corpus, tmp_path / "run", {"mesh.data": 2, "data.tokenizer": "bytes"}
    )
    for _, log in run_processes(command, [*command, second_flag.format(tmp_path)], exit_code=1):
        assert message in log
        assert "Traceback" not in log


def test_train_rejects_incomplete_coordinator_flags(corpus, tmp_path):
    assert "must be set together" in run_cli_expect_error(
        *make_train_command(corpus, tmp_path), "--num_processes=2"
    )
