"""`predict` and `embed` write blocks as they go, and resume after the last finished one."""

import json

import numpy as np
import pytest

import longseq
from longseq import outputs
from longseq.tasks import blocks
from tests.commands import make_train_command, run_cli

RECORD_COUNT = 24


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("streaming")
    texts = (f"{n} " + "some words " * (n % 5 + 1) for n in range(RECORD_COUNT))
    records = (
        {"text": x, "context": x, "question": "what", "answers": "words", "label": str(len(x) % 2)}
        for x in texts
    )
    (directory / "train.jsonl").write_text("\n".join(map(json.dumps, records)))
    overrides = {"data.eval": None, "data.tokenizer": "bytes", "train.steps": 1}
    for task in "classification", "qa":
        run_cli(*make_train_command(directory, directory / task, overrides, f"{task}:dense,tiny"))
    return directory


@pytest.fixture
def run_command(directory, tmp_path, monkeypatch):
    """Returns the sizes of the blocks that a command wrote, at most `limit` of them."""
    monkeypatch.setattr(blocks, "_MAX_BLOCK_TOKENS", 200)
    append = outputs.ResumableFile.append

    def run(command, task, output, *flags, limit=None):
        sizes = []

        def append_block(self, data, record_count):
            if len(sizes) == limit:
                with self.path.open("ab") as file:
                    file.write(data[:-3])
                raise KeyboardInterrupt
            sizes.append(record_count)
            append(self, data, record_count)

        monkeypatch.setattr(outputs.ResumableFile, "append", append_block)
        paths = f"--model={directory / task}", f"--data={directory}/train.jsonl"
        try:
            run_cli(command, *paths, f"--output={tmp_path / output}", *flags)
        except KeyboardInterrupt:
            assert not (tmp_path / output).exists()
        return sizes

    return run


@pytest.mark.parametrize(
    ("command", "task", "flags"),
    [("predict", "classification", []), ("predict", "qa", ["--submission"]), ("embed", "qa", [])],
)
def test_resumed_output_is_identical_and_repeats_no_block(
    run_command, tmp_path, command, task, flags
):
    sizes = run_command(command, task, "expected", *flags)
    assert sum(sizes) == RECORD_COUNT and len(sizes) > 3
    assert run_command(command, task, "resumed", *flags, limit=2) == sizes[:2]
    assert run_command(command, task, "resumed", *flags) == sizes[2:]
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "expected").read_bytes()
    assert sorted(x.name for x in tmp_path.iterdir()) == ["expected", "resumed"]


def test_other_settings_start_again(run_command):
    run_command("predict", "qa", "output", limit=2)
    assert sum(run_command("predict", "qa", "output", "--answer_tokens=1")) == RECORD_COUNT


def test_blocks_match_separate_calls(run_command, directory, tmp_path):
    run_command("embed", "qa", "vectors.npy")
    lines = (directory / "train.jsonl").read_text().splitlines()
    model = longseq.load(directory / "qa")
    expected = [model.embed(json.loads(line)["text"]) for line in lines]
    np.testing.assert_allclose(np.load(tmp_path / "vectors.npy"), expected, atol=1e-5)
