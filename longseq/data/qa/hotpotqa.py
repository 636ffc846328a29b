"""Reads HotpotQA, in the release format and the Hugging Face format."""

from typing import NamedTuple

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
)

FORMAT_NAME = "hotpotqa"

# A paragraph's title, and the index of a sentence in it.
Fact = tuple[str, int]


class Facts(NamedTuple):
    """`Question.extra`. In the fullwiki setting, gold facts may be absent from the context."""

    unit_facts: tuple[Fact, ...]
    gold: tuple[Fact, ...]

    @property
    def selects_one_unit(self) -> bool:
        return False

    def serialize(self) -> str:
        """The version 1 digest text, which must not change."""
        return f"Facts(of_units={self.unit_facts!r}, gold={self.gold!r})"


def detect_format(record: Record, context_field: str, file: DataFile) -> Reader | None:
    context = get_optional(record, context_field)
    if isinstance(context, list):
        has_titles = all(isinstance(paragraph, list) for paragraph in context)
    else:
        has_titles = isinstance(context, dict) and "sentences" in context
    return make_reader(read_question) if has_titles or "supporting_facts" in record.fields else None


def read_question(record: Record, parser: QuestionParser) -> Entries:
    context, sentences = _join_paragraphs(get_records(record, "context", "title", "sentences"))
    answer = None if get_optional(record, "answer") is None else get_string(record, "answer")
    gold = () if answer is None else read_facts(record, "supporting_facts")
    kind = answer if answer in ("yes", "no") else "span"
    question = Question(
        parser.get_id(record, "_id" if has_field(record, "_id") else "id"),
        record.get_raw_text("question"),
        context,
        FORMAT_NAME,
        answers=None if answer is None else (answer,),
        kind=kind,
        spans=find_mentions(context, [answer]) if answer and kind == "span" else (),
        units=tuple(sentences),
        gold_units=tuple(index for index, fact in enumerate(sentences.values()) if fact in gold),
        extra=Facts(tuple(sentences.values()), gold),
    )
    yield parser.make_entry(question, record.location, "answer")


def read_facts(record: Record, field: str) -> tuple[Fact, ...]:
    facts = get_records(record, field, "title", "sent_id")
    return tuple((get_string(fact, "title"), get_integer(fact, "sent_id")) for fact in facts)


def _join_paragraphs(paragraphs: list[Record]) -> tuple[str, dict[Span, Fact]]:
    context = ""
    sentences = {}
    for paragraph in paragraphs:
        title = get_string(paragraph, "title")
        context += f"\n\n{title}\n" if context else f"{title}\n"
        for index, sentence in enumerate(get_strings(paragraph, "sentences")):
            if not sentence.strip():
                continue
            if not (context[-1].isspace() or sentence[0].isspace()):
                context += " "
            context += sentence
            sentences[trim_span(context, len(context) - len(sentence), len(context))] = title, index
    return context, sentences
