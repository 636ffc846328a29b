"""Reads documents or text pairs, and their raw labels."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from longseq.data.dataset import TokenizedDataset, encode_distinct, find_id_error
from longseq.data.literals import parse_container
from longseq.data.record import (
    Record,
    get_optional,
    get_record,
    get_records,
    has_field,
    make_field_error,
    normalize_text,
    read_record_id,
    resolve_ids,
)
from longseq.data.records import DataSource
from longseq.data.table import Columns, LazySequence
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError

# Where `label` is absent: Transformers' name, spaCy's and Prodigy's.
_FALLBACK_LABEL_FIELDS = "labels", "cats", "accept"
# In an annotation tool's object, the keys that hold the names of labels.
_LABEL_KEYS = "choices", "labels", "label", "name", "value"
_INTEGER = re.compile(r"-?\d+(\.0)?")
_BRACKETED = re.compile(r"\[[^\[\]]*\]")
_BINARY_VECTOR = re.compile(r"[01](( [01])+|([,;|] ?[01]){2,})")
MISSING_MARKERS = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"})
TOKEN_LABELS_ADVICE = (
    "That is token classification, which longseq does not have. The task classification takes "
    "document-level labels"
)


class LabelledText(NamedTuple):
    """`text_pair` is "" if the record has none. `label` is the result of `read_label_value`."""

    id: str
    text: str
    text_pair: str
    label: str | list[str] | None
    location: str


@dataclasses.dataclass(frozen=True)
class RecordLabels:
    """One entry for each record. `labels.py` interprets the labels.

    Attributes:
      labels: the label or the items of the list, as strings. None if absent or blank.
      has_lists: whether any label was saved as a list.
    """

    ids: Sequence[str]
    labels: list[tuple[str, ...] | None]
    locations: Sequence[str]
    has_lists: bool = False
    label_field: str = "label"

    @functools.cached_property
    def label_counts(self) -> Counter[tuple[str, ...] | None]:
        """The distinct entries of `labels`, in order of first occurrence."""
        return Counter(self.labels)

    def find_location(self, labels: tuple[str, ...] | None) -> str:
        return self.locations[self.labels.index(labels)]


class ClassificationDataset(TokenizedDataset):
    """A row's tokens are those of its text, then of the separators and text pair if it has one."""

    @classmethod
    def read_rows(cls, source: DataSource) -> Iterator[LabelledText]:
        id_field, text_field, pair_field, label_field = map(
            source.get_field, ("id", "text", "text_pair", "label")
        )
        absent_fields = {
            source.fields[x] for x in source.renamed_fields.keys() & {"id", "text_pair"}
        }
        first_record = None
        for number, record in source.enumerate_records():
            record = _flatten_label_studio_task(record)
            first_record = first_record or record
            absent_fields -= {field for field in absent_fields if has_field(record, field)}
            has_pair = get_optional(record, pair_field) is not None
            yield LabelledText(
                read_record_id(record, id_field, number),
                record.get_document(text_field).rstrip(),
                record.get_document(pair_field).rstrip() if has_pair else "",
                read_label_value(record, label_field),
                record.location,
            )
        if first_record and absent_fields:
            first_record.get_value(min(absent_fields))  # Raises, and lists the fields.

    @classmethod
    def list_texts(cls, row: LabelledText) -> tuple[str, ...]:
        return row.text, row.text_pair

    @classmethod
    def encode_rows(cls, rows: list[LabelledText], tokenizer: Tokenizer) -> Columns:
        ids, texts, text_pairs, labels, locations = map(list, zip(*rows, strict=True))
        separators = np.full(tokenizer.pair_separators, tokenizer.sep_id, np.int32)
        pairs = zip(
            tokenizer.encode(texts), encode_distinct(text_pairs, tokenizer.encode), strict=True
        )
        return {
            "raw_id": ids,
            "raw_label": labels,
            "location": locations,
            "has_text": np.array(list(map(bool, texts))),
            "has_pair": np.array(list(map(bool, text_pairs))),
            "tokens": [np.concatenate([a, separators, b]) if len(b) else a for a, b in pairs],
        }

    def summarize(self, source: DataSource) -> tuple[dict[str, Any], Columns]:
        columns = map(self.table.get_records, ("raw_id", "raw_label", "location"))
        data, warnings = _collect_labels(source, *columns), []
        has_text = self.table.get_integers("has_text")
        if source.path and not has_text.any():
            raise UserError(f"{source}: every document is empty")
        if len(empty_rows := np.flatnonzero(has_text == 0)):
            location = data.locations[empty_rows[0]]
            warnings.append(f"{len(empty_rows)} documents, first {location}, are empty")
        hasher = hashlib.sha256(repr([data.labels, self.token_counts.tolist()]).encode())
        for ids in self.token_ids:
            hasher.update(ids.tobytes())
        summary = {
            "digest": hasher.hexdigest(),
            "warnings": warnings,
            "id_error": find_id_error(data.ids, data.locations),
            "labels": data.labels,
            "label_format": (data.has_lists, data.label_field),
        }
        return summary, {"id": list(data.ids)}

    @functools.cached_property
    def source(self) -> RecordLabels:
        locations, summary = self.table.get_records("location"), self.summary
        return RecordLabels(self.ids, summary["labels"], locations, *summary["label_format"])

    @functools.cached_property
    def has_pairs(self) -> bool:
        return bool(self.table.get_integers("has_pair").any())


