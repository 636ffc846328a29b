"""Reads documents and their reference summaries from the common data set layouts."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from longseq.data.dataset import TokenizedDataset, compute_row_digest, encode_distinct
from longseq.data.literals import parse_container
from longseq.data.record import (
    Record,
    get_optional,
    get_records,
    get_string,
    has_field,
    make_field_error,
    resolve_ids,
)
from longseq.data.records import DataSource, read_records
from longseq.data.table import Columns, LazySequence
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError

FIELDS = "id", "document", "summary", "references", "query"
_TARGET_FIELDS = {"summary", "references"}

# Field names of known data sets, keyed by the name of the document field.
_LAYOUTS = {
    "article_text": {"id": "article_id", "summary": "abstract_text"},  # arXiv, PubMed
    "description": {"id": "publication_number", "summary": "abstract"},  # BigPatent
    "input": {"summary": "output"},  # SCROLLS
    "article": {"summary": "abstract", "references": "highlights"},  # TFDS papers and news
    "text": {},
    "source": {"id": "paper_id", "references": "target"},  # SciTLDR
}
# These count as the document only if another field of their layout is present.
_AMBIGUOUS_FIELDS = "description", "source"


class Article(NamedTuple):
    """One record.

    Attributes:
      text: any query, and the document from the index `document_start` on.
      references: None where the record has no such field.
    """

    id: str
    text: str
    references: tuple[str, ...] | None
    location: str
    document_start: int = 0


@dataclasses.dataclass(frozen=True)
class Articles:
    """Entries with the same id are multiple references for one document."""

    examples: Sequence[Article]
    summary_field: str = "summary"

    def find_label_error(self) -> str | None:
        """Returns a message if a record lacks the summary field, or all summaries are empty."""
        for article in self.examples:
            if article.references is None:
                return f"{article.location}: has no field {self.summary_field!r}"
        if not any(article.text and article.references for article in self.examples):
            return f"every summary is empty, from {self.examples[0].location} on"
        return None

    def get_references(self) -> dict[str, list[str]]:
        """Maps id to references. Raises any error of `find_label_error`."""
        if message := self.find_label_error():
            raise UserError(message)
        references: dict[str, list[str]] = {}
        for article in self.examples:
            references.setdefault(article.id, []).extend(article.references or ())
        return references


class TrainingPairs(NamedTuple):
    """For each reference of a non-empty document: its row, its token ids and their count."""

    rows: np.ndarray
    references: Sequence[np.ndarray]
    reference_lengths: np.ndarray


class ArticleDataset(TokenizedDataset):
    """One row for each Article. The column "reference" has the references of all rows."""

    @classmethod
    def read_rows(cls, source: DataSource) -> Iterator[Article]:
        overrides = _get_field_overrides(source)
        for number, record in source.enumerate_records():
            yield from _parse_articles(record, number, overrides)

    @classmethod
    def list_texts(cls, row: Article) -> tuple[str, ...]:
        return row.text, *(row.references or ())

    @classmethod
    def encode_rows(cls, rows: list[Article], tokenizer: Tokenizer) -> Columns:
        references = [text for row in rows for text in row.references or ()]
        token_ids = encode_distinct([row.text for row in rows] + references, tokenizer.encode)
        return {
            "article": rows,
            "raw_id": [row.id for row in rows],
            "has_text": np.array([bool(row.text) for row in rows]),
            "reference_count": np.array([len(row.references or ()) for row in rows]),
            "tokens": token_ids[: len(rows)],
            "reference": token_ids[len(rows) :],
        }

    def summarize(self, source: DataSource) -> tuple[dict[str, Any], Columns]:
        ids = resolve_ids(self.table.get_records("raw_id"))
        articles = _validate_articles(self.table.get_records("article"), ids, source)
        summary = {
            "digest": compute_row_digest(article[:3] for article in articles.examples),
            "summary_field": articles.summary_field,
            "label_error": articles.find_label_error(),
        }
        return summary, {"id": ids}

    @functools.cached_property
    def source(self) -> Articles:
        examples = _replace_ids(self.table.get_records("article"), self.ids)
        return Articles(examples, self.summary["summary_field"])

    @property
    def has_text(self) -> np.ndarray:
        return self.table.get_integers("has_text") > 0

    @property
    def reference_counts(self) -> np.ndarray:
        return self.table.get_integers("reference_count")

    @functools.cached_property
    def pairs(self) -> TrainingPairs:
        rows = np.repeat(np.arange(len(self)), self.reference_counts)
        indices, references = (
            np.flatnonzero(self.has_text[rows]),
            self.table.get_arrays("reference"),
        )
        return TrainingPairs(
            rows[indices],
            LazySequence(len(indices), lambda index: references[indices[index]]),
            self.table.get_array_lengths("reference")[indices],
        )


def read_articles(source: DataSource) -> Articles:
    """Reads all articles into memory."""
    if not (articles := list(ArticleDataset.read_rows(source))):
        raise UserError(f"{source}: {ArticleDataset.empty_message}")
    return _validate_articles(articles, resolve_ids([x.id for x in articles]), source)


def _get_field_overrides(source: DataSource) -> dict[str, str]:
    renamed = source.renamed_fields
    overrides = {name: renamed[name] for name in FIELDS if name in renamed}
    if "text" in renamed:
        overrides.setdefault("document", renamed["text"])
    return overrides


def _replace_ids(articles: Sequence[Article], ids: Sequence[str]) -> Sequence[Article]:
    return LazySequence(len(ids), lambda index: articles[index]._replace(id=ids[index]))


def _validate_articles(articles: Sequence[Article], ids: list[str], source: DataSource) -> Articles:
    if not any(article.text for article in articles):
        raise UserError(f"{source}: every document is empty")
    first_indices: dict[str, int] = {}
    for index, id_ in enumerate(ids):
        first_index = first_indices.setdefault(id_, index)
        if first_index != index and articles[first_index].text != articles[index].text:
            raise UserError(
                f"{articles[index].location}: has the id of {articles[first_index].location}, "
                "but a different document"
            )
    overrides = _get_field_overrides(source)
    summary_field = overrides.get("references") or overrides.get("summary", "summary")
    return Articles(_replace_ids(articles, ids), summary_field)


def read_summaries(path: str, ids: Collection[str]) -> dict[str, str]:
    """Predictions by id, from JSONL or from SCROLLS' one object of id to text."""
    predictions: dict[str, str] = {}
    for record in read_records(path):
        if has_field(record, "id") and has_field(record, "prediction"):
            pairs = [(get_string(record, "id"), record.get_text("prediction"))]
        elif next(iter(record.fields), None) in ids:
            pairs = [(id_, record.get_text(id_)) for id_ in record.fields]
        else:
            raise UserError(f"{record.location}: needs the fields 'id' and 'prediction'")
        for id_, text in pairs:
            if id_ not in ids:
                raise UserError(f"{record.location}: the data lacks the id {id_!r:.80}")
            if predictions.setdefault(id_, text) != text:
                raise UserError(f"{record.location}: has a conflicting prediction for id {id_!r}")
    if not predictions:
        raise UserError(f"{path}: holds no predictions")
    return predictions


