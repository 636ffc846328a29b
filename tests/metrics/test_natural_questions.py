import pytest

from longseq.errors import UserError
from longseq.metrics.qa import compute_question_f1s, find_best_threshold, score
from longseq.metrics.submissions import format_units
from tests.data.qa.samples import (
    load_questions,
    make_nq_annotation,
    make_nq_record,
    make_token_span,
)

GOLD_ANNOTATION = make_nq_annotation((1, 6), [(3, 4)])


def make_prediction(id, start, end, margin):
    best = {"text": "text", "start": start, "end": end}
    return best | {"id": id, "prediction": "text", "no_answer_score": margin, "nbest": [best]}


def test_score_counts_exact_spans_at_best_threshold(tmp_path):
    annotations = [
        GOLD_ANNOTATION,
        GOLD_ANNOTATION,
        GOLD_ANNOTATION,
        make_nq_annotation(),
        GOLD_ANNOTATION,
    ]
    questions = load_questions(
        tmp_path, *(make_nq_record(x, id=index) for index, x in enumerate(annotations))
    )
    predictions = [
        make_prediction("0", 12, 17, -4) | {"units": [0], "unit_score": 2},
        make_prediction("1", 12, 22, -3) | {"units": [1], "unit_score": 1},
        make_prediction("2", 13, 18, -2),  # A partial token expands to the full token.
        make_prediction("3", 12, 17, 6),
    ]
    result = score(questions, predictions)
    assert (result["short_precision"], result["short_recall"]) == pytest.approx((200 / 3, 50))
    assert result["f1"] == result["short_f1"] == pytest.approx(400 / 7)
    assert [result[f"short_recall_at_precision_{x}"] for x in (50, 75)] == [50, 25]
    assert (result["long_f1"], result["long_threshold"]) == (40, 2)
    assert compute_question_f1s(questions, predictions).tolist() == [100, 0, 100, 0, 0]
    assert find_best_threshold(questions, predictions) == 2


@pytest.mark.parametrize(
    "gold, prediction, f1",
    [
        (make_nq_annotation((1, 6), yes_no_answer="NO"), {"prediction": "no"}, 100),
        (make_nq_annotation((1, 6), yes_no_answer="NO"), {"prediction": "yes"}, 0),
        (GOLD_ANNOTATION, {"prediction": "sings"}, 100),
        (make_nq_annotation((1, 6), [(2, 3), (3, 4)]), {"prediction": "sings"}, 0),
        (
            make_nq_annotation((1, 6), [(2, 3), (3, 4)]),
            {"short_answers": [make_token_span(3, 4), make_token_span(2, 3)]},
            100,
        ),
    ],
)
def test_short_answer_requires_exact_annotation_match(tmp_path, gold, prediction, f1):
    assert (
        score(load_questions(tmp_path, make_nq_record(gold, id=1)), [{"id": 1} | prediction])["f1"]
        == f1
    )


def test_format_units_converts_offsets_to_token_indices(tmp_path):
    [question] = load_questions(tmp_path, make_nq_record(GOLD_ANNOTATION)).questions
    fields = format_units(
        question, make_prediction("1", 18, 27, 1.5) | {"units": [1], "unit_score": 3}
    )
    no_bytes = {"start_byte": -1, "end_byte": -1}
    assert fields == {
        "long_answer": make_token_span(6, 11) | no_bytes,
        "long_answer_score": 3,
        "short_answers": [make_token_span(4, 9) | no_bytes],
        "short_answers_score": -1.5,
        "yes_no_answer": "NONE",
    }
    with pytest.raises(UserError, match="not a span of the page"):
        format_units(question, make_prediction("1", 90, 95, 0))
