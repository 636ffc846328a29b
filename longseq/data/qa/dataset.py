"""Questions with the tokens and character offsets of their contexts."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from longseq import storage
from longseq.data.dataset import TokenizedDataset, compute_row_digest, encode_distinct
from longseq.data.qa import readers
from longseq.data.qa.merging import MergePlan, plan_merge
from longseq.data.qa.parser import Entries, QuestionEntry
from longseq.data.qa.question import Question, QuestionSet, Span
from longseq.data.records import DataSource
from longseq.data.table import Columns, LazySequence
from longseq.data.tokenizers.base import Tokenizer, Tokens, tokenize_with_offsets

_ANSWERABLE_LAYOUTS = "hotpotqa", "quasar", "triviaqa", "wikihop"


class LabelSummary(NamedTuple):
    """Integers that describe a question's labels, or an array of them for each question.

    Attributes:
      answer_length: the token count of the first span.
      has_answer: whether any span contains a token.
      needs_answer: whether the answer type is "span".
    """

    span_count: Any
    answer_length: Any
    has_answer: Any
    needs_answer: Any
    is_yes_no: Any
    has_units: Any
    has_references: Any


@dataclasses.dataclass(frozen=True, eq=False)
class TokenizedQuestion:
    """The properties are [spans, 2] arrays: the first and last token that overlap each span."""

    question: Question
    question_ids: np.ndarray
    context: Tokens

    @functools.cached_property
    def answers(self) -> np.ndarray:
        return self._to_token_spans(self.question.spans)

    @functools.cached_property
    def units(self) -> np.ndarray:
        return self._to_token_spans(self.question.units)

    @functools.cached_property
    def choices(self) -> list[np.ndarray]:
        return [self._to_token_spans(mentions) for _, mentions in self.question.choices]

    def summarize_labels(self) -> "LabelSummary":
        spans, kind = self.answers.tolist(), self.question.kind
        return LabelSummary(
            len(spans),
            spans[0][1] - spans[0][0] + 1 if spans else 0,
            any(first <= last for first, last in spans),
            kind == "span",
            kind in ("yes", "no"),
            bool(self.question.units),
            bool(self.question.answers),
        )

    def _to_token_spans(self, spans: tuple[Span, ...]) -> np.ndarray:
        starts, ends = np.array(spans, np.int32).reshape(-1, 2).T
        first = np.searchsorted(self.context.offsets[:, 1], starts, "right")
        return np.stack([first, np.searchsorted(self.context.offsets[:, 0], ends) - 1], 1)


class QuestionDataset(TokenizedDataset):
    """The table has one row for each QuestionEntry, and `items` one for each merged question."""

    empty_message = readers.EMPTY_MESSAGE

    @classmethod
    def from_questions(cls, questions: Iterable[Question], tokenizer: Tokenizer) -> Self:
        return cls.from_rows(list(map(QuestionEntry, questions)), tokenizer)

    @classmethod
    def compute_cache_key(cls, source: DataSource) -> list[object]:
        versions = map(storage.get_file_version, readers.find_referenced_files(source))
        return [*super().compute_cache_key(source), compute_row_digest(versions)]

    @classmethod
    def read_rows(cls, source: DataSource) -> Entries:
        return readers.read_entries(source)

    @classmethod
    def list_texts(cls, row: QuestionEntry) -> tuple[str, ...]:
        return row.question.question, row.question.context

    @classmethod
    def encode_rows(cls, rows: list[QuestionEntry], tokenizer: Tokenizer) -> Columns:
        questions = [row.question for row in rows]
        contexts = encode_distinct([question.context for question in questions], list)
        tokenize = functools.partial(tokenize_with_offsets, tokenizer=tokenizer)
        tokens = encode_distinct(contexts + [x.question.strip() for x in questions], tokenize)
        items = map(TokenizedQuestion, questions, (x.ids for x in tokens[len(rows) :]), tokens)
        labels = np.array([item.summarize_labels() for item in items]).T
        return dict(zip(LabelSummary._fields, labels, strict=True)) | {
            "entry": [row.replace_context("") for row in rows],
            "context": contexts,
            "context_tokens": [x.ids for x in tokens[: len(rows)]],
            "context_offsets": [x.offsets for x in tokens[: len(rows)]],
            "question_tokens": [x.ids for x in tokens[len(rows) :]],
        }

    def summarize(self, source: DataSource) -> tuple[dict[str, Any], Columns]:
        plan = plan_merge(self._entries, source.path, self.table.get_records("entry"))
        summary = {
            "digest": plan.apply(self._entries).digest,
            "warnings": plan.warnings,
            "plan": plan._replace(ids=(), first_rows=()),
        }
        return summary, {"id": list(plan.ids), "first_row": np.array(plan.first_rows)}

    @functools.cached_property
    def labels(self) -> LabelSummary:
        columns = np.array(
            [self.table.get_integers(x)[self._first_rows] for x in LabelSummary._fields], np.int32
        )
        for index in self._first_rows.searchsorted(list(self.summary["plan"].duplicate_rows)):
            columns[:, index] = self.items[index].summarize_labels()
        return LabelSummary(*columns)

    @property
    def is_answerable(self) -> bool:
        """Whether the format or the labels guarantee that every question has an answer."""
        return self.source.layout in _ANSWERABLE_LAYOUTS or bool(self.labels.has_references.all())

    @functools.cached_property
    def source(self) -> QuestionSet:
        plan: MergePlan = self.summary["plan"]
        return plan._replace(ids=self.ids, first_rows=self._first_rows).apply(self._entries)

    @functools.cached_property
    def items(self) -> Sequence[TokenizedQuestion]:
        names, rows = ("question_tokens", "context_tokens", "context_offsets"), self._first_rows
        question_ids, context_ids, offsets = map(self.table.get_arrays, names)

        def get_item(index: int) -> TokenizedQuestion:
            row = rows[index]
            context = Tokens(context_ids[row], offsets[row].reshape(-1, 2))
            return TokenizedQuestion(self.source.questions[index], question_ids[row], context)

        return LazySequence(len(rows), get_item)

    @functools.cached_property
    def token_counts(self) -> np.ndarray:
        context_lengths = self.table.get_array_lengths("context_tokens")[self._first_rows]
        return self.question_lengths + self.tokenizer.pair_separators + context_lengths

    @property
    def question_lengths(self) -> np.ndarray:
        return self.table.get_array_lengths("question_tokens")[self._first_rows]

    @property
    def answer_lengths(self) -> np.ndarray:
        """The token count of the first answer span, for each question that has one."""
        return self.labels.answer_length[self.labels.span_count > 0]

    @property
    def _first_rows(self) -> Any:
        return self.table.get_integers("first_row")

    @functools.cached_property
    def _entries(self) -> Sequence[QuestionEntry]:
        entries, contexts = map(self.table.get_records, ("entry", "context"))
        return LazySequence(len(entries), lambda row: entries[row].replace_context(contexts[row]))
