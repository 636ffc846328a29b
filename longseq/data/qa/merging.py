"""Validates that the questions of all files are consistent, and merges those with one id."""

import dataclasses
import functools
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from longseq.data.qa.parser import FIELDS, QuestionEntry
from longseq.data.qa.question import Question, QuestionSet
from longseq.data.record import DefaultId, resolve_ids
from longseq.data.table import LazySequence
from longseq.errors import UserError

_MAX_LISTED_IDS = 100


class MergePlan(NamedTuple):
    """How entries become questions.

    Attributes:
      ids, first_rows: the id of each question, and the index of its first entry.
      duplicate_rows: the indices of further entries, by the index of the first.
      is_unlabelled: every answer cell is blank, which does not mean unanswerable.
    """

    ids: Sequence[str]
    first_rows: Sequence[int]
    duplicate_rows: dict[int, list[int]]
    is_unlabelled: bool
    repaired_count: int
    warnings: list[str]

    def apply(self, entries: Sequence[QuestionEntry]) -> QuestionSet:
        """Each question is built when it is accessed."""
        changes: dict[str, Any] = {"answers": None, "kind": "span"} if self.is_unlabelled else {}

        def get_question(index: int) -> Question:
            row = int(self.first_rows[index])
            duplicates = (entries[x].question for x in self.duplicate_rows.get(row, ()))
            question = functools.reduce(_merge_answers, duplicates, entries[row].question)
            return dataclasses.replace(question, id=self.ids[index], **changes)

        questions = LazySequence(len(self.ids), get_question)
        return QuestionSet(questions, entries[0].question.layout, self.repaired_count)


def plan_merge(
    entries: Sequence[QuestionEntry], path: str, headers: Sequence[QuestionEntry] = ()
) -> MergePlan:
    """`headers` are the `entries` without their contexts, if those are faster to read."""
    first_entry, blank_count, repaired_count = entries[0], 0, 0
    ids: list[str] = []
    first_rows: list[int] = []
    rows_by_id: dict[str, int] = {}
    duplicate_rows: dict[int, list[int]] = {}
    repaired_ids: dict[str, None] = {}
    for row, entry in enumerate(headers or entries):
        _require_consistent(first_entry, entry)
        if isinstance(id_ := entry.question.id, DefaultId):
            id_, first_row = DefaultId(row + 1), row  # A shard counts from its own start.
        else:
            first_row = rows_by_id.setdefault(id_, row)
        if first_row == row:
            ids.append(id_)
            first_rows.append(row)
        else:
            _require_duplicate(entries[first_row], entries[row])
            duplicate_rows.setdefault(first_row, []).append(row)
        blank_count += entry.is_blank
        repaired_count += entry.repaired_count
        if entry.repaired_count and len(repaired_ids) < _MAX_LISTED_IDS:
            repaired_ids[id_] = None
    warnings = []
    if merged_count := len(entries) - len(ids):
        warnings.append(f"{path}: merged {merged_count} questions with duplicate ids")
    if repaired_count:
        id_list = textwrap.shorten(", ".join(repaired_ids), 300)
        warnings.append(f"{path}: repaired {repaired_count} answer offsets, in questions {id_list}")
    is_unlabelled = blank_count == len(entries)
    return MergePlan(
        resolve_ids(ids), first_rows, duplicate_rows, is_unlabelled, repaired_count, warnings
    )


def _require_consistent(first: QuestionEntry, entry: QuestionEntry) -> None:
    if entry.question.layout != first.question.layout:
        raise UserError(
            f"{entry.location}: is {entry.question.layout} data, but {first.location} is "
            f"{first.question.layout} data. All files must have the same QA format"
        )
    if (entry.question.answers is None) != (first.question.answers is None):
        unlabelled, labelled = (entry, first) if entry.question.answers is None else (first, entry)
        raise UserError(
            f"{unlabelled.location}: has no field {entry.answers_field!r}, but {labelled.location} "
            "has it. Questions must be all labelled or all unlabelled"
        )


def _require_duplicate(first: QuestionEntry, entry: QuestionEntry) -> None:
    for attribute in "question", "context", "kind", "units", "choices", "extra":
        if getattr(first.question, attribute) != getattr(entry.question, attribute):
            difference = f"a different {attribute}" if attribute in FIELDS else "different labels"
            raise UserError(
                f"{entry.location}: repeats the id {first.question.id!r} of {first.location}, "
                f"with {difference}"
            )


def _merge_answers(first: Question, second: Question) -> Question:
    answers = first.answers and tuple(dict.fromkeys(first.answers + (second.answers or ())))
    spans = tuple(dict.fromkeys(first.spans + second.spans))
    return dataclasses.replace(first, answers=answers, spans=spans)
