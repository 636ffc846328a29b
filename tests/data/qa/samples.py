"""Synthetic records in every QA format, and paths of samples from the released data sets."""

import gzip
import json
from pathlib import Path

import pytest

from longseq.data.qa.readers import read_questions

SAMPLE_DIRECTORY = Path(__file__).parents[4] / "shared" / "data"
CONTEXT = " Cafe\u0301s\r\nline the Seine in Paris.\u2028Rome lies on the Tiber."
QUESTIONS = [
    ("q1", "Which city?", "Paris"),
    ("q2", "Which river?", "Tiber"),
    ("q3", "And?", "Rome"),
]
HOTPOT = {
    "_id": "h",
    "question": "Where was Ann born?",
    "answer": "Oslo",
    "context": [["Ann", ["Ann sings.", " ", "She is from Oslo."]], ["Oslo", ["A city.", " Cold."]]],
    "supporting_facts": [["Ann", 2], ["Oslo", 0]],
}
WIKIHOP = {
    "id": "w",
    "query": "country_of_origin tea_cup",
    "candidates": ["china", "south china", "peru"],
    "supports": ["Tea is from South China.", "China is large."],
    "answer": "china",
}
#       0     1   2   3     4    5       6    7   8      9     10       11  12  13
PAGE = "Title <P> Ann\xa0B sings well </P> <Ul> <Li> Oslo </Li> </Ul> <P> </P> end"
CANDIDATES = [(1, 6, True), (6, 11, True), (7, 10, False), (11, 13, True)]


def get_sample_path(name):
    if not SAMPLE_DIRECTORY.is_dir():
        pytest.skip(f"{SAMPLE_DIRECTORY} does not exist")
    return str(SAMPLE_DIRECTORY / name)


def write_records(file, *records):
    file.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    file.write_bytes(gzip.compress(text) if file.suffix == ".gz" else text)
    return str(file)


def load_questions(directory, *records, fields=None):
    return read_questions(write_records(directory / "data.jsonl", *records), fields)


def make_squad_record(answers, id="q", context=CONTEXT, question="Which?"):
    return {"id": id, "question": question, "context": context, "answers": answers}


def make_token_span(start, end):
    return {"start_token": start, "end_token": end}


def make_nq_annotation(long=(-1, -1), short=(), yes_no_answer="NONE"):
    spans = [make_token_span(*span) for span in short]
    return {
        "long_answer": make_token_span(*long),
        "short_answers": spans,
        "yes_no_answer": yes_no_answer,
    }


def make_nq_record(*annotations, id=-(2**63) + 1):
    return {
        "example_id": id,
        "question_text": "who sings",
        "document_text": PAGE,
        "long_answer_candidates": [
            make_token_span(a, b) | {"top_level": top} for a, b, top in CANDIDATES
        ],
        "annotations": list(annotations),
    }


def drop_fields(record, *fields):
    return {name: value for name, value in record.items() if name not in fields}


def get_span_texts(question, spans):
    return [question.context[start:end] for start, end in spans]
