import pyarrow
import pyarrow.parquet
import pytest

from longseq.data.qa.question import Question
from longseq.data.qa.readers import read_questions
from longseq.errors import UserError
from tests.data.qa.samples import (
    CONTEXT,
    HOTPOT,
    QUESTIONS,
    drop_fields,
    get_span_texts,
    load_questions,
    make_squad_record,
    write_records,
)

PARIS_START = CONTEXT.index("Paris")


def make_answer(text, start=None):
    return {"text": text, "answer_start": CONTEXT.index(text) if start is None else start}


def make_nested_squad(*qas):
    return {"data": [{"paragraphs": [{"context": CONTEXT, "qas": list(qas)}]}]}


def test_squad_variants_yield_equal_questions(tmp_path):
    rows, qas, mrqa, expected = [], [], [], []
    for id, question, text in QUESTIONS:
        start, end = CONTEXT.index(text), CONTEXT.index(text) + len(text)
        rows.append(
            make_squad_record({"text": [text], "answer_start": [start]}, id, question=question)
        )
        qas.append({"id": id, "question": question, "answers": [make_answer(text)]})
        detected = [{"text": text, "char_spans": [[start, end - 1]]}]
        mrqa.append(
            {"qid": id, "question": question, "answers": [text], "detected_answers": detected}
        )
        expected.append(Question(id, question, CONTEXT, answers=(text,), spans=((start, end),)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "flat.parquet")
    write_records(tmp_path / "nested.json", make_nested_squad(*qas))
    write_records(tmp_path / "flat.json", *rows)
    write_records(tmp_path / "wrapped.json", {"version": "1", "data": rows})
    write_records(tmp_path / "mrqa.jsonl.gz", {"header": {}}, {"context": CONTEXT, "qas": mrqa})
    question_sets = [read_questions(str(file)) for file in tmp_path.iterdir()]
    assert [(x.questions, x.repaired) for x in question_sets] == [(expected, 0)] * 5
    assert len({x.digest for x in question_sets}) == 1
    assert all(x.questions[0].context is x.questions[2].context for x in question_sets)


@pytest.mark.parametrize(
    "answers",
    [
        "Paris",
        ["Paris", "Paris", ""],
        [make_answer("Paris")],
        make_answer("Paris"),
        {"text": ["Paris"]},
        [make_answer("Paris", -1)],
        [make_answer("Paris", float(PARIS_START))],
        '{"text": ["Paris"]}',
        '["Paris"]',
    ],
)
def test_answers_field_accepts_all_encodings(tmp_path, answers):
    [question] = load_questions(tmp_path, make_squad_record(answers)).questions
    assert (question.answers, question.spans) == (("Paris",), ((PARIS_START, PARIS_START + 5),))


@pytest.mark.parametrize(
    "record, answers, kind",
    [
        (make_squad_record([]), (), "none"),
        (make_squad_record(""), (), "none"),
        (make_squad_record({"text": [], "answer_start": []}), (), "none"),
        (
            make_squad_record(None)
            | {"is_impossible": True, "plausible_answers": [make_answer("Rome")]},
            (),
            "none",
        ),
        (drop_fields(make_squad_record([]), "answers"), None, "span"),
        (make_squad_record("Lima"), ("Lima",), "span"),
        (make_squad_record(1999, context=""), ("1999",), "span"),
    ],
)
def test_answer_type_without_span(tmp_path, record, answers, kind):
    [question] = load_questions(tmp_path, record).questions
    assert (question.answers, question.kind, question.spans) == (answers, kind, ())


def test_incorrect_offset_is_repaired_and_logged(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, x: caplog.handler.emit(x))
    loaded = load_questions(
        tmp_path,
        make_squad_record([make_answer("Paris", 2)], "shifted", "a\r\nParis, far from Paris"),
    )
    assert (loaded.questions[0].spans, loaded.repaired) == (((3, 8),), 1)
    assert "repaired 1 answer offsets, in questions shifted" in caplog.text


def test_span_excludes_whitespace(tmp_path):
    loaded = load_questions(tmp_path, make_squad_record([make_answer(" Paris")]))
    assert (get_span_texts(loaded.questions[0], loaded.questions[0].spans), loaded.repaired) == (
        ["Paris"],
        0,
    )


def test_field_overrides_and_default_ids(tmp_path):
    (tmp_path / "a.csv").write_text("Q;Text;A;answer_start\nWho?;Ann or Ann;Ann;7\nWho?;Bo;;\n")
    loaded = read_questions(str(tmp_path), {"question": "q", "context": "text", "answers": "a"})
    assert [(x.id, x.spans) for x in loaded.questions] == [("1", ((7, 10),)), ("2", ())]
    with pytest.raises(UserError, match=r"a\.csv:2: has no field 'b'"):
        read_questions(str(tmp_path), {"question": "q", "context": "text", "answers": "b"})


def test_duplicate_id_merges_references(tmp_path):
    [question] = load_questions(
        tmp_path, make_squad_record("Paris", 2**63 - 1), make_squad_record("Rome", 2**63 - 1)
    ).questions
    assert question.id == "9223372036854775807"
    assert list(question.answers) == get_span_texts(question, question.spans) == ["Paris", "Rome"]


def test_digest_depends_on_content(tmp_path):
    rows = (
        make_squad_record("Rome"),
        make_squad_record("Paris"),
        make_squad_record("Rome", "b"),
        make_squad_record("Rome", context=CONTEXT + "!"),
    )
    assert len({load_questions(tmp_path, record).digest for record in rows}) == 4


@pytest.mark.parametrize(
    "records, message",
    [
        (
            [make_squad_record("a"), drop_fields(make_squad_record("a", "b"), "question")],
            r"jsonl:2: has no field 'question'",
        ),
        ([drop_fields(make_squad_record("a"), "context")], r"jsonl:1: has no field 'context'"),
        (
            [make_squad_record("a"), drop_fields(make_squad_record("a", "b"), "answers")],
            r"jsonl:2: has no field 'answers'",
        ),
        (
            [drop_fields(make_squad_record("a", "b"), "answers"), make_squad_record("a")],
            r"jsonl:1: has no field 'answers'",
        ),
        (
            [make_nested_squad({"id": 1})],
            r"data\[0\] > paragraphs\[0\] > qas\[0\]: has no field 'question'",
        ),
        ([make_squad_record([{"answer_start": 0}])], r"answers\[0\]: has no field 'text'"),
        (
            [make_squad_record([make_answer("Lima", 3)])],
            "'Lima' of question 'q' is not at character 3",
        ),
        ([make_squad_record([make_answer("Paris", 1.5)])], "'answer_start' must be an integer"),
        ([make_squad_record({"text": ["a"], "answer_start": []})], "equally long lists"),
        ([make_squad_record("{'text': ['Paris'")], "a valid list or dict"),
        (
            [make_squad_record("Paris") | {"is_impossible": True}],
            "has answers, but is_impossible=true",
        ),
        ([make_squad_record("", "Total", "", "")], "'question' must be a non-blank string, got ''"),
        ([make_squad_record("a", 1e19)], "'id' must be a string or an integer"),
        ([make_squad_record("a", context=None)], "'context' must be a string, got null"),
        (
            [make_squad_record("a"), make_squad_record("a", question="?")],
            r":2: repeats the id 'q' of .*:1, with a different q",
        ),
        ([make_squad_record("a"), make_squad_record([])], "with different labels"),
        ([make_squad_record("a"), HOTPOT], ":2: field 'context' must be a string"),
        ([{"data": []}], "contains no questions"),
        ([], "contains no questions"),
    ],
)
def test_read_questions_rejects_invalid_records(tmp_path, records, message):
    with pytest.raises(UserError, match=message):
        load_questions(tmp_path, *records)


def test_read_questions_rejects_mixed_directory(tmp_path):
    write_records(tmp_path / "a.json", make_squad_record("a"))
    write_records(tmp_path / "b.json", [HOTPOT])
    with pytest.raises(UserError, match=r"b\.json.* is hotpotqa data, but .*a\.json:1 is squad"):
        read_questions(str(tmp_path))
    (tmp_path / "b.json").unlink()
    (tmp_path / "notes").write_text("Free.")
    with pytest.raises(UserError, match="notes: is neither JSON"):
        read_questions(str(tmp_path))
