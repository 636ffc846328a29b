"""Writes and reads QA predictions in the submission format of the official scorer."""

from collections.abc import Sequence
from typing import Any

from longseq.data.qa.question import Question, QuestionSet
from longseq.data.record import get_string, has_field
from longseq.data.records import read_records
from longseq.errors import UserError
from longseq.metrics.qa import QA_METRICS, align_predictions, make_prediction_record
from longseq.metrics.qa_base import Prediction


def format_units(question: Question, prediction: Prediction) -> dict[str, Any]:
    """Converts unit indices and character offsets to the format's submission fields."""
    record = make_prediction_record(question.id, prediction)
    return QA_METRICS[question.layout].format_units(question, record)


def submission(questions: QuestionSet, predictions: Sequence[Prediction]) -> Any:
    """Builds the JSON-serializable input of the official scorer."""
    aligned = zip(questions.questions, align_predictions(questions, predictions), strict=True)
    pairs = [(question, record) for question, record in aligned if record is not None]
    return QA_METRICS[questions.layout].build_submission(pairs)


def read_predictions(path: str, format_name: str) -> list[Prediction]:
    """Reads records with `id` and `prediction`, or a submission file of `format_name`."""
    records = list(read_records(path))
    if len(records) == 1 and not any(has_field(records[0], x) for x in ("id", "prediction")):
        predictions = QA_METRICS[format_name].parse_submission(records[0])
    else:
        predictions = [
            x.fields | {"id": get_string(x, "id"), "prediction": get_string(x, "prediction")}
            for x in records
        ]
    if not predictions:
        raise UserError(f"{path}: contains no predictions")
    return predictions
