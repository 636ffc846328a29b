import json

import numpy as np
import pytest
import scipy.stats

from longseq.data.labels import LabelSchema, Targets
from longseq.metrics.classification import compute_metrics, tune_thresholds
from tests.commands import run_cli, run_cli_expect_error


def compute_scores(problem_type, gold, predicted, probabilities=None):
    schema = LabelSchema(problem_type, tuple("abcd"[: gold.shape[1]]))
    return compute_metrics(
        schema,
        Targets(gold, np.arange(len(gold)), np.ones(len(gold), bool)),
        predicted,
        probabilities,
    )


def test_label_metrics_on_worked_example():
    scores = compute_scores("single_label", *np.eye(4)[[[0, 0, 0, 1, 2], [0, 0, 1, 1, 1]]])
    assert (scores["accuracy"], scores["micro_f1"]) == (0.6, 0.6)
    assert scores["f1"] == pytest.approx((4 / 5 + 2 / 4 + 0) / 3)
    assert scores["per_label"]["b"] == {"precision": 1 / 3, "recall": 1, "f1": 0.5, "support": 1}


@pytest.mark.parametrize("seed", range(3))
def test_auc_equals_pairwise_definition(seed):
    rng = np.random.default_rng(seed)
    gold, probabilities = rng.random((40, 3)) < [0.2, 0.6, 0], rng.random((40, 3)).round(1)
    differences = [y[x, None] - y[~x] for x, y in zip(gold.T[:2], probabilities.T, strict=False)]
    expected = np.mean([np.mean(np.sign(x) + 1) / 2 for x in differences])
    assert compute_scores("multi_label", gold, gold, probabilities)["auc"] == pytest.approx(
        expected
    )


def test_regression_metrics_equal_scipy():
    x, y = np.random.default_rng(0).integers(9, size=(2, 30)).astype(float)
    scores = compute_scores("regression", x[:, None], y[:, None])
    assert scores["mse"] == pytest.approx(np.mean((x - y) ** 2))
    assert scores["pearson"] == pytest.approx(scipy.stats.pearsonr(x, y).statistic)
    assert scores["spearman"] == pytest.approx(scipy.stats.spearmanr(x, y).statistic)
    assert compute_scores("regression", x[:, None], 0 * y[:, None])["pearson"] is None


@pytest.mark.parametrize("seed", range(3))
def test_tuned_threshold_equals_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    gold = rng.random((60, 1)) < 0.4
    probabilities = 0.1 * gold + 0.3 * rng.random((60, 1))

    def compute_f1(threshold):
        return compute_scores("multi_label", gold, probabilities > threshold)["f1"]

    assert compute_f1(0.5) == 0
    best_f1 = max(map(compute_f1, [0, *probabilities.ravel()]))
    assert compute_f1(tune_thresholds(gold, probabilities)) == pytest.approx(best_f1)


@pytest.fixture
def make_command(tmp_path):
    def write_files_and_get_argv(labels, predictions):
        files = {
            "data": [{"id": f"d{n}", "text": "x", "label": x} for n, x in enumerate(labels)],
            "predictions": [{"id": f"d{n}", "prediction": x} for n, x in enumerate(predictions)][
                ::-1
            ],
        }
        for name, records in files.items():
            (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
        return "score", "--task=classification", *(f"--{x}={tmp_path / x}" for x in files)

    return write_files_and_get_argv


@pytest.mark.parametrize(
    ("labels", "predictions", "metric", "expected"),
    [
        (["a", "b", "b", "a"], ["A", "b", "c", "b"], "accuracy", 0.5),
        (["a", "a"], ["a", "b"], "accuracy", 0.5),
        ([[1, 0, 1], [0, 1, 0]], [["0"], []], "micro_f1", 0.5),
        ([[1, 0, 1], [0, 1, 0]], [[1, 0, 0], [0, 0, 0]], "micro_f1", 0.5),
        ([1, 2], [1.5, 2.5], "mse", 0.25),
    ],
)
def test_score_command_computes_metric(make_command, labels, predictions, metric, expected):
    assert run_cli(*make_command(labels, predictions))[metric] == expected


def test_score_command_rejects_unmatched_predictions(make_command):
    assert "no prediction has the id 'd1'" in run_cli_expect_error(*make_command("ab", "a"))
    assert "the id 'd2' is not in the data" in run_cli_expect_error(*make_command("ab", "abb"))
    assert "disjoint from the data's labels" in run_cli_expect_error(*make_command("ab", "xy"))
