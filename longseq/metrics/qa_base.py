"""The `QAMetric` interface, and the metrics that compare only the answer text."""

import math
import re
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex

from longseq.data.qa.question import Question, QuestionSet
from longseq.data.record import Record, get_optional, get_string, make_field_error
from longseq.errors import UserError
from longseq.metrics.statistics import Groups

Prediction = Mapping[str, Any]
# One entry per question, in order. None is a missing prediction.
AlignedPredictions = Sequence[Record | None]

UNSPACED_SCRIPTS = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"

_UNSPACED_CHARACTER = regex.compile(UNSPACED_SCRIPTS)
_UNICODE_PUNCTUATION = regex.compile(r"\p{P}")
_ASCII_WORD = re.compile("[A-Za-z]+")
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_SPACE_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation + "\u2018\u2019\u00b4", " "))


class Match(NamedTuple):
    """Scores of an answer against one reference, from 0 to 1."""

    exact: float
    precision: float
    recall: float

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)


class QAMetric:
    """The scores and submission file of one QA format. The defaults follow SQuAD 1.1."""

    def match_answer(self, answer: str, reference: str) -> Match:
        """Scores by character if `reference` is in an unspaced script, as MLQA and DRCD do."""
        tokenize = _tokenize_characters if _is_unspaced(reference) else tokenize_answer
        return match_tokens(tokenize(answer), tokenize(reference))

    def score_question(self, question: Question, prediction: Record) -> dict[str, float]:
        """Scores from 0 to 1, including "f1" and "exact_match"."""
        return _score_best_reference(self.match_answer, prediction, question.answers or [""])

    def score_questions(
        self, questions: QuestionSet, predictions: AlignedPredictions
    ) -> dict[str, np.ndarray]:
        """Per-question scores from 0 to 100. A missing prediction scores 0."""
        if not questions.questions:
            raise UserError("scoring requires at least 1 question, got 0")
        for question in questions.questions:
            if question.answers is None:
                raise UserError(
                    f"question {question.id!r} has no reference answers, so it cannot be scored. "
                    "If the answers field of a flat record has another name, set --answers_field"
                )
        names = self.score_question(questions.questions[0], Record({"prediction": ""}, ""))
        scores = [
            dict.fromkeys(names, 0.0) if record is None else self.score_question(question, record)
            for question, record in zip(questions.questions, predictions, strict=True)
        ]
        return {name: 100 * np.array([x[name] for x in scores], float) for name in names}

    def score_corpus(
        self, questions: QuestionSet, predictions: AlignedPredictions, groups: Groups
    ) -> dict[str, Any] | None:
        """Corpus-level scores. If not None, they replace the has-answer and no-answer scores."""
        return None

    def compute_f1_terms(
        self, questions: QuestionSet, predictions: AlignedPredictions
    ) -> np.ndarray:
        """Numerators and denominators, [2, question_count]. Corpus F1 is the ratio of the sums."""
        f1s = self.score_questions(questions, predictions)["f1"]
        return np.stack([f1s, np.ones(len(questions))])

    def format_units(self, question: Question, prediction: Record) -> dict[str, Any]:
        """Converts unit indices and character offsets to the format's submission fields."""
        return {}

    def build_submission(self, pairs: Sequence[tuple[Question, Record]]) -> Any:
        return {question.id: get_string(record, "prediction") for question, record in pairs}

    def parse_submission(self, record: Record) -> list[Prediction]:
        return [{"id": id_, "prediction": get_string(record, id_)} for id_ in record.fields]


class SquadMetric(QAMetric):
    """SQuAD 2.0 if any question is unanswerable, otherwise SQuAD 1.1."""

    def score_questions(
        self, questions: QuestionSet, predictions: AlignedPredictions
    ) -> dict[str, np.ndarray]:
        metric = _SquadV2Metric() if get_unanswerable_mask(questions).any() else QAMetric()
        return metric.score_questions(questions, predictions)


