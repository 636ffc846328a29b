import csv
import gzip
import io
import json
import os
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from longseq.data import record
from longseq.data.readers import files
from longseq.data.record import Record
from longseq.data.records import read_records
from longseq.errors import UserError

ROWS = [
    {"id": "1", "text": 'Café, "quoted";\tand\n\nmore'},
    {"id": "2", "text": "one\u2028record\x85 😀"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def format_csv(rows, **dialect):
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue()


def format_parquet(rows):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream)
    return stream.getvalue()


def read_fields(path):
    return [item.fields for item in read_records(str(path))]


def read_texts(path):
    return [item.get_text("text") for item in read_records(str(path))]


VALID_FILES = {
    "clean.jsonl": JSONL,
    "named.json": JSONL,
    "named.txt": JSONL,
    "no suffix": JSONL,
    "UPPER.JSONL.GZ": gzip.compress(JSONL.encode()),
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blank lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "unterminated.jsonl": JSONL.rstrip(),
    "joined.jsonl": "\ufeff" + JSONL.replace("\n", "\n\ufeff"),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "comma.csv": format_csv(ROWS),
    "semicolon.CSV": "\ufeff" + format_csv(ROWS, delimiter=";"),
    "hint.csv": "sep=|\r\n" + format_csv(ROWS, delimiter="|"),
    "empty rows.csv": "\r\n,\r\n" + format_csv(ROWS) + ",\r\n\r\n",
    "spaced header.csv": format_csv(ROWS).replace("id,text", "id , text"),
    "typed.csv": format_csv(ROWS)
    .replace(",text", ", text")
    .replace("1,", "1, ")
    .replace("2,", "2, "),
    "commas.tsv": format_csv(ROWS),
    "tabs.tsv.gz": gzip.compress(format_csv(ROWS, delimiter="\t").encode()),
    "columns.parquet": format_parquet(ROWS),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_records_are_invariant_to_serialization(write_file, name):
    assert read_fields(write_file(name, VALID_FILES[name])) == ROWS


INVALID_FILES = {
    "cut.jsonl": (JSONL + '{"text": "a\n' + JSONL, ":3: broken JSON"),
    "unclosed.jsonl": ('{"text": "a"\n' + JSONL, ":1: broken JSON"),
    "first.txt": ('{"text": oops}\n' + JSONL, ":1: broken JSON"),
    "end.jsonl": (JSONL + '{"text": "a', ":3: broken JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], ":1: broken JSON: no ',' or ']' after item 2"),
    "two.json": (json.dumps(ROWS) + "\n" + json.dumps(ROWS), ":2: broken JSON: more follows"),
    "strings.json": ('["a"]', ":1 (item 1): expected a JSON object"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', ":1: broken JSON: the key 'text' appears"),
    "missing.jsonl": (JSONL + '\n{"body": ""}', ":4: has no field 'text'; its fields are: 'body'"),
    "null.jsonl": ('{"text": null}', ":1: field 'text' must be a string, got null"),
    "number.parquet": (
        format_parquet([{"text": 3}]),
        ":row 1: field 'text' must be a string, got 3",
    ),
    "surrogate.jsonl": ('{"text": "a\\ud83d"}', ":1: field 'text' is not valid Unicode"),
    "deep.jsonl": ('{"a":' + "[" * 100 + "]" * 100 + "}", ":1: the record is nested deeper"),
    "deeper.jsonl": ('{"a":' * 100_000, ":1: the record is nested deeper"),
    "mixed.txt": ("a\r\nb\r\ncafé ".encode() + b"caf\xe9 au lait", ":3: is not UTF-8 text"),
    "stray.csv": ("text\nПривет, мир\n".encode() + b"\x92", ":3: is not UTF-8 text"),
    "late.txt": (b"line\n" * 300_000 + b"\xff", ":300001: is not UTF-8 text (byte 0xff)"),
    "wide.txt": ("text".encode("utf-16-le"), ":1: is not UTF-8 text (byte 0x00)"),
    "cut.txt.gz": (gzip.compress(b"some text")[:-4], ": cannot be read: Compressed file ended"),
    "plain.txt.gz": ("some text", ": cannot be read: Not a gzipped file"),
    "cut.parquet": (format_parquet(ROWS)[:-9], ": is not a readable Parquet file"),
    "long.csv": ('text\n"a\nb"\nc,d\n', ":4: has 2 cells, but the header has 1"),
    "short.csv": ("id,text\n1\n", ":2: has 1 cells, but the header has 2"),
    "plain.txt.zst": ("some text", ": cannot be read"),
    "plain.zip": ("some text", ": cannot be extracted"),
    "plain.xlsx": ("some text", ": is not a readable Excel workbook"),
    "plain.arrow": ("some text", ": is not a readable Arrow file"),
    "quote.csv": ('text\nfine\n"never closed\nnext\n', ":3: broken row"),
    "twice.csv": ("text,text\na,b\n", ":1: 2 columns are named 'text'"),
    "joined.csv": ("id,text\n1,a\nid,text\n", ":3: repeats the header"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_line_and_cause(write_file, name):
    content, message = INVALID_FILES[name]
    path = write_file(name, content)
    with pytest.raises(UserError) as error:
        read_texts(path)
    assert str(error.value).startswith(path + message)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "name, prefix", [("a.txt", ""), ("a.jsonl", '{"text": "'), ("a.csv", "text\n")]
)
def test_oversized_record_is_rejected_early(write_file, monkeypatch, name, prefix):
    monkeypatch.setattr(record, "MAX_RECORD_CHARACTERS", 1000)
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 100)
    with pytest.raises(UserError, match="longer than the limit of 1,000 characters"):
        read_texts(write_file(name, prefix + "a" * 2**21 + "\0"))


@pytest.mark.parametrize("name, serialize", [("a.json", json.dumps), ("a.csv", format_csv)])
def test_multi_megabyte_record(write_file, name, serialize):
    rows = [{"text": "war and peace\n" * 250_000}]
    assert read_fields(write_file(name, serialize(rows))) == rows


@pytest.mark.parametrize("seed", range(10))
def test_records_are_invariant_to_block_size(write_file, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", seed + 1)
    strings = ["x" + "".join(rng.choices('a é😀\n\t"\\,;{}[]\u2028', k=n)) for n in range(30)]
    rows = [{"text": text, "more": [True, None, -1.5e-9, {"a": text}]} for text in strings]
    assert read_fields(write_file("a.json", json.dumps(rows, indent=seed % 2 or None))) == rows
    jsonl_path = write_file("a.jsonl", "\r\n".join(map(json.dumps, rows)))
    expected = [
        Record(row, f"{jsonl_path}:{line_number}") for line_number, row in enumerate(rows, 1)
    ]
    assert list(read_records(jsonl_path)) == expected
    assert (
        read_texts(write_file("a.csv", format_csv([{"id": 1, "text": text} for text in strings])))
        == strings
    )


def test_text_is_normalized_and_fields_stay_raw(write_file):
    [item] = read_records(write_file("a.jsonl", json.dumps({"text": "e\u0301\r\nParis"})))
    assert item.get_text("text") == "é\nParis"
    assert item.fields["text"].index("Paris") == 4


def test_field_lookup_is_case_insensitive_unless_ambiguous(write_file):
    assert read_texts(write_file("a.csv", "ID,Text\n1,a")) == ["a"]
    assert read_texts(write_file("b.csv", "Text,text\na,b")) == ["b"]
    with pytest.raises(UserError, match="has no field 'text'; its fields are: 'Text', 'TEXT'"):
        read_texts(write_file("c.csv", "Text,TEXT\na,b"))


@pytest.mark.parametrize("text", ["[1] A footnote", "{{Infobox}}", '"Hello"', "12"])
def test_json_like_text_is_read_as_plain_text(write_file, text):
    assert read_texts(write_file("a.txt", text)) == [text]


def test_directories_and_globs_are_sorted_and_skip_hidden_files(write_file, tmp_path):
    for name in ["b.txt", "a/z.txt", "a/y.md", ".DS_Store", ".git/config", "c[1].txt", "c1.txt"]:
        write_file(name, name)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert read_texts(tmp_path) == ["a/y.md", "a/z.txt", "b.txt", "c1.txt", "c[1].txt"]
    (tmp_path / "a" / "loop").unlink()
    assert read_texts(tmp_path / "**") == read_texts(tmp_path)
    assert read_texts(tmp_path / "**/[zb].txt") == ["a/z.txt", "b.txt"]
    assert read_texts(tmp_path / "c[1].txt") == ["c[1].txt"]


@pytest.mark.parametrize(
    "path, message",
    [
        ("", "no such file"),
        ("absent.txt", "absent.txt: no such file"),
        ("*.txt", "no such file"),
        ("empty", "empty: holds no files"),
        ("pipe", "pipe: is a pipe"),
    ],
)
def test_path_without_data_is_rejected(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    os.mkfifo("pipe")
    with pytest.raises(UserError, match=message):
        read_texts(path)
