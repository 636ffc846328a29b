import json
import subprocess
import sys

import pytest

from longseq.data.qa.readers import read_questions
from longseq.metrics.submissions import format_units, submission
from tests.commands import run_cli, run_cli_expect_error
from tests.data.qa.samples import (
    HOTPOT,
    WIKIHOP,
    make_nq_annotation,
    make_nq_record,
    make_squad_record,
    write_records,
)


def make_score_command(directory, record, *predictions):
    data_path, predictions_path = (
        write_records(directory / "data.json", record),
        write_records(directory / "out.json", *predictions),
    )
    return ["score", "--task=qa", f"--data={data_path}", f"--predictions={predictions_path}"]


@pytest.mark.parametrize(
    "record, prediction, metric",
    [
        (make_squad_record("Paris"), {"id": "q", "prediction": "paris"}, "f1"),
        (WIKIHOP, {"id": "w", "prediction": "china"}, "accuracy"),
        (HOTPOT, {"id": "h", "prediction": "Oslo", "units": [1, 2]}, "joint_f1"),
        (
            make_nq_record(make_nq_annotation((1, 6), [(3, 4)]), id=2**63 - 1),
            {"id": str(2**63 - 1), "prediction": "sings", "units": [0], "score": 2.5},
            "long_f1",
        ),
    ],
)
def test_score_matches_for_records_and_submissions(tmp_path, record, prediction, metric):
    result = run_cli(*make_score_command(tmp_path, record, prediction))
    assert result[metric] == result["exact_match"] == 100
    questions = read_questions(str(tmp_path / "data.json"))
    formatted_prediction = prediction | format_units(questions.questions[0], prediction)
    for predictions in (
        formatted_prediction,
        submission(questions, [prediction]),
        submission(questions, [formatted_prediction]),
    ):
        assert run_cli(*make_score_command(tmp_path, record, predictions)) == result


def test_hotpotqa_submission_format(tmp_path):
    questions = read_questions(write_records(tmp_path / "data.json", HOTPOT))
    result = submission(questions, [{"id": "h", "prediction": "Oslo", "units": [1]}])
    assert result == {"answer": {"h": "Oslo"}, "sp": {"h": [["Ann", 2]]}}


def test_score_applies_field_flags_without_importing_jax(tmp_path):
    argv = make_score_command(tmp_path, {"question": "?", "text": "Ann", "a": "Ann"}, {"1": "Ann"})
    argv += ["--context_field=text", "--answers_field=a"]
    program = f"import sys, longseq.cli.main as m; m.main({argv}); assert 'jax' not in sys.modules"
    assert json.loads(subprocess.check_output([sys.executable, "-c", program]))["f1"] == 100


@pytest.mark.parametrize(
    "record, predictions, message",
    [
        (make_squad_record("a"), [], "contains no predictions"),
        (make_squad_record("a"), [{"id": "q"}], "out.json:1: has no field 'prediction'"),
        (make_squad_record("a"), [{"other": "a"}], "'other', which is not in the data"),
        (make_squad_record("a"), [{"q": ["a"]}], "field 'q' must be a string"),
        (make_squad_record(None), [{"q": "a"}], "--answers_field"),
        (HOTPOT, [{"h": "Oslo"}], "has no field 'answer'"),
    ],
)
def test_score_rejects_invalid_input(tmp_path, record, predictions, message):
    assert message in run_cli_expect_error(*make_score_command(tmp_path, record, *predictions))
