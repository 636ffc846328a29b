import json
import logging

import pytest

import longseq
from longseq.errors import UserError
from tests.commands import make_train_command, read_losses, run_cli, run_cli_expect_error

SUMMARIES = {
    "cats " * 5: "Cats sleep for most of the day, and hunt mice in the evening",
    "dogs " * 7: "Dogs bark.",
    "owls " * 30: "Owls see at night.",
    "bees": "Bees make honey.",
}
OVERFIT_OVERRIDES = {
    "data.tokenizer": "bytes",
    "model.vocab_size": None,
    "model.dropout": 0.0,
    "train.steps": 200,
    "train.batch_size": 4,
    "train.learning_rate": 0.01,
    "train.log_every": 100,
    "train.eval_every": 200,
    "train.checkpoint_every": 200,
}


def write_dataset(path, pairs):
    path.write_text("".join(json.dumps({"document": x, "summary": y}) + "\n" for x, y in pairs))
    return path


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("summaries")
    for name in "train", "eval":
        write_dataset(directory / f"{name}.jsonl", SUMMARIES.items())
    return directory


@pytest.fixture(scope="module")
def run_directory(data_directory):
    result = run_cli(
        *make_train_command(
            data_directory, data_directory / "run", OVERFIT_OVERRIDES, "summarization:bigbird,tiny"
        )
    )
    assert result["eval_rougeLsum"] == 100
    return data_directory / "run"


def test_cli_and_api_reproduce_memorized_summaries(data_directory, run_directory, tmp_path):
    flags = f"--model={run_directory}", f"--data={data_directory}/eval.jsonl"
    scores = run_cli("evaluate", *flags)
    assert (scores["rouge2"], scores["documents_cut"], scores["hit_max_tokens"]) == (100, 1, 0)
    run_cli("predict", *flags, f"--output={tmp_path}/out.jsonl", "--batch_size=3")
    records = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [(x["prediction"], x["tokens_cut"]) for x in records] == list(
        zip(SUMMARIES.values(), [0, 0, 87, 0], strict=True)
    )
    rescored = run_cli(
        "score", "--task=summarization", flags[1], f"--predictions={tmp_path}/out.jsonl"
    )
    assert rescored.items() <= scores.items()
    assert longseq.load(run_directory).summarize("bees", beams=1) == "Bees make honey."


def test_max_tokens_does_not_truncate_references(run_directory, tmp_path):
    file = write_dataset(tmp_path / "a.jsonl", list(SUMMARIES.items())[:1])
    scores = run_cli(
        "evaluate", f"--model={run_directory}", f"--data={file}", "--max_tokens=14", "--beams=1"
    )
    assert (scores["rouge1"], scores["hit_max_tokens"]) == (pytest.approx(600 / 16), 1)


def test_predict_warns_on_empty_document_and_preserves_order(run_directory, tmp_path, caplog):
    model = longseq.load(run_directory, beams=1)
    with pytest.raises(UserError, match="the document is empty"):
        model.summarize(" \n")
    with caplog.at_level(logging.WARNING):
        records = model.predict(write_dataset(tmp_path / "a.jsonl", [("", "x"), ("bees", "x")]))
    assert [record["prediction"] for record in records] == ["", "Bees make honey."]
    assert "a.jsonl:1" in caplog.text


def test_train_rejects_empty_summaries(tmp_path):
    for name in "train", "eval":
        write_dataset(tmp_path / f"{name}.jsonl", [("text", "")])
    command = make_train_command(
        tmp_path, tmp_path / "run", OVERFIT_OVERRIDES, "summarization:dense,tiny"
    )
    assert "every summary is empty" in run_cli_expect_error(*command)


def test_warm_started_decoder_shares_encoder_parameters(data_directory, trained, tmp_path):
    def train_and_read_losses(name, device_count):
        overrides = {"init_from": trained, "model.vocab_size": None, "model.dropout": 0.0}
        overrides |= {"train.steps": 3, "mesh.fsdp": device_count, "task.max_tokens": 8}
        run_cli(
            *make_train_command(
                data_directory, tmp_path / name, overrides, "summarization:combiner,tiny"
            )
        )
        return [loss for _, loss, _ in read_losses(tmp_path / name)]

    assert train_and_read_losses("one", 1) == pytest.approx(
        train_and_read_losses("four", 4), abs=1e-4
    )
    decoder_params = {
        name for name in longseq.load(tmp_path / "one").weights if name.startswith("decoder/")
    }
    assert decoder_params and all(
        name.startswith("decoder/cross_layers/") for name in decoder_params
    )


@pytest.mark.parametrize("scheme", ["bigbird", "cluster_former"])
def test_lm_generates_memorized_text(tmp_path, scheme):
    (tmp_path / "train.jsonl").write_text((json.dumps({"text": "abcdefgh"}) + "\n") * 60)
    overrides = OVERFIT_OVERRIDES | {"data.eval": None, "train.steps": 60}
    run_cli(*make_train_command(tmp_path, tmp_path / "run", overrides, f"lm:{scheme},tiny"))
    model = longseq.load(tmp_path / "run")
    assert model.generate("abc") == "defgh"
    assert model.generate("abcd", beams=2, max_tokens=3) == "efg"
    with pytest.raises(UserError, match=r"exceeds model\.max_length=64"):
        model.generate("a" * 60, max_tokens=9)
