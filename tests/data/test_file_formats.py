"""Files and directories as pandas, Excel, the datasets library and archivers write them."""

import json
import tarfile
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from longseq.data.documents import read_documents
from longseq.data.literals import parse_container
from longseq.data.qa.readers import read_questions
from longseq.data.records import DataSource
from longseq.data.summarization import read_articles
from longseq.errors import UserError
from longseq.metrics.qa import score

ROWS = [
    ("Un café très “fort”, déjà froid.", "pos"),
    ('He said "no"\nand left.', "neg"),
    ("The plot makes no sense.", "neg"),
]
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])


def read_rows(path, **options):
    records = DataSource(str(path), **options).read_records()
    return [(record.get_document("text"), record.get_value("label")) for record in records]


def write_titled_csv(path, title):
    path.write_text(title + FRAME.to_csv(index=False))


def write_saved_dataset(directory):
    """The layout of `Dataset.save_to_disk`."""
    directory.mkdir(parents=True)
    table = pa.Table.from_pandas(FRAME)
    for name in "data-00000-of-00001.arrow", "cache-0a1b.arrow":
        with pa.ipc.new_stream(directory / name, table.schema) as writer:
            writer.write_table(table)
    for name in "dataset_info.json", "state.json":
        (directory / name).write_text('{"features": {}}')


WRITERS = {
    **{f"a.csv.{x}": FRAME.to_csv for x in ("gz", "bz2", "xz", "zip", "tar", "tar.gz")},
    "a.csv.zst": lambda path: path.write_bytes(zstd.compress(FRAME.to_csv().encode())),
    **{
        f"{x}.json": lambda path, orient=x: FRAME.to_json(path, orient=orient)
        for x in ("columns", "index", "split", "table", "records")
    },
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "a.feather": FRAME.to_feather,
    "a.xlsx": FRAME.to_excel,
    "offset.xlsx": lambda path: FRAME.to_excel(path, startrow=2, startcol=1, index=False),
    "a.tsv": lambda path: FRAME.to_csv(path, sep="\t"),
    "ansi.csv": lambda path: FRAME.to_csv(path, sep=";", encoding="cp1252"),
    "unicode.txt": lambda path: FRAME.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "commas.txt": FRAME.to_csv,
    "title.csv": lambda path: write_titled_csv(path, "Reviews; January\n\n"),
    "padded title.csv": lambda path: write_titled_csv(path, "Summary,\nExported today,\n,\n"),
    "saved": write_saved_dataset,
}


@pytest.mark.parametrize("name", WRITERS)
def test_format_round_trips_rows(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read_rows(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Отличный фильм, смотрел два раза.", "cp1251"), ("良い映画でした。", "cp932")],
)
def test_detects_non_western_code_page(write_file, text, encoding):
    assert read_rows(write_file("a.csv", f'text,label\n"{text}",a\n'.encode(encoding))) == [
        (text, "a")
    ]


def test_encoding_overrides_detection(write_file):
    path = write_file("a.csv", "text,label\nA café,a\n".encode("mac_roman"))
    assert read_rows(path, encoding="mac_roman") == [("A café", "a")]
    with pytest.raises(UserError, match=r"a.csv:2: is not UTF-8 text"):
        read_rows(path, encoding="utf-8")
    with pytest.raises(UserError, match="'rot13' is not a text encoding"):
        read_rows(path, encoding="rot13")


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=30))
def test_valid_utf8_is_never_read_as_another_encoding(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "utf8.txt").write_bytes(text.encode())
    assert "".join(DataSource(str(path)).find_files()[0].read_blocks()) == text


