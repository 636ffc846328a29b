"""Reads Quasar-T: a file of questions and a file of passages, joined on `uid`."""

import logging
from collections.abc import Iterable
from pathlib import Path

from longseq import storage
from longseq.data.qa.parser import Entries, QuestionParser, Reader
from longseq.data.qa.question import Question, find_mentions
from longseq.data.readers.files import DataFile
from longseq.data.record import Record, get_optional, get_records, get_string, has_field
from longseq.data.records import read_records
from longseq.errors import UserError

FORMAT_NAME = "quasar"

_log = logging.getLogger(__name__)


def detect_format(record: Record, context_field: str, file: DataFile) -> Reader | None:
    if "uid" not in record.fields or has_field(record, context_field):
        return None
    if "contexts" not in record.fields and "_questions" not in file.path.name:
        return None
    return lambda _, parser: read_split(file.path, parser)


def read_split(file: Path, parser: QuestionParser) -> Entries:
    """Reads a split. `file` is its questions file or its contexts file."""
    paired_file = _find_paired_file(file)
    is_contexts = "_contexts" in file.name
    questions_file, contexts_file = (paired_file, file) if is_contexts else (file, paired_file)
    passages = _index_by_uid(read_records(str(contexts_file)))
    for uid, record in _index_by_uid(read_records(str(questions_file))).items():
        if uid not in passages:
            raise UserError(f"{record.location}: question {uid!r} is not in {contexts_file}")
        ranked_passages = get_records(passages.pop(uid), "contexts", "score", "text")
        context = "\n\n".join(passage.get_raw_text("text") for passage in ranked_passages)
        answers = (
            None if get_optional(record, "answer") is None else (get_string(record, "answer"),)
        )
        spans = find_mentions(context, answers or ())
        text = record.get_raw_text("question")
        question = Question(uid, text, context, FORMAT_NAME, answers, spans=spans)
        yield parser.make_entry(question, record.location, "answer")
    for uid, record in passages.items():
        raise UserError(f"{record.location}: question {uid!r} is not in {questions_file}")


def list_paired_files(file: Path) -> list[Path]:
    """Returns the possible paths of the split's other file, in order of precedence."""
    if not (pairing := _get_pairing(file)):
        return []
    name, directories = pairing
    paths = (storage.resolve_sibling(file, directory) for directory in directories)
    return [path / (name + suffix) for path in paths for suffix in (".gz", "")]


def _get_pairing(file: Path) -> tuple[str, list[str]] | None:
    """The name of the split's other file, and the directories that may hold it."""
    name = file.name.removesuffix(".gz")
    if "_contexts" in name:
        return name.replace("_contexts", "_questions"), ["../../questions", "."]
    directories = ["../contexts/long", "../contexts/short", "."]
    return (name.replace("_questions", "_contexts"), directories) if "_questions" in name else None


def _find_paired_file(file: Path) -> Path:
    if not (pairing := _get_pairing(file)):
        raise UserError(
            f"{file}: Quasar-T's files must be named SPLIT_questions and SPLIT_contexts"
        )
    if paired_file := next((x for x in list_paired_files(file) if x.is_file()), None):
        _log.info("%s: joined with %s", file, paired_file)
        return paired_file
    name, directories = pairing
    raise UserError(
        f"{file}: requires {name} or {name}.gz in one of the directories {', '.join(directories)}"
    )


def _index_by_uid(records: Iterable[Record]) -> dict[str, Record]:
    records_by_uid: dict[str, Record] = {}
    for record in records:
        uid = get_string(record, "uid")
        if records_by_uid.setdefault(uid, record).fields != record.fields:
            raise UserError(
                f"{record.location}: repeats the uid {uid!r} of {records_by_uid[uid].location}"
            )
    return records_by_uid
