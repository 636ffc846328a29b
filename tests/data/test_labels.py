import json

import numpy as np
import pandas as pd
import pytest

from longseq.data.classification import read_labels
from longseq.data.labels import LabelSchema, encode_targets, infer_schema
from longseq.data.records import DataSource
from longseq.errors import UserError

UNSET = LabelSchema()
MULTI_HOT = [[1, 0, 0], [0, 1, 1], [1, 0, 1]]


@pytest.fixture(params=["jsonl", "csv"])
def parse(request, tmp_path):
    """Saves a column of labels with pandas, and returns its schema and targets."""

    def parse_column(labels, configured=UNSET, source=UNSET, field="label"):
        path = tmp_path / f"a.{request.param}"
        frame = pd.DataFrame({"text": "x", field: pd.Series(labels, dtype=object)})
        if request.param == "csv":
            frame.to_csv(path, index=False)
        else:
            path.write_text("\n" + frame.to_json(orient="records", lines=True))
        data = read_labels(DataSource(str(path)))
        schema = infer_schema(data, configured, source)
        targets = encode_targets(data, schema)
        values, is_labelled = targets.values, targets.is_labelled
        return *schema, [
            x if y else None for x, y in zip(values.tolist(), is_labelled, strict=True)
        ]

    return parse_column


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (MULTI_HOT, "012"),
        (list(np.array(MULTI_HOT, float)), "012"),
        (np.array(MULTI_HOT, bool).tolist(), "012"),
        (["1 0 0", "0 1 1", "1 0 1"], "012"),
        (["[a]", "[b, c]", "[a,c]"], "abc"),
        ([[0], [1, 2], [2, 0]], "012"),
        ([["a"], ["b", "c"], ["A", "c"]], "abc"),
        ([np.array(x) for x in (["a"], ["b", "c"], ["a", "c"])], "abc"),
        ([dict(zip("abc", row, strict=True)) for row in MULTI_HOT], "abc"),
        (["a", {"choices": ["b", "c"]}, {"choices": ["a", "c"]}], "abc"),
        ([[{"name": x} for x in row] for row in ("a", "bc", "ac")], "abc"),
    ],
)
@pytest.mark.parametrize("field", ["label", "labels"])
def test_multi_label_forms(parse, labels, names, field):
    assert parse(labels, field=field) == ("multi_label", tuple(names), MULTI_HOT)


def test_delimited_labels(parse):
    assert parse(["a", "b", "a|b"]) == ("multi_label", ("a", "b"), [[1, 0], [0, 1], [1, 1]])
    assert parse(["Oil, gas", "C#"])[:2] == ("single_label", ("C#", "Oil, gas"))
    assert parse(["a", "b; c", "a;c"], LabelSchema("multi_label"))[2] == MULTI_HOT


def test_vector_labels_are_named_by_index(parse):
    names = "z", "y", "x"
    assert parse(MULTI_HOT, LabelSchema(labels=names)) == ("multi_label", names, MULTI_HOT)
    assert parse([[0, 1], [1, 0]]) == ("single_label", ("0", "1"), [[0, 1], [1, 0]])


@pytest.mark.parametrize("missing", ["NA", " ", None, float("nan")])
def test_case_variants_are_merged_and_missing_labels_skipped(parse, missing):
    expected = [[0, 1]] * 3 + [[1, 0]] * 2 + [None]
    result = parse(["Pos", "pos ", "POS", "neg", " neg", missing])
    assert result == ("single_label", ("neg", "pos"), expected)


def test_minus_one_is_missing_marker_or_class(parse):
    assert parse([0, 1] * 3 + [-1])[1:] == (("0", "1"), [[1, 0], [0, 1]] * 3 + [None])
    assert parse([1, -1, 1])[1] == ("-1", "1")
    assert parse([0, 1, -1], LabelSchema(labels=("-1", "0", "1")))[2][2] == [1, 0, 0]
    assert parse([0, 1, -1], LabelSchema(labels=("0", "1")))[2][2] is None


