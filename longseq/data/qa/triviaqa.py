"""Reads TriviaQA from the release, whose text is in an evidence directory, or from TFDS."""

import functools
import logging
from pathlib import Path

from longseq import storage
from longseq.data.qa.parser import Entries, QuestionParser, Reader, make_reader
from longseq.data.qa.question import Question, find_mentions
from longseq.data.readers.files import DataFile
from longseq.data.record import (
    Record,
    get_optional,
    get_record,
    get_records,
    get_string,
    get_strings,
    has_field,
    is_true,
    make_field_error,
)
from longseq.errors import UserError

FORMAT_NAME = "triviaqa"

_EVIDENCE_DIRECTORIES = {"EntityPages": "wikipedia", "SearchResults": "web"}
_TFDS_TEXT_FIELDS = {"entity_pages": "wiki_context", "search_results": "search_context"}

_log = logging.getLogger(__name__)


def detect_release(record: Record, context_field: str, file: DataFile) -> Reader | None:
    is_release = record.fields.keys() >= {"Data", "Domain"}
    return make_reader(functools.partial(read_release, file=file)) if is_release else None


def detect_tfds(record: Record, context_field: str, file: DataFile) -> Reader | None:
    return make_reader(read_tfds) if "entity_pages" in record.fields else None


def read_release(release: Record, parser: QuestionParser, file: DataFile) -> Entries:
    by_document = release.get_raw_text("Domain") != "Wikipedia"
    verified_only = is_true(release, "VerifiedEval")
    unverified_count = 0
    for item in get_records(release, "Data"):
        if verified_only and not is_true(item, "QuestionPartOfVerifiedEval"):
            unverified_count += 1
            continue
        documents = {}
        for field, directory in _EVIDENCE_DIRECTORIES.items():
            for page in get_records(item, field) if has_field(item, field) else []:
                if verified_only and by_document and not is_true(page, "DocPartOfVerifiedEval"):
                    unverified_count += 1
                else:
                    text = _read_evidence(page, file, directory)
                    documents[page.get_raw_text("Filename")] = _prepend_title(page, text)
        answer = None if get_optional(item, "Answer") is None else get_record(item, "Answer")
        references, aliases = _read_answers(answer, "NormalizedAliases")
        contexts = _build_contexts(get_string(item, "QuestionId"), documents, by_document)
        yield from _add_questions(item, contexts, references, aliases, parser)
    if unverified_count:
        _log.warning("%s: skipped %d unverified questions and pages", file, unverified_count)


def read_tfds(item: Record, parser: QuestionParser) -> Entries:
    documents = {
        page.get_raw_text("filename"): _prepend_title(page, page.get_raw_text(text_field))
        for field, text_field in _TFDS_TEXT_FIELDS.items()
        for page in get_records(item, field)
    }
    answer = get_record(item, "answer")
    is_unlabelled = get_optional(answer, "value") == "<unk>"
    references, aliases = _read_answers(None if is_unlabelled else answer, "normalized_aliases")
    # A split contains a question once per domain, so only a question and document pair is unique.
    contexts = _build_contexts(get_string(item, "question_id"), documents, by_document=True)
    yield from _add_questions(item, contexts, references, aliases, parser)


def _add_questions(
    item: Record,
    contexts: dict[str, str],
    references: tuple[str, ...] | None,
    aliases: list[str],
    parser: QuestionParser,
) -> Entries:
    text = item.get_raw_text("question")
    for id_, context in contexts.items():
        spans = find_mentions(context, aliases)
        question = Question(id_, text, context, FORMAT_NAME, references, spans=spans)
        yield parser.make_entry(question, item.location, "Answer")


def _build_contexts(id_: str, documents: dict[str, str], by_document: bool) -> dict[str, str]:
    if by_document and documents:
        return {f"{id_}--{name}": text for name, text in documents.items()}
    return {id_: "\n\n".join(documents.values())}


def _read_answers(answer: Record | None, field: str) -> tuple[tuple[str, ...] | None, list[str]]:
    """The references for scoring, and the aliases to search for in the context."""
    if answer is None:
        return None, []
    references = get_strings(answer, field)
    if has_field(answer, "HumanAnswers"):
        references += get_strings(answer, "HumanAnswers")
    if not references:
        raise make_field_error(answer, field, "one or more strings")
    aliases = [get_string(answer, "value"), *get_strings(answer, "aliases"), *references]
    return tuple(dict.fromkeys(references)), aliases


def _prepend_title(page: Record, text: str) -> str:
    return f"{get_string(page, 'title')}\n{text}" if get_optional(page, "title") else text


def list_evidence_directories(questions_file: Path) -> list[Path]:
    return [storage.resolve_sibling(questions_file, x) for x in ("../evidence", "evidence")]


def _read_evidence(page: Record, questions_file: DataFile, directory: str) -> str:
    name = Path(page.get_raw_text("Filename"))
    if name.is_absolute() or ".." in name.parts or "\0" in str(name):
        raise make_field_error(page, "Filename", "a path inside the evidence directory")
    paths = [x / directory / name for x in list_evidence_directories(questions_file.path)]
    for path in paths:
        if path.is_file():
            return "".join(DataFile(path, questions_file.encoding).read_blocks())
    raise UserError(
        f"{page.location}: the evidence file {paths[0]} is missing. "
        "TriviaQA's evidence and qa directories must have the same parent"
    )
