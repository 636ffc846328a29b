"""The example cache: equality with an in-memory table, resumption and invalidation."""

import io
import json
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds

from longseq import multihost
from longseq.checkpoint.source import open_source
from longseq.data import dataset, parts, table, workers
from longseq.data.classification import ClassificationDataset
from longseq.data.qa.dataset import QuestionDataset
from longseq.data.qa.readers import read_questions
from longseq.data.readers import tfds as tfds_reader
from longseq.data.records import DataSource
from longseq.data.retrieval import RetrievalDataset
from longseq.data.summarization import ArticleDataset
from longseq.data.texts import Prompts
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.errors import UserError
from tests.checkpoint import checkpoints

RECORDS = [
    {"text": text, "context": text, "question": "which", "answers": [text.split()[1]]}
    | {"label": "abc"[n % 3], "summary": text[:9], "query": f"q{n % 7}", "positive": text}
    | ({"id": str(n + 2)} if n % 10 == 0 else {})
    for n, text in enumerate(f"café {n // 2} " + "word " * (n // 2) for n in range(60))
]


class CountingTokenizer(ByteTokenizer):
    """Raises KeyboardInterrupt once it has encoded `limit` documents."""

    def __init__(self, limit=np.inf):
        self.documents, self.limit = [], limit

    def encode(self, texts):
        if len(self.documents) >= self.limit:
            raise KeyboardInterrupt
        self.documents += [text for text in texts if text.startswith("café")]
        return super().encode(texts)


@pytest.fixture
def source(write_file):
    return DataSource(write_file("a.jsonl", "\n".join(map(json.dumps, RECORDS))))


@pytest.fixture
def use_small_parts(monkeypatch):
    def set_limits(worker_count=1):
        monkeypatch.setattr(workers, "get_worker_count", lambda: worker_count)
        monkeypatch.setattr(dataset, "MIN_CACHED_CHARACTERS", 1)
        monkeypatch.setattr(dataset, "_DERIVED_ROWS_PER_PART", 7)
        monkeypatch.setattr(parts, "BATCH_CHARACTERS", 500)
        monkeypatch.setattr(parts, "PART_CHARACTERS", 1500)
        monkeypatch.setattr(table, "_MAX_RESIDENT_BYTES", 100)

    return set_limits


def list_contents(data):
    """Returns every column's cells."""
    getters = {
        "integers": data.table.get_integers,
        "int32": lambda name: [x.tolist() for x in data.table.get_arrays(name)],
        "records": data.table.get_records,
    }
    names = (name.split(".") for name in data.table.buffers if not name.endswith(".ranges"))
    return {name: list(getters[kind](name)) for name, kind in names}


@pytest.mark.parametrize(
    "cls", [ClassificationDataset, QuestionDataset, ArticleDataset, RetrievalDataset, Prompts]
)
def test_cached_table_matches_memory_and_is_reused(cls, source, use_small_parts, cache_directory):
    expected = cls.load(source, ByteTokenizer())
    assert not list(cache_directory.iterdir())
    use_small_parts()
    assert list_contents(cls.load(source, ByteTokenizer())) == list_contents(expected)
    assert not list(cache_directory.glob("parts/*/*/*"))
    cached = cls.load(source, CountingTokenizer(limit=0))
    assert (cached.digest, len(cached)) == (expected.digest, len(RECORDS))


@pytest.mark.parametrize("kind", ["sentencepiece", "hub"])
def test_worker_processes_match_memory(kind, source, use_small_parts, tokenizer, tmp_path):
    if kind == "hub":
        checkpoints.save_random_checkpoint(tmp_path / "hub", "Roberta", "ForMaskedLM")
        tokenizer = open_source(str(tmp_path / "hub")).model.tokenizer
    expected = list_contents(QuestionDataset.load(source, tokenizer))
    use_small_parts(worker_count=2)
    assert list_contents(QuestionDataset.load(source, tokenizer)) == expected
    assert pickle.loads(pickle.dumps(tokenizer)).fingerprint == tokenizer.fingerprint


def test_workers_exit_when_their_parent_is_killed():
    program = (
        "import os\nfrom longseq.data.workers import create_process_pool\n"
        "with create_process_pool(2) as pool:\n"
        "    pool.submit(os.getpid).result(), os.kill(os.getpid(), 9)"
    )
    # The call returns once every process that inherited stdout has exited.
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert process.returncode == -9


def test_interrupted_build_keeps_its_finished_parts(source, use_small_parts):
    expected = list_contents(Prompts.load(source, ByteTokenizer()))
    use_small_parts()
    with pytest.raises(KeyboardInterrupt):
        Prompts.load(source, CountingTokenizer(limit=45))
    assert list_contents(Prompts.load(source, tokenizer := CountingTokenizer())) == expected
    assert 0 < len(tokenizer.documents) <= 35


def test_derived_columns_are_cached_by_key(source, use_small_parts):
    use_small_parts()
    data = Prompts.load(source, ByteTokenizer())
    expected = [[n for n in range(60) for _ in range(n % 3)]]
    for compute in (lambda n: [(n,)] * (n % 3)), None:
        assert [x.tolist() for x in data.derive_integers("a", ["row"], compute)] == expected
    assert data.derive_integers("b", ["row"], lambda n: [])[0].size == 0


def test_duplicates_merge_across_parts_and_warn_on_each_load(write_file, use_small_parts, caplog):
    records = [record | {"id": f"q{n}"} for n, record in enumerate(RECORDS)]
    records.append(records[3] | {"answers": ["word"]})
    path = write_file("a.jsonl", "\n".join(map(json.dumps, records)))
    use_small_parts()
    for _ in range(2):
        caplog.clear()
        data = QuestionDataset.load(DataSource(path), ByteTokenizer())
        assert "merged 1 questions" in caplog.text
    assert list(data.source.questions) == read_questions(path).questions
    assert (data.items[3].question.answers, len(data.items[3].answers)) == (("1", "word"), 2)


def test_shared_context_is_tokenized_once(write_file, use_small_parts):
    questions = [{"id": n, "question": "which", "answers": ["café"]} for n in range(3)]
    paragraph = {"context": "café " * 1000, "qas": questions}
    use_small_parts()
    source = DataSource(write_file("a.json", json.dumps(paragraph)))
    assert len(QuestionDataset.load(source, tokenizer := CountingTokenizer())) == 3
    assert len(tokenizer.documents) == 1


def test_edited_evidence_file_invalidates_the_cache(write_file, use_small_parts):
    item = {"Question": "which", "QuestionId": "1", "EntityPages": [{"Filename": "a.txt"}]}
    path = write_file("qa/dev.json", json.dumps({"Domain": "Wikipedia", "Data": [item]}))
    use_small_parts()
    for text in "before", "and after":
        write_file("evidence/wikipedia/a.txt", text)
        data = QuestionDataset.load(DataSource(path), ByteTokenizer())
        assert data.source.questions[0].context == text


def test_error_in_a_late_part_names_its_line(write_file, use_small_parts):
    path = write_file("a.jsonl", "\n".join(map(json.dumps, [*RECORDS, {"body": "x"}])))
    use_small_parts()
    with pytest.raises(UserError, match=r"a\.jsonl:61: has no field 'text'"):
        ClassificationDataset.load(DataSource(path), ByteTokenizer())


def test_hosts_decode_disjoint_tfds_examples(prepare_tfds, use_small_parts, monkeypatch):
    examples = [{"text": f"café {n} " * 20} for n in range(60)]
    source = DataSource(prepare_tfds({"text": tfds.features.Text()}, *examples))
    expected = list_contents(Prompts.load(source, ByteTokenizer()))
    use_small_parts()
    barrier, values, host, shards = threading.Barrier(2), {}, threading.local(), []

    def allgather_json(value=None):
        values[host.index] = value
        barrier.wait(60)
        result = [values[0], values[1]]
        barrier.wait(60)
        return result

    def read_tfds(path, indices, read=tfds_reader.read_tfds):
        shards.extend(indices or ())
        return read(path, indices)

    def run_host(index):
        host.index = index
        return list_contents(Prompts.load(source, tokenizers[index]))

    monkeypatch.setattr(multihost, "allgather_json", allgather_json)
    monkeypatch.setattr(multihost, "get_process_index", lambda: host.index)
    monkeypatch.setattr(tfds_reader, "read_tfds", read_tfds)
    tokenizers = CountingTokenizer(), CountingTokenizer()
    with parts.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_host, range(2))) == [expected] * 2
    assert sorted(shards) == list(range(60))
    assert all(20 <= len(tokenizer.documents) <= 40 for tokenizer in tokenizers)


@pytest.mark.parametrize("value", [os.getcwd, io.BytesIO, table.append_buffers])
def test_table_loads_no_foreign_object(value):
    with pytest.raises(pickle.UnpicklingError, match="cannot hold"):
        table.Table(table.encode_columns({"a": [value]})).get_records("a")[0]
