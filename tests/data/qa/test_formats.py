import pytest

from longseq.data.qa.readers import read_questions
from longseq.errors import UserError
from tests.data.qa.samples import (
    HOTPOT,
    PAGE,
    WIKIHOP,
    drop_fields,
    get_span_texts,
    load_questions,
    make_nq_annotation,
    make_nq_record,
    write_records,
)


def test_hotpotqa_release_and_hugging_face_formats_match(tmp_path):
    [question] = load_questions(tmp_path, [HOTPOT]).questions
    assert question.context == "Ann\nAnn sings. She is from Oslo.\n\nOslo\nA city. Cold."
    assert get_span_texts(question, question.units) == [
        "Ann sings.",
        "She is from Oslo.",
        "A city.",
        "Cold.",
    ]
    assert (question.gold_units, get_span_texts(question, question.spans)) == ((1, 2), ["Oslo"] * 2)
    assert not question.selects_one_unit
    titles, sentences = zip(*HOTPOT["context"], strict=True)
    columns = drop_fields(HOTPOT, "_id") | {
        "id": "h",
        "context": {"title": titles, "sentences": sentences},
        "supporting_facts": {"title": ["Ann", "Oslo"], "sent_id": [2, 0]},
    }
    assert load_questions(tmp_path, columns).questions == [question]
    assert load_questions(tmp_path, HOTPOT | {"answer": "no"}).questions[0].kind == "no"
    [unlabelled] = load_questions(
        tmp_path, drop_fields(HOTPOT, "answer", "supporting_facts")
    ).questions
    assert (unlabelled.answers, unlabelled.units) == (None, question.units)


def test_wikihop_candidates_have_mentions(tmp_path):
    [question] = load_questions(tmp_path, [WIKIHOP]).questions
    assert question.question == "country of origin tea_cup"
    assert {text: get_span_texts(question, spans) for text, spans in question.choices} == {
        "china": ["china", "China", "China"],
        "south china": ["south china", "South China"],
        "peru": ["peru"],
    }
    assert question.spans == question.choices[0][1]


def test_mrqa_repairs_incorrect_spans(tmp_path):
    detected = [{"text": "us", "char_spans": [[0, 3]]}, {"text": "Peru", "char_spans": [[10, 13]]}]
    record = {"qid": "m", "question": "?", "answers": ["us"], "detected_answers": detected}
    questions = load_questions(tmp_path, {"context": "U.S. and Peru", "qas": [record]})
    assert (questions.questions[0].spans, questions.repaired) == (((0, 4), (9, 13)), 1)


def test_natural_questions_simplified_and_original_formats_match(tmp_path):
    record = make_nq_record(make_nq_annotation((7, 10), [(8, 9)]))
    [question] = load_questions(tmp_path, record).questions
    assert question.id == "-9223372036854775807"
    assert question.context == "Title\nAnn\xa0B sings well\nOslo\nend"
    assert get_span_texts(question, question.units) == ["Ann\xa0B sings well", "Oslo"]
    assert (question.gold_units, get_span_texts(question, question.spans)) == ((1,), ["Oslo"])
    assert question.selects_one_unit
    words = [{"token": word, "html_token": word[0] == "<"} for word in PAGE.split(" ")]
    original = drop_fields(record, "document_text") | {"document_tokens": words}
    assert load_questions(tmp_path, original).questions == [question]
    assert load_questions(tmp_path, drop_fields(record, "annotations")).questions[0].answers is None


@pytest.mark.parametrize(
    "annotations, kind, answers, gold_units",
    [
        ([make_nq_annotation((1, 6), [(2, 3)])], "none", (), ()),
        ([make_nq_annotation((1, 6), [(2, 3)]), make_nq_annotation((1, 6))], "none", (), (0,)),
        ([make_nq_annotation((1, 6), yes_no_answer="YES")] * 2, "yes", ("yes",), (0,)),
        ([make_nq_annotation((1, 6), [(3, 5)])] * 2, "span", ("sings well",), (0,)),
    ],
)
def test_natural_questions_requires_two_annotations(
    tmp_path, annotations, kind, answers, gold_units
):
    [question] = load_questions(
        tmp_path, make_nq_record(*annotations, *[make_nq_annotation()] * (5 - len(annotations)))
    ).questions
    assert (question.kind, question.answers, question.gold_units) == (kind, answers, gold_units)


