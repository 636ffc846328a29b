"""Runs the manual's commands and Python as they are written, on tiny models and files."""

import json
import re
import shlex
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import jax
import pytest

import longseq
from tests.checkpoint import checkpoints, test_families, test_seq2seq
from tests.commands import run_cli
from tests.data.test_records import format_csv

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "the reader finds the answer in the text"
# Each record has the fields of every task.
RECORDS = [
    {"text": text, "document": text, "context": text, "question": "what", "answers": "reader"}
    | {"summary": TEXT[:10], "label": str(index % 2), "query": TEXT[index:12], "positive": text}
    for index, text in enumerate(f"{TEXT} {x[:150]}" for x in list(topics.values())[:8])
]
DATASET_NAMES = "PATH", "held_out", "test", "questions", "train", "dev", "papers", "new"
TINY_RUN_FLAGS = {
    "train": "--config.train.steps=2 --config.train.batch_size=2 --config.mesh.data=1 "
    "--config.model.max_length=96 --config.model.num_layers=2",
    "convert": "--max_length=96",
}
TINY_MODEL_FLAGS = (
    "--config.model.width=24 --config.model.num_heads=2 --config.model.vocab_size=400"
)
# It downloads a data set.
SKIPPED_PREFIXES = ("import tensorflow_datasets",)


def extract_examples(page):
    """Yields each longseq command as an argv list, and each Python block as a string."""
    text = page.read_text().replace("\\\n", "")
    for match in re.finditer(r"^```python\n(.*?)^```|^ *longseq (\w+ --[^\n]*)", text, re.M | re.S):
        if match[2]:
            yield shlex.split(match[2], comments=True)
        elif not match[1].startswith(SKIPPED_PREFIXES):
            yield match[1]


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """Creates the data files that the manual names, and random checkpoints for its hub models."""
    directory = tmp_path_factory.mktemp("docs")
    lines = "".join(json.dumps(row) + "\n" for row in RECORDS)
    for name in DATASET_NAMES:
        for suffix, content in (
            ("", lines),
            (".json", lines),
            (".jsonl", lines),
            (".csv", format_csv(RECORDS)),
        ):
            (directory / (name + suffix)).write_text(content)
    (directory / "predictions.jsonl").write_text(json.dumps({"id": "1", "prediction": "reader"}))
    (directory / "prompts.jsonl").write_text(json.dumps({"text": TEXT}))
    (directory / "my_books").mkdir()
    for name in "my_books/one.txt", "book.txt":
        (directory / name).write_text(topics["with"])
    for name, family, head in [
        ("deepset/tinyroberta-squad2", "Roberta", "ForQuestionAnswering"),
        ("FacebookAI/roberta-base", "Roberta", "ForMaskedLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", "Bert", "Model"),
    ]:
        checkpoints.save_random_checkpoint(directory / name, family, head)
    for name in "bart-base", "bart-large-cnn":
        test_seq2seq.save_random_seq2seq(directory / "facebook" / name, "Bart")
    test_families.save_checkpoint(directory / "answerdotai/ModernBERT-base", "modernbert")
    test_families.save_checkpoint(directory / "HuggingFaceTB/SmolLM2-135M", "llama")
    return directory


def run_command(argv):
    flags = dict(word.partition("=")[::2] for word in argv[1:])
    if "--workdir" in flags:
        shutil.rmtree(flags["--workdir"], ignore_errors=True)
    extra_flags = TINY_RUN_FLAGS.get(argv[0], "").split()
    has_source = flags.keys() & {"--config.init_from", "--config.train.distill_from"}
    if argv[0] == "train" and not has_source:
        extra_flags += TINY_MODEL_FLAGS.split()
    if "--config.model.source_length" in flags:
        extra_flags.append("--config.model.source_length=32")
    assert run_cli(*argv, *extra_flags)
    assert Path(flags.get("--output", ".")).exists()


@pytest.mark.docs
@pytest.mark.parametrize(
    "page", [x for x in PAGES if any(extract_examples(x))], ids=lambda page: page.name
)
def test_page_examples_run(page, example_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "home"))
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 200, 2, 8))
    namespace = {"longseq": longseq, "text": TEXT, "document": TEXT, "q": q, "k": k, "v": v}
    namespace["is_real_token"] = jax.numpy.arange(200)[None] < 150
    for example in extract_examples(page):
        if isinstance(example, str):
            exec(example, namespace)
        else:
            run_command(example)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], target
