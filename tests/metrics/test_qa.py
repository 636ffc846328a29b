import random

import numpy as np
import pytest

from longseq.data.qa.parser import make_reader
from longseq.data.qa.question import Question, QuestionSet
from longseq.data.qa.readers import QA_DETECTORS
from longseq.errors import UserError
from longseq.metrics.qa import QA_METRICS, compute_question_f1s, find_best_threshold, score
from longseq.metrics.qa_base import Match, QAMetric
from longseq.metrics.submissions import submission
from tests.data.qa.samples import HOTPOT, load_questions


def make_question_set(references, format_name="squad"):
    questions = [Question(str(n), "?", "", format_name, x) for n, x in enumerate(references)]
    return QuestionSet(questions, format_name)


def make_predictions(*texts):
    return [{"id": str(index), "prediction": text} for index, text in enumerate(texts)]


def make_random_case(seed, count):
    rng = random.Random(seed)
    words = ["the", "An", "cat", "Cat,", "dog's", "well-known", "é", ".", "a_b", "\n"]

    def sample_phrase():
        return " ".join(rng.choices(words, k=rng.randint(1, 3)))

    references = [tuple(sample_phrase() for _ in range(rng.randrange(3))) for _ in range(count)]
    predictions = [
        x | {"no_answer_score": rng.randrange(8), "nbest": [{"text": x["prediction"]}]}
        for x in make_predictions(*(sample_phrase() for _ in range(count + 1)))
    ]
    return make_question_set([*references, ()]), predictions


@pytest.mark.parametrize(
    "format_name, answer, reference, exact, f1",
    [
        ("squad", "well-known", "well known", 0, 0),
        ("triviaqa", "well-known", "well known", 100, 100),
        ("quasar", "well-known", "well known", 100, 0),
        ("squad", "U.S.", "US", 100, 100),
        ("triviaqa", "U.S.", "US", 0, 0),
        ("quasar", "U.S.", "US", 100, 100),
        ("squad", "yes indeed", "yes", 0, 200 / 3),
        ("squad", "", "the", 100, 0),
        ("squad", "go go", "go", 0, 200 / 3),
        ("quasar", "go go", "go", 0, 100),
        ("triviaqa", "l’eau_de", "l eau de", 100, 100),
        ("wikihop", "South\nChina", "south china", 100, 100),
        ("wikihop", "china", "south china", 0, 0),
    ],
)
def test_answer_normalization_per_format(format_name, answer, reference, exact, f1):
    result = score(make_question_set([(reference,)], format_name), make_predictions(answer))
    assert (result["exact_match"], result["f1"]) == pytest.approx((exact, f1))


def test_squad_v2_matches_transformers():
    # From `squad_evaluate` of Transformers 4.57.1, on the same case.
    expected = {
        "f1": 20.891550,
        "exact_match": 11.177645,
        "has_answer_f1": 20.259481,
        "has_answer_exact_match": 5.688623,
        "has_answer_questions": 334,
        "no_answer_f1": 22.155689,
        "no_answer_questions": 167,
    }
    result = score(*make_random_case(0, 500))
    assert {name: result[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(20))
def test_best_threshold_equals_exhaustive_search(seed):
    questions, predictions = make_random_case(seed, 12)

    def apply_threshold(threshold):
        return [
            x | {"prediction": ""} if x["no_answer_score"] > threshold else x for x in predictions
        ]

    best_f1 = max(
        compute_question_f1s(questions, apply_threshold(x)).mean() for x in np.arange(-1, 9)
    )
    threshold = find_best_threshold(questions, apply_threshold(3))
    assert compute_question_f1s(questions, apply_threshold(threshold)).mean() == pytest.approx(
        best_f1
    )
    assert score(questions, apply_threshold(3))["best_f1"] == pytest.approx(best_f1)


def test_threshold_requires_unanswerable_question_and_span():
    answered = {"id": "0", "prediction": "x", "no_answer_score": 3, "nbest": [{"text": "x"}]}
    empty = {"id": "1", "prediction": "", "no_answer_score": float("inf"), "nbest": []}
    assert find_best_threshold(make_question_set([("x",)]), [answered]) is None
    assert 3 < find_best_threshold(make_question_set([("x",), ()]), [answered, empty]) < 10
    assert find_best_threshold(make_question_set([("x",), ()]), [empty]) is None


def test_missing_prediction_scores_zero_on_unanswerable_question():
    result = score(make_question_set([("x",), ()]), make_predictions("x"))
    assert (result["f1"], result["questions"], result["missing_predictions"]) == (50, 2, 1)
    assert result["f1_interval"] == [0, 100]


def test_hotpotqa_joint_score_is_product_of_answer_and_facts(tmp_path):
    questions = load_questions(tmp_path, HOTPOT)
    result = score(questions, [{"id": "h", "prediction": "in Oslo", "units": [1]}])
    assert (result["f1"], result["sp_f1"]) == pytest.approx((200 / 3, 200 / 3))
    assert (result["joint_f1"], result["joint_exact_match"]) == (50, 0)
    yes_no_questions = load_questions(tmp_path, HOTPOT | {"answer": "yes"})
    assert score(yes_no_questions, [{"id": "h", "prediction": "yes indeed"}])["f1"] == 0
    with pytest.raises(UserError, match="'units' must be a list of integers below 4"):
        score(questions, [{"id": "h", "prediction": "", "units": [-1]}])


@pytest.mark.parametrize(
    "references, predictions, message",
    [
        ([("x",)], make_predictions("x", "y"), "id '1', which is not in the data"),
        ([("x",)], make_predictions("x") * 2, "repeats the id '0'"),
        ([("x",)], make_predictions(None), "'prediction' must be a string"),
        ([None], make_predictions("x"), "no reference answers"),
    ],
)
def test_score_rejects_invalid_input(references, predictions, message):
    with pytest.raises(UserError, match=message):
        score(make_question_set(references), predictions)


def test_registered_format_is_read_scored_and_submitted(tmp_path, monkeypatch):
    def read_record(record, parser):
        question = Question("0", "?", "", "custom", (record.get_value("gold"),))
        yield parser.make_entry(question, record.location, "gold")

    def detect_format(record, context_field, file):
        return make_reader(read_record) if "gold" in record.fields else None

    class CaseSensitiveMetric(QAMetric):
        def match_answer(self, answer, reference):
            return Match(*[answer == reference] * 3)

    monkeypatch.setattr("longseq.data.qa.readers.QA_DETECTORS", [*QA_DETECTORS, detect_format])
    monkeypatch.setitem(QA_METRICS, "custom", CaseSensitiveMetric())
    questions = load_questions(tmp_path, {"gold": "Ann"})
    assert [score(questions, make_predictions(text))["f1"] for text in ("Ann", "ann")] == [100, 0]
    assert submission(questions, make_predictions("Ann")) == {"0": "Ann"}
