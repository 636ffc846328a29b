import jax
import pytest

from tests.commands import make_train_command, run_cli_expect_error, start_cli


@pytest.fixture(autouse=True)
def _assert_no_compilation():
    compile_events = []

    def record_event(event, *_, **__):
        compile_events.extend([event] if "backend_compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield
    jax.monitoring.unregister_event_duration_listener(record_event)
    assert not compile_events


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.step", 5, "train.step is not a setting; did you mean train.steps?"),
        ("train.steps", "many", "train.steps"),
        ("train.steps", 0, "train.steps must be at least 1"),
        ("train.learning_rate", "nan", "train.learning_rate must be finite"),
        ("train.optimizer", "sgd", "train.optimizer must be one of adamw"),
        ("train.accumulation", 3, "train.accumulation must divide"),
        ("model.num_heads", 5, "model.num_heads must divide model.width"),
        ("model.dropout", 1, "model.dropout must be in [0, 1)"),
        ("model.vocab_size", 100, "model.vocab_size must be above"),
        ("model.attention.window_blocks", 2, "model.attention.window_blocks must be odd"),
        ("model.attention.scheme", "dense", "model.attention.block_size is not a setting of dense"),
        ("seed", -1, "seed must be in"),
        ("data.train", None, "data.train is not set"),
        ("data.train", "no/such/file", "no/such/file"),
        ("data.eval", "no/such/file", "no/such/file"),
        ("data.tokenizer", "no/such/file", "no/such/file"),
    ],
)
def test_train_rejects_invalid_setting(corpus, tmp_path, key, value, message):
    assert message in run_cli_expect_error(
        *make_train_command(corpus, tmp_path / "run", {key: value})
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no text"),
        (b'{"text": "a"}\n{"text": \n', "data.jsonl:2"),
        (b'{"text": "a"}\n{"text": "caf\xc3\xa9 caf\xe9"}\n', "data.jsonl:2: is not UTF-8"),
    ],
)
def test_train_rejects_invalid_data(corpus, tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    overrides = {"data.eval": tmp_path / "data.jsonl"}
    assert message in run_cli_expect_error(*make_train_command(corpus, tmp_path / "run", overrides))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "'trian' is not a command"),
        ("train --config=mlm", "--workdir is required"),
        ("train --config=mlm --workdir=w --steps=3", "Unknown command line flag 'steps'"),
        ("train --config=mml --workdir=w", "neither a file nor one of"),
        ("train --config=mlm:bigbrid --workdir=w", "cannot use 'bigbrid'"),
        ("evaluate --model=m --data a.txt b.txt", "unexpected argument 'b.txt'"),
        ("evaluate --model=m --data=d", "m does not exist"),
        ("inspect --data=a --data=b", "--data takes one value, but was passed 2 times"),
        ("evaluate --model=\x1b[2J\x9bm --data=d", r"\x1b[2J\x9bm does not exist"),
        ("tokenizer --data=d --output=.", "exists already"),
    ],
)
def test_cli_rejects_invalid_arguments(command, message):
    assert message in run_cli_expect_error(*command.split())


def test_log_escapes_control_characters(tmp_path):
    data_path = tmp_path / "\x1b[2J.txt"
    data_path.write_text("one two three four five " * 100)
    process = start_cli(
        "tokenizer", f"--data={data_path}", "--vocab_size=300", f"--output={tmp_path / 'output'}"
    )
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    assert r"\x1b[2J.txt" in stderr
    assert "\x1b" not in stderr
