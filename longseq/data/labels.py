"""Infers what a column of labels means, and encodes it as a matrix of targets."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from longseq.data.classification import (
    MISSING_MARKERS,
    TOKEN_LABELS_ADVICE,
    RecordLabels,
    normalize_label,
)
from longseq.errors import UserError

PROBLEM_TYPES = SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label", "multi_label", "regression"

_BINARY_VALUES = {"0": 0, "1": 1, "false": 0, "true": 1}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE](-\d{1,3}|\+?\d{1,2}))?")
_COMMA_NUMBERS = re.compile(r"-?\d+(, ?\d+)*")
_DECIMAL_COMMA = re.compile(r"(?!-?[1-9]\d{0,2},\d{3}$)-?\d+,\d+")  # 1,200 may be 1200.
_DELIMITER = re.compile(r"\s*[|;,#]\s*")
_BIO_TAG = re.compile(r"O|[BIESLU]-\S+")
# The datasets library's markers. Beside 0 they may also be classes, as in -1, 0, 1.
_NEGATIVE_MARKERS = {"-1", "-100"}
_MAX_MISSING_FRACTION = 0.2
_MIN_SCORE_COUNT = 10
_LOGGED_ITEM_COUNT = 20

_log = logging.getLogger(__name__)


class LabelSchema(NamedTuple):
    """`labels` names the model's outputs. A field is None until it is inferred."""

    problem_type: str | None = None
    labels: tuple[str, ...] | None = None


class Targets(NamedTuple):
    """Values are 0 or 1, or real numbers for regression. They are 0 without a label.

    Attributes:
      indices: each record's row of `distinct_values`.
    """

    distinct_values: Float[np.ndarray, "distinct labels"]
    indices: Int[np.ndarray, "records"]
    is_labelled: Bool[np.ndarray, "records"]

    @property
    def values(self) -> Float[np.ndarray, "records labels"]:
        return self.distinct_values[self.indices]


def infer_schema(data: RecordLabels, configured: LabelSchema, source: LabelSchema) -> LabelSchema:
    """Completes `configured` from the data, reusing the `source` model's labels if compatible."""
    rows = _get_labelled_rows(data, configured)
    values = {label for row in rows for label in row}
    vector_length = _get_vector_length(data, rows)
    source_labels = source.labels or ()
    is_binary = values <= _BINARY_VALUES.keys()
    if is_binary and not (data.has_lists or any(configured)) and len(source_labels) == 1:
        return source
    problem_type = configured.problem_type or _infer_problem_type(data, rows, source)
    if (problem_type == REGRESSION) != (source.problem_type == REGRESSION):
        source_labels = ()
    if configured.labels:
        return LabelSchema(problem_type, configured.labels)
    if problem_type == REGRESSION or (vector_length and is_binary):
        labels = tuple(map(str, range(vector_length))) or ("score",)
        fits_source = len(source_labels) == len(labels)
    else:
        if problem_type == MULTI_LABEL and not data.has_lists:
            rows = [tuple(filter(None, _DELIMITER.split(row[0]))) for row in rows]
        labels = _merge_case_variants(label for row in rows for label in row)
        indices = set(map(_LabelIndex(source_labels).find_index, labels))
        # Indices mean the source's classes only if they cover them, or those have no names.
        is_by_index = all(map(str.isdecimal, labels)) and not any(
            x.isdecimal() or x.startswith("LABEL_") for x in source_labels
        )
        fits_source = None not in indices and not (
            is_by_index and len(indices) < len(source_labels)
        )
    labels = source_labels if fits_source else labels
    return LabelSchema(problem_type, labels)


def _get_labelled_rows(data: RecordLabels, configured: LabelSchema) -> list[tuple[str, ...]]:
    """Drops table rows whose label is missing, and rejects token-level tags."""
    present_rows = [row for row in data.labels if row is not None]
    counts = Counter(present_rows)
    markers = set(MISSING_MARKERS)
    values = {label for row in counts for label in row} - markers
    if "0" in values and all(map(str.isdecimal, values - _NEGATIVE_MARKERS)):
        markers |= set() if configured.problem_type == REGRESSION else _NEGATIVE_MARKERS
    missing = {(marker,) for marker in markers - set(configured.labels or ())} & counts.keys()
    if not (rows := [row for row in present_rows if row not in missing]):
        raise UserError(_describe_absent_labels(data))
    has_floats = all(map(_NUMBER.fullmatch, values)) and any("." in value for value in values)
    for marker in sorted(
        () if configured.labels or has_floats or configured.problem_type == REGRESSION else missing
    ):
        is_rarest = counts[marker] < min(Counter(str(row).casefold() for row in rows).values())
        if not (is_rarest and counts[marker] <= _MAX_MISSING_FRACTION * len(present_rows)):
            location = data.find_location(marker)
            names = _merge_case_variants(label for row in rows for label in row)
            raise UserError(
                f"{location}: the label {marker[0]!r} may be a class or mark a missing label, and "
                f"{counts[marker]} of {len(present_rows)} records have it. Set task.labels to "
                f'"{(*marker, *names)!r:.200}" to train on it, or without it to skip those records'
            )
    if configured.problem_type != REGRESSION:
        _reject_token_tags(data, counts)
    return rows


