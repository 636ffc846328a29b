"""Reads Natural Questions (simplified, original and TFDS) as plain text with a token index map."""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from longseq.data.qa.parser import Entries, QuestionParser, Reader, make_reader
from longseq.data.qa.question import Question, Span
from longseq.data.readers.files import DataFile
from longseq.data.record import (
    Record,
    get_integer,
    get_optional,
    get_record,
    get_records,
    get_string,
    has_field,
    is_true,
    make_field_error,
)
from longseq.errors import UserError

# Token indices [start, end) into the page, counting HTML tags.
TokenSpan = tuple[int, int]

_TAG = re.compile(r"<(/?)([A-Za-z][A-Za-z0-9]*)[^<>]*>")
_BLOCK_TAGS = {"p", "table", "ul", "ol", "dl", "tr", "li", "dd", "dt"}


class TokenMap(NamedTuple):
    """Maps between page tokens and the plain text, which has one separator between tokens.

    Attributes:
      tokens: the page index of every token in the text.
      starts: the character offset of every token, followed by the text length plus 1.
    """

    tokens: Sequence[int]
    starts: Sequence[int]

    def to_character_span(self, span: TokenSpan) -> Span | None:
        """None if `span` contains only tags."""
        first, end = (bisect_left(self.tokens, token) for token in span)
        return (self.starts[first], self.starts[end] - 1) if first < end else None

    def to_token_span(self, span: Span) -> TokenSpan:
        first, last = (bisect_right(self.starts, offset) - 1 for offset in (span[0], span[1] - 1))
        return self.tokens[first], self.tokens[last] + 1


def extract_text(tokens: list[str]) -> tuple[str, TokenMap]:
    """Joins `tokens`, replacing consecutive HTML tags with one newline to shorten the input."""
    parts: list[str] = []
    token_indices, starts = array("i"), array("i", [0])
    for index, token in enumerate(tokens):
        if _TAG.fullmatch(token):
            if parts:
                parts[-1] = "\n"
        elif token.strip():
            parts += token, " "
            token_indices.append(index)
            starts.append(starts[-1] + len(token) + 1)
    return "".join(parts[:-1]), TokenMap(token_indices, starts)


def find_top_level_blocks(tokens: list[str]) -> list[TokenSpan]:
    """Paragraphs, tables and lists: the top-level candidates, plus menus and references."""
    blocks = []
    name, start, depth = "", 0, 0
    for index, token in enumerate(tokens):
        if not (tag := _TAG.fullmatch(token)):
            continue
        if not depth and not tag[1] and tag[2].lower() in _BLOCK_TAGS:
            name, start, depth = tag[2], index, 1
        elif depth and tag[2] == name:
            depth += -1 if tag[1] else 1
            if not depth:
                blocks.append((start, index + 1))
    return blocks


FORMAT_NAME = "natural_questions"

# TFDS stores the classes as integers.
_YES_NO = {"yes": "yes", "1": "yes", "no": "no", "0": "no", "none": None, "-1": None}

# A set of spans, "yes" or "no".
ShortAnswer = frozenset[TokenSpan] | str


class Page(NamedTuple):
    """`Question.extra`.

    Attributes:
      candidates: the token span of every unit.
      long_answers: the non-null long answers. Empty if there are fewer than min(2, annotators).
      short_answers: the non-null short answers, with the same minimum.
    """

    token_map: TokenMap
    candidates: tuple[TokenSpan, ...]
    long_answers: tuple[TokenSpan, ...]
    short_answers: tuple[ShortAnswer, ...]

    @property
    def selects_one_unit(self) -> bool:
        return True

    def serialize(self) -> str:
        """The version 1 digest text, which must not change."""
        return (
            f"Page(words=Words(tokens={self.token_map.tokens!r}, "
            f"starts={self.token_map.starts!r}), "
            f"candidates={self.candidates!r}, long_answers={self.long_answers!r}, "
            f"short_answers={self.short_answers!r})"
        )


def detect_tfds(record: Record, context_field: str, file: DataFile) -> Reader | None:
    is_tfds = "document" in record.fields and isinstance(get_optional(record, "question"), dict)
    return make_reader(read_question) if is_tfds else None


def detect_release(record: Record, context_field: str, file: DataFile) -> Reader | None:
    signature_fields = {"document_text", "document_tokens", "long_answer_candidates"}
    return make_reader(read_question) if record.fields.keys() & signature_fields else None


