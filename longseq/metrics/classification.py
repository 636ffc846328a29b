"""Metrics of classification and regression, and the thresholds of multi-label classification."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from longseq.data.classification import RecordLabels, read_label_value, to_label_tuples
from longseq.data.labels import (
    MULTI_LABEL,
    REGRESSION,
    LabelSchema,
    Targets,
    encode_targets,
    infer_schema,
    report_missing_labels,
)
from longseq.data.record import Record, get_record, get_string, has_field, require_unique_ids
from longseq.errors import UserError
from longseq.metrics.qa_base import get_optional_float
from longseq.metrics.statistics import accumulate_by_threshold, compute_interval

Matrix = Float[np.ndarray, "documents labels"]
Indicators = Bool[np.ndarray, "documents labels"]

DEFAULT_THRESHOLD = 0.5
# A label with fewer positive documents would overfit a per-label threshold.
_MIN_POSITIVES_PER_THRESHOLD = 10


def compute_metrics(
    schema: LabelSchema, targets: Targets, predicted: Matrix, probabilities: Matrix | None
) -> dict[str, Any]:
    """Scores the labelled documents. `predicted` has indicators, or values for regression."""
    mask, labels = targets.is_labelled, schema.labels or ()
    if schema.problem_type == REGRESSION:
        scores = _compute_regression_metrics(targets.values[mask], predicted[mask])
    else:
        labelled_probabilities = None if probabilities is None else probabilities[mask]
        scores = _compute_label_metrics(
            labels, targets.values[mask] > 0, predicted[mask] > 0, labelled_probabilities
        )
    return scores | {"documents": int(mask.sum()), "without_label": int((~mask).sum())}


def _compute_label_metrics(
    labels: tuple[str, ...], gold: Indicators, predicted: Indicators, probabilities: Matrix | None
) -> dict[str, Any]:
    is_correct = (gold == predicted).all(1).astype(float)
    true_positives, support, predicted_count = (
        (gold & predicted).sum(0),
        gold.sum(0),
        predicted.sum(0),
    )
    f1_denominators = support + predicted_count
    columns = {
        "precision": true_positives / predicted_count.clip(1),
        "recall": true_positives / support.clip(1),
        "f1": 2 * true_positives / f1_denominators.clip(1),
        "support": support,
    }
    per_label = {
        label: {name: values[index].item() for name, values in columns.items()}
        for index, label in enumerate(labels)
    }
    scores = {
        "accuracy": float(is_correct.mean()),
        "accuracy_interval": compute_interval(is_correct),
        "f1": float(columns["f1"][f1_denominators > 0].mean()) if f1_denominators.any() else 1.0,
        "micro_f1": float(2 * true_positives.sum() / f1_denominators.sum())
        if f1_denominators.any()
        else 1.0,
    }
    if (
        probabilities is not None
        and (auc_indices := np.flatnonzero(gold.any(0) & ~gold.all(0))).size
    ):
        for index in auc_indices:
            per_label[labels[index]]["auc"] = _compute_auc(gold[:, index], probabilities[:, index])
        scores["auc"] = float(np.mean([per_label[labels[index]]["auc"] for index in auc_indices]))
    return scores | {"per_label": per_label}


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """1-based ranks. Ties get their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]


def _compute_auc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """The area under the ROC curve, from the Mann-Whitney statistic."""
    positive_count, negative_count = is_positive.sum(), (~is_positive).sum()
    mean_rank = _compute_ranks(scores)[is_positive].mean()
    return float((mean_rank - (positive_count + 1) / 2) / negative_count)


def _compute_regression_metrics(gold: Matrix, predicted: Matrix) -> dict[str, Any]:
    """Correlations are means over the outputs, and None if either side is constant."""

    def compute_correlation(x: Matrix, y: Matrix) -> float | None:
        if not (np.ptp(x, axis=0).all() and np.ptp(y, axis=0).all()):
            return None
        return float(np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(x.T, y.T, strict=True)]))

    squared_errors = np.square(predicted - gold).mean(1)
    return {
        "mse": float(squared_errors.mean()),
        "mse_interval": compute_interval(squared_errors),
        "pearson": compute_correlation(gold, predicted),
        "spearman": compute_correlation(
            *(np.apply_along_axis(_compute_ranks, 0, x) for x in (gold, predicted))
        ),
    }