def _describe_absent_labels(data: RecordLabels) -> str:
    return (
        f"{data.locations[0]}: has no field {data.label_field!r} with a label, and nor has any "
        "other record. data.label_field or --label_field names another field"
    )


def _reject_token_tags(data: RecordLabels, counts: Counter[tuple[str, ...]]) -> None:
    rows = [row if data.has_lists else row[0].split() for row in counts]
    tags = {tag for row in rows for tag in row}
    repeat_count = np.dot([len(set(row)) < len(row) for row in rows], list(counts.values()))
    is_bio = "O" in tags and len(tags) > 1 and all(map(_BIO_TAG.fullmatch, tags))
    is_bio &= max(map(len, rows)) > 1
    has_tag_ids = all(map(str.isdecimal, tags)) and 2 * repeat_count > counts.total()
    is_vector = tags <= _BINARY_VALUES.keys() and len(set(map(len, rows))) == 1
    if is_bio or (has_tag_ids and not is_vector):
        raise UserError(
            f"{data.find_location(next(iter(counts)))}: field {data.label_field!r} holds a tag "
            f"for each token, {list(rows[0])!r:.60}. {TOKEN_LABELS_ADVICE}"
        )


def _get_vector_length(data: RecordLabels, rows: list[tuple[str, ...]]) -> int:
    """The common length of the lists, if all have one above 1; else 0."""
    lengths = set(map(len, rows))
    return lengths.pop() if data.has_lists and len(lengths) == 1 and lengths != {1} else 0


def _infer_problem_type(
    data: RecordLabels, rows: list[tuple[str, ...]], source: LabelSchema
) -> str:
    values = {label for row in rows for label in row}
    vector_length = _get_vector_length(data, rows)
    if vector_length and values <= _BINARY_VALUES.keys():
        is_one_hot = all(sum(map(_BINARY_VALUES.__getitem__, row)) == 1 for row in rows)
        return SINGLE_LABEL if is_one_hot and source.problem_type != MULTI_LABEL else MULTI_LABEL
    numbers = set(filter(_NUMBER.fullmatch, values))
    is_code = any(re.match(r"0\d", value) for value in numbers)
    has_floats = not all(float(value).is_integer() for value in numbers) and not is_code
    if (
        (vector_length or not data.has_lists)
        and numbers == values
        and (has_floats or source.problem_type == REGRESSION)
    ):
        return REGRESSION
    if data.has_lists:
        if (
            vector_length
            and numbers == values
            and any(len(set(row)) < vector_length for row in rows)
        ):
            raise UserError(
                f"{data.locations[0]}: vectors of labels must hold only 0 and 1, got "
                f"{sorted(values)!r:.60}. For scores, set task.problem_type=regression"
            )
        return MULTI_LABEL
    if has_floats and 2 * len(numbers) > len(values):
        index = next(n for n, row in enumerate(data.labels) if row and row[0] in values - numbers)
        (label,) = data.labels[index] or ()
        raise UserError(
            f"{data.locations[index]}: the label {label!r} is not a number, "
            "unlike most others. Correct it, or set task.problem_type=single_label"
        )
    numeric_count = sum(bool(re.match(r"\W*\d", value)) for value in values)
    if numeric_count >= max(_MIN_SCORE_COUNT, len(rows) / 2):
        raise UserError(
            f"{data.locations[0]}: the labels are {numeric_count} distinct numbers in "
            f"{len(rows)} records. Set task.problem_type to regression or single_label"
        )
    if all(map(_COMMA_NUMBERS.fullmatch, values)) and any("," in value for value in values):
        raise UserError(
            f"{data.locations[0]}: labels such as {max(values, key=len)!r} may be real numbers or "
            "lists. Set task.problem_type to regression or multi_label"
        )
    parts = [set(_DELIMITER.split(value)) for value in values]
    return MULTI_LABEL if any(len(x) > 1 and x <= values for x in parts) else SINGLE_LABEL


def _merge_case_variants(labels: Iterable[str]) -> tuple[str, ...]:
    """The most common spelling of each label, whatever its case, in sorted order."""
    counts = Counter(labels)
    by_key = {x.casefold(): x for x in sorted(counts, key=lambda x: (counts[x], x))}
    is_numeric = all(map(_NUMBER.fullmatch, by_key))
    return tuple(sorted(by_key.values(), key=lambda x: (float(x) if is_numeric else 0, x)))