def test_float_labels_infer_regression(parse):
    assert parse([0.5, -1, 3.0, None]) == ("regression", ("score",), [[0.5], [-1], [3], None])
    assert parse([[0.5, 1], [2, 3]]) == ("regression", ("0", "1"), [[0.5, 1], [2, 3]])
    assert parse(["0,5", 2, -1, 0], LabelSchema("regression"))[2] == [[0.5], [2], [-1], [0]]
    assert parse([[3, 4, 4], [2, 2, 1]], LabelSchema("regression"))[2] == [[3, 4, 4], [2, 2, 1]]
    with pytest.raises(UserError, match="regression needs a number, got '1,200'"):
        parse(["1,200", 950.5], LabelSchema("regression"))
    assert parse([{"label": 0}, {"label": 2}, "(none)"])[:2] == (
        "single_label",
        ("(none)", "0", "2"),
    )
    assert parse(["038.9", "250.1"])[0] == "single_label"
    assert parse([10, 2, 2])[:2] == ("single_label", ("2", "10"))


def test_integer_labels_index_source_classes(parse):
    source = LabelSchema("single_label", ("yes", "no"))
    assert parse([1, 0], source=source) == (*source, [[0, 1], [1, 0]])
    assert parse([1, 0], source=source._replace(labels=("a", "b", "c")))[1] == ("0", "1")
    reranker = LabelSchema("multi_label", ("LABEL_0",))
    assert parse([1, 0], source=reranker) == (*reranker, [[1], [0]])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, -1], ":4: the label '-1' may be a class"),
        (["EU", "NA", "AS"], ":3: the label 'NA' may be a class"),
        (list(range(40, 60)), "Set task.problem_type to regression or single_label"),
        ([0.5, 1.5, "?", 2.5], r":4: the label '\?' is not a number"),
        ([f"{x}%" for x in range(12)], "regression or single_label"),
        ([[1, -1, -1], [-1, 1, 1]], "must hold only 0 and 1"),
        ([[1, None, 0]], "has a missing value"),
        ([{"a": 3.5, "b": 2.0}], "cannot find a label"),
        (["0,5", "1,5"], "Set task.problem_type to regression or multi_label"),
        ([["B-PER", "I-PER", "O"], ["O"]], ":2: .* token classification"),
        (["B-PER O", "O O O"], "token classification"),
        ([[0, 0, 3, 4], [0, 0]], "token classification"),
        ([[[0, 5, "PER"]]], "token classification"),
        ([[1, 0, 0], [1, 0, 1], [0, 1], [1], [0]], ":2: has a vector of 3 labels"),
        ([None, ""], "has no field 'label' with a label"),
    ],
)
def test_ambiguous_labels_are_rejected(parse, labels, message):
    with pytest.raises(UserError, match=message):
        parse(labels)


def read_records(write_file, *records):
    return read_labels(DataSource(write_file("a.json", json.dumps(records))))


def test_label_studio_export(write_file):
    def make_task(id_, *choices):
        annotations = [
            {"result": [{"value": {"choices": [x]}, "type": "choices"}]} for x in choices
        ]
        return {"id": id_, "data": {"text": "x"}, "annotations": annotations}

    data = read_records(write_file, make_task(7, "a", "a"), make_task(9, "b"), make_task(4))
    assert (data.ids, data.labels) == (["7", "9", "4"], [("a",), ("b",), None])
    with pytest.raises(UserError, match="annotations disagree"):
        read_records(write_file, make_task(7, "a", "b"))


def test_prodigy_rejection_is_not_a_positive_label(write_file):
    answers = "accept", "reject", "ignore"
    data = read_records(
        write_file, *({"text": "x", "label": "a", "answer": x, "_task_hash": 1} for x in answers)
    )
    assert data.labels == [("a",), (), None]
