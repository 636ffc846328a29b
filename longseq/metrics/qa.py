"""The registry of QA metrics, scoring from 0 to 100, and tuning of the no-answer threshold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from longseq.data.qa.question import QuestionSet
from longseq.data.record import Record, get_optional, get_records, get_string, hash_text
from longseq.errors import UserError
from longseq.metrics.hotpotqa import HotpotQAMetric
from longseq.metrics.natural_questions import NaturalQuestionsMetric
from longseq.metrics.qa_base import (
    AlignedPredictions,
    Prediction,
    QAMetric,
    QuasarMetric,
    SquadMetric,
    TriviaQAMetric,
    WikiHopMetric,
    get_optional_float,
    get_unanswerable_mask,
)
from longseq.metrics.statistics import accumulate_by_threshold, compute_interval

# Keyed by `Question.layout`, the format name that the reader sets.
QA_METRICS: dict[str, QAMetric] = {
    "hotpotqa": HotpotQAMetric(),
    "natural_questions": NaturalQuestionsMetric(),
    "quasar": QuasarMetric(),
    "squad": SquadMetric(),
    "triviaqa": TriviaQAMetric(),
    "wikihop": WikiHopMetric(),
}


class _TunedThreshold(NamedTuple):
    threshold: float
    f1: float


def score(questions: QuestionSet, predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Scores `predictions` with the official metric of the format of `questions`."""
    metric, aligned = QA_METRICS[questions.layout], align_predictions(questions, predictions)
    scores = metric.score_questions(questions, aligned)
    groups = get_document_groups(questions)
    result: dict[str, Any] = {}
    for name, values in scores.items():
        result[name] = float(values.mean())
        if name.endswith(("f1", "exact_match", "accuracy")):
            result[f"{name}_interval"] = compute_interval(values, groups)
    if (corpus_scores := metric.score_corpus(questions, aligned, groups)) is not None:
        result |= corpus_scores
    elif (is_unanswerable := get_unanswerable_mask(questions)).any():
        for subset, mask in ("has_answer", ~is_unanswerable), ("no_answer", is_unanswerable):
            if mask.any():
                result |= {f"{subset}_{name}": float(scores[name][mask].mean()) for name in scores}
            result[f"{subset}_questions"] = int(mask.sum())
        if tuned := _tune_threshold(questions, aligned):
            result |= {"best_f1": tuned.f1, "best_f1_threshold": tuned.threshold}
    return result | {"questions": len(questions), "missing_predictions": aligned.count(None)}


def compute_question_f1s(questions: QuestionSet, predictions: Sequence[Prediction]) -> np.ndarray:
    """Per-question F1, in the order of `questions`."""
    aligned = align_predictions(questions, predictions)
    return QA_METRICS[questions.layout].score_questions(questions, aligned)["f1"]


def find_best_threshold(questions: QuestionSet, predictions: Sequence[Prediction]) -> float | None:
    """The `no_answer_score` above which to predict no answer. None if all are answerable."""
    aligned = align_predictions(questions, predictions)
    tuned = _tune_threshold(questions, aligned) if get_unanswerable_mask(questions).any() else None
    return None if tuned is None else tuned.threshold


def get_document_groups(questions: QuestionSet) -> list[int]:
    """`groups` for `compute_interval`: questions on one document are not independent."""
    return [hash_text(question.context or question.id) for question in questions.questions]


def align_predictions(
    questions: QuestionSet, predictions: Sequence[Prediction]
) -> list[Record | None]:
    """Orders `predictions` like `questions`, with None for a missing prediction."""
    records: dict[str, Record | None] = dict.fromkeys(x.id for x in questions.questions)
    for position, prediction in enumerate(predictions, 1):
        id_ = get_string(Record(dict(prediction), f"prediction {position}"), "id")
        if id_ not in records:
            raise UserError(
                f"prediction {position} has the id {id_!r:.80}, which is not in the data. "
                f"The first id in the data is {questions.questions[0].id!r}"
            )
        if records[id_] is not None:
            raise UserError(f"prediction {position} repeats the id {id_!r}")
        records[id_] = make_prediction_record(id_, prediction)
    return list(records.values())


def make_prediction_record(id_: str, prediction: Prediction) -> Record:
    return Record(dict(prediction), f"the prediction for {id_!r}")


def _tune_threshold(
    questions: QuestionSet, predictions: AlignedPredictions
) -> _TunedThreshold | None:
    """Maximizes F1. None if no prediction has both a finite `no_answer_score` and an answer."""
    metric = QA_METRICS[questions.layout]
    answered = [x and _get_unthresholded_prediction(x) for x in predictions]
    margins = np.array([x and get_optional_float(x, "no_answer_score") for x in answered], float)
    is_tunable = np.isfinite(margins)
    if not is_tunable.any():
        return None
    unanswered = [
        record and Record({"prediction": ""}, record.location) if tunable else record
        for record, tunable in zip(predictions, is_tunable, strict=True)
    ]
    base_terms = metric.compute_f1_terms(questions, unanswered)
    deltas = (metric.compute_f1_terms(questions, answered) - base_terms)[:, is_tunable]
    negated_margins, *gains = accumulate_by_threshold(-margins[is_tunable], *deltas)
    # Threshold 0 answers no question; threshold i answers those with the i smallest margins.
    numerators, denominators = base_terms.sum(1, keepdims=True) + np.pad(gains, [(0, 0), (1, 0)])
    f1 = numerators / np.maximum(denominators, 1)
    best_index = f1.argmax()
    # Use the midpoint of two margins, so that rounding cannot move a question across it.
    bounds = [-negated_margins[0] - 2, *-negated_margins, -negated_margins[-1] + 2]
    threshold = float(bounds[best_index] + bounds[best_index + 1]) / 2
    return _TunedThreshold(threshold, float(f1[best_index]))


def _get_unthresholded_prediction(prediction: Record) -> Record | None:
    text, margin = get_string(prediction, "prediction"), get_optional(prediction, "no_answer_score")
    is_yes_no = text in ("yes", "no") and get_optional(prediction, "start") is None
    if get_optional(prediction, "nbest") and not is_yes_no:
        best = get_records(prediction, "nbest")[0]
        fields = best.fields | {"prediction": get_string(best, "text"), "no_answer_score": margin}
        return Record(fields, best.location)
    return prediction if text else None
