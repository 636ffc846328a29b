import json

import numpy as np
import pytest

import longseq
from longseq.data.records import DataSource
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.errors import UserError
from longseq.tasks import Classification
from longseq.tasks.features import FeatureConverter
from tests.checkpoint.checkpoints import save_random_checkpoint
from tests.commands import make_train_command, run_cli, run_cli_expect_error
from tests.models.small import make_small_config

BYTE_TOKENIZER_OVERRIDES = {"data.tokenizer": "bytes", "model.vocab_size": None, "train.steps": 80}


def write_dataset(path, record_count, get_label):
    rng = np.random.default_rng(record_count)
    texts = ["".join(rng.choice(["a" * 9, "b" * 9, "c" * 9], 2)) for _ in range(record_count)]
    path.write_text("".join(json.dumps({"text": x, "label": get_label(x)}) + "\n" for x in texts))


@pytest.mark.parametrize(
    ("get_label", "expected"),
    [(lambda x: "a" in x, "true"), (lambda x: sorted(set(x)), ["a", "c"])],
)
def test_single_label_and_multi_label_training_converges(tmp_path, get_label, expected):
    write_dataset(tmp_path / "train.jsonl", 99, get_label)
    write_dataset(tmp_path / "eval.jsonl", 20, get_label)
    command = make_train_command(
        tmp_path, tmp_path / "run", BYTE_TOKENIZER_OVERRIDES, "classification:dense,tiny"
    )
    assert run_cli(*command)["eval_accuracy"] == run_cli(*command)["model_eval_f1"] == 1
    model = longseq.load(tmp_path / "run")
    assert model.classify("a" * 9 + "c" * 9)["prediction"] == expected
    assert model.classify("a" * 70)["tokens_cut"] == 0
    assert longseq.load(tmp_path / "run", truncate=True).classify("a" * 70)["tokens_cut"] == 8
    (tmp_path / "other.csv").write_text("text,label\nabc,z\n")
    message = run_cli_expect_error(
        "evaluate", f"--model={tmp_path / 'run'}", f"--data={tmp_path / 'other.csv'}"
    )
    assert "other.csv:2: the label 'z' is not among" in message
    (tmp_path / "other.csv").write_text("text,label\n ,a\n")
    with pytest.raises(UserError, match="every document is empty"):
        model.predict(tmp_path / "other.csv")


def train_classifier(tmp_path, get_label, overrides=None):
    write_dataset(tmp_path / "train.jsonl", 99, get_label)
    write_dataset(tmp_path / "eval.jsonl", 20, get_label)
    overrides = BYTE_TOKENIZER_OVERRIDES | (overrides or {})
    return run_cli(
        *make_train_command(tmp_path, tmp_path / "run", overrides, "classification:dense,tiny")
    )


def test_regression_learns_large_targets(tmp_path):
    result = train_classifier(tmp_path, lambda text: 1000.5 + text.count("a"))
    assert result["model_eval_mse"] < 2 and result["eval_pearson"] > 0.95
    prediction = longseq.load(tmp_path / "run").classify("a" * 9 + "c" * 9)["prediction"]
    assert prediction == pytest.approx(1009.5, abs=2)


def test_thresholds_are_tuned_and_saved(tmp_path):
    overrides = {"train.steps": 1, "train.learning_rate": 0}
    result = train_classifier(tmp_path, lambda text: [int(x in text) for x in "abc"], overrides)
    model, data = longseq.load(tmp_path / "run"), tmp_path / "eval.jsonl"
    assert model.task.labels == ("0", "1", "2")
    uncalibrated = longseq.load(tmp_path / "run", thresholds=[0.5]).evaluate(data)
    assert uncalibrated["f1"] < model.evaluate(data)["f1"] == result["model_eval_f1"] < 1


@pytest.fixture(scope="module")
def renamed_run(tmp_path_factory):
    """Trained on the fields `body` and `topic`, from a directory that also holds the workdir."""
    data = tmp_path_factory.mktemp("renamed")
    (data / "a.csv").write_text("body,label,topic\naa,x,y\nbb,y,x\ncc,y,x\n")
    overrides = {"data.train": data, "data.eval": None, "train.steps": 1}
    overrides |= {"data.text_field": "body", "data.label_field": "topic"}
    command = make_train_command(
        data, data / "run", BYTE_TOKENIZER_OVERRIDES | overrides, "classification:dense,tiny"
    )
    assert run_cli(*command) == run_cli(*command)
    return data / "run"


