"""An imported reader's choice between its best span and no answer."""

import json

import numpy as np
import pytest
import torch

import longseq
from longseq.checkpoint import saved_model
from tests.checkpoint.checkpoints import save_random_checkpoint
from tests.commands import run_cli

LETTERS = "abcdefghijklmnopqrstuvwxyz"
NULL_BIAS = 0.5
CONTEXTS = ["".join(np.random.default_rng(n).choice(list(LETTERS), 3)) for n in range(24)]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    root = tmp_path_factory.mktemp("reader")
    source = save_random_checkpoint(root / "source", "Bert", "ForQuestionAnswering").eval()
    with torch.no_grad():  # Moves [CLS] toward the head's weights, so that no answer can win.
        direction = source.qa_outputs.weight.sum(0)
        source.bert.embeddings.word_embeddings.weight[1] += NULL_BIAS * direction
    source.save_pretrained(root / "source")
    run_cli("convert", f"--source={root}/source", f"--output={root}/model")
    return root, source


def compute_hf_logits(source, question, context):
    """Returns the start and end logits of [CLS], followed by those of the context."""
    question_ids, context_ids = (
        [5 + LETTERS.index(x) for x in text] for text in (question, context)
    )
    ids = torch.tensor([[1, *question_ids, 2, *context_ids, 2]])
    with torch.no_grad():
        outputs = source(
            ids, token_type_ids=(torch.arange(ids.shape[1]) > len(question) + 1).long()[None]
        )
    logits = torch.cat([outputs.start_logits, outputs.end_logits]).numpy()
    return np.c_[logits[:, :1], logits[:, len(question) + 2 : -1]]


def test_answer_is_the_most_probable_of_all_spans_and_no_answer(reader):
    model, predictions = longseq.load(reader[0] / "model"), []
    for question, context in zip(CONTEXTS[::-1], CONTEXTS, strict=True):
        start, end = compute_hf_logits(reader[1], question, context)
        spans = [(0, 0), *((i, j) for i in range(1, 4) for j in range(i, 4))]
        probs = torch.tensor([start[i] + end[j] for i, j in spans]).softmax(0).numpy()
        first, last = spans[probs.argmax()]
        record = model.answer(question, context)
        assert record["prediction"] == (context[first - 1 : last] if first else "")
        assert record["probability"] == pytest.approx(probs.max(), abs=1e-4)
        assert record["no_answer_probability"] == pytest.approx(probs[0], abs=1e-4)
        predictions.append(record["prediction"])
    assert any(predictions) and not all(predictions)


@pytest.mark.parametrize(
    ("first_answers", "settings", "expected"),
    [
        (True, {}, False),
        (False, {}, True),
        (True, {"abstain": True}, True),
        (False, {"abstain": False}, False),
    ],
)
def test_reader_abstains_unless_the_data_is_answerable(
    reader, tmp_path, first_answers, settings, expected
):
    records = [
        {
            "id": n,
            "question": CONTEXTS[-1 - n],
            "context": x,
            "answers": [x] * bool(n or first_answers),
        }
        for n, x in enumerate(CONTEXTS)
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    predictions = longseq.load(reader[0] / "model", **settings).predict(tmp_path / "a.jsonl")
    assert any(not record["prediction"] for record in predictions) == expected


def test_noabstain_overrides_a_stored_threshold(reader, tmp_path):
    saved = saved_model.load_model(reader[0] / "model")
    saved_model.save_model(tmp_path, saved, {"settings": {"no_answer_threshold": -99.0}})
    assert not longseq.load(tmp_path).answer("a", "bcd")["prediction"]
    assert longseq.load(tmp_path, abstain=False).answer("a", "bcd")["prediction"]


def test_lengthened_reader_takes_the_lowest_null_score_of_its_windows(reader, tmp_path):
    flags = "--attention=bigbird", "--max_length=128", "--config.model.source_length=24"
    run_cli("convert", f"--source={reader[0]}/source", f"--output={tmp_path}/long", *flags)
    context = "".join(CONTEXTS)[:57]
    scores = [
        compute_hf_logits(reader[1], "ab", context[n : n + 19])[:, 0].sum() for n in (0, 19, 38)
    ]
    record = longseq.load(tmp_path / "long").answer("ab", context)
    error = record["no_answer_score"] + record["nbest"][0]["score"] - min(scores)
    assert abs(error) < (np.mean(scores) - min(scores)) / 3
