"""The format-independent Record, and typed field accessors whose errors name its location."""

import hashlib
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from longseq.data.literals import parse_container
from longseq.errors import UserError

# "War and Peace" has 3 million characters, and SQuAD's training file is one record of 42 million.
MAX_RECORD_CHARACTERS = 2**27


class Record(NamedTuple):
    """Raw (unnormalized) fields, so that character offsets into them stay valid.

    Attributes:
      location: the file and line for error messages, such as "train.jsonl:12".
      is_text_only: the format has no types, so lists and numbers were saved as text.
      is_whole_file: the record is a plain text file.
    """

    fields: dict[str, Any]
    location: str
    is_text_only: bool = False
    is_whole_file: bool = False

    def get_value(self, field: str) -> Any:
        """Returns a required field, falling back to a unique case-insensitive match."""
        if field in self.fields:
            return self.fields[field]
        matches = [name for name in self.fields if name.casefold() == field.casefold()]
        if len(matches) != 1:
            field_names = ", ".join(f"{name!r:.40}" for name in list(self.fields)[:20]) or "none"
            raise UserError(
                f"{self.location}: has no field {field!r}; its fields are: {field_names}"
            )
        return self.fields[matches[0]]

    def get_text(self, field: str) -> str:
        """Returns a required string field, normalized."""
        return normalize_text(self.get_raw_text(field))

    def get_document(self, field: str, separator: str = "\n\n") -> str:
        """Returns a string field, or a list of paragraphs joined with `separator`, normalized."""
        value = self.get_value(field)
        if self.is_text_only and value.startswith(("['", '["')):
            value = parse_container(value) or value
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            return Record({field: separator.join(value)}, self.location).get_text(field)
        return self.get_text(field)

    def get_raw_text(self, field: str) -> str:
        """Returns a required string field without normalization."""
        value = self.get_value(field)
        if not isinstance(value, str):
            actual = "null" if value is None else f"{value!r:.40}"
            raise UserError(f"{self.location}: field {field!r} must be a string, got {actual}")
        check_size(len(value), self.location)
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{self.location}: field {field!r} is not valid Unicode: "
                f"character {error.start + 1} is the lone surrogate {value[error.start]!r}"
            ) from None
        return value


class DefaultId(str):
    """The 1-based index of a record, used as its id when it has no explicit id."""


def resolve_ids(ids: Sequence[str]) -> list[str]:
    """Renames each DefaultId that equals another record's explicit id, from "2" to "row 2"."""
    explicit = {id_ for id_ in ids if id_.isdecimal() and not isinstance(id_, DefaultId)}
    return [f"row {x}" if isinstance(x, DefaultId) and x in explicit else str(x) for x in ids]


def read_record_id(record: Record, field: str, default_id: DefaultId) -> str:
    value = get_optional(record, field)
    return default_id if value in (None, "") else str(value)


def require_unique_ids(ids: Sequence[str], locations: Sequence[str]) -> None:
    first_index: dict[str, int] = {}
    for index, id_ in enumerate(ids):
        if (first := first_index.setdefault(id_, index)) != index:
            raise UserError(
                f"{locations[index]}: repeats the id {id_!r:.80} of "
                f"{locations[first]}, so predictions could not be matched to inputs"
            )


def normalize_text(text: str) -> str:
    """Converts to "\\n" line ends and composed accents (NFC)."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def hash_text(text: str) -> int:
    """Returns a signed 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


def check_size(character_count: int, location: str) -> None:
    if character_count > MAX_RECORD_CHARACTERS:
        raise UserError(
            f"{location}: the record is longer than the limit of "
            f"{MAX_RECORD_CHARACTERS:,} characters"
        )


def get_optional(record: Record, field: str) -> Any:
    """The field's value, or None where it is absent."""
    return record.get_value(field) if has_field(record, field) else None


def has_field(record: Record, field: str) -> bool:
    return field in record.fields or field.casefold() in map(str.casefold, record.fields)


def make_field_error(record: Record, field: str, expected: str) -> UserError:
    value = record.get_value(field)
    actual = "null" if value is None else f"{value!r:.60}"
    return UserError(f"{record.location}: field {field!r} must be {expected}, got {actual}")


def get_string(record: Record, field: str) -> str:
    """An id or an answer, which may be saved as an integer. A float may have lost digits."""
    value = record.get_value(field)
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise make_field_error(record, field, "a string or an integer")
    return record.get_raw_text(field)


def get_integer(record: Record, field: str) -> int:
    """Tables save integers as text, and pandas saves a column with nulls as floats."""
    value = record.get_value(field)
    try:
        if not isinstance(value, bool) and float(value).is_integer():
            return int(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise make_field_error(record, field, "an integer")


def is_true(record: Record, field: str) -> bool:
    return str(get_optional(record, field)).lower() in ("true", "1")


def get_record(record: Record, field: str) -> Record:
    value = record.get_value(field)
    if not isinstance(value, dict):
        raise make_field_error(record, field, "an object")
    return Record(value, f"{record.location} > {field}")


def get_strings(record: Record, field: str) -> list[str]:
    values = record.get_value(field)
    if not isinstance(values, list):
        raise make_field_error(record, field, "a list of strings")
    return [get_string(Record({field: value}, record.location), field) for value in values]


def get_records(record: Record, field: str, *item_fields: str) -> list[Record]:
    """A list of objects. TFDS and Hugging Face save it as one object of lists.

    Args:
      item_fields: names for the elements of items that are lists, such as [title, index].
    """
    items = record.get_value(field)
    if isinstance(items, dict):
        items = _transpose_columns(items)
    expected = f"[{', '.join(item_fields)}]" if item_fields else "objects"
    if not isinstance(items, list):
        raise make_field_error(
            record, field, f"a list of {expected}, or an object of equally long lists"
        )
    records = []
    for index, item in enumerate(items):
        location = f"{record.location} > {field}[{index}]"
        if item_fields and isinstance(item, list) and len(item) == len(item_fields):
            item = dict(zip(item_fields, item, strict=True))
        if not isinstance(item, dict):
            raise UserError(f"{location}: expected {expected}, got {item!r:.60}")
        records.append(Record(item, location))
    return records


def _transpose_columns(columns: dict[str, Any]) -> list[dict[str, Any]] | None:
    lists: list[Any] = [
        _transpose_columns(x) if isinstance(x, dict) else x for x in columns.values()
    ]
    if not all(isinstance(x, list) and len(x) == len(lists[0]) for x in lists):
        return None
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
