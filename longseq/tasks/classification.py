"""Sequence classification and regression on documents or text pairs."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from longseq.data import labels as label_parser
from longseq.data.classification import ClassificationDataset, concatenate_labels
from longseq.data.documents import split_chunks
from longseq.data.labels import MULTI_LABEL, PROBLEM_TYPES, REGRESSION, SINGLE_LABEL, LabelSchema
from longseq.data.records import DataSource
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError, require, require_choice
from longseq.metrics.classification import DEFAULT_THRESHOLD, compute_metrics, tune_thresholds
from longseq.models.config import ModelConfig
from longseq.models.documents import find_documents
from longseq.models.heads import SequenceClassificationModel
from longseq.models.layers import ACTIVATIONS
from longseq.models.pooling import POOLING_MODES
from longseq.tasks.blocks import map_blocks
from longseq.tasks.features import FeatureConverter, pad_to_length
from longseq.tasks.packing import PackedSequence, Packing, count_slot_lengths
from longseq.tasks.passages import average_over_passages, sample_passage, split_evenly
from longseq.tasks.statistics import (
    DatasetStatistics,
    RecordFingerprint,
)
from longseq.tasks.task import (
    Batch,
    Example,
    InferenceFn,
    LossSums,
    Predictor,
    Task,
    TrainingExamples,
)

# The number of outputs if task.labels is unset, as in `longseq plan`.
_DEFAULT_OUTPUT_COUNT = 2


def _find_used_documents(batch: Batch) -> Array:
    return find_documents(batch).compute_sum(batch["mask"]) > 0


def _split_into_passages(
    data: ClassificationDataset, row: int, converter: FeatureConverter, truncate: bool
) -> list[np.ndarray]:
    """Returns inputs that fit the model. Those of a pair combine passages of its two texts."""
    ids = data.token_ids[row]
    if not converter.count_truncated_tokens(ids):
        return [ids]
    first, separators, second = _split_pair(data, ids)
    capacity = converter.document_capacity - len(separators)
    # As in Transformers' "longest_first" truncation, the shorter text keeps up to half.
    balanced_length = (capacity + (len(first) > len(second))) // 2
    first_length = min(len(first), max(capacity - len(second), balanced_length))
    if truncate:
        return [np.r_[first[:first_length], separators, second[: capacity - first_length]]]
    parts = (
        split_evenly(first, max(first_length, 1)),
        split_evenly(second, max(capacity - first_length, 1)),
    )
    count = max(map(len, parts))
    firsts, seconds = ([x[n * len(x) // count] for n in range(count)] for x in parts)
    return [np.r_[a, separators, b] for a, b in zip(firsts, seconds, strict=True)]


def _make_inputs(
    data: ClassificationDataset, passage: np.ndarray, converter: FeatureConverter
) -> Example:
    inputs = converter.convert_document(passage)
    if not data.has_pairs:
        return inputs
    second_length = len(_split_pair(data, passage)[2])
    second_start = converter.bos_token_count + len(passage) - second_length
    is_second = (np.arange(inputs["mask"].sum()) >= second_start) & bool(second_length)
    return inputs | {"segments": pad_to_length(is_second, len(inputs["ids"]))}


def _split_pair(data: ClassificationDataset, ids: np.ndarray) -> list[np.ndarray]:
    """Returns the first text, the separators and the second text."""
    is_separator = (ids == data.tokenizer.sep_id) & data.has_pairs
    first_length = int(np.r_[is_separator, True].argmax())
    return np.split(ids, [first_length, first_length + int(is_separator.sum())])


@dataclasses.dataclass(frozen=True)
class Classification(Task):
    """See docs/classification.md for the fields. Unset fields are inferred from `data.train`."""

    name = "classification"
    inherited_settings = ("head_activation", "head_norm", "pooling")
    shape_settings = ("head_norm",)
    first_release_settings = MappingProxyType({"truncate": True, "weight_windows": False})

    labels: tuple[str, ...] | None = None
    problem_type: str | None = None
    multi_label: bool | None = None
    head_activation: str = "tanh"
    head_norm: bool = False
    pooling: str = "cls"
    thresholds: tuple[float, ...] | None = None
    target_mean: tuple[float, ...] | None = None
    target_std: tuple[float, ...] | None = None
    truncate: bool = False
    weight_windows: bool = True

    def __post_init__(self) -> None:
        require_choice("head_activation", self.head_activation, ACTIVATIONS)
        require_choice("pooling", self.pooling, POOLING_MODES)
        labels = self.labels or ()
        are_distinct = len({label for label in labels if isinstance(label, str)}) == len(labels)
        require(are_distinct, "labels", f"must be distinct strings, got {labels}")
        if self.problem_type is not None:
            require_choice("problem_type", self.problem_type, PROBLEM_TYPES)
            require(
                self.multi_label in (None, self.problem_type == MULTI_LABEL),
                "multi_label",
                f"is {self.multi_label}, which contradicts task.problem_type={self.problem_type}",
            )
        for key in "thresholds", "target_mean", "target_std":
            values = getattr(self, key) or (0,)
            has_valid_length = len(values) in (1, len(labels) or len(values))
            require(
                has_valid_length and all(isinstance(value, int | float) for value in values),
                key,
                f"must hold one number, or one for each of the {len(labels)} labels; got {values}",
            )

    @property
    def schema(self) -> LabelSchema:
        implied_type = {True: MULTI_LABEL, False: SINGLE_LABEL, None: None}[self.multi_label]
        return LabelSchema(self.problem_type or implied_type, self.labels)

    @property
    def metric_for_best_model(self) -> str:  # type: ignore[override]
        return "mse" if self.problem_type == REGRESSION else "f1"

    @property
    def max_loss(self) -> float:
        return math.inf if self.problem_type == REGRESSION and not self.target_std else 1000

    @property
    def _output_count(self) -> int:
        return len(self.labels or ()) or _DEFAULT_OUTPUT_COUNT

    def infer_defaults(
        self, datasets: Sequence[ClassificationDataset], source: Task | None, model: ModelConfig
    ) -> Self:
        source = source if isinstance(source, Classification) else Classification()
        labels = concatenate_labels([data.source for data in datasets])
        schema = label_parser.infer_schema(labels, self.schema, source.schema)
        if len(schema.labels or ()) < (min_count := 1 + (schema.problem_type == SINGLE_LABEL)):
            raise UserError(
                f"classification needs at least {min_count} distinct labels in data.train, "
                f"got {schema.labels}"
            )
        targets = label_parser.encode_targets(labels, schema)
        label_parser.report_schema(schema, targets)
        task = dataclasses.replace(
            self, **schema._asdict(), multi_label=schema.problem_type == MULTI_LABEL
        )
        if schema.problem_type != REGRESSION or self.target_mean or self.target_std:
            return task
        if not task.get_params_to_reinitialize(datasets, source):
            return dataclasses.replace(
                task, target_mean=source.target_mean, target_std=source.target_std
            )
        # Standardize: a new head outputs about 0, and converges too slowly to large targets.
        values = targets.values[targets.is_labelled]
        mean, std = values.mean(0), np.where(values.std(0) > 0, values.std(0), 1)
        return dataclasses.replace(
            task, target_mean=tuple(mean.tolist()), target_std=tuple(std.tolist())
        )

    def get_params_to_reinitialize(
        self, datasets: Sequence[ClassificationDataset], source: Task
    ) -> tuple[str, ...]:
        is_same_head = (
            isinstance(source, Classification)
            and source.labels == self.labels
            and (source.problem_type == REGRESSION) == (self.problem_type == REGRESSION)
        )
        return () if is_same_head else ("class_head/output",)

    def reset_calibration(self) -> Self:
        return dataclasses.replace(self, thresholds=None)

    def validate_labels(self, data: ClassificationDataset) -> None:
        label_parser.report_missing_labels(data.source, self._encode_targets(data))

    def create_model(self, model: ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        head_settings = self.head_activation, self.head_norm, self.pooling, self.weight_windows
        return SequenceClassificationModel(model, self._output_count, *head_settings, rngs)

    def read_dataset(self, source: DataSource, tokenizer: Tokenizer) -> ClassificationDataset:
        return ClassificationDataset.load(source, tokenizer)

    def read_vocabulary_texts(self, source: DataSource) -> Iterator[str]:
        for row in ClassificationDataset.read_rows(source):
            yield from (x for text in (row.text, row.text_pair) for x in split_chunks([text]))

    def make_training_examples(
        self, data: ClassificationDataset, converter: FeatureConverter, seed: int
    ) -> TrainingExamples:
        values, value_indices, is_labelled = self._encode_targets(data)
        targets = ((values - (self.target_mean or 0)) / (self.target_std or 1)).astype(np.float32)
        rows = np.flatnonzero(is_labelled)
        passage_lengths, converter = self._measure_passages(data, rows, converter)

        def build_example(index: int, epoch: int, rng: np.random.Generator) -> Example:
            passages = _split_into_passages(data, rows[index], converter, self.truncate)
            inputs = _make_inputs(data, sample_passage(passages, rng), converter)
            return inputs | {"targets": targets[value_indices[rows[index]]]}

        counts = converter.count_input_tokens(passage_lengths)
        slot_lengths = count_slot_lengths(converter.model, counts, converter.bos_token_count + 1)
        packing = Packing(counts, slot_lengths, self.pack_sequence)
        lengths = converter.get_document_lengths(passage_lengths)
        return TrainingExamples(len(rows), build_example, lengths, packing)

    def pack_sequence(self, sequence: PackedSequence) -> Example:
        return sequence.make_inputs() | {"targets": sequence.stack_documents("targets")}

    def _measure_passages(
        self, data: ClassificationDataset, rows: np.ndarray, converter: FeatureConverter
    ) -> tuple[np.ndarray, FeatureConverter]:
        """Returns the length of each row's longest passage, and a converter with buckets."""
        lengths, capacity = data.token_counts[rows], converter.document_capacity
        if self.truncate:
            converter.report_truncation(lengths)
        if self.truncate or lengths.max() <= capacity:
            return lengths, converter.with_document_buckets(lengths)

        def measure_row(row: int) -> list[tuple[int, int]]:
            if data.token_counts[row] <= capacity:
                return [(data.token_counts[row], 1)]
            passages = _split_into_passages(data, row, converter, False)
            return [(len(passages[0]), len(passages))]

        lengths, counts = data.derive_integers(capacity, ("length", "count"), measure_row)
        return lengths[rows], converter.with_document_buckets(lengths[rows].repeat(counts[rows]))

    def make_dummy_example(self, converter: FeatureConverter) -> Example:
        inputs = converter.convert_document(converter.make_dummy_ids(converter.model.max_length))
        return inputs | {"targets": np.zeros(self._output_count, np.float32)}

    def describe_dataset(
        self, data: ClassificationDataset, source: DataSource
    ) -> DatasetStatistics:
        texts = data.source
        digests = (hashlib.sha256(x.tobytes()).digest() if len(x) else None for x in data.token_ids)
        fingerprints = list(map(RecordFingerprint, texts.locations, digests, texts.labels))
        statistics: dict[str, Any]
        try:
            schema = label_parser.infer_schema(texts, self.schema, LabelSchema())
            targets = label_parser.encode_targets(texts, schema)
            statistics = {
                "problem_type": schema.problem_type,
                "labels": label_parser.summarize_targets(schema, targets),
                "without_label": int((~targets.is_labelled).sum()),
            }
        except UserError:  # `infer_defaults` or `validate_labels` reports the error.
            raw_labels = (label for labels in texts.labels for label in labels or ())
            statistics = {"labels": collections.Counter(raw_labels)}
        token_counts = data.token_counts[data.token_counts > 0]
        strategy = "cut" if self.truncate else "covered by passages"
        return DatasetStatistics(fingerprints, token_counts, strategy, statistics)

    def decode_targets(
        self, example: Example, tokenizer: Tokenizer, max_length: int
    ) -> dict[str, Any]:
        if self.problem_type == REGRESSION:
            values = example["targets"] * (self.target_std or 1) + (self.target_mean or 0)
            return {"labels": [float(f"{value:.6g}") for value in values]}
        return {"labels": np.array(self.labels)[example["targets"] > 0].tolist()}

    def compute_loss_weights(self, batch: Batch) -> LossSums:
        return {"loss": _find_used_documents(batch).sum()}

    def compute_loss_sums(
        self, network: SequenceClassificationModel, batch: Batch, key: PRNGKeyArray
    ) -> LossSums:
        logits, targets = (
            network(batch, key),
            find_documents(batch).flatten_documents(batch["targets"]),
        )
        if self.problem_type == REGRESSION:
            losses = optax.squared_error(logits, targets).mean(-1)
        elif self.schema.problem_type == MULTI_LABEL:
            losses = optax.sigmoid_binary_cross_entropy(logits, targets).mean(-1)
        else:
            losses = optax.softmax_cross_entropy(logits, targets)
        return {"loss": jnp.where(_find_used_documents(batch), losses, 0).sum()}

    def predict_step(self, network: SequenceClassificationModel, batch: Batch) -> Batch:
        return {"logits": network(batch, None)}

    def create_predictor(
        self, infer: InferenceFn, data: ClassificationDataset, converter: FeatureConverter
    ) -> Predictor:
        data.require_unique_ids()
        compute_scores = self._create_scorer(infer, data, converter)

        def predict_rows(rows: range) -> list[dict[str, Any]]:
            scores = compute_scores(rows)
            cut_counts = (data.token_counts[rows] - converter.document_capacity).clip(0)
            columns = rows, scores, self._predict_targets(scores), cut_counts * self.truncate
            return [
                {
                    "id": data.ids[row],
                    **self._format_prediction(record_scores, predicted_targets),
                    "tokens_cut": int(cut_count),
                }
                for row, record_scores, predicted_targets, cut_count in zip(*columns, strict=True)
            ]

        return predict_rows

    def evaluate(
        self, infer: InferenceFn, data: ClassificationDataset, converter: FeatureConverter
    ) -> dict[str, Any]:
        return self._compute_metrics(self._compute_scores(infer, data, converter), data, converter)

    def calibrate(
        self, infer: InferenceFn, data: ClassificationDataset, converter: FeatureConverter
    ) -> tuple[dict, dict]:
        scores, settings = self._compute_scores(infer, data, converter), {}
        if self.schema.problem_type == MULTI_LABEL and not self.thresholds:
            targets = self._encode_targets(data)
            values, mask = targets.values, targets.is_labelled
            settings = {"thresholds": tune_thresholds(values[mask] > 0, scores[mask])}
        task = dataclasses.replace(self, **settings)  # type: ignore[arg-type]
        return task._compute_metrics(scores, data, converter), settings

    def _encode_targets(self, data: ClassificationDataset) -> label_parser.Targets:
        return label_parser.encode_targets(data.source, self.schema)

    def _compute_scores(
        self, infer: InferenceFn, data: ClassificationDataset, converter: FeatureConverter
    ) -> np.ndarray:
        scorer = self._create_scorer(infer, data, converter)
        return np.concatenate(list(map_blocks(scorer, data.token_counts, "Evaluating")))

    def _create_scorer(
        self, infer: InferenceFn, data: ClassificationDataset, converter: FeatureConverter
    ) -> Callable[[range], np.ndarray]:
        _, converter = self._measure_passages(data, np.arange(len(data)), converter)

        def compute_scores(rows: range) -> np.ndarray:
            examples = (
                (row, _make_inputs(data, passage, converter))
                for row in rows
                for passage in _split_into_passages(data, row, converter, self.truncate)
            )
            return self._convert_logits(average_over_passages(infer, examples, "logits"))

        return compute_scores

    def _convert_logits(self, logits: np.ndarray) -> np.ndarray:
        """Returns [documents, labels] probabilities, or the predicted values for regression."""
        if self.problem_type == REGRESSION:
            return logits * (self.target_std or 1) + (self.target_mean or 0)
        if self.schema.problem_type == MULTI_LABEL:
            return np.exp(-np.logaddexp(0, -logits))
        return np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))

    def _predict_targets(self, scores: np.ndarray) -> np.ndarray:
        """Converts `scores` to predictions in the encoding of the targets."""
        if self.problem_type == REGRESSION:
            return scores
        if self.schema.problem_type == MULTI_LABEL:
            return scores > (self.thresholds or DEFAULT_THRESHOLD)
        return scores.argmax(1)[:, None] == np.arange(scores.shape[1])

    def _format_prediction(
        self, scores: np.ndarray, predicted_targets: np.ndarray
    ) -> dict[str, Any]:
        if self.problem_type == REGRESSION:
            return {"prediction": scores.item() if scores.size == 1 else scores.tolist()}
        labels = self.labels or ()
        names = [labels[index] for index in np.flatnonzero(predicted_targets)]
        return {
            "prediction": names if self.schema.problem_type == MULTI_LABEL else names[0],
            "probabilities": dict(zip(labels, scores.tolist(), strict=True)),
        }

    def _compute_metrics(
        self, scores: np.ndarray, data: ClassificationDataset, converter: FeatureConverter
    ) -> dict[str, Any]:
        metrics = compute_metrics(
            self.schema, self._encode_targets(data), self._predict_targets(scores), scores
        )
        long_count = int((data.token_counts > converter.document_capacity).sum())
        return metrics | {"documents_cut": long_count if self.truncate else 0}