def read_question(record: Record, parser: QuestionParser) -> Entries:
    id_, text, tokens = _read_id_question_and_tokens(record)
    context, token_map = extract_text(tokens)
    units = {
        x: span
        for x in _read_candidates(record, tokens)
        if (span := token_map.to_character_span(x))
    }
    annotations = get_records(record, "annotations") if get_optional(record, "annotations") else []
    long = [
        x for a in annotations if (x := read_token_span(get_record(a, "long_answer"), len(tokens)))
    ]
    short = [y for a in annotations if (y := read_short_answer(a, len(tokens)))]
    # A gold answer requires 2 of 5 non-null annotations. Training data has only 1 annotation.
    min_count = min(2, len(annotations))
    long, short = (
        (long if len(long) >= min_count else []),
        (short if len(short) >= min_count else []),
    )
    yes_no_answers = [x for x in short if isinstance(x, str)]
    token_spans = sorted({span for x in short if not isinstance(x, str) for span in x})
    spans = tuple(filter(None, map(token_map.to_character_span, token_spans)))
    answers = tuple(dict.fromkeys([context[start:end] for start, end in spans] + yes_no_answers))
    question = Question(
        id_,
        text,
        context,
        FORMAT_NAME,
        answers=answers if annotations else None,
        kind=_get_majority_answer_type(short) if annotations else "span",
        spans=spans if _get_majority_answer_type(short) == "span" else (),
        units=tuple(units.values()),
        gold_units=tuple(
            index
            for index, (start, end) in enumerate(units)
            if any(start <= first and last <= end for first, last in long)
        ),
        extra=Page(token_map, tuple(units), tuple(long), tuple(short)),
    )
    yield parser.make_entry(question, record.location, "annotations")


def read_token_span(record: Record, token_count: int | None = None) -> TokenSpan | None:
    start, end = get_integer(record, "start_token"), get_integer(record, "end_token")
    if start < 0 and end < 0:
        if has_field(record, "start_byte") and get_integer(record, "start_byte") >= 0:
            raise UserError(
                f"{record.location}: has only byte offsets; start_token and end_token are required"
            )
        return None
    if not 0 <= start < end <= (end if token_count is None else token_count):
        limit = "" if token_count is None else f" <= {token_count}"
        raise UserError(
            f"{record.location}: tokens {start} to {end} are not a span of the document; "
            f"expected 0 <= start_token < end_token{limit}"
        )
    return start, end


def read_short_answer(record: Record, token_count: int | None = None) -> ShortAnswer | None:
    """Reads the short answer of an annotation or a prediction."""
    yes_no_answer = str(get_optional(record, "yes_no_answer")).lower()
    if yes_no_answer not in _YES_NO:
        raise make_field_error(record, "yes_no_answer", "YES, NO or NONE")
    spans = (read_token_span(span, token_count) for span in get_records(record, "short_answers"))
    return _YES_NO[yes_no_answer] or frozenset(filter(None, spans)) or None


def _get_majority_answer_type(short_answers: list[ShortAnswer]) -> str:
    kinds = [answer if isinstance(answer, str) else "span" for answer in short_answers]
    return max(kinds, key=kinds.count, default="none")


def _read_id_question_and_tokens(record: Record) -> tuple[str, str, list[str]]:
    """The id, the question and the page's tokens."""
    if has_field(record, "document"):
        tokens = _read_tokens(get_record(record, "document"), "tokens")
        return get_string(record, "id"), get_record(record, "question").get_raw_text("text"), tokens
    if has_field(record, "document_tokens"):
        tokens = _read_tokens(record, "document_tokens")
    else:
        # Tokens may contain other whitespace, such as no-break spaces.
        tokens = record.get_raw_text("document_text").split(" ")
    return get_string(record, "example_id"), record.get_raw_text("question_text"), tokens


def _read_tokens(record: Record, field: str) -> list[str]:
    return [token.get_raw_text("token") for token in get_records(record, field)]


def _read_candidates(record: Record, tokens: list[str]) -> list[TokenSpan]:
    if not has_field(record, "long_answer_candidates"):
        return find_top_level_blocks(tokens)
    candidates = get_records(record, "long_answer_candidates")
    spans = (read_token_span(x, len(tokens)) for x in candidates if is_true(x, "top_level"))
    return sorted(filter(None, spans))