def tune_thresholds(gold: Indicators, probabilities: Matrix) -> tuple[float, ...]:
    """Per-label thresholds that maximize F1. Rare labels share one that maximizes micro F1."""
    shared = _find_best_threshold(gold.ravel(), probabilities.ravel())
    return tuple(
        _find_best_threshold(x, y) if x.sum() >= _MIN_POSITIVES_PER_THRESHOLD else shared
        for x, y in zip(gold.T, probabilities.T, strict=True)
    )


def _find_best_threshold(is_positive: np.ndarray, scores: np.ndarray) -> float:
    if not is_positive.any():
        return DEFAULT_THRESHOLD
    thresholds, true_positives, counts = accumulate_by_threshold(
        scores, is_positive, np.ones(len(scores))
    )
    best_index = (true_positives / (counts + is_positive.sum())).argmax()
    return float((thresholds[best_index] + np.r_[thresholds, 0][best_index + 1]) / 2)


def score_predictions(
    data: RecordLabels, predictions: list[Record], problem_type: str | None = None
) -> dict[str, Any]:
    """Scores records with `id`, `prediction` and, for `auc`, `probabilities` by label."""
    records = _align_predictions(data, predictions)
    values = [read_label_value(record, "prediction") for record in records]
    locations, has_lists = [x.location for x in records], any(isinstance(x, list) for x in values)
    predicted = RecordLabels([], to_label_tuples(values), locations, has_lists, "prediction")
    names = None
    if all(has_field(record, "probabilities") for record in records):
        names = tuple(get_record(records[0], "probabilities").fields)
    if any(isinstance(x := record.get_value("prediction"), float) and x % 1 for record in records):
        problem_type = problem_type or REGRESSION
    elif names:
        problem_type = problem_type or (MULTI_LABEL if has_lists else None)
    schema = infer_schema(data, LabelSchema(problem_type, names), LabelSchema())
    if not names and schema.problem_type != REGRESSION:
        schema = _add_predicted_labels(schema, predicted)
    targets, outputs = encode_targets(data, schema), encode_targets(predicted, schema)
    for index in np.flatnonzero(targets.is_labelled & ~outputs.is_labelled):
        raise UserError(
            f"{locations[index]}: field 'prediction' is blank, but the document has a label"
        )
    report_missing_labels(data, targets)
    probabilities = np.array([_read_probabilities(x, names) for x in records]) if names else None
    return compute_metrics(schema, targets, outputs.values, probabilities)


def _align_predictions(data: RecordLabels, predictions: list[Record]) -> list[Record]:
    require_unique_ids(data.ids, data.locations)
    by_id: dict[str, Record] = {}
    known_ids = set(data.ids)
    for record in predictions:
        if (id_ := get_string(record, "id")) not in known_ids:
            raise UserError(f"{record.location}: the id {id_!r:.80} is not in the data")
        if by_id.setdefault(id_, record) is not record:
            raise UserError(
                f"{record.location}: repeats the id {id_!r:.80} of {by_id[id_].location}"
            )
    for id_, location in zip(data.ids, data.locations, strict=True):
        if id_ not in by_id:
            raise UserError(f"{location}: no prediction has the id {id_!r:.80}")
    return [by_id[id_] for id_ in data.ids]


def _add_predicted_labels(schema: LabelSchema, predicted: RecordLabels) -> LabelSchema:
    """Adds predicted labels that are not in `schema`. Raises if the label sets are disjoint."""
    known_labels = {name.casefold() for name in schema.labels or ()}
    names = {name.casefold(): name for labels in predicted.labels for name in labels or ()}
    if names and known_labels.isdisjoint(names):
        raise UserError(
            f"{predicted.locations[0]}: the predicted labels {sorted(names.values())!r:.100} are "
            f"disjoint from the data's labels {schema.labels!r:.100}"
        )
    new_labels = sorted(name for key, name in names.items() if key not in known_labels)
    return schema._replace(labels=(*(schema.labels or ()), *new_labels))


def _read_probabilities(record: Record, labels: tuple[str, ...]) -> list[float]:
    probabilities = get_record(record, "probabilities")
    for name in labels:
        probabilities.get_value(name)  # Raises if it is absent.
    return [get_optional_float(probabilities, name) or 0.0 for name in labels]
