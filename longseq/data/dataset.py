"""The base class of tokenized datasets, which are memory-mapped from the cache."""

import abc
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from longseq.data import cache, parts
from longseq.data.record import hash_text, require_unique_ids
from longseq.data.records import DataSource
from longseq.data.table import Columns, Table, append_buffers, encode_columns
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError

# A smaller dataset is tokenized in a fraction of a second, so it is not written to the cache.
MIN_CACHED_CHARACTERS = 2**19
_DERIVED_ROWS_PER_PART = 2**15

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TokenizedDataset(abc.ABC):
    """A subclass reads rows, encodes batches of them as columns, and summarizes the table.

    Attributes:
      cache_key: identifies the data and the tokenizer. None if the table is in memory.
    """

    empty_message: ClassVar[str] = "holds no records"

    table: Table
    tokenizer: Tokenizer
    cache_key: object = None

    @classmethod
    @abc.abstractmethod
    def read_rows(cls, source: DataSource) -> Iterator[Any]:
        """Yields the rows in constant memory. `source` may be a shard."""

    @classmethod
    @abc.abstractmethod
    def list_texts(cls, row: Any) -> Sequence[str]: ...

    @classmethod
    @abc.abstractmethod
    def encode_rows(cls, rows: list[Any], tokenizer: Tokenizer) -> Columns: ...

    @abc.abstractmethod
    def summarize(self, source: DataSource) -> tuple[dict[str, Any], Columns]:
        """Validates the entire table, once. Returns `summary` with a "digest", and more columns.

        The digest must not depend on the path. Stored runs depend on its value.
        """

    @functools.cached_property
    def token_counts(self) -> np.ndarray:
        """The length of each input, without the start and end tokens."""
        return self.table.get_array_lengths("tokens")

    @functools.cached_property
    def token_ids(self) -> Sequence[np.ndarray]:
        """The column "tokens", of a dataset whose inputs are one sequence each."""
        return self.table.get_arrays("tokens")

    @classmethod
    def compute_cache_key(cls, source: DataSource) -> list[object]:
        return [source.path, source.renamed_fields, *source.compute_cache_key()]

    @classmethod
    def read_distinct_texts(cls, source: DataSource) -> Iterator[str]:
        """Yields each text's first occurrence, and keeps only hashes in memory."""
        seen_hashes = set()
        for text in (text for row in cls.read_rows(source) for text in cls.list_texts(row)):
            if (text_hash := hash_text(text)) not in seen_hashes:
                seen_hashes.add(text_hash)
                yield text

    @classmethod
    def from_rows(cls, rows: list[Any], tokenizer: Tokenizer) -> Self:
        """Builds the table in memory."""
        return cls._build_in_memory(rows, tokenizer, DataSource(""))

    @classmethod
    def load(cls, source: DataSource, tokenizer: Tokenizer) -> Self:
        """Collective: all hosts must call it."""
        from longseq import multihost

        def list_parts() -> Iterator[parts.Part]:
            encode = functools.partial(cls.encode_rows, tokenizer=tokenizer)
            shards = source.split_tfds(parts.PART_CHARACTERS)
            return parts.iterate_parts(source, cls.read_rows, cls.list_texts, encode, shards)

        def write_entry(tables: Iterator[Table], directory: Path) -> None:
            _concatenate_tables(tables, directory)
            _log.info("Validating %s", source)
            columns = cls(Table.open(directory), tokenizer)._create_summary_columns(source)
            append_buffers(directory, encode_columns(columns))

        key = [cls.__qualname__, cls.compute_cache_key(source), tokenizer.fingerprint]
        rows, is_small = [], False
        if not cache.is_cached("examples", key):
            limit = MIN_CACHED_CHARACTERS
            rows = next(parts.group_rows(cls.read_rows(source), cls.list_texts, limit), [])
            is_small = parts.count_characters(rows, cls.list_texts) < limit
        if all(multihost.allgather_json(is_small)):
            dataset = cls._build_in_memory(rows, tokenizer, source)
        else:
            description = f"Tokenizing {source}"
            path = parts.build_from_parts("examples", key, description, list_parts, write_entry)
            dataset = cls(Table.open(path), tokenizer, key)
        for message in dataset.summary.get("warnings", ()):
            _log.warning("%s", message)
        return dataset

    @classmethod
    def _build_in_memory(cls, rows: list[Any], tokenizer: Tokenizer, source: DataSource) -> Self:
        if not rows:
            raise UserError(f"{source}: {cls.empty_message}")
        buffers = encode_columns(cls.encode_rows(rows, tokenizer))
        columns = cls(Table(buffers), tokenizer)._create_summary_columns(source)
        return cls(Table({**buffers, **encode_columns(columns)}), tokenizer)

    def _create_summary_columns(self, source: DataSource) -> Columns:
        summary, columns = self.summarize(source)
        return {**columns, "summary": [summary]}

    def __len__(self) -> int:
        return len(self.token_counts)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        return self.table.get_records("summary")[0]

    @property
    def digest(self) -> str:
        return self.summary["digest"]

    @property
    def content_key(self) -> list[object]:
        """Unlike `digest`, it changes with anything that a prediction depends on."""
        return [self.digest, self.tokenizer.fingerprint, compute_row_digest(self.ids)]

    @functools.cached_property
    def ids(self) -> Sequence[str]:
        """The column "id", which `summarize` adds."""
        return self.table.get_records("id")

    def require_unique_ids(self) -> None:
        if message := self.summary.get("id_error"):
            raise UserError(message)

    def derive_integers(
        self, key: object, names: Sequence[str], compute: Callable[[int], Iterable[Sequence[int]]]
    ) -> list[np.ndarray]:
        """Returns the columns `names` of the tuples that `compute` yields for each input index.

        They are cached under `key`, which must determine them. Collective, like `load`.
        """

        def compute_part(indices: range) -> list[Columns]:
            rows = np.array([row for index in indices for row in compute(index)], np.int64)
            return [dict(zip(names, rows.reshape(-1, len(names)).T, strict=True))]

        def list_parts() -> Iterator[parts.Part]:
            for start in range(0, len(self), _DERIVED_ROWS_PER_PART):
                indices = range(len(self))[start : start + _DERIVED_ROWS_PER_PART]
                yield parts.Part(functools.partial(compute_part, indices), indices.stop / len(self))

        if self.cache_key is None:
            table = Table(encode_columns(compute_part(range(len(self)))[0]))
        else:
            key, description = [self.cache_key, names, key], "Indexing the examples"
            table = Table.open(
                parts.build_from_parts(
                    "indices",
                    key,
                    description,
                    list_parts,
                    _concatenate_tables,
                    uses_processes=False,
                )
            )
        return list(map(table.get_integers, names))


def encode_distinct(texts: Sequence[str], encode: Callable[[list[str]], list[Any]]) -> list[Any]:
    """Encodes each distinct text once. Equal texts share a result, which a table stores once."""
    distinct_texts = list(dict.fromkeys(texts))
    results = dict(zip(distinct_texts, encode(distinct_texts), strict=True))
    return [results[text] for text in texts]


def compute_row_digest(rows: Iterable[object]) -> str:
    hasher = hashlib.sha256()
    for row in rows:
        hasher.update(repr(row).encode())
    return hasher.hexdigest()


def find_id_error(ids: Sequence[str], locations: Sequence[str]) -> str | None:
    """Returns the "id_error" of a summary: ids must be unique only for prediction."""
    try:
        require_unique_ids(ids, locations)
    except UserError as error:
        return str(error)
    return None


def _concatenate_tables(tables: Iterable[Table], directory: Path) -> None:
    for table in tables:
        append_buffers(directory, table.buffers)