def load_triviaqa(directory, domain, name="a.txt", **changes):
    for relative_path, text in (
        ("wikipedia/a.txt", "NYC is New York City."),
        ("web/1/b.txt", "In nyc."),
    ):
        (directory / "evidence" / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / "evidence" / relative_path).write_text(text)
    answer = {"Value": "NYC", "Aliases": ["New York City"], "NormalizedAliases": ["nyc"]}
    item = {
        "QuestionId": "t",
        "Question": "Where?",
        "QuestionPartOfVerifiedEval": True,
        "Answer": answer | {"HumanAnswers": ["Gotham"]},
        "EntityPages": [{"Filename": name, "Title": "A", "DocPartOfVerifiedEval": False}],
        "SearchResults": [{"Filename": "1/b.txt", "Title": "B", "DocPartOfVerifiedEval": True}],
    }
    release = {"Data": [item], "Domain": domain} | changes
    return read_questions(write_records(directory / "qa" / "dev.json", release)).questions


def test_triviaqa_reads_evidence_files(tmp_path):
    [question] = load_triviaqa(tmp_path, "Wikipedia")
    assert question.context == "A\nNYC is New York City.\n\nB\nIn nyc."
    assert get_span_texts(question, question.spans) == ["NYC", "New York City", "nyc"]
    assert (question.id, question.answers) == ("t", ("nyc", "Gotham"))
    assert [x.id for x in load_triviaqa(tmp_path, "Web")] == ["t--a.txt", "t--1/b.txt"]
    assert [x.id for x in load_triviaqa(tmp_path, "Web", VerifiedEval=True)] == ["t--1/b.txt"]


@pytest.mark.parametrize("name, message", [("c.txt", "c.txt is missing"), ("../a", "inside the")])
def test_triviaqa_rejects_invalid_evidence_path(tmp_path, name, message):
    with pytest.raises(UserError, match=rf"Data\[0\] > EntityPages\[0\].*{message}"):
        load_triviaqa(tmp_path, "Web", name)


def test_quasar_joins_files_on_uid(tmp_path):
    records = [{"uid": uid, "question": "?", "answer": "tea", "tags": []} for uid in "ab"]
    passages = [{"uid": "b", "contexts": []}, {"uid": "a", "contexts": [[2.5, "Tea"], [1, "x"]]}]
    questions = write_records(tmp_path / "questions/dev_questions.json.gz", *records)
    with pytest.raises(UserError, match=r"requires dev_contexts\.json"):
        read_questions(questions)
    contexts = tmp_path / "contexts/short/dev_contexts.json.gz"
    for path in write_records(contexts, *passages), questions, str(tmp_path):
        actual = [(x.id, x.context, x.spans) for x in read_questions(path).questions]
        assert actual == [("a", "Tea\n\nx", ((0, 3),)), ("b", "", ())]
    write_records(contexts, passages[0])
    with pytest.raises(UserError, match="question 'a' is not in"):
        read_questions(questions)


@pytest.mark.parametrize(
    "record, message",
    [
        (drop_fields(HOTPOT, "supporting_facts"), "has no field 'supporting_facts'"),
        (drop_fields(HOTPOT, "context"), "has no field 'context'"),
        (HOTPOT | {"context": [["Ann"]]}, r"context\[0\]: expected \[title, sentences\]"),
        (drop_fields(WIKIHOP, "supports"), "has no field 'supports'"),
        (WIKIHOP | {"answer": "chile"}, "one of the candidates"),
        (drop_fields(make_nq_record(), "document_text"), "has no field 'document_text'"),
        (make_nq_record(make_nq_annotation((1, 99))), "tokens 1 to 99 are not a span"),
        (make_nq_record(make_nq_annotation(yes_no_answer="MAYBE")), "YES, NO or NONE"),
    ],
)
def test_read_questions_rejects_invalid_records(tmp_path, record, message):
    with pytest.raises(UserError, match=f"data.jsonl:1.*{message}"):
        load_questions(tmp_path, record)