class _LabelIndex:
    """Finds a label by its name, else by its name in another case, else as an index."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        names = list(map(normalize_label, labels))
        self._by_name = {name: index for index, name in enumerate(names)}
        self._by_key = {name.casefold(): index for index, name in enumerate(names)}
        if not any(map(_NUMBER.fullmatch, names)):
            self._by_key |= {str(index): index for index in range(len(names))}

    def find_index(self, label: str) -> int | None:
        return self._by_name.get(label, self._by_key.get(label.casefold()))


def encode_targets(data: RecordLabels, schema: LabelSchema) -> Targets:
    """Raises UserError for a label that `schema` lacks, or if no record has one."""
    labels = schema.labels or ()
    index = _LabelIndex(labels)
    markers = MISSING_MARKERS | (set() if schema.problem_type == REGRESSION else _NEGATIVE_MARKERS)
    missing = {None, *((marker,) for marker in markers if index.find_index(marker) is None)}
    row_indices = {row: n for n, row in enumerate(data.label_counts)}
    if not (rows := {n: row or () for row, n in row_indices.items() if row not in missing}):
        raise UserError(_describe_absent_labels(data))
    indices = np.fromiter(map(row_indices.__getitem__, data.labels), int, len(data.labels))
    first_records = np.unique(indices, return_index=True)[1].tolist()
    # A model with one sigmoid output takes 0 or 1 as a vector of one.
    is_vector = (data.has_lists or labels != ("1",)) and all(
        len(row) == len(labels) and set(row) <= _BINARY_VALUES.keys() for row in rows.values()
    )
    values = np.zeros((len(row_indices), len(labels)))
    for n, row in rows.items():
        location = data.locations[first_records[n]]
        if schema.problem_type == REGRESSION:
            values[n] = _parse_numbers(row, len(labels), location)
            continue
        if is_vector:
            values[n] = [_BINARY_VALUES[value] for value in row]
        elif set(row) <= _BINARY_VALUES.keys() and len(set(row)) < len(row):
            raise UserError(
                f"{location}: has a vector of {len(row)} labels, and the model has {len(labels)}"
            )
        else:
            if (
                schema.problem_type == MULTI_LABEL
                and not data.has_lists
                and index.find_index(row[0]) is None
            ):
                row = tuple(filter(None, _DELIMITER.split(row[0])))
            for label in row:
                if (column := index.find_index(label)) is None:
                    raise UserError(f"{location}: the label {label!r} is not among {labels!r:.300}")
                values[n, column] = 1
        if schema.problem_type == SINGLE_LABEL and (count := int(values[n].sum())) != 1:
            raise UserError(
                f"{location}: has {count} labels, but task.problem_type is single_label"
            )
    return Targets(values, indices, np.isin(indices, list(rows)))


def _parse_numbers(row: tuple[str, ...], count: int, location: str) -> list[float]:
    texts = [x.replace(",", ".") if _DECIMAL_COMMA.fullmatch(x) else x for x in row]
    if len(texts) != count or not all(map(_NUMBER.fullmatch, texts)):
        expected = "a number" if count == 1 else f"{count} numbers"
        raise UserError(f"{location}: regression needs {expected}, got {', '.join(row)!r:.60}")
    return list(map(float, texts))


def report_missing_labels(data: RecordLabels, targets: Targets) -> None:
    if locations := [data.locations[n] for n in np.flatnonzero(~targets.is_labelled).tolist()]:
        _log.warning(
            "Skipping %d of %d records, whose label is missing: %s",
            len(locations),
            len(data.labels),
            _join_truncated(locations),
        )


def summarize_targets(schema: LabelSchema, targets: Targets) -> dict[str, float]:
    """Each label's count, or for regression its mean."""
    sums = np.bincount(targets.indices) @ targets.distinct_values
    is_regression = schema.problem_type == REGRESSION
    columns = sums / targets.is_labelled.sum() if is_regression else sums.astype(int)
    return dict(zip(schema.labels or (), columns.tolist(), strict=True))


def report_schema(schema: LabelSchema, targets: Targets) -> None:
    statistic = "means" if schema.problem_type == REGRESSION else "counts"
    items = [f"{name!r} {value:g}" for name, value in summarize_targets(schema, targets).items()]
    _log.info(
        "The problem type is %s. Label %s: %s",
        schema.problem_type,
        statistic,
        _join_truncated(items),
    )


def _join_truncated(items: list[str]) -> str:
    omitted_count = len(items) - _LOGGED_ITEM_COUNT
    return ", ".join(items[:_LOGGED_ITEM_COUNT]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )
