import json

import pytest

from tests.commands import run_cli


@pytest.fixture
def inspect_data(tmp_path, monkeypatch):
    """Uses the byte tokenizer, so that token counts equal byte counts."""
    monkeypatch.chdir(tmp_path)

    def run_inspect(task, train_records, eval_records=None, *flags):
        for name, records in ("a", train_records), ("b", eval_records or []):
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        config = f"--config={task}:dense", "--config.data.tokenizer=bytes"
        flags += ("--eval=b.jsonl",) * bool(eval_records) + ("--config.model.max_length=42",)
        return run_cli("inspect", "--data=a.jsonl", *config, *flags)

    return run_inspect


def test_corpus_report(inspect_data):
    texts = ["one two", " \n", "word " * 10 + "end", "one two\n", "café"]
    train_records, eval_records = (
        [{"body": x} for x in split] for split in (texts, ["new", "cafe\u0301", ""])
    )
    report = inspect_data("mlm", train_records, eval_records, "--text_field=body")
    assert report["records"] == 5
    expected_lengths = {"total": 72, "min": 5, "p10": 5, "p50": 7, "p90": 53, "p99": 53, "max": 53}
    assert report["tokens"] == expected_lengths
    assert report["too_long"]["share_of_records"] == 1 / 5
    assert report["too_long"]["share_of_tokens"] == 13 / 72
    assert report["empty"] == {"count": 1, "first": ["a.jsonl:2"]}
    assert report["duplicates"] == {"count": 1, "first": ["a.jsonl:4"]}
    assert report["overlap"]["same_document"] == {"count": 1, "first": ["b.jsonl:2"]}
    assert all(x["input"].startswith("[CLS]") and x["targets"] for x in report["examples"])
    assert any("[MASK]" in x["input"] for x in report["examples"])


def test_qa_report(inspect_data):
    def make_record(id_, question, text, start):
        answers = {"text": [text], "answer_start": [start]} if text else []
        return {"id": id_, "question": question, "context": "Ann met Bo.", "answers": answers}

    train_records = [
        make_record(1, "Who?", "Ann", 0),
        make_record(2, "Whom?", "Bo", 3),
        make_record(3, "Why?", "", 0),
    ]
    report = inspect_data(
        "qa", train_records, [make_record(8, "Who?", "Ann", 0), make_record(9, "Met?", "Bo", 8)]
    )
    assert (report["records"], report["contexts"], report["repaired_offsets"]) == (3, 1, 1)
    assert report["answer_kinds"] == {"span": 2, "none": 1}
    assert report["overlap"]["same_document"]["count"] == 2
    assert report["overlap"]["same_record"]["first"] == ["id 8"]
    assert [x["answer"] for x in report["examples"]] == ["Ann", "Bo", None]
    assert report["examples"][0]["input"] == "[CLS]Who?[SEP]Ann met Bo.[SEP]"


def test_summarization_report(inspect_data):
    pairs = [("a" * 41, "short"), ("b" * 40, "tiny"), ("c", "")]
    report = inspect_data("summarization", [{"document": x, "summary": y} for x, y in pairs])
    assert (report["too_long"]["count"], report["too_long"]["they_are"]) == (1, "cut")
    assert (report["summary_tokens"]["max"], report["empty_summaries"]) == (5, 1)
    assert [x["target"] for x in report["examples"]] == ["short[SEP]", "tiny[SEP]"]


def test_classification_report_counts_labels_and_reports_errors(inspect_data):
    train_records = [
        {"text": "up", "label": 1},
        {"text": "down", "label": 0},
        {"text": "up", "label": 1},
    ]
    report = inspect_data("classification", train_records)
    assert (report["labels"], report["duplicates"]["first"]) == ({"1": 2, "0": 1}, ["a.jsonl:3"])
    assert [x["labels"] for x in report["examples"]] == [["1"], ["0"], ["1"]]
    report = inspect_data("classification", [*train_records, {"text": "what"}])
    assert report["without_label"] == 1
    report = inspect_data("classification", train_records, [{"text": "up", "label": 2}])
    assert report["problem"].startswith("b.jsonl:1: the label '2' is not among")
    assert [x["count"] for x in report["overlap"].values()] == [1, 0]


def test_qa_report_decodes_yes_no_answer(inspect_data):
    record = {"_id": "a", "question": "Is it?", "answer": "yes", "supporting_facts": [["T", 0]]}
    report = inspect_data("qa", [record | {"context": [["T", ["It is."]]]}])
    assert report["examples"][0]["answer"] == "yes"
