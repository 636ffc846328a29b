"""Reads nested SQuAD, flat rows of one question, and MRQA. All use the SQuAD metric."""

import re
from collections.abc import Iterator

from longseq.data.literals import parse_container
from longseq.data.qa.parser import Entries, QuestionParser, Reader, make_reader
from longseq.data.qa.question import Question, Span, find_mentions, trim_span
from longseq.data.readers.files import DataFile
from longseq.data.record import (
    Record,
    get_integer,
    get_optional,
    get_records,
    get_string,
    get_strings,
    has_field,
    is_true,
    make_field_error,
)
from longseq.errors import UserError

# Matches a list or dict of answers that was serialized into a table cell.
_NESTED_TEXT = re.compile(
    r"""(\[\s*)?\{\s*["'](text|answer_start)["']|\[\s*["'].*\]$|\[(np\..*)?\]$"""
)


def detect_paragraph_or_row(record: Record, context_field: str, file: DataFile) -> Reader | None:
    if "qas" in record.fields:
        is_mrqa = any(has_field(question, "qid") for question in get_records(record, "qas"))
        return make_reader(read_mrqa if is_mrqa else read_paragraph)
    has_text = isinstance(get_optional(record, context_field), str)
    if has_text and "detected_answers" not in record.fields:
        return make_reader(read_long_t5_row if "all_answers" in record.fields else read_row)
    return None


def detect_mrqa_or_article(record: Record, context_field: str, file: DataFile) -> Reader | None:
    if record.fields.keys() & {"header", "context_tokens", "detected_answers"}:
        return make_reader(read_mrqa)
    return make_reader(read_article) if "paragraphs" in record.fields else None


def read_article(article: Record, parser: QuestionParser) -> Entries:
    for paragraph in get_records(article, "paragraphs"):
        yield from read_paragraph(paragraph, parser)


def read_paragraph(paragraph: Record, parser: QuestionParser) -> Entries:
    context = paragraph.get_raw_text(parser.fields["context"])
    for record in get_records(paragraph, "qas"):
        yield from _read_question(record, context, parser)


def read_row(row: Record, parser: QuestionParser) -> Entries:
    yield from _read_question(row, row.get_raw_text(parser.fields["context"]), parser)


def read_long_t5_row(row: Record, parser: QuestionParser) -> Entries:
    """Reads TFDS's natural_questions/longt5, which has no token offsets for the NQ metric."""
    answers = [text for text in get_strings(row, "all_answers") if text != "NULL"]
    yield from read_row(
        Record(row.fields | {parser.fields["answers"]: answers}, row.location), parser
    )


def _read_question(record: Record, context: str, parser: QuestionParser) -> Entries:
    names = parser.fields
    for default_name, name in names.items():
        # An overridden field name is required, so that a misspelled name raises an error.
        if default_name in ("id", "answers") and name != default_name:
            record.get_value(name)
    id_ = parser.get_id(record, names["id"])
    text = record.get_raw_text(names["question"])
    if not text.strip():
        raise make_field_error(record, names["question"], "a non-blank string")
    field = names["answers"]
    if not has_field(record, field) and has_field(record, "answer"):
        field = "answer"
    answers = _read_answers(record, field, context)
    is_blank = (
        answers == [] and record.is_text_only and not str(get_optional(record, field)).strip()
    )
    is_blank = is_blank and not is_true(record, "is_impossible")
    if is_true(record, "is_impossible"):
        if answers:
            raise UserError(
                f"{record.location}: question {id_!r} has answers, but is_impossible=true"
            )
        answers = []
    spans: list[Span] = []
    for answer, start in answers or []:
        if start < 0:
            spans += find_mentions(context, [answer])
        else:
            spans.append(parser.locate_answer(context, answer, start, id_, record.location))
    question = Question(
        id_,
        text,
        context,
        answers=None if answers is None else tuple(dict.fromkeys(answer for answer, _ in answers)),
        kind="none" if answers == [] else "span",
        spans=tuple(dict.fromkeys(spans)),
    )
    yield parser.make_entry(question, record.location, field, is_blank)


def _read_answers(record: Record, field: str, context: str) -> list[tuple[str, int]] | None:
    """(text, start) of the non-blank answers. `start` is -1 if the offset is absent."""
    value = get_optional(record, field)
    if value is None:
        return None
    if isinstance(value, str) and _NESTED_TEXT.match(value):
        if (value := parse_container(value)) is None:
            raise make_field_error(record, field, "plain text, or a valid list or dict")
        record = Record({field: value}, record.location)
    if isinstance(value, dict) and not isinstance(value.get("text"), list):
        value = [value]
        record = Record({field: value}, record.location)
    if not isinstance(value, dict | list):
        answers = [(_read_single_answer(record, field, context), _read_answer_start(record))]
    elif isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        answers = [(text, -1) for text in get_strings(record, field)]
    else:
        answers = [
            (get_string(item, "text"), _read_answer_start(item))
            for item in get_records(record, field)
        ]
    return [(text, start) for text, start in answers if text.strip()]


def _read_single_answer(record: Record, field: str, context: str) -> str:
    """pandas saves 1999 as 1999.0 in a column with nulls. Strips ".0" unless `context` has it."""
    value = record.get_value(field)
    text = str(value) if isinstance(value, float) else get_string(record, field)
    has_float_suffix = re.fullmatch(r"-?\d+\.0", text) and not find_mentions(context, [text])
    return text.removesuffix(".0") if has_float_suffix else text


def _read_answer_start(answer: Record) -> int:
    has_start = get_optional(answer, "answer_start") not in (None, "")
    return get_integer(answer, "answer_start") if has_start else -1


def read_mrqa(record: Record, parser: QuestionParser) -> Entries:
    # Concatenated files contain more than one header.
    if set(record.fields) == {"header"}:
        return
    context = record.get_raw_text("context")
    # TFDS stores one question per record.
    for item in [record] if has_field(record, "qid") else get_records(record, "qas"):
        id_ = get_string(item, "qid")
        answers = (
            tuple(dict.fromkeys(get_strings(item, "answers")))
            if has_field(item, "answers")
            else None
        )
        if has_field(item, "detected_answers"):
            spans = tuple(dict.fromkeys(_read_detected_spans(item, context, id_, parser)))
        else:
            spans = find_mentions(context, answers or ())
        kind = "none" if answers == () else "span"
        question = Question(
            id_, item.get_raw_text("question"), context, "squad", answers, kind, spans
        )
        yield parser.make_entry(question, item.location, "answers")


def _read_detected_spans(
    item: Record, context: str, id_: str, parser: QuestionParser
) -> Iterator[Span]:
    for answer in get_records(item, "detected_answers"):
        text = get_string(answer, "text")
        for span in get_records(answer, "char_spans", "start", "end"):
            start, end = max(get_integer(span, "start"), 0), get_integer(span, "end") + 1
            # Answers were matched by token, so their case and punctuation may differ.
            if _normalize_alphanumeric(text) and _normalize_alphanumeric(
                context[start:end]
            ) == _normalize_alphanumeric(text):
                yield trim_span(context, start, end)
            elif text.strip():
                yield parser.locate_answer(context, text, start, id_, span.location)


def _normalize_alphanumeric(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
