"""The interface of format readers, and the repair of answer offsets."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from longseq.data.qa.question import Question, Span, find_nearest_span, trim_span
from longseq.data.readers.files import DataFile
from longseq.data.record import DefaultId, Record, get_optional, get_string
from longseq.errors import UserError

FIELDS = ("id", "question", "context", "answers")


class QuestionEntry(NamedTuple):
    """A question as it was read, before duplicates are merged.

    Attributes:
      repaired_count: the number of its answer offsets that were incorrect.
      is_blank: it is a table row whose answer cell is empty.
    """

    question: Question
    location: str = "the input"
    answers_field: str = "answers"
    repaired_count: int = 0
    is_blank: bool = False

    def replace_context(self, context: str) -> "QuestionEntry":
        return self._replace(question=dataclasses.replace(self.question, context=context))


Entries = Iterator[QuestionEntry]


class QuestionParser:
    """The state that readers share.

    Attributes:
      fields: maps the names in `FIELDS` to the field names of flat records.
    """

    def __init__(self, fields: Mapping[str, str]) -> None:
        self.fields = fields
        self._entry_count = self._repaired_count = 0

    def get_id(self, record: Record, field: str) -> str:
        """The value of `field`, or the 1-based index of the question."""
        if get_optional(record, field) in (None, ""):
            return DefaultId(self._entry_count + 1)
        return get_string(record, field)

    def locate_answer(self, context: str, text: str, start: int, id_: str, location: str) -> Span:
        """The span of `text` at `start`, or its nearest occurrence if `start` is incorrect."""
        if context.startswith(text, start):
            return trim_span(context, start, start + len(text))
        span = find_nearest_span(context, text.strip(), start + len(text) - len(text.lstrip()))
        if span is None:
            raise UserError(
                f"{location}: the answer {text!r:.60} of question {id_!r} is not at character "
                f"{start} of its context, or at any other offset"
            )
        self._repaired_count += 1
        return span

    def make_entry(
        self, question: Question, location: str, answers_field: str, is_blank: bool = False
    ) -> QuestionEntry:
        """Attributes the offsets that were repaired since the previous entry to this one."""
        entry = QuestionEntry(question, location, answers_field, self._repaired_count, is_blank)
        self._entry_count, self._repaired_count = self._entry_count + 1, 0
        return entry


# Yields the questions of one file's records.
Reader = Callable[[Iterable[Record], QuestionParser], Entries]
# Takes a file's first record, the name of the context field and the file. Returns None if the
# file is in another format.
Detector = Callable[[Record, str, DataFile], Reader | None]


def make_reader(read_record: Callable[[Record, QuestionParser], Entries]) -> Reader:
    def read_all_records(records: Iterable[Record], parser: QuestionParser) -> Entries:
        for record in records:
            yield from read_record(record, parser)

    return read_all_records