@pytest.mark.parametrize(
    "texts",
    [
        ["Fine.", '"It drags.', "Superb.", 'It moved me."', "Dull."],
        ['"Never closed', "Fine."],
        ['"Yes"', 'He said "no"'],
    ],
)
def test_unquoted_tsv_keeps_each_line(write_file, texts):
    path = write_file("a.tsv", "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
    assert read_rows(path) == [(text, "x") for text in texts]


def test_table_with_unknown_columns_is_not_one_document(write_file):
    with pytest.raises(UserError, match="has no field 'text'; its fields are: 'review', 'stars'"):
        read_rows(write_file("a.txt", "review\tstars\nFine\t4\n"))


def test_prose_starting_with_field_name_is_one_document(write_file):
    [record] = DataSource(write_file("a.txt", "Text, images, sound\nall, of, it\n")).read_records()
    assert record.fields == {"id": "a.txt", "text": "Text, images, sound\nall, of, it\n"}


def test_quoted_cell_is_not_a_header(write_file):
    records = DataSource(write_file("a.csv", 'text\na\n"Summary, in short"\n')).read_records()
    assert [record.fields for record in records] == [{"text": "a"}, {"text": "Summary, in short"}]


def test_model_field_name_is_used_if_any_record_has_it(write_file):
    source = DataSource(write_file("a.jsonl", '{"label": 0}\n{"label": 0, "topic": 1}'))
    assert source.with_default_fields({"label": "topic", "text": "body"}).fields == {
        "label": "topic"
    }


def test_directory_skips_metadata_and_run_outputs(write_file, tmp_path):
    write_file("run/inputs.json", '{"format_version": 1, "digests": {}}')
    outputs = "config.json", "metrics.jsonl", "checkpoints/1/d", "model/longseq.json"
    for name in "README.md", "a/dataset_info.json", "_SUCCESS", *(f"run/{x}" for x in outputs):
        write_file(name, "not data")
    for name in "a/state.txt", "b/model/10.txt", "b/state.json", "run/2.txt":
        write_file(name, '{"text": "data"}' if "json" in name else "data")
    ids = [record.fields.get("id") for record in DataSource(str(tmp_path)).read_records()]
    assert ids == ["a/state.txt", "b/model/10.txt", None, "run/2.txt"]
    assert len(DataSource(f"{tmp_path}/*.md").find_files()) == 1


def test_dataset_dict_is_not_read_as_one_split(tmp_path):
    for split in "train", "test":
        write_saved_dataset(tmp_path / split)
    (tmp_path / "dataset_dict.json").write_text("{}")
    with pytest.raises(UserError, match="holds several splits"):
        read_rows(tmp_path)


def test_archive_members_are_read_as_directory(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in "b/2.txt", "b/1.txt", "__MACOSX/b/1.txt", "README.md":
            archive.writestr(name, name)
    records = list(DataSource(str(tmp_path / "a.zip")).read_records())
    assert [record.fields["id"] for record in records] == ["1.txt", "2.txt"]
    assert records[0].location == f"{tmp_path}/a.zip/b/1.txt:1"


def test_archive_rejects_external_symlink(tmp_path):
    link = tarfile.TarInfo("a.txt")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "private.txt")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(link)
    with pytest.raises(UserError, match="cannot be extracted"):
        read_rows(tmp_path / "a.tar")


def test_paragraph_lists_are_joined(tmp_path):
    frame = pd.DataFrame({"text": [["It's one.", "Two."]], "label": "a"})
    frame.to_csv(tmp_path / "a.csv")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "numpy.csv")
    documents = ["".join(chunks) for chunks in read_documents(DataSource(str(tmp_path)))]
    assert documents == ["It's one.\n\nTwo."] * 4


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.dictionaries(st.text(), st.lists(st.text() | st.integers()), min_size=1)))
def test_parse_container_inverts_repr(value):
    assert parse_container(repr(value)) == value


@pytest.mark.parametrize(
    "text", ["[citation needed]", "['a'", "['a'] b", "[1 2 ... 9]", "[" * 9999]
)
def test_parse_container_rejects_other_text(text):
    assert parse_container(text) is None


def write_questions(write_file, *answers, field="answers"):
    frame = pd.DataFrame({"question": "When?", "context": "It was 1999.", field: answers})
    return write_file("a.csv", frame.to_csv(index=False))


@pytest.mark.parametrize("field", ["answers", "answer"])
@pytest.mark.parametrize(
    "answer",
    [
        1999.0,
        "{'text': ['1999'], 'answer_start': [7]}",
        "{'text': array(['1999'], dtype=object), 'answer_start': array([7], dtype=int32)}",
        "[np.str_('1999')]",
    ],
)
def test_answers_in_csv(write_file, answer, field):
    first, second = read_questions(write_questions(write_file, answer, None, field=field)).questions
    assert (first.answers, first.spans, second.kind) == (("1999",), ((7, 11),), "none")


def test_blank_answer_column_is_unlabelled(write_file):
    with pytest.raises(UserError, match="has no reference answers"):
        score(read_questions(write_questions(write_file, "", "")), [{"id": "1", "prediction": ""}])


def test_blank_id_does_not_collide(write_file):
    path = write_file(
        "a.csv", "id,document,summary,question,context\n,a,s,q,a\n1,b,s,q,b\n,c,s,q,c\n"
    )
    assert [row.id for row in read_articles(DataSource(path)).examples] == ["row 1", "1", "3"]
    assert [question.id for question in read_questions(path).questions] == ["row 1", "1", "3"]


@pytest.mark.parametrize(
    ("reference", "prediction", "f1"),
    [
        ("二〇〇一年三月", "二〇〇一年", 100 * 10 / 12),
        ("《山中的雨》", "山中的雨", 100),
        ("the city of Xian 西安", "Xian", 40),  # The official score, by words.
    ],
)
def test_chinese_answers_are_scored_by_character(write_file, reference, prediction, f1):
    path = write_file(
        "a.jsonl", json.dumps({"question": "?", "context": reference, "answers": reference})
    )
    assert score(read_questions(path), [{"id": "1", "prediction": prediction}])[
        "f1"
    ] == pytest.approx(f1)