def read_labels(source: DataSource) -> RecordLabels:
    """Reads the ids and labels into memory, without a tokenizer."""
    rows = [(x.id, x.label, x.location) for x in ClassificationDataset.read_rows(source)]
    if not rows:
        raise UserError(f"{source}: {ClassificationDataset.empty_message}")
    return _collect_labels(source, *zip(*rows, strict=True))


def concatenate_labels(sources: Sequence[RecordLabels]) -> RecordLabels:
    """The result has no ids."""
    if len(sources) == 1:
        return sources[0]
    starts = [0, *itertools.accumulate(len(x.labels) for x in sources)]

    def get_location(index: int) -> str:
        source_index = bisect.bisect_right(starts, index) - 1
        return sources[source_index].locations[index - starts[source_index]]

    labels = [row for source in sources for row in source.labels]
    has_lists, locations = any(x.has_lists for x in sources), LazySequence(starts[-1], get_location)
    return RecordLabels((), labels, locations, has_lists, sources[0].label_field)


def _collect_labels(source: DataSource, *columns: Sequence[Any]) -> RecordLabels:
    ids, raw_values, locations = columns
    # Equal labels share one object, and so do their tuples.
    distinct_values: dict[Any, int] = {}
    indices = [
        distinct_values.setdefault(tuple(x) if isinstance(x, list) else x, len(distinct_values))
        for x in raw_values
    ]
    values = _split_bare_lists([list(x) if isinstance(x, tuple) else x for x in distinct_values])
    labels = list(map(to_label_tuples(values).__getitem__, indices))
    has_lists = any(isinstance(value, list) for value in values)
    return RecordLabels(resolve_ids(ids), labels, locations, has_lists, source.get_field("label"))


def _flatten_label_studio_task(record: Record) -> Record:
    """Label Studio's full export has the text under `data`, and the labels under `annotations`."""
    if not (isinstance(get_optional(record, "data"), dict) and has_field(record, "annotations")):
        return record
    annotations = {
        tuple(
            _find_label_names(
                [x.get_value("value") for x in get_records(annotation, "result")], record
            )
        )
        for annotation in get_records(record, "annotations")
        if not get_optional(annotation, "was_cancelled")
    }
    if len(set(map(frozenset, annotations))) > 1:
        raise UserError(f"{record.location}: its annotations disagree: {sorted(annotations)}")
    names = list(min(annotations, default=()))
    label = names[0] if len(names) == 1 else names or None
    fields = {"id": get_optional(record, "id"), **get_record(record, "data").fields, "label": label}
    return Record(fields, record.location)


