import json
import unicodedata

import numpy as np
import pytest

from longseq.data import documents
from longseq.data.documents import read_documents
from longseq.data.readers import files
from longseq.data.records import DataSource
from longseq.errors import UserError


def read_texts(path, field="text"):
    return [
        "".join(document) for document in read_documents(DataSource(str(path), {"text": field}))
    ]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 101)
    monkeypatch.setattr(documents, "CHUNK_CHARACTERS", 7)
    monkeypatch.setattr(documents, "MAX_CHUNK_CHARACTERS", 1000)


def test_one_document_per_text_file_or_record(write_file, tmp_path):
    write_file("a.txt", "\ufeffone\r\n\r\nstill one\r")
    write_file("b.jsonl", '{"body": "two"}\n{"body": " \\n"}\n{"body": ""}\n{"body": "three"}')
    write_file("c.txt", "\n")
    assert read_texts(tmp_path, "body") == ["one\n\nstill one", "two", "three"]


@pytest.mark.parametrize("name, content", [("a.txt", ""), ("a.txt", " \n"), ("a.json", "[]")])
def test_read_documents_rejects_empty_corpus(write_file, name, content):
    with pytest.raises(UserError, match=f"{name}: holds no text"):
        read_texts(write_file(name, content))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("space", [" ", "\n"])
def test_chunking_preserves_tokens(write_file, tokenizer, prose, space):
    text = prose[:60_000].rstrip().replace(" ", space)
    chunks = list(next(read_documents(DataSource(write_file("a.txt", text)))))
    assert len(chunks) > 1000
    assert np.array_equal(np.concatenate(tokenizer.encode(chunks)), tokenizer.encode([text])[0])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("text", ["é한ệ" * 3000, " " * 5000 + " café" * 1000], ids=["run", "words"])
def test_chunks_are_bounded_normalized_and_format_independent(write_file, text):
    decomposed = unicodedata.normalize("NFD", text)
    chunks = list(next(read_documents(DataSource(write_file("a.txt", decomposed)))))
    assert "".join(chunks) == text
    assert max(map(len, chunks)) <= 1000
    assert chunks == list(
        next(read_documents(DataSource(write_file("a.jsonl", json.dumps({"text": decomposed})))))
    )


@pytest.mark.usefixtures("small_chunks")
def test_text_file_is_streamed(write_file):
    document = next(read_documents(DataSource(write_file("a.txt", "word " * 300_000 + "\0"))))
    assert next(document) == "word word"
    with pytest.raises(UserError, match="not UTF-8"):
        list(document)
