"""Records from any path: a file, a directory, a glob or tfds:NAME[:SPLIT]."""

import codecs
import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self

from longseq import storage
from longseq.data.readers import tabular, tfds
from longseq.data.readers.files import (
    JSON_SUFFIXES,
    DataFile,
    ReadProgress,
    find_data_files,
    find_files,
)
from longseq.data.readers.json import read_json
from longseq.data.record import DefaultId, Record, check_size, has_field
from longseq.errors import SettingError, require_choice

Reader = Callable[[DataFile], Iterator[Record]]

# Each can be renamed by data.NAME_field or --NAME_field.
FIELD_NAMES = (
    *("id", "text", "text_pair", "label", "question", "context", "answers"),
    *("document", "summary", "references", "query", "positive", "negative"),
)
_HEADER_NAMES = frozenset(
    {*FIELD_NAMES, "labels", "prediction", "article", "article_text", "description", "input"}
)
_FIELD_SAMPLE_SIZE = 1000
# Each shard reopens the data set.
_MAX_TFDS_SHARD_COUNT = 4096
_READERS: dict[str, Reader] = {
    **dict.fromkeys(JSON_SUFFIXES, read_json),
    **dict.fromkeys([".csv", ".tsv"], tabular.read_csv),
    **dict.fromkeys([".arrow", ".feather"], tabular.read_arrow),
    ".parquet": tabular.read_parquet,
    ".xlsx": tabular.read_excel,
}
_JSON_PREFIX = re.compile(r'\s*(\[\s*)?\{\s*"')


@dataclasses.dataclass(frozen=True)
class DataSource:
    """A data path, and how to read it.

    Attributes:
      fields: the user's names for any of FIELD_NAMES.
      encoding: of all text files, or None to detect each file's.
      shard: restricts it to these TFDS examples, or to these files.
      progress: follows the reading of the files.
    """

    path: str
    fields: Mapping[str, str] = dataclasses.field(default_factory=dict)
    encoding: str | None = None
    shard: range | tuple[DataFile, ...] | None = None
    progress: ReadProgress | None = None

    def __post_init__(self) -> None:
        for name in self.fields:
            require_choice("a renamed field", name, FIELD_NAMES)
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise SettingError("encoding", f"{self.encoding!r} is not a text encoding") from None

    def __str__(self) -> str:
        return self.path

    @property
    def is_tfds(self) -> bool:
        return self.path.startswith(tfds.PREFIX)

    @property
    def renamed_fields(self) -> dict[str, str]:
        return {name: field for name, field in self.fields.items() if field != name}

    def get_field(self, name: str) -> str:
        return self.fields.get(name, name)

    def with_default_fields(self, defaults: Mapping[str, str]) -> Self:
        """Adds those of a model's field names that the data has, and that are not set."""
        combined = dataclasses.replace(self, fields={**defaults, **self.fields})
        if combined == self:
            return self
        present: dict[str, str] = {}
        for record in itertools.islice(combined.read_records(), _FIELD_SAMPLE_SIZE):
            present |= {name: field for name, field in defaults.items() if has_field(record, field)}
            if len(present) == len(defaults):
                break
        return dataclasses.replace(self, fields={**present, **self.fields})

    def find_files(self) -> list[DataFile]:
        if isinstance(self.shard, tuple):
            return list(self.shard)
        names = _HEADER_NAMES | {field.casefold() for field in self.fields.values()}
        files, progress = list(find_data_files(self.path)), self.progress
        return [
            dataclasses.replace(
                file,
                encoding=self.encoding,
                header_names=names,
                on_open=functools.partial(progress.track_stream, index, len(files))
                if progress
                else None,
            )
            for index, file in enumerate(files)
        ]

    def split_tfds(self, shard_bytes: int) -> list[Self]:
        """Returns consecutive shards of a TFDS split, or none for files."""
        count, example_bytes = tfds.measure_split(self.path) if self.is_tfds else (0, 1)
        step = max(int(shard_bytes / example_bytes), math.ceil(count / _MAX_TFDS_SHARD_COUNT), 1)
        ranges = (range(start, min(start + step, count)) for start in range(0, count, step))
        return [dataclasses.replace(self, shard=indices) for indices in ranges]

    def subsample_tfds(self, byte_count: int) -> Self:
        """Keeps evenly spaced TFDS examples of about `byte_count` in all. Files are unchanged."""
        if not self.is_tfds:
            return self
        count, example_bytes = tfds.measure_split(self.path)
        step = max(int(count * example_bytes / byte_count), 1)
        return dataclasses.replace(self, shard=range(0, count, step))

    def enumerate_records(self) -> Iterator[tuple[DefaultId, Record]]:
        """Yields each record after its 1-based index in the unsharded data."""
        first_number = self.shard.start + 1 if isinstance(self.shard, range) else 1
        for number, record in enumerate(self.read_records(), first_number):
            yield DefaultId(number), record

    def read_records(self) -> Iterator[Record]:
        """Yields all records in order. A plain text file is one record, with its path as id."""
        if self.is_tfds:
            yield from tfds.read_tfds(
                self.path, self.shard if isinstance(self.shard, range) else None
            )
            return
        files = self.find_files()
        root = os.path.commonpath([Path(str(file)).parent for file in files])
        for file in files:
            if reader := find_reader(file):
                yield from reader(file)
            elif tabular.has_tab_separated_header(file):
                yield from tabular.read_csv(file)
            else:
                yield _read_plain_text(file, str(Path(str(file)).relative_to(root)))

    def compute_cache_key(self) -> list[object]:
        """A cheap value that changes whenever the text of the records might."""
        files = find_files(tfds.get_data_directory(self.path) if self.is_tfds else self.path)
        options = [self.path * self.is_tfds, self.get_field("text"), self.encoding]
        return [*options, *map(storage.get_file_version, files)]


def read_records(path: str) -> Iterator[Record]:
    return DataSource(path).read_records()


def find_reader(file: DataFile) -> Reader | None:
    """The reader for the file's format, or None for plain text."""
    if reader := _READERS.get(file.suffix):
        return reader
    prefix = next(file.read_blocks(), "")
    if _JSON_PREFIX.match(prefix):
        return read_json
    return tabular.read_csv if tabular.starts_with_header(prefix, file) else None


def _read_plain_text(file: DataFile, id_: str) -> Record:
    location = f"{file}:1"
    blocks = []
    for block in file.read_blocks():
        blocks.append(block)
        check_size(sum(map(len, blocks)), location)
    return Record({"id": id_, "text": "".join(blocks)}, location, is_whole_file=True)