class _SquadV2Metric(QAMetric):
    def match_answer(self, answer: str, reference: str) -> Match:
        if not tokenize_answer(answer) and not tokenize_answer(reference):
            return Match(1, 1, 1)
        return super().match_answer(answer, reference)

    def score_question(self, question: Question, prediction: Record) -> dict[str, float]:
        references = [x for x in question.answers or () if tokenize_answer(x)] or [""]
        return _score_best_reference(self.match_answer, prediction, references)


class TriviaQAMetric(QAMetric):
    def match_answer(self, answer: str, reference: str) -> Match:
        return match_tokens(*(tokenize_answer(x, _SPACE_PUNCTUATION) for x in (answer, reference)))


class QuasarMetric(QAMetric):
    def match_answer(self, answer: str, reference: str) -> Match:
        predicted, gold = tokenize_answer(answer), tokenize_answer(reference)
        match = compute_overlap(Counter(set(predicted)), Counter(set(gold)))
        return match._replace(exact="".join(predicted) == "".join(gold))

    def score_question(self, question: Question, prediction: Record) -> dict[str, float]:
        """Adds SQuAD's scores, which papers commonly report on Quasar-T."""
        squad_scores = QAMetric().score_question(question, prediction)
        scores = super().score_question(question, prediction)
        return scores | {f"squad_{name}": value for name, value in squad_scores.items()}


class WikiHopMetric(QAMetric):
    def match_answer(self, answer: str, reference: str) -> Match:
        is_correct = answer.casefold().split() == reference.casefold().split()
        return Match(is_correct, is_correct, is_correct)

    def score_question(self, question: Question, prediction: Record) -> dict[str, float]:
        scores = super().score_question(question, prediction)
        return scores | {"accuracy": scores["exact_match"]}


def tokenize_answer(text: str, punctuation_table: dict = _DELETE_PUNCTUATION) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(punctuation_table)).split()


def _tokenize_characters(text: str) -> list[str]:
    text = _UNICODE_PUNCTUATION.sub("", text.lower().translate(_DELETE_PUNCTUATION))
    return _UNSPACED_CHARACTER.sub(r" \g<0> ", text).split()


def _is_unspaced(text: str) -> bool:
    """False for English text that only quotes a name in an unspaced script."""
    return 0 < len(_UNSPACED_CHARACTER.findall(text)) >= len(_ASCII_WORD.findall(text))


def compute_overlap(predicted: Counter, gold: Counter) -> Match:
    common = (predicted & gold).total()
    return Match(predicted == gold, common / (predicted.total() or 1), common / (gold.total() or 1))


def match_tokens(predicted: list[str], gold: list[str]) -> Match:
    return compute_overlap(Counter(predicted), Counter(gold))._replace(exact=predicted == gold)


def _score_best_reference(
    match_answer: Callable[[str, str], Match], prediction: Record, references: Sequence[str]
) -> dict[str, float]:
    answer = get_string(prediction, "prediction")
    matches = [match_answer(answer, reference) for reference in references]
    return {"f1": max(x.f1 for x in matches), "exact_match": max(x.exact for x in matches)}


def get_unanswerable_mask(questions: QuestionSet) -> np.ndarray:
    return np.array([question.answers == () for question in questions.questions], bool)


def get_unit_indices(question: Question, prediction: Record) -> list[int]:
    indices, unit_count = get_optional(prediction, "units") or [], len(question.units)
    if not isinstance(indices, list | tuple) or any(
        type(index) is not int or not 0 <= index < unit_count for index in indices
    ):
        raise make_field_error(prediction, "units", f"a list of integers below {unit_count}")
    return list(indices)


def get_optional_float(prediction: Record, field: str) -> float | None:
    if (value := get_optional(prediction, field)) is None:
        return None
    try:
        if not math.isnan(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise make_field_error(prediction, field, "a number")
