"""Each task's reader gives the same result for every serialization of the same records."""

import json
import unicodedata

import pytest

from longseq.data.classification import ClassificationDataset, read_labels
from longseq.data.qa.dataset import QuestionDataset
from longseq.data.records import DataSource
from longseq.data.summarization import ArticleDataset
from longseq.data.tokenizers.base import ByteTokenizer
from tests.data.test_records import format_csv

TEXTS = ['Zoé said "no",\nthen left; the café shut.', "Plain text here."]
RECORDS = {
    "labels": [{"id": str(n), "text": x, "label": str(n % 2)} for n, x in enumerate(TEXTS, 7)],
    "summaries": [{"id": str(n), "document": x, "summary": x[:3]} for n, x in enumerate(TEXTS, 7)],
    "questions": [
        {"id": str(n), "question": "Où?", "context": x, "answers": x[-10:-6].strip()}
        for n, x in enumerate(TEXTS, 7)
    ],
}


def format_jsonl(records, end="\n"):
    return end.join(json.dumps(record, ensure_ascii=False) for record in records) + end


def map_values(records, transform):
    return [{key: transform(value) for key, value in record.items()} for record in records]


SERIALIZERS = {
    "with a space/windows.JSONL": lambda records: (
        "\ufeff" + format_jsonl(records, "\r\n\r\n").rstrip()
    ),
    "named.txt": format_jsonl,
    "named.json": format_jsonl,
    "integers.jsonl": lambda records: format_jsonl(
        map_values(records, lambda x: int(x) if x.isdigit() else x)
    ),
    "more.jsonl": lambda records: format_jsonl(
        {"url": None, **record, "tags": [1]} for record in records
    ),
    "decomposed.jsonl": lambda records: unicodedata.normalize("NFD", format_jsonl(records)),
    "line ends.jsonl": lambda records: format_jsonl(
        map_values(records, lambda x: x.replace("\n", "\r\n"))
    ),
    "Excel.CSV": lambda records: "\ufeff" + format_csv(records, delimiter=";") + ";;\r\n",
    "sheet.tsv": lambda records: format_csv(records, delimiter="\t"),
}


def read_task_data(task, path):
    if task == "labels":
        data = ClassificationDataset.load(DataSource(path), ByteTokenizer())
        return list(data.ids), data.digest
    if task == "summaries":
        return ArticleDataset.load(DataSource(path), ByteTokenizer()).digest
    items = QuestionDataset.load(DataSource(path), ByteTokenizer()).items
    assert all(item.question.spans for item in items)
    return [
        (
            x.question.id,
            *(y.tolist() for y in (x.question_ids, x.context.ids, x.answers)),
        )
        for x in items
    ]


@pytest.mark.parametrize("name", SERIALIZERS)
@pytest.mark.parametrize("task", RECORDS)
def test_reader_is_invariant_to_serialization(write_file, task, name):
    reference_path = write_file("clean.jsonl", format_jsonl(RECORDS[task]))
    assert read_task_data(
        task, write_file(name, SERIALIZERS[name](RECORDS[task]))
    ) == read_task_data(task, reference_path)


@pytest.mark.parametrize(
    ("raw_labels", "expected"),
    [
        ([1, "1", 1.0, " 1.0", "10.0", "007"], ["1", "1", "1", "1", "10", "007"]),
        (["250", "250.0", "250.00", "250.1"], ["250", "250.0", "250.00", "250.1"]),
    ],
)
def test_decimal_suffix_is_stripped_only_if_all_labels_are_integers(
    write_file, raw_labels, expected
):
    path = write_file(
        "a.jsonl", format_jsonl({"text": "a", "label": label} for label in raw_labels)
    )
    assert [label for (label,) in read_labels(DataSource(path)).labels] == expected