def create_article(
    id_: str, query: str, document: str, references: tuple[str, ...] | None, location: str
) -> Article:
    """Joins query and document in the SCROLLS format."""
    prefix = f"{query}\n\n" if query and document else ""
    return Article(id_, prefix + document, references, location, len(prefix))


def _parse_articles(
    record: Record, record_number: str, overrides: dict[str, str]
) -> Iterator[Article]:
    if has_field(record, "meeting_transcripts"):
        yield from _parse_meeting(record, record_number)
        return
    names = _resolve_field_names(record, overrides)
    query = _read_text(record, names["query"], " ") if has_field(record, names["query"]) else ""
    yield create_article(
        record_number
        if get_optional(record, names["id"]) in (None, "")
        else get_string(record, names["id"]),
        query,
        _read_text(record, names["document"], " "),
        _read_references(
            record, {k: names[k] for k in overrides.keys() & _TARGET_FIELDS or _TARGET_FIELDS}
        ),
        record.location,
    )


def _resolve_field_names(record: Record, overrides: dict[str, str]) -> dict[str, str]:
    for name in overrides.keys() - _TARGET_FIELDS:
        record.get_value(overrides[name])
    candidates = [
        name
        for name, layout_fields in _LAYOUTS.items()
        if has_field(record, name)
        and (
            name not in _AMBIGUOUS_FIELDS
            or any(has_field(record, x) for x in layout_fields.values())
        )
    ]
    if "document" in overrides or has_field(record, "document") or not candidates:
        candidates = [overrides.get("document", "document")]
    if len(candidates) > 1:
        raise UserError(
            f"{record.location}: any of {candidates} may be the document. Set document_field"
        )
    defaults = {
        k: field for k, field in _LAYOUTS.get(candidates[0], {}).items() if has_field(record, field)
    }
    names = {name: name if has_field(record, name) else defaults.get(name, name) for name in FIELDS}
    return names | {"document": candidates[0]} | overrides


def _read_references(record: Record, fields: dict[str, str]) -> tuple[str, ...] | None:
    """`fields` has the names to try for "summary" and "references"."""
    by_field = {
        field: _read_texts(record, field, kind == "references")
        for kind, field in fields.items()
        if has_field(record, field)
    }
    if sum(map(bool, by_field.values())) > 1:
        raise UserError(
            f"{record.location}: has both {' and '.join(map(repr, sorted(by_field)))}. "
            "Keep one, or rename it and set summary_field or references_field"
        )
    return max(by_field.values()) if by_field else None


def _get_value(record: Record, field: str) -> Any:
    """The field's value, with the repr of a sentence list parsed."""
    value = record.get_value(field)
    is_list_repr = isinstance(value, str) and value.startswith(("['", '["', "[['", '[["'))
    return (is_list_repr and parse_container(value)) or value


def _read_texts(record: Record, field: str, is_list_of_texts: bool) -> tuple[str, ...]:
    value = _get_value(record, field)
    has_multiple_texts = isinstance(value, list) and (is_list_of_texts or list in map(type, value))
    texts = (
        _read_text(Record({field: x}, record.location), field, "\n")
        for x in (value if has_multiple_texts else [value])
    )
    line_lists = (text.replace("<S>", "").replace("</S>", "").split("\n") for text in texts)
    return tuple(filter(None, ("\n".join(map(str.strip, lines)).strip() for lines in line_lists)))


def _read_text(record: Record, field: str, separator: str) -> str:
    value = _get_value(record, field)
    sentences = value if isinstance(value, list) else [value] * (value is not None)
    if not all(isinstance(sentence, str) for sentence in sentences):
        raise make_field_error(record, field, "a string or a list of sentences")
    return Record({field: separator.join(sentences)}, record.location).get_text(field).strip()


def _parse_meeting(record: Record, record_number: str) -> Iterator[Article]:
    """Yields one article per query of a QMSum meeting."""
    turns = get_records(record, "meeting_transcripts")
    text = "\n".join(f"{turn.get_text('speaker')}: {turn.get_text('content')}" for turn in turns)
    queries = get_records(record, "general_query_list") + get_records(record, "specific_query_list")
    for index, query in enumerate(queries, 1):
        answers = _read_references(query, {"summary": "answer"})
        id_ = f"{record_number}-{index}"
        yield create_article(id_, query.get_text("query"), text, answers, query.location)
