import copy
import json
import os
from pathlib import Path

import numpy as np
import pytest

from longseq.data import corpus as corpus_module
from longseq.data import parts
from longseq.data.corpus import tokenize_corpus
from longseq.data.records import DataSource
from longseq.data.tokenizers.vocabulary import train_tokenizer
from longseq.errors import UserError


def format_jsonl(*texts):
    return "\n".join(json.dumps({"text": text, "title": "A title"}) for text in texts)


def decode_documents(corpus, tokenizer):
    return [tokenizer.decode(corpus.get_document(index)) for index in range(len(corpus))]


def test_documents_match_direct_encoding(write_file, tokenizer, prose, monkeypatch):
    monkeypatch.setattr(parts, "BATCH_CHARACTERS", 20_000)
    monkeypatch.setattr(parts, "PART_CHARACTERS", 30_000)
    texts = ["café", prose[:70_000] + ".", "x", prose[-30_000:] + "."]
    corpus = tokenize_corpus(
        DataSource(write_file("a.jsonl", format_jsonl("", *texts, " "))), tokenizer
    )
    assert isinstance(corpus.tokens, np.memmap)
    assert len(corpus) == len(texts)
    assert corpus.text_bytes == len("".join(texts).encode())
    for index, ids in enumerate(tokenizer.encode(texts)):
        np.testing.assert_array_equal(corpus.get_document(index), ids, strict=True)


def test_ids_above_uint16_are_preserved(write_file, tokenizer):
    large = copy.copy(tokenizer)
    large.size, large.encode = 70_000, lambda texts: [np.array([65_536], np.int32)]
    assert tokenize_corpus(DataSource(write_file("a.txt", "a")), large).get_document(
        0
    ).tolist() == [65_536]


def test_digest_depends_only_on_content_and_boundaries(write_file, tokenizer, tmp_path):
    write_file("directory/1.txt", "one two")
    write_file("directory/2.txt", " three")
    digest = tokenize_corpus(DataSource(str(tmp_path / "directory")), tokenizer).digest
    assert (
        tokenize_corpus(
            DataSource(write_file("a.jsonl", format_jsonl("one two", " three"))), tokenizer
        ).digest
        == digest
    )
    assert (
        tokenize_corpus(
            DataSource(write_file("b.jsonl", format_jsonl("one", " two three"))), tokenizer
        ).digest
        != digest
    )


def test_file_shards_match_one_file(write_file, tokenizer, tmp_path):
    texts = [f"document {index}" * (index % 5 > 0) for index in range(20)]
    for index, text in enumerate(texts):
        write_file(f"directory/{index:02}.txt", text)
    sharded, single = (
        tokenize_corpus(DataSource(path), tokenizer)
        for path in (str(tmp_path / "directory"), write_file("a.jsonl", format_jsonl(*texts)))
    )
    assert (sharded.digest, sharded.text_bytes) == (single.digest, single.text_bytes)
    assert decode_documents(sharded, tokenizer) == list(filter(None, texts))


def test_tokens_are_cached_per_field(write_file, tokenizer, monkeypatch):
    path = write_file("a.jsonl", format_jsonl("body"))
    assert decode_documents(tokenize_corpus(DataSource(path), tokenizer), tokenizer) == ["body"]
    assert decode_documents(
        tokenize_corpus(DataSource(path, {"text": "title"}), tokenizer), tokenizer
    ) == ["A title"]
    monkeypatch.delattr(corpus_module, "read_document_chunks")
    assert decode_documents(tokenize_corpus(DataSource(path), tokenizer), tokenizer) == ["body"]


def test_edit_with_same_size_and_mtime_invalidates_cache(write_file, tokenizer):
    path = write_file("a.txt", "before")
    stat = Path(path).stat()
    tokenize_corpus(DataSource(path), tokenizer)
    write_file("a.txt", "after!")
    while Path(path).stat().st_ctime_ns == stat.st_ctime_ns:  # ctime has coarse resolution.
        Path(path).touch()
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert decode_documents(tokenize_corpus(DataSource(path), tokenizer), tokenizer) == ["after!"]


def test_cache_key_includes_tokenizer(write_file, prose):
    path = write_file("a.txt", prose[:2000])
    for sample in (prose[:20_000], prose[-20_000:]):
        trained = train_tokenizer(DataSource(write_file("sample.txt", sample)), 500)
        assert trained.size == 500
        assert decode_documents(tokenize_corpus(DataSource(path), trained), trained) == [
            prose[:2000].rstrip()
        ]


@pytest.mark.parametrize("name", ["tokens.bin", "offsets.bin", "summary.json", "manifest.json"])
def test_truncated_cache_entry_is_rebuilt(write_file, tokenizer, cache_directory, name):
    path = write_file("a.jsonl", format_jsonl("some text", "and more"))
    tokenize_corpus(DataSource(path), tokenizer)
    [file] = cache_directory.glob(f"tokens/*/{name}")
    os.truncate(file, file.stat().st_size // 2)
    assert decode_documents(tokenize_corpus(DataSource(path), tokenizer), tokenizer) == [
        "some text",
        "and more",
    ]


def test_invalid_input_leaves_no_cache_entry(write_file, tokenizer, cache_directory):
    with pytest.raises(UserError, match=r"a\.jsonl:2: broken JSON"):
        tokenize_corpus(DataSource(write_file("a.jsonl", format_jsonl("fine") + "\n{")), tokenizer)
    assert not list(cache_directory.glob("tokens/*/"))
