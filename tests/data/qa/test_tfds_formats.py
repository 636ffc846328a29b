"""Synthetic examples, prepared by TFDS with the features of its catalogue's builders."""

import numpy as np
import pytest
import tensorflow_datasets as tfds

from longseq.data.qa.readers import read_questions
from tests.data.qa.samples import (
    PAGE,
    get_span_texts,
    load_questions,
    make_nq_annotation,
    make_nq_record,
)

Sequence = tfds.features.Sequence
TOKEN_SPAN_FEATURES = {"start_token": np.int64, "end_token": np.int64}


def make_text_features(*names):
    return {name: tfds.features.Text() for name in names}


@pytest.fixture
def load_tfds(prepare_tfds):
    return lambda *data: sorted(read_questions(prepare_tfds(*data)).questions, key=lambda x: x.id)


def test_squad_reads_spans_and_unanswerable_questions(load_tfds):
    answers = Sequence(make_text_features("text") | {"answer_start": np.int32})
    features = make_text_features("id", "context", "question") | {
        "answers": answers,
        "is_impossible": np.bool_,
    }
    record = {"context": "é Ann", "question": "?"}
    questions = load_tfds(
        features,
        record
        | {"id": "a", "answers": [{"text": "Ann", "answer_start": 2}], "is_impossible": False},
        record | {"id": "b", "answers": [], "is_impossible": True},
    )
    assert [(x.kind, x.spans) for x in questions] == [("span", ((2, 5),)), ("none", ())]


def test_triviaqa_yields_one_question_per_document(load_tfds):
    alias_features = {
        name: Sequence(tfds.features.Text()) for name in ("aliases", "normalized_aliases")
    }
    features = make_text_features("question", "question_id") | {
        "answer": make_text_features("value") | alias_features,
        "entity_pages": Sequence(make_text_features("filename", "title", "wiki_context")),
        "search_results": Sequence(make_text_features("filename", "title", "search_context")),
    }
    wikipedia = {
        "question": "?",
        "question_id": "t",
        "answer": {"value": "Ann", "aliases": ["Ann"], "normalized_aliases": ["ann"]},
        "entity_pages": [{"filename": "a", "title": "A", "wiki_context": "Ann"}],
        "search_results": [],
    }
    web = wikipedia | {"search_results": [{"filename": "b", "title": "B", "search_context": "x"}]}
    questions = load_tfds(features, wikipedia, web)
    assert [(x.id, get_span_texts(x, x.spans)) for x in questions] == [
        ("t--a", ["Ann"]),
        ("t--b", []),
    ]


@pytest.mark.parametrize("short", [[], [(2, 3), (4, 5)]])
def test_natural_questions_equals_simplified_format(load_tfds, tmp_path, short):
    answer_features = {
        "long_answer": TOKEN_SPAN_FEATURES,
        "short_answers": Sequence(TOKEN_SPAN_FEATURES | make_text_features("text")),
    }
    features = make_text_features("id") | {
        "document": {"tokens": Sequence(make_text_features("token"))},
        "question": make_text_features("text"),
        "annotations": Sequence(
            answer_features | {"yes_no_answer": tfds.features.ClassLabel(names=["NO", "YES"])}
        ),
    }
    annotations = [
        make_nq_annotation((1, 6), short),
        make_nq_annotation(),
        make_nq_annotation((1, 6), short[:1]),
    ]
    for entry in annotations:
        entry["short_answers"] = [x | {"text": "é"} for x in entry["short_answers"]]
    example = {
        "id": "7",
        "document": {"tokens": [{"token": token} for token in PAGE.split(" ")]},
        "question": {"text": "who sings"},
        "annotations": [x | {"yes_no_answer": -1} for x in annotations],
    }
    assert (
        load_tfds(features, example)
        == load_questions(tmp_path, make_nq_record(*annotations, id=7)).questions
    )


def test_natural_questions_long_t5_drops_null_answers(load_tfds):
    features = make_text_features("id", "context", "question") | {"all_answers": Sequence(np.str_)}
    record = {"context": "Ann", "question": "?"}
    questions = load_tfds(
        features,
        record | {"id": "a", "all_answers": ["Ann"]},
        record | {"id": "b", "all_answers": ["NULL"]},
    )
    assert [x.answers for x in questions] == [("Ann",), ()]
