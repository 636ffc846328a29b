"""Detects the QA format of a file from its first record, and reads its questions."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from longseq.data.qa import hotpotqa, natural_questions, quasar, squad, triviaqa, wikihop
from longseq.data.qa.merging import plan_merge
from longseq.data.qa.parser import FIELDS, Detector, Entries, QuestionParser, Reader, make_reader
from longseq.data.qa.question import QuestionSet
from longseq.data.readers.files import DataFile, find_files
from longseq.data.record import Record, get_optional, get_records, has_field
from longseq.data.records import DataSource, find_reader
from longseq.errors import UserError

EMPTY_MESSAGE = "contains no questions"

_log = logging.getLogger(__name__)


def read_questions(
    path: str, fields: Mapping[str, str] | None = None, encoding: str | None = None
) -> QuestionSet:
    """Reads all questions of a file, a directory, a glob or tfds:NAME[:SPLIT], in order.

    Args:
      fields: overrides the field names "id", "question", "context" and "answers" of flat rows.
      encoding: the encoding of text files. None detects it.
    """
    contexts: dict[str, str] = {}  # Equal contexts share one string.
    entries = [
        entry.replace_context(contexts.setdefault(entry.question.context, entry.question.context))
        for entry in read_entries(DataSource(path, fields or {}, encoding))
    ]
    if not entries:
        raise UserError(f"{path}: {EMPTY_MESSAGE}")
    plan = plan_merge(entries, path)
    for message in plan.warnings:
        _log.warning("%s", message)
    questions = plan.apply(entries)
    return dataclasses.replace(questions, questions=list(questions.questions))


def read_entries(source: DataSource) -> Entries:
    parser = QuestionParser({name: source.get_field(name) for name in FIELDS})
    if source.is_tfds:
        yield from _read_file_records(source.read_records(), parser, DataFile(Path(source.path)))
    for file in [] if source.is_tfds else source.find_files():
        if not (reader := find_reader(file)):
            raise UserError(
                f"{file}: is neither JSON nor a table, so it cannot contain questions. "
                "Use a path or glob that matches only the question files"
            )
        yield from _read_file_records(reader(file), parser, file)


def find_referenced_files(source: DataSource) -> list[Path]:
    """Returns the files beside those of `source` that a reader may open."""
    files = [] if source.is_tfds else source.find_files()
    directories = {x for file in files for x in triviaqa.list_evidence_directories(file.path)}
    evidence = []
    for directory in sorted(directories):
        with contextlib.suppress(UserError):  # It is absent, or holds something else.
            evidence += find_files(str(directory))
    paired_files = (x for file in files for x in quasar.list_paired_files(file.path))
    return [*evidence, *(file for file in paired_files if file.is_file())]


def _read_file_records(
    records: Iterable[Record], parser: QuestionParser, file: DataFile
) -> Entries:
    records = iter(records)
    if (first := next(records, None)) is None:
        return
    readers = (detect(first, parser.fields["context"], file) for detect in QA_DETECTORS)
    # The flat-row reader reports the missing field of a record in no known format.
    reader = next(filter(None, readers), make_reader(squad.read_row))
    yield from reader(itertools.chain([first], records), parser)


def _detect_wrapper(record: Record, context_field: str, file: DataFile) -> Reader | None:
    """Detects records nested under "data", such as SQuAD's articles and run_qa.py's flat rows."""
    if get_optional(record, context_field) is not None or not has_field(record, "data"):
        return None
    return make_reader(lambda x, parser: _read_file_records(get_records(x, "data"), parser, file))


# The first match wins. A flat row may have any additional field, so it precedes the detectors that
# match on a single field. Those accept an incomplete record, and the reader reports the error.
QA_DETECTORS: list[Detector] = [
    quasar.detect_format,
    squad.detect_paragraph_or_row,
    triviaqa.detect_release,
    _detect_wrapper,
    natural_questions.detect_tfds,
    squad.detect_mrqa_or_article,
    natural_questions.detect_release,
    triviaqa.detect_tfds,
    wikihop.detect_format,
    hotpotqa.detect_format,
]
