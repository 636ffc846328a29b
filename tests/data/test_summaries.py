import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow_datasets as tfds

from longseq.data.records import DataSource
from longseq.data.summarization import read_articles, read_summaries
from longseq.errors import UserError

TEXT, SUMMARY = "One. Two.", "a .\nb ."


def write_jsonl(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@pytest.mark.parametrize(
    "record",
    [
        {"id": 1, "document": TEXT, "summary": SUMMARY},
        {"Document": TEXT + "\r\n", "Summary": "a .\r\nb ."},
        {"text": ["One.", "Two."], "summary": ["a .", "b ."]},
        {"document": "['One.' 'Two.']", "summary": "['a .', 'b .']"},
        {"document": TEXT, "summary": [["a .", "b ."]]},
        {"description": "teaser", "text": TEXT, "summary": None, "references": [SUMMARY]},
        {"document": TEXT, "references": [SUMMARY, ""]},
        {
            "article_id": "1",
            "article_text": [TEXT],
            "abstract_text": ["<S> a . </S>", "<S> b . </S>"],
        },
        {"publication_number": "1", "description": TEXT, "abstract": SUMMARY},
        {"id": "1", "pid": "1_0", "input": TEXT, "output": SUMMARY},
        {"article": TEXT, "abstract": SUMMARY, "section_names": "x"},
        {"article": TEXT, "highlights": SUMMARY, "id": "1"},
        {"paper_id": "1", "source": ["One.", "Two."], "target": [SUMMARY]},
    ],
)
def test_layouts_give_same_article(tmp_path, record):
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    for path in write_jsonl(tmp_path / "train.txt", record), str(tmp_path / "a.parquet"):
        assert [x[:3] for x in read_articles(DataSource(path)).examples] == [
            ("1", TEXT, (SUMMARY,))
        ]


def test_renamed_fields_query_and_repeated_id(tmp_path):
    records = ({"key": "k", "body": TEXT, "ask": "Why?", "gist": x, "summary": "no"} for x in "xy")
    fields = {"id": "key", "document": "body", "query": "ask", "summary": "gist"}
    articles = read_articles(DataSource(write_jsonl(tmp_path / "a.jsonl", *records), fields))
    assert [record.text for record in articles.examples] == [f"Why?\n\n{TEXT}"] * 2
    assert articles.get_references() == {"k": ["x", "y"]}


def test_misspelled_field_has_no_fallback(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", {"document": "x", "abstract": "y", "references": ["Li 2003"]}
    )
    assert read_articles(DataSource(path, {"summary": "abstract"})).get_references() == {"1": ["y"]}
    with pytest.raises(UserError, match="has no field 'abstrct'"):
        read_articles(DataSource(path, {"summary": "abstrct"})).get_references()


def test_qmsum_meeting_gives_one_article_per_query(tmp_path):
    meeting = {
        "meeting_transcripts": [
            {"speaker": "A", "content": "Hi"},
            {"speaker": "B", "content": "Ho"},
        ],
        "general_query_list": [{"query": "All?", "answer": "x"}],
        "specific_query_list": [{"query": "B?", "answer": "y"}],
    }
    records = read_articles(DataSource(write_jsonl(tmp_path / "a.jsonl", meeting))).examples
    assert [record.id for record in records] == ["1-1", "1-2"]
    assert records[1][1:3] == ("B?\n\nA: Hi\nB: Ho", ("y",))


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"body": "x"}], "a.jsonl:1: has no field 'document'"),
        ([{"document": "x"}], "a.jsonl:1: has no field 'summary'"),
        ([{"document": 3, "summary": "y"}], "must be a string or a list of sentences"),
        ([{"source": "reuters", "body": "x", "summary": "y"}], "has no field 'document'"),
        ([{"text": "x", "article": "y"}], "may be the document"),
        ([{"document": "x", "summary": "y", "references": ["z"]}], "has both"),
        ([{"document": None, "summary": "y"}], "every document is empty"),
        ([{"document": " ", "summary": "y"}], "every document is empty"),
        ([{"input": "x", "output": None}, {"input": "y", "output": ""}], "every summary is empty"),
        ([{"id": 1, "document": x, "summary": x} for x in "xy"], "a.jsonl:2: has the id of"),
    ],
)
def test_read_articles_rejects_invalid_records(tmp_path, records, message):
    with pytest.raises(UserError, match=message):
        read_articles(DataSource(write_jsonl(tmp_path / "a.jsonl", *records))).get_references()


def test_read_summaries_accepts_jsonl_and_mapping(tmp_path):
    jsonl_path = write_jsonl(
        tmp_path / "a.jsonl", {"id": 1, "prediction": "x"}, {"id": "1", "prediction": "x"}
    )
    mapping_path = write_jsonl(tmp_path / "b.json", {"1": "x"})
    assert read_summaries(jsonl_path, {"1"}) == read_summaries(mapping_path, {"1"}) == {"1": "x"}
    with pytest.raises(UserError, match="lacks the id '1'"):
        read_summaries(jsonl_path, {"2"})


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(
            {"article": TEXT, "abstract": SUMMARY, "section_names": "x"}, id="scientific_papers"
        ),
        pytest.param({"description": TEXT, "abstract": SUMMARY}, id="big_patent"),
        pytest.param(
            {"article": TEXT, "highlights": SUMMARY, "id": "1", "publisher": "cnn"},
            id="cnn_dailymail",
        ),
    ],
)
def test_tfds_layouts(prepare_tfds, example):
    path = prepare_tfds({name: tfds.features.Text() for name in example}, example)
    (record,) = read_articles(DataSource(path)).examples
    assert (record.text, list(record.references)) == (TEXT, [SUMMARY])
