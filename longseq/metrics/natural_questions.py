"""Natural Questions' corpus-level span scores at the best threshold, and its submission file."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from longseq.data.qa.natural_questions import (
    ShortAnswer,
    TokenSpan,
    read_short_answer,
    read_token_span,
)
from longseq.data.qa.question import Question, QuestionSet, find_nearest_span, trim_span
from longseq.data.record import (
    Record,
    get_integer,
    get_optional,
    get_record,
    get_records,
    get_string,
    has_field,
)
from longseq.errors import UserError
from longseq.metrics.qa_base import (
    AlignedPredictions,
    Prediction,
    QAMetric,
    get_optional_float,
    get_unit_indices,
)
from longseq.metrics.statistics import Groups, accumulate_by_threshold, compute_ratio_interval

_PRECISION_TARGETS = 50, 75, 90


class _Outcome(NamedTuple):
    has_gold: bool
    is_answered: bool
    is_correct: bool
    score: float


class NaturalQuestionsMetric(QAMetric):
    def score_question(self, question: Question, prediction: Record) -> dict[str, float]:
        """1 for a correct short answer or a correct null answer, otherwise 0."""
        outcome = _evaluate_short_answer(question, prediction)
        is_correct = outcome.is_correct or not (outcome.has_gold or outcome.is_answered)
        return {"f1": is_correct, "exact_match": is_correct}

    def score_corpus(
        self, questions: QuestionSet, predictions: AlignedPredictions, groups: Groups
    ) -> dict[str, Any]:
        scores = {}
        for prefix, evaluate in ("long", _evaluate_long_answer), ("short", _evaluate_short_answer):
            outcomes = [evaluate(*x) for x in zip(questions.questions, predictions, strict=True)]
            for name, value in _score_at_best_threshold(outcomes, groups).items():
                scores[f"{prefix}_{name}"] = value
        return {"f1": scores["short_f1"], "f1_interval": scores["short_f1_interval"]} | scores

    def compute_f1_terms(
        self, questions: QuestionSet, predictions: AlignedPredictions
    ) -> np.ndarray:
        outcomes = map(_evaluate_short_answer, questions.questions, predictions)
        terms = [(200 * x.is_correct, x.is_answered + x.has_gold) for x in outcomes]
        return np.array(terms, float).T

    def format_units(self, question: Question, prediction: Record) -> dict[str, Any]:
        long, long_score = _get_long_prediction(question, prediction)
        short, short_score = _get_short_prediction(question, prediction)
        spans = sorted(short) if isinstance(short, frozenset) else []
        return {
            "long_answer": _format_token_span(long or (-1, -1)),
            "long_answer_score": long_score,
            "short_answers": [_format_token_span(span) for span in spans],
            "short_answers_score": short_score,
            "yes_no_answer": short.upper() if isinstance(short, str) else "NONE",
        }

    def build_submission(self, pairs: Sequence[tuple[Question, Record]]) -> Any:
        predictions = [
            {"example_id": _format_example_id(question.id)} | self.format_units(question, record)
            for question, record in pairs
        ]
        return {"predictions": predictions}

    def parse_submission(self, record: Record) -> list[Prediction]:
        return [
            {"prediction": "", "short_answers": []} | x.fields | {"id": get_string(x, "example_id")}
            for x in get_records(record, "predictions")
        ]


def _get_long_prediction(question: Question, prediction: Record) -> tuple[TokenSpan | None, float]:
    score = _get_first_score(prediction, "long_answer_score", "unit_score")
    if has_field(prediction, "long_answer"):
        return read_token_span(get_record(prediction, "long_answer")), score
    indices = get_unit_indices(question, prediction)
    return (question.extra.candidates[indices[0]] if indices else None), score


def _get_short_prediction(
    question: Question, prediction: Record
) -> tuple[ShortAnswer | None, float]:
    if has_field(prediction, "short_answers"):
        return read_short_answer(prediction), _get_first_score(prediction, "short_answers_score")
    # The margin over the null answer is comparable between pages; the raw span score is not.
    margin = get_optional_float(prediction, "no_answer_score")
    score = _get_first_score(prediction, "score") if margin is None else -margin
    return _locate_short_answer(question, prediction), score


def _evaluate_long_answer(question: Question, prediction: Record | None) -> _Outcome:
    predicted = (None, 0.0) if prediction is None else _get_long_prediction(question, prediction)
    return _make_outcome(question.extra.long_answers, *predicted)


def _evaluate_short_answer(question: Question, prediction: Record | None) -> _Outcome:
    predicted = (None, 0.0) if prediction is None else _get_short_prediction(question, prediction)
    return _make_outcome(question.extra.short_answers, *predicted)


def _make_outcome(gold: tuple[object, ...], answer: object, score: float) -> _Outcome:
    return _Outcome(bool(gold), answer is not None, answer in gold, score)


def _score_at_best_threshold(outcomes: list[_Outcome], groups: Groups) -> dict[str, Any]:
    has_gold, is_answered, is_correct, scores = np.array(outcomes, float).T
    thresholds, answer_counts, true_positives = accumulate_by_threshold(
        scores, is_answered, is_correct
    )
    precision = 100 * true_positives / np.maximum(answer_counts, 1)
    recall = 100 * true_positives / max(has_gold.sum(), 1)
    f1 = 200 * true_positives / np.maximum(answer_counts + has_gold.sum(), 1)
    best_index = f1.argmax()
    mask = scores >= thresholds[best_index]
    interval = compute_ratio_interval(
        200 * is_correct * mask, is_answered * mask + has_gold, groups
    )
    return {
        "f1": float(f1[best_index]),
        "f1_interval": interval,
        "precision": float(precision[best_index]),
        "recall": float(recall[best_index]),
        "threshold": float(thresholds[best_index]),
    } | {
        f"recall_at_precision_{target}": float(recall[precision >= target].max(initial=0))
        for target in _PRECISION_TARGETS
    }


def _locate_short_answer(question: Question, prediction: Record) -> ShortAnswer | None:
    text = get_string(prediction, "prediction").strip()
    if not text:
        return None
    if get_optional(prediction, "start") is not None:
        start, end = get_integer(prediction, "start"), get_integer(prediction, "end")
        span = trim_span(question.context, start, end) if start >= 0 else None
    elif text.lower() in ("yes", "no"):
        return text.lower()
    else:
        span = find_nearest_span(question.context, text, 0)
    if span is None or span[0] >= span[1]:
        raise UserError(f"{prediction.location}: {text!r:.60} is not a span of the page")
    return frozenset([question.extra.token_map.to_token_span(span)])


def _get_first_score(prediction: Record, *fields: str) -> float:
    """The value of the first of `fields` that is set, or 0."""
    values = (get_optional_float(prediction, field) for field in fields)
    return next((value for value in values if value is not None), 0.0)


def _format_token_span(span: TokenSpan) -> dict[str, int]:
    return {"start_token": span[0], "end_token": span[1], "start_byte": -1, "end_byte": -1}


def _format_example_id(id_: str) -> int | str:
    """The official scorer requires integer ids."""
    return int(id_) if re.fullmatch(r"0|-?[1-9][0-9]{0,19}", id_) else id_