def read_label_value(record: Record, field: str) -> str | list[str] | None:
    """A label, a list of them, or None if the field is absent or blank."""
    if field == "label" and not has_field(record, field):
        field = next((name for name in _FALLBACK_LABEL_FIELDS if has_field(record, name)), field)
    if has_field(record, "_task_hash") and (answer := get_optional(record, "answer")) in (
        "reject",
        "ignore",
    ):
        # In Prodigy's binary interface, the label is the question and `answer` the label.
        return [] if answer == "reject" and field == "label" else None
    value = get_optional(record, field)
    if isinstance(value, str):
        is_parenthesized = value.startswith("(") and "," not in value
        if not is_parenthesized and (parsed := parse_container(value)) is not None:
            value = parsed
        elif value.lstrip().startswith(("['", '["', "[0", "[1", '{"', "{'")) and "..." in value:
            raise make_field_error(record, field, "a complete list, not one that NumPy abbreviated")
    if isinstance(value, dict) and len(value) == 1 and value.keys() <= {"label", "name", "value"}:
        (value,) = value.values()
    if isinstance(value, list | dict):
        return _find_label_names(value, record)
    is_blank = value is None or (isinstance(value, float) and math.isnan(value))
    return None if is_blank else normalize_label(value) or None


def _find_label_names(value: Any, record: Record) -> list[str]:
    if isinstance(value, list):
        is_span = list(map(type, value)) == [int, int, str]
        if not is_span:
            return [name for item in value for name in _find_label_names(item, record)]
    elif not isinstance(value, dict):
        if value is None:
            raise UserError(f"{record.location}: its list of labels has a missing value")
        return [name] if (name := normalize_label(value)) else []
    elif not value.keys() & {"start", "start_offset", "startOffset"}:
        if value.keys().isdisjoint(_LABEL_KEYS) and all(x in (0, 1) for x in value.values()):
            return [normalize_label(name) for name, is_true in value.items() if is_true]
        if key := next((key for key in _LABEL_KEYS if key in value), None):
            return _find_label_names(value[key], record)
        raise UserError(
            f"{record.location}: cannot find a label in {value!r:.80}. Use a list instead"
        )
    raise UserError(
        f"{record.location}: its label {value!r:.80} marks a span. {TOKEN_LABELS_ADVICE}"
    )


def _split_bare_lists(values: list[str | list[str] | None]) -> list[str | list[str] | None]:
    """Parses a column of "[a, b]", with no quotes, or of equally long vectors such as "1 0 0"."""
    texts = [value for value in values if isinstance(value, str)]
    if all(map(_BRACKETED.fullmatch, texts)) and any("," in text for text in texts):
        pattern = r"[^\[\],\s][^\[\],]*"
    elif all(map(_BINARY_VECTOR.fullmatch, texts)) and len(set(map(len, texts))) == 1:
        pattern = "[01]"
    else:
        return values
    return [
        [x.strip() for x in re.findall(pattern, y)] if isinstance(y, str) else y for y in values
    ]


def to_label_tuples(values: list[str | list[str] | None]) -> list[tuple[str, ...] | None]:
    """Strips ".0" if all labels are integers: pandas writes 1.0 in a column with nulls."""
    label_tuples = [x if x is None else tuple([x] if isinstance(x, str) else x) for x in values]
    labels = {
        label for label_tuple in label_tuples for label in label_tuple or ()
    } - MISSING_MARKERS
    if not all(map(_INTEGER.fullmatch, labels)):
        return label_tuples
    return [
        label_tuple and tuple(label.removesuffix(".0") for label in label_tuple)
        for label_tuple in label_tuples
    ]


def normalize_label(label: object) -> str:
    """Canonicalizes a label, so that 1 equals "1" and true equals "TRUE"."""
    text = normalize_text(str(label)).strip()
    return text.lower() if text.lower() in ("true", "false") else text
