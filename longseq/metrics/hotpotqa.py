"""HotpotQA's answer, supporting-fact and joint scores, and its submission file."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from longseq.data.qa.hotpotqa import Fact, read_facts
from longseq.data.qa.question import Question
from longseq.data.record import Record, get_record, get_string, has_field
from longseq.metrics.qa_base import (
    Match,
    Prediction,
    QAMetric,
    compute_overlap,
    get_unit_indices,
    match_tokens,
    tokenize_answer,
)


class HotpotQAMetric(QAMetric):
    def match_answer(self, answer: str, reference: str) -> Match:
        predicted, gold = tokenize_answer(answer), tokenize_answer(reference)
        is_yes_no = any(x in (["yes"], ["no"], ["noanswer"]) for x in (predicted, gold))
        return Match(0, 0, 0) if is_yes_no and predicted != gold else match_tokens(predicted, gold)

    def score_question(self, question: Question, prediction: Record) -> dict[str, float]:
        text = get_string(prediction, "prediction")
        matches = [self.match_answer(text, reference) for reference in question.answers or ()]
        answer_match = max(matches, key=lambda match: (match.exact, match.f1))
        predicted_facts = Counter(set(_get_predicted_facts(question, prediction)))
        fact_match = compute_overlap(predicted_facts, Counter(set(question.extra.gold)))
        joint_match = Match(*(x * y for x, y in zip(answer_match, fact_match, strict=True)))
        scores: dict[str, float] = {}
        for prefix, match in ("", answer_match), ("sp_", fact_match), ("joint_", joint_match):
            scores |= {
                f"{prefix}f1": match.f1,
                f"{prefix}exact_match": match.exact,
                f"{prefix}precision": match.precision,
                f"{prefix}recall": match.recall,
            }
        return scores

    def format_units(self, question: Question, prediction: Record) -> dict[str, Any]:
        return {"supporting_facts": [list(x) for x in _get_predicted_facts(question, prediction)]}

    def build_submission(self, pairs: Sequence[tuple[Question, Record]]) -> Any:
        answers = super().build_submission(pairs)
        facts = {x.id: self.format_units(x, record)["supporting_facts"] for x, record in pairs}
        return {"answer": answers, "sp": facts}

    def parse_submission(self, record: Record) -> list[Prediction]:
        answers = get_record(record, "answer")
        facts = get_record(record, "sp").fields if has_field(record, "sp") else {}
        return [
            {
                "id": id_,
                "prediction": get_string(answers, id_) if id_ in answers.fields else "",
                "supporting_facts": facts.get(id_, []),
            }
            for id_ in answers.fields | facts
        ]


def _get_predicted_facts(question: Question, prediction: Record) -> list[Fact]:
    if has_field(prediction, "supporting_facts"):
        return list(read_facts(prediction, "supporting_facts"))
    return [question.extra.unit_facts[index] for index in get_unit_indices(question, prediction)]
