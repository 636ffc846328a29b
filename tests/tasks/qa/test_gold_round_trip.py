"""Gold labels, used as logits, must decode to the gold answers after passage splitting."""

import dataclasses
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from longseq.attention import Dense
from longseq.checkpoint.hf.files import Checkpoint
from longseq.checkpoint.hf.tokenizer import import_tokenizer
from longseq.data.qa.dataset import QuestionDataset
from longseq.data.qa.question import Question
from longseq.data.record import normalize_text
from longseq.data.records import DataSource
from longseq.data.tokenizers.base import ByteTokenizer, tokenize_with_offsets
from longseq.data.tokenizers.vocabulary import train_tokenizer
from longseq.tasks import QuestionAnswering
from longseq.tasks.features import FeatureConverter
from tests.models.small import make_small_config

SHARED_DATA_DIRECTORY = Path(__file__).parents[4] / "shared/data"
BYTE_TOKENIZER = ByteTokenizer()


def infer_oracle_logits(passages):
    for (aggregator, passage), example in passages:
        labels = passage.make_labels(len(example["ids"]), True)
        span_logits = {
            key: 9.0 * (labels[f"{key}s"].cumsum() == 1) * labels[f"{key}s"]
            for key in ("start", "end")
        }
        yield (
            (aggregator, passage),
            span_logits | {"kind": 1.0 * labels["kind"], "unit": labels["unit_labels"] - 1.5},
        )


def make_oracle_setup(data, length, **settings):
    model = make_small_config(max_length=length, attention=Dense())
    task = QuestionAnswering(**settings).infer_defaults([data], None, model)
    return (
        task,
        infer_oracle_logits,
        data,
        FeatureConverter(data.tokenizer, model),
    )


@pytest.mark.parametrize(
    ("path", "length", "min_scores"),
    [
        ("squad_v1/dev-v1.1.json.gz", 384, {"f1": 99}),
        ("covid_qa", 4096, {"f1": 99}),
        ("hotpotqa/hotpot_dev_distractor_v1_100.json", 1024, {"joint_f1": 100}),
        ("wikihop", 1024, {"accuracy": 100}),
        ("natural_questions/dev_sample.jsonl", 1024, {"long_f1": 100, "short_f1": 100}),
    ],
)
def test_gold_labels_round_trip_on_public_datasets(path, length, min_scores):
    if not SHARED_DATA_DIRECTORY.exists():
        pytest.skip("requires the datasets in shared/data")
    file = SHARED_DATA_DIRECTORY / path
    file = file if file.is_file() else next(file.glob("*.json*"))
    checkpoint = Checkpoint("distilbert/distilroberta-base")
    tokenizer, _ = import_tokenizer(
        checkpoint, checkpoint.read_json("config.json"), "RobertaTokenizer"
    )
    data = QuestionAnswering().read_dataset(DataSource(str(file)), tokenizer)
    task, *arguments = make_oracle_setup(data, length)
    scores = task.evaluate(*arguments)
    assert all(scores[name] >= value for name, value in min_scores.items()), scores


def test_passages_cover_context():
    question = Question("q", "why", "x" * 1000, spans=((395, 405),))
    data = QuestionDataset.from_questions([question], BYTE_TOKENIZER)
    task, _, _, converter = make_oracle_setup(data, 406, overlap=100)
    passages = task.index_passages(data, converter)
    assert passages.start.tolist() == [0, 300, 600]
    assert passages.has_answer.tolist() == [0, 1, 0]
    example = task.make_training_examples(data, converter, 0).make(1, 0, None)
    assert (example["starts"].argmax(), example["ends"].argmax()) == (100, 109)
    for max_negatives, expected in (0, [1]), (1, [0, 1]), (5, [0, 0, 1]):
        assert sorted(passages.subsample_negatives(max_negatives, 0).has_answer) == expected


@pytest.mark.parametrize("seed", range(20))
def test_span_offsets_refer_to_unnormalized_text(seed, corpus):
    rng = np.random.default_rng(seed)
    words = [
        "cafe\u0301",
        "\u00e9t\u00e9",
        "巴黎",
        "a\r\nb",
        "e\u0331\u0301",
        "\u0627\u064e\u0654",
        "\u1112\u1161\u11ab",
        "[SEP]",
        "😀",
    ]
    parts = [str(word) for word in rng.choice(words, rng.integers(1, 90))]
    first_word = rng.integers(len(parts))
    start, answer = (
        len(" ".join([*parts[:first_word], ""])),
        " ".join(parts[first_word : first_word + 2]),
    )
    question = Question("q", "what", " ".join(parts), spans=((start, start + len(answer)),))
    tokenizer = train_tokenizer(DataSource(str(corpus)), 400) if seed % 2 else BYTE_TOKENIZER
    task, *arguments = make_oracle_setup(QuestionDataset.from_questions([question], tokenizer), 64)
    (record,) = task.predict(*arguments)
    assert (record["prediction"], record["start"]) == (answer, start)
    raw_tokens, normalized_tokens = tokenize_with_offsets(
        [question.context, normalize_text(question.context)], tokenizer
    )
    np.testing.assert_array_equal(raw_tokens.ids, normalized_tokens.ids)
    assert unicodedata.is_normalized("NFC", tokenizer.decode(raw_tokens.ids))


def test_calibrate_sets_threshold_only_with_unanswerable_questions():
    answered = Question("a", "who", "it is Ann", answers=("Ann",), spans=((6, 9),))
    unanswered = Question("b", "who", "it is late", answers=(), kind="none")
    data = QuestionDataset.from_questions([answered, unanswered], BYTE_TOKENIZER)
    task, *arguments = make_oracle_setup(data, 64)
    assert dataclasses.replace(task, abstain=False).predict(*arguments)[1]["prediction"] != ""
    scores, tuned = task.calibrate(*arguments)
    assert scores["f1"] == dataclasses.replace(task, **tuned).evaluate(*arguments)["f1"] == 100
    task, *arguments = make_oracle_setup(
        QuestionDataset.from_questions([answered], BYTE_TOKENIZER), 64
    )
    assert task.calibrate(*arguments)[1] == {"no_answer_threshold": None}
