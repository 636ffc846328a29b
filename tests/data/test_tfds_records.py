import json
import shutil
import socket
import sys

import pytest
import tensorflow_datasets as tfds

from longseq.data.corpus import tokenize_corpus
from longseq.data.documents import read_documents
from longseq.data.readers.tfds import measure_split
from longseq.data.record import Record
from longseq.data.records import DataSource, read_records
from longseq.errors import UserError
from tests.commands import make_train_command, run_cli

SPLITS = {"train": [f"café number {n}" for n in range(100)], "test": ["held out"]}


class Notes(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "text": tfds.features.Text(),
            "tags": tfds.features.Sequence(tfds.features.Text()),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(texts) for split, texts in SPLITS.items()}

    def _generate_examples(self, texts):
        return enumerate({"text": text, "tags": ["a", "é"]} for text in texts)


@pytest.fixture(scope="module")
def prepared_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tfds")
    download_config = tfds.download.DownloadConfig(try_download_gcs=False)
    Notes(data_dir=directory, file_format="array_record").download_and_prepare(
        download_config=download_config
    )
    return directory


@pytest.fixture(autouse=True)
def data_dir(prepared_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(shutil.copytree(prepared_directory, tmp_path / "tfds")))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))
    return tmp_path / "tfds" / "notes" / "1.0.0"


@pytest.mark.parametrize(
    "path, expected",
    [
        ("tfds:notes", SPLITS["train"]),
        ("tfds:notes:test", SPLITS["test"]),
        ("tfds:notes:1.0.0:train[:10%]", SPLITS["train"][:10]),
    ],
)
def test_splits_are_read_without_tensorflow(path, expected):
    assert ["".join(document) for document in read_documents(DataSource(path))] == expected
    assert "tensorflow" not in sys.modules


def test_nested_bytes_are_decoded():
    expected = Record({"text": "held out", "tags": ["a", "é"]}, "tfds:notes:test:example 1")
    assert list(read_records("tfds:notes:test")) == [expected]


def test_token_cache_is_per_split(tokenizer):
    assert [
        len(tokenize_corpus(DataSource(f"tfds:notes:{split}"), tokenizer)) for split in SPLITS
    ] == [
        100,
        1,
    ]


@pytest.mark.parametrize(
    "path, message",
    [
        ("tfds:absent", "not prepared.*array_record.*download_and_prepare"),
        ("tfds:scientific_papers", "not prepared"),
        ("tfds:notes:dev", "cannot read the split 'dev'.*train"),
        ("tfds:notes:train[", "cannot read the split"),
        ("tfds:no such name", "cannot be opened"),
        ("tfds:", "expected tfds:NAME"),
    ],
)
def test_invalid_path_error_names_cause(path, message):
    with pytest.raises(UserError, match=message):
        list(read_records(path))


def test_tfrecord_format_is_rejected(data_dir):
    info = data_dir / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    with pytest.raises(UserError, match="not in the array_record format") as error:
        list(read_records("tfds:notes"))
    assert f"tfds convert_format --dataset_version_dir={data_dir} " in str(error.value)


def test_truncated_shard_is_rejected(data_dir):
    [shard] = data_dir.glob("*train.array_record*")
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(UserError, match="cannot read the split 'train'"):
        list(read_records("tfds:notes"))


def test_train_and_evaluate_on_splits(corpus, tmp_path):
    overrides = {"data.train": "tfds:notes", "data.eval": "tfds:notes:train[:10%]"}
    result = run_cli(*make_train_command(corpus, tmp_path / "run", overrides))
    assert (result["eval_documents"], result["step"]) == (10, 60)
    assert result["eval_loss"] < 4.5
    assert "tensorflow" not in sys.modules


def test_subsample_has_evenly_spaced_examples():
    count, example_bytes = measure_split("tfds:notes")
    source = DataSource("tfds:notes").subsample_tfds(int(count * example_bytes / 10))
    assert [record.fields["text"] for record in source.read_records()] == SPLITS["train"][::10]
