import json
from pathlib import Path

import pytest

from longseq.data.qa.natural_questions import find_top_level_blocks
from longseq.data.qa.readers import read_questions
from longseq.metrics.qa import score
from tests.data.qa.samples import get_sample_path


def make_gold_prediction(question):
    """Slices the answer from the context, so that an incorrect span lowers the score."""
    prediction = {"id": question.id, "units": list(question.gold_units)}
    if question.kind != "span":
        return prediction | {"prediction": question.kind.replace("none", "")}
    start, end = question.spans[0]
    return prediction | {"prediction": question.context[start:end], "start": start, "end": end}


@pytest.mark.parametrize(
    "name, format_name, question_count, repaired_count",
    [
        ("squad_v2/dev-v2.0-half.json.gz", "squad", 6078, 0),
        ("covid_qa/200423_covidQA.json.gz", "squad", 1380, 234),
        ("xquad/xquad.zh.json", "squad", 1190, 0),
        ("hotpotqa", "hotpotqa", 103, 0),
        ("triviaqa/qa/wikipedia-*.json", "triviaqa", 6, 0),
        ("triviaqa/qa/web-*.json", "triviaqa", 12, 0),
        ("natural_questions", "natural_questions", 2, 0),
        ("wikihop", "wikihop", 2, 0),
    ],
)
def test_gold_spans_score_100(name, format_name, question_count, repaired_count):
    questions = read_questions(get_sample_path(name))
    assert (questions.layout, len(questions), questions.repaired) == (
        format_name,
        question_count,
        repaired_count,
    )
    result = score(questions, list(map(make_gold_prediction, questions.questions)))
    values = {result[x] for x in result if x.endswith(("f1", "exact_match"))}
    assert values == {100}, result


@pytest.mark.parametrize("split", ["train", "dev"])
def test_top_level_blocks_include_released_candidates(split):
    record = json.loads(
        Path(get_sample_path(f"natural_questions/{split}_sample.jsonl")).read_bytes()
    )
    released = [x for x in record["long_answer_candidates"] if x["top_level"]]
    blocks = find_top_level_blocks(record["document_text"].split(" "))
    assert set(blocks) >= {(x["start_token"], x["end_token"]) for x in released}
