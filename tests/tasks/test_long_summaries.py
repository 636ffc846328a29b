"""Which part of a long document a summary depends on, and what is reported as cut."""

import dataclasses
import json

import numpy as np
import pytest

from longseq.api import Model
from longseq.checkpoint.source import open_source
from longseq.checkpoint.warm_start import convert_model
from longseq.data.segmentation import split_into_windows
from longseq.data.summarization import create_article
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.errors import UserError
from longseq.models.context_extension import CLOSED_GATE, GATE_GAIN
from longseq.tasks import summarization
from tests.checkpoint.test_seq2seq import LETTERS, generate_hf_summary, save_random_seq2seq

# The source reads 62 letters, and the lengthened model 126.
WINDOWS = ["".join(np.random.default_rng(n).choice(list(LETTERS), 62)) for n in range(3)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bart")
    hf_model, tokenizer = save_random_seq2seq(directory, "Bart")
    hf_model.generation_config.max_length = 12
    hf_model.save_pretrained(directory)
    return directory, [generate_hf_summary(hf_model, tokenizer, text) for text in WINDOWS]


def predict(source, tmp_path, overrides, gate=0.0, **settings):
    saved = convert_model(open_source(str(source[0])), overrides)[0]
    if gate:
        saved.weights["decoder/cross_layers/gate"] += gate
    model = Model(dataclasses.replace(saved, task=dataclasses.replace(saved.task, **settings)))
    (tmp_path / "a.jsonl").write_text(json.dumps({"document": "".join(WINDOWS)}))
    return model.predict(tmp_path / "a.jsonl")[0]


LENGTHENED = {"attention": {"scheme": "bigbird"}, "max_length": 128}


@pytest.mark.parametrize(
    ("overrides", "settings"), [(LENGTHENED, {}), ({}, {"summarize_windows": True})]
)
def test_every_window_is_summarized_as_by_the_source(
    source, tmp_path, monkeypatch, overrides, settings
):
    monkeypatch.setattr(summarization, "combine_summaries", lambda summaries, *_: summaries)
    record = predict(source, tmp_path, overrides, **settings)
    assert (record["prediction"], record["tokens_cut"]) == (source[1], 0)


@pytest.mark.parametrize(
    ("overrides", "gate", "settings", "expected"),
    [
        ({}, 0, {}, 124),
        (LENGTHENED, 0, {"summarize_windows": False}, 124),
        (LENGTHENED, -CLOSED_GATE / GATE_GAIN, {}, 60),
    ],
)
def test_tokens_behind_closed_gates_count_as_cut(
    source, tmp_path, overrides, gate, settings, expected
):
    assert predict(source, tmp_path, overrides, gate, **settings)["tokens_cut"] == expected


def test_each_window_starts_with_the_query():
    tokenizer, document = ByteTokenizer(), "One sentence. " * 20
    article = create_article("1", "Why?", document, None, "")
    windows = list(map(tokenizer.decode, split_into_windows(article, tokenizer, 50)))
    assert all(text.startswith("Why?\n\n") and len(text) <= 50 for text in windows)
    assert "".join(text.removeprefix("Why?\n\n") for text in windows) == document
    with pytest.raises(UserError, match="the query has 6 tokens"):
        split_into_windows(article, tokenizer, 11)
