"""Converts the logits of a question's passages into a prediction record."""

import collections
import math
from typing import Any

import numpy as np

from longseq.data.qa.dataset import TokenizedQuestion
from longseq.data.qa.question import Question, Span, trim_span
from longseq.tasks.qa.passages import ANSWER_TYPES, Passage
from longseq.tasks.task import Example

_TOP_START_COUNT = 20
_NBEST_SIZE = 10


class SpanAggregator:
    """Accumulates span, unit and answer-type scores over the passages of one question."""

    def __init__(self, item: TokenizedQuestion, max_answer_length: int) -> None:
        self.item, self._max_answer_length = item, max_answer_length
        # Span scores: one dict per choice for a multiple-choice question, otherwise a single dict.
        self._span_scores: list[dict[Span, float]] = [{} for _ in item.question.choices or [None]]
        self._unit_scores: dict[int, float] = collections.defaultdict(lambda: -math.inf)
        self._null_score = math.inf
        # (margin, type, probability) of the passage with the largest logit margin over "span".
        self._best_answer_type = 0.0, "span", 1.0

    def add_passage(self, passage: Passage, logits: Example) -> None:
        question, (start_logits, end_logits) = self.item.question, (logits["start"], logits["end"])
        self._null_score = min(self._null_score, float(start_logits[0] + end_logits[0]))
        candidate_groups = list(map(passage.locate_spans, self.item.choices))
        candidate_groups = candidate_groups or [
            self._find_top_spans(passage, start_logits, end_logits)
        ]
        offsets, context_offset = self.item.context.offsets, passage.start - len(passage.prefix)
        for scores, token_spans in zip(self._span_scores, candidate_groups, strict=True):
            for first, last in token_spans:
                character_span = (
                    int(offsets[first + context_offset, 0]),
                    int(offsets[last + context_offset, 1]),
                )
                span = trim_span(question.context, *character_span)  # Tokens include whitespace.
                if span[0] < span[1]:
                    scores[span] = max(
                        float(start_logits[first] + end_logits[last]), scores.get(span, -math.inf)
                    )
        for index, logit in zip(
            passage.locate_units()[0].tolist(), logits["unit"][1:], strict=False
        ):
            self._unit_scores[index] = max(self._unit_scores[index], float(logit))
        margins = logits["kind"] - logits["kind"][0]
        if margins.max() > 0 and passage.stop > passage.start:
            probability = math.exp(margins.max() - np.logaddexp.reduce(margins))
            answer_type = float(margins.max()), ANSWER_TYPES[margins.argmax()], probability
            self._best_answer_type = max(self._best_answer_type, answer_type)

    def _find_top_spans(
        self, passage: Passage, start_logits: np.ndarray, end_logits: np.ndarray
    ) -> np.ndarray:
        """Returns the top-scoring (start, end) positions among the spans of the top starts."""
        low, high = len(passage.prefix), passage.length - 1
        start_positions = (
            low + np.argsort(-start_logits[low:high], kind="stable")[:_TOP_START_COUNT]
        )
        end_positions = start_positions[:, None] + np.arange(min(self._max_answer_length, high))
        scores = np.where(
            end_positions < high,
            start_logits[start_positions, None] + end_logits[end_positions.clip(max=high)],
            -np.inf,
        )
        row, column = np.unravel_index(
            np.argsort(-scores, None, "stable")[: 2 * _NBEST_SIZE], scores.shape
        )
        return np.stack([start_positions[row], end_positions[row, column]], 1)[
            np.isfinite(scores[row, column])
        ]

    def make_prediction(self, threshold: float | None) -> dict[str, Any]:
        question = self.item.question
        nbest = self._rank_choices() if question.choices else self._rank_spans()
        empty_answer: dict[str, Any] = {"text": "", "start": None, "end": None}
        best = nbest[0] if nbest else empty_answer | {"score": self._null_score}
        no_answer_score = self._null_score - best["score"]
        log_normalizer = np.logaddexp.reduce(
            [self._null_score, *(x for scores in self._span_scores for x in scores.values())]
        )
        probability, no_answer_probability = (
            math.exp(score - log_normalizer) for score in (best["score"], self._null_score)
        )
        if self._best_answer_type[1] != "span":
            best = best | empty_answer | {"text": self._best_answer_type[1]}
            no_answer_score = -self._best_answer_type[0]
            probability, no_answer_probability = self._best_answer_type[2], 0.0
        if threshold is not None and no_answer_score > threshold and not question.choices:
            best, probability = best | empty_answer, no_answer_probability
        record = {"id": question.id, "prediction": best["text"]}
        record |= {key: best[key] for key in ("start", "end", "score")}
        record |= {"probability": probability, "no_answer_probability": no_answer_probability}
        record |= {"no_answer_score": no_answer_score, "nbest": nbest}
        return record | (self._select_units(question, record) if question.units else {})

    def _format_span(self, span: Span, score: float) -> dict[str, Any]:
        text = self.item.question.context[slice(*span)]
        return {"text": text, "start": span[0], "end": span[1], "score": score}

    def _rank_spans(self) -> list[dict[str, Any]]:
        ranked = sorted(self._span_scores[0].items(), key=lambda pair: (-pair[1], pair[0]))
        return [self._format_span(*pair) for pair in ranked[:_NBEST_SIZE]]

    def _rank_choices(self) -> list[dict[str, Any]]:
        """A candidate's probability is the sum over its mentions."""
        entries: list[dict[str, Any]] = []
        for (text, _), scores in zip(self.item.question.choices, self._span_scores, strict=True):
            if scores:
                total_score = float(np.logaddexp.reduce(list(scores.values())))
                entries.append(
                    self._format_span(max(scores, key=scores.__getitem__), total_score)
                    | {"text": text}
                )
        return sorted(entries, key=lambda entry: -entry["score"])[:_NBEST_SIZE]

    def _select_units(self, question: Question, record: dict[str, Any]) -> dict[str, Any]:
        scores = self._unit_scores
        if not question.selects_one_unit:
            selected_indices = sorted(index for index, score in scores.items() if score > 0)
            return {"units": selected_indices, "unit_score": max(scores.values(), default=0.0)}
        # Natural Questions has one long answer, which must contain the short answer.
        answer_start = record["start"]
        enclosing_indices = [
            i
            for i in scores
            if answer_start is not None
            and question.units[i][0] <= answer_start < question.units[i][1]
        ]
        best = max(enclosing_indices or sorted(scores), key=scores.__getitem__, default=None)
        return {
            "units": [] if best is None else [best],
            "unit_score": 0.0 if best is None else scores[best],
        }
