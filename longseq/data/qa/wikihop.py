"""Reads WikiHop: multiple choice over several documents."""

from longseq.data.qa.parser import Entries, QuestionParser, Reader, make_reader
from longseq.data.qa.question import Question, Span, find_mentions, trim_span
from longseq.data.readers.files import DataFile
from longseq.data.record import (
    Record,
    get_optional,
    get_string,
    get_strings,
    make_field_error,
)

FORMAT_NAME = "wikihop"


def detect_format(record: Record, context_field: str, file: DataFile) -> Reader | None:
    return make_reader(read_question) if record.fields.keys() & {"supports", "candidates"} else None


def read_question(record: Record, parser: QuestionParser) -> Entries:
    candidates = list(dict.fromkeys(get_strings(record, "candidates")))
    if not candidates or not all(map(str.strip, candidates)):
        raise make_field_error(record, "candidates", "one or more non-blank strings")
    answer = None if get_optional(record, "answer") is None else get_string(record, "answer")
    if answer is not None and answer not in candidates:
        raise make_field_error(record, "answer", "one of the candidates")
    # Prepend the candidates, so that a candidate absent from `supports` still has a mention.
    prefix = "\n".join(candidates) + "\n\n"
    supports = "\n\n".join(get_strings(record, "supports"))
    choices: dict[str, tuple[Span, ...]] = {}
    start, offset = 0, len(prefix)
    for candidate in candidates:
        spans = [
            (begin + offset, end + offset) for begin, end in find_mentions(supports, [candidate])
        ]
        choices[candidate] = trim_span(prefix, start, start + len(candidate)), *spans
        start += len(candidate) + 1
    relation, space, subject = record.get_raw_text("query").partition(" ")
    question = Question(
        parser.get_id(record, "id"),
        relation.replace("_", " ") + space + subject,
        prefix + supports,
        FORMAT_NAME,
        answers=None if answer is None else (answer,),
        spans=() if answer is None else choices[answer],
        choices=tuple(choices.items()),
    )
    yield parser.make_entry(question, record.location, "answer")
