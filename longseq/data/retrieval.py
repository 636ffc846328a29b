"""Reads queries with their relevant and irrelevant documents."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from longseq.data.dataset import TokenizedDataset, compute_row_digest, encode_distinct
from longseq.data.literals import parse_container
from longseq.data.record import Record, get_optional, hash_text, make_field_error
from longseq.data.records import DataSource
from longseq.data.table import Columns, LazySequence
from longseq.data.tokenizers.base import Tokenizer


class Judgment(NamedTuple):
    """One record. `positives` is not empty, and no text is blank."""

    query: str
    positives: tuple[str, ...]
    negatives: tuple[str, ...]
    location: str


class DistinctTexts(NamedTuple):
    """Distinct texts, in order of first occurrence.

    Attributes:
      indices: for each occurrence, the index of its text.
    """

    token_ids: Sequence[np.ndarray]
    token_counts: np.ndarray
    indices: np.ndarray


class RetrievalDataset(TokenizedDataset):
    """One row for each judgment. Its documents are its positives, and then its negatives."""

    @classmethod
    def read_rows(cls, source: DataSource) -> Iterator[Judgment]:
        return (_parse_judgment(record, source) for record in source.read_records())

    @classmethod
    def list_texts(cls, row: Judgment) -> tuple[str, ...]:
        return row.query, *row.positives, *row.negatives

    @classmethod
    def encode_rows(cls, rows: list[Judgment], tokenizer: Tokenizer) -> Columns:
        queries = [row.query for row in rows]
        documents = [text for row in rows for text in (*row.positives, *row.negatives)]
        return {
            "positive_count": np.array([len(row.positives) for row in rows]),
            "negative_count": np.array([len(row.negatives) for row in rows]),
            "query": encode_distinct(queries, tokenizer.encode),
            "query_hash": np.array(list(map(hash_text, queries))),
            "document": encode_distinct(documents, tokenizer.encode),
            "document_hash": np.array(list(map(hash_text, documents))),
        }

    def summarize(self, source: DataSource) -> tuple[dict[str, Any], Columns]:
        names = "positive_count", "negative_count", "query_hash", "document_hash"
        return {"digest": compute_row_digest(bytes(self.table.get_integers(x)) for x in names)}, {}

    @functools.cached_property
    def token_counts(self) -> np.ndarray:
        """The length of each judgment's longest positive."""
        rows, documents = self.positive_pairs
        counts = np.zeros(rows[-1] + 1, int)
        np.maximum.at(counts, rows, self.documents.token_counts[documents])
        return counts

    @functools.cached_property
    def queries(self) -> DistinctTexts:
        return self._find_distinct_texts("query")

    @functools.cached_property
    def documents(self) -> DistinctTexts:
        return self._find_distinct_texts("document")

    @functools.cached_property
    def positive_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """For each positive, its row and its index in `documents`."""
        starts, positive_stops, stops = self._document_bounds
        rows = np.repeat(np.arange(len(starts)), stops - starts)
        is_positive = np.arange(len(rows)) < positive_stops[rows]
        return rows[is_positive], self.documents.indices[is_positive]

    def get_negatives(self, row: int) -> np.ndarray:
        """Returns indices in `documents`."""
        _, positive_stops, stops = self._document_bounds
        return self.documents.indices[positive_stops[row] : stops[row]]

    @functools.cached_property
    def negative_token_counts(self) -> np.ndarray:
        """The lengths of the `documents` that are a negative of any row."""
        counts = np.bincount(self.documents.indices)
        is_negative = counts > np.bincount(self.positive_pairs[1], minlength=len(counts))
        return self.documents.token_counts[is_negative]

    @functools.cached_property
    def relevant_documents(self) -> Sequence[np.ndarray]:
        """For each of `queries`, the sorted indices in `documents` of all its positives."""
        rows, documents = self.positive_pairs
        document_count = len(self.documents.token_counts)
        pairs = np.unique(self.queries.indices[rows] * document_count + documents)
        queries, documents = np.divmod(pairs, document_count)
        bounds = np.r_[0, np.bincount(queries).cumsum()]
        return LazySequence(len(bounds) - 1, lambda n: documents[bounds[n] : bounds[n + 1]])

    @functools.cached_property
    def _document_bounds(self) -> tuple[np.ndarray, ...]:
        """For each row, the occurrence at which it starts, its negatives start, and it stops."""
        positives, negatives = map(self.table.get_integers, ("positive_count", "negative_count"))
        stops = np.cumsum(positives + negatives)
        return stops - negatives - positives, stops - negatives, stops

    def _find_distinct_texts(self, name: str) -> DistinctTexts:
        _, firsts, inverse = np.unique(self.table.get_integers(f"{name}_hash"), True, True)
        rows, indices = np.unique(firsts[inverse], return_inverse=True)
        arrays = self.table.get_arrays(name)
        token_ids = LazySequence(len(rows), lambda index: arrays[rows[index]])
        return DistinctTexts(token_ids, self.table.get_array_lengths(name)[rows], indices)


def _parse_judgment(record: Record, source: DataSource) -> Judgment:
    query_field, positive_field, negative_field = map(
        source.get_field, ("query", "positive", "negative")
    )
    if not (query := record.get_text(query_field).strip()):
        raise make_field_error(record, query_field, "a non-empty string")
    if not (positives := _parse_text_list(record, positive_field)):
        raise make_field_error(record, positive_field, "at least one non-empty string")
    has_negatives = "negative" in source.renamed_fields or get_optional(record, negative_field)
    negatives = _parse_text_list(record, negative_field) if has_negatives else ()
    return Judgment(query, positives, negatives, record.location)


def _parse_text_list(record: Record, field: str) -> tuple[str, ...]:
    """Reads a string or a list of strings, without the blank ones."""
    value = record.get_value(field)
    if record.is_text_only and value.startswith(("['", '["', "[]")):
        value = value if (parsed := parse_container(value)) is None else parsed
    values = value if isinstance(value, list) else [value] * (value is not None)
    texts = (Record({field: x}, record.location).get_text(field).strip() for x in values)
    return tuple(filter(None, texts))