def test_saved_model_stores_field_names(renamed_run, tmp_path):
    flags = f"--model={renamed_run}", f"--data={renamed_run.parent}"
    scores = run_cli("evaluate", *flags)
    assert scores["per_label"]["x"]["support"] == 2
    assert run_cli("evaluate", *flags, "--label_field=label")["per_label"]["x"]["support"] == 1
    run_cli("predict", *flags, f"--output={tmp_path}/p.jsonl")
    options = "--text_field=body", "--label_field=topic", f"--predictions={tmp_path}/p.jsonl"
    assert run_cli("score", "--task=classification", flags[1], *options).items() <= scores.items()


def test_prediction_includes_input_id(renamed_run, tmp_path):
    model = longseq.load(renamed_run)
    for name in "10.txt", "2.txt", "README.md":
        (tmp_path / name).write_text(name)
    assert [record["id"] for record in model.predict(tmp_path)] == ["10.txt", "2.txt"]
    (tmp_path / "a.csv").write_text("id,text\n7,a\n7,b\n")
    with pytest.raises(UserError, match=r"a.csv:3: repeats the id '7' of .*a.csv:2"):
        model.predict(tmp_path / "a.csv")
    with pytest.raises(UserError, match="has no field 'doc_id'"):
        model.predict(tmp_path / "a.csv", {"id": "doc_id"})


def compute_log_odds(model, *texts):
    first, second = model.classify(*texts)["probabilities"].values()
    return np.log(first / second)


@pytest.fixture(scope="module")
def imported_root(tmp_path_factory):
    """Holds a classifier for 64 letters, and its extension to 256."""
    root = tmp_path_factory.mktemp("imported")
    save_random_checkpoint(root / "source", "Bert", "ForSequenceClassification")
    run_cli("convert", f"--source={root}/source", f"--output={root}/dense")
    flags = "--attention=bigbird", "--max_length=258"
    run_cli("convert", f"--source={root}/source", f"--output={root}/long", *flags)
    return root


@pytest.mark.parametrize("pair_index", [None, 0, 1])
def test_long_text_gets_the_mean_logits_of_its_passages(imported_root, pair_index):
    def score(text):
        texts = [text] if pair_index is None else ["abc", text][:: 2 * pair_index - 1]
        return compute_log_odds(model, *texts)

    model, passages = longseq.load(imported_root / "dense"), [x * 30 for x in ("ab", "cd", "xy")]
    assert score("".join(passages)) == pytest.approx(np.mean(list(map(score, passages))), abs=1e-4)


def test_lengthened_classifier_pools_over_all_windows(imported_root):
    model, first, second = longseq.load(imported_root / "long"), "ab" * 32, "xy" * 32
    difference = compute_log_odds(model, first * 4) - compute_log_odds(model, second * 4)
    early, late = (compute_log_odds(model, x) for x in (second + first * 3, first * 3 + second))
    assert abs(early - late) < abs(difference) / 20
    assert abs(late - compute_log_odds(model, first * 4)) > abs(difference) / 10


def test_short_last_window_has_a_small_weight(imported_root):
    def compute_shift(**settings):
        model, text = longseq.load(imported_root / "long", **settings), "ab" * 32
        return abs(compute_log_odds(model, text + "z") - compute_log_odds(model, text))

    assert compute_shift() < compute_shift(weight_windows=False) / 4


def test_training_samples_every_passage(tmp_path):
    (tmp_path / "a.csv").write_text(f"text,label\n{'a' * 60}{'b' * 60}{'c' * 60},x\nd,y\n")
    task, tokenizer = Classification(("x", "y"), "single_label"), ByteTokenizer()
    data = task.read_dataset(DataSource(str(tmp_path / "a.csv")), tokenizer)
    examples = task.make_training_examples(
        data, FeatureConverter(tokenizer, make_small_config()), 0
    )
    texts = {
        tokenizer.decode(examples.make(0, 0, np.random.default_rng(n))["ids"]) for n in range(20)
    }
    assert texts == {x * 60 for x in "abc"}
