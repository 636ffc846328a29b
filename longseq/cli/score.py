"""longseq score --task=qa --data=PATH --predictions=FILE

Scores saved predictions with the dataset's metric, without loading a model.
"""

from typing import Any

from absl import flags

from longseq.cli.model_flags import define_reader_flags, get_data_source, get_field_flags
from longseq.cli.parsing import parse_flags
from longseq.data.labels import PROBLEM_TYPES
from longseq.metrics.rouge import MODES, score_summaries


def run(argv: list[str]) -> dict[str, Any]:
    flag_values = flags.FlagValues()
    flags.DEFINE_enum("task", None, list(_SCORERS), "the task of the predictions", flag_values)
    flags.DEFINE_string("data", None, "the dataset with the reference labels", flag_values)
    flags.DEFINE_string(
        "predictions", None, "JSONL, or the dataset's submission format", flag_values
    )
    flags.DEFINE_enum("rouge", MODES[0], MODES, f"summarization: {', '.join(MODES)}", flag_values)
    help_text = "classification: by default inferred from the labels"
    flags.DEFINE_enum("problem_type", None, PROBLEM_TYPES, help_text, flag_values)
    define_reader_flags(flag_values)
    parse_flags(flag_values, argv, __doc__, "task", "data", "predictions")
    return _SCORERS[flag_values.task](flag_values)


def _score_summaries(flag_values: flags.FlagValues) -> dict[str, Any]:
    from longseq.data.summarization import read_articles, read_summaries

    references = read_articles(get_data_source(flag_values, flag_values.data)).get_references()
    return score_summaries(
        references, read_summaries(flag_values.predictions, references), flag_values.rouge
    )


def _score_answers(flag_values: flags.FlagValues) -> dict[str, Any]:
    from longseq.data.qa.readers import read_questions
    from longseq.metrics.qa import score
    from longseq.metrics.submissions import read_predictions

    questions = read_questions(flag_values.data, get_field_flags(flag_values), flag_values.encoding)
    return score(questions, read_predictions(flag_values.predictions, questions.layout))


def _score_labels(flag_values: flags.FlagValues) -> dict[str, Any]:
    from longseq.data.classification import read_labels
    from longseq.data.records import read_records
    from longseq.metrics.classification import score_predictions

    data = read_labels(get_data_source(flag_values, flag_values.data))
    return score_predictions(
        data, list(read_records(flag_values.predictions)), flag_values.problem_type
    )


_SCORERS = {
    "qa": _score_answers,
    "summarization": _score_summaries,
    "classification": _score_labels,
}
