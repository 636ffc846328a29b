from pydoc_data.topics import topics

import pytest

from longseq.data.records import DataSource
from longseq.data.tokenizers.vocabulary import train_tokenizer


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """An empty cache for each test, since many inspect its entries."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LONGSEQ_CACHE", str(directory))
    return directory


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(file)

    return write_file


@pytest.fixture(scope="session")
def prose():
    return "\n".join(topics[name] for name in sorted(topics))


@pytest.fixture(scope="session")
def tokenizer(prose, tmp_path_factory):
    directory = tmp_path_factory.mktemp("vocabulary")
    (directory / "prose.txt").write_text(prose, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LONGSEQ_CACHE", str(directory / "cache"))
        return train_tokenizer(DataSource(str(directory / "prose.txt")), 2000)


@pytest.fixture
def prepare_tfds(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    def prepare_dataset(features, *examples):
        class Sample(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                feature_spec = tfds.features.FeaturesDict(features)
                return tfds.core.DatasetInfo(builder=self, features=feature_spec)

            def _split_generators(self, dl_manager):
                return {"train": self._generate_examples()}

            def _generate_examples(self):
                return enumerate(examples)

        download_config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder = Sample(data_dir=tmp_path, file_format="array_record")
        with monkeypatch.context() as patch:
            # Writing nested sequences asks TensorFlow for a dtype. Reading must not.
            patch.setattr(tfds.features.TensorInfo, "dtype", property(lambda x: x.np_dtype))
            builder.download_and_prepare(download_config=download_config)
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
        return "tfds:sample"

    return prepare_dataset
