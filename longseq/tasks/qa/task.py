"""The question-answering task: its settings, losses and scores."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from longseq.data.qa.dataset import QuestionDataset, TokenizedQuestion
from longseq.data.qa.question import Question
from longseq.data.record import hash_text, normalize_text
from longseq.data.records import DataSource
from longseq.data.tokenizers.base import Tokenizer, Tokens
from longseq.errors import UserError, require, require_at_least, require_choice
from longseq.kernels import MASK_VALUE
from longseq.metrics import qa as metrics
from longseq.metrics.submissions import format_units
from longseq.models.config import ModelConfig
from longseq.models.documents import Documents, find_documents
from longseq.models.heads import QuestionAnsweringModel
from longseq.models.schemes import create_adapter
from longseq.tasks.blocks import map_blocks
from longseq.tasks.features import FeatureConverter
from longseq.tasks.packing import PackedSequence, Packing, count_slot_lengths
from longseq.tasks.qa.passages import (
    ANSWER_TYPES,
    Passage,
    PassageIndex,
    index_passages,
    make_prefix,
    split_into_passages,
)
from longseq.tasks.qa.postprocess import SpanAggregator
from longseq.tasks.statistics import (
    DatasetStatistics,
    RecordFingerprint,
    compute_percentiles,
    compute_text_digest,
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

_DEFAULT_ANSWER_TOKENS = 30
# SQuAD models are fine-tuned on 384 of their 512 positions, and miss answers in the rest.
_SQUAD_TRAINED_LENGTH, _SQUAD_MAX_LENGTH = 384, 512

_log = logging.getLogger(__name__)


def _with_passage_buckets(converter: FeatureConverter, passages: PassageIndex) -> FeatureConverter:
    """Skips bucketing under context extension, whose windows determine the padded lengths."""
    is_extended = converter.model.source_length
    return converter if is_extended else converter.with_length_buckets(passages.token_counts)


@dataclasses.dataclass(frozen=True)
class QuestionAnswering(Task):
    """See docs/qa.md for the fields."""

    name = "qa"
    metric_for_best_model = "f1"
    inherited_settings = shape_settings = ("head_mlp", "head_transform")
    first_release_settings = MappingProxyType({"abstain": False, "null_pooling": "mean"})

    question_tokens: int | None = None
    overlap: int | None = None
    answer_tokens: int | None = None
    no_answer_threshold: float | None = None
    answerless_passages: int | None = None
    head_mlp: bool = False
    head_transform: bool = False
    abstain: bool | None = None
    null_pooling: str = "min"

    def __post_init__(self) -> None:
        require_at_least(self, 4, "question_tokens")
        require_at_least(self, 1, "answer_tokens")
        require_at_least(self, 0, "overlap", "answerless_passages")
        require_choice("null_pooling", self.null_pooling, ("min", "mean"))
        message = "and task.head_mlp are alternative heads; set only one"
        require(not (self.head_transform and self.head_mlp), "head_transform", message)

    def validate_model(self, model: ModelConfig) -> None:
        question_tokens, overlap = self._resolve_passage_settings(model)
        for limit_name, limit in create_adapter(model).get_prefix_limits().items():
            message = f"must be at most {limit} ({limit_name}), got {question_tokens}"
            require(question_tokens <= limit, "task.question_tokens", message)
        max_overlap = model.max_length - question_tokens - 2
        require(
            overlap <= max_overlap,
            "task.overlap",
            f"must be at most {max_overlap} (model.max_length - task.question_tokens - 2), "
            f"so that the passage stride is positive; got {overlap}",
        )

    def get_trained_length(self, model: ModelConfig) -> int:
        return _SQUAD_TRAINED_LENGTH if model.max_length == _SQUAD_MAX_LENGTH else model.max_length

    def _resolve_passage_settings(self, model: ModelConfig) -> tuple[int, int]:
        window = create_adapter(model).window_length
        default_question_tokens = max(
            min(128, window // 4, *create_adapter(model).get_prefix_limits().values()), 4
        )
        overlap = min(128, model.max_length // 3) if self.overlap is None else self.overlap
        return self.question_tokens or default_question_tokens, overlap

    def resolve_defaults(self, model: ModelConfig) -> Self:
        """Returns a copy with the token counts that prediction uses in place of None."""
        question_tokens, overlap = self._resolve_passage_settings(model)
        answer_tokens = self.answer_tokens or _DEFAULT_ANSWER_TOKENS
        return dataclasses.replace(
            self, question_tokens=question_tokens, overlap=overlap, answer_tokens=answer_tokens
        )

    @property
    def loss_coefficients(self) -> dict[str, float]:
        return {"loss": 1.0, "kind_loss": 1.0, "unit_loss": 1.0}

    def infer_defaults(
        self, datasets: Sequence[QuestionDataset], source: Task | None, model: ModelConfig
    ) -> Self:
        answer_lengths = np.concatenate([[1], *(data.answer_lengths for data in datasets)])
        is_answerable = all(data.is_answerable for data in datasets)
        max_answer_length = max(
            int(np.quantile(answer_lengths, 0.995, method="higher")), _DEFAULT_ANSWER_TOKENS
        )
        abstain = False if self.abstain is None and is_answerable else self.abstain
        return dataclasses.replace(
            self, answer_tokens=self.answer_tokens or max_answer_length, abstain=abstain
        )

    def get_params_to_reinitialize(
        self, datasets: Sequence[QuestionDataset], source: Task
    ) -> tuple[str, ...]:
        is_head_trained = {
            "answer_head/kind": any(data.labels.is_yes_no.any() for data in datasets),
            "answer_head/unit": any(data.labels.has_units.any() for data in datasets),
        }
        return tuple(head for head, has_labels in is_head_trained.items() if not has_labels)

    def reset_calibration(self) -> Self:
        return dataclasses.replace(self, no_answer_threshold=None)

    def validate_labels(self, data: QuestionDataset) -> None:
        """Questions are all labelled or all unlabelled."""
        if (question := data.source.questions[0]).answers is None:
            raise UserError(
                f"question {question.id!r} has no answers, which training and evaluation require"
            )

    def create_model(self, model: ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        return QuestionAnsweringModel(
            model, self.head_mlp, self.head_transform, self.null_pooling, rngs
        )

    def read_dataset(self, source: DataSource, tokenizer: Tokenizer) -> QuestionDataset:
        return QuestionDataset.load(source, tokenizer)

    def read_vocabulary_texts(self, source: DataSource) -> Iterator[str]:
        return QuestionDataset.read_distinct_texts(source)

    def index_passages(self, data: QuestionDataset, converter: FeatureConverter) -> PassageIndex:
        question_tokens, overlap = self._resolve_passage_settings(converter.model)
        capacity = question_tokens - 1 - converter.tokenizer.pair_separators
        if len(rows := np.flatnonzero(data.question_lengths > capacity)):
            message = "%d questions are truncated to task.question_tokens (first id: %r)"
            _log.warning(message, len(rows), data.ids[rows[0]])
        return index_passages(data, converter, question_tokens, overlap)

    def make_training_examples(
        self, data: QuestionDataset, converter: FeatureConverter, seed: int
    ) -> TrainingExamples:
        passages = self.index_passages(data, converter)
        covered_rows = passages.row[passages.has_answer > 0]
        if len(rows := np.setdiff1d(passages.row[passages.needs_answer > 0], covered_rows)):
            message = "%d answers are not contained in any passage (first id: %r)"
            _log.warning(message, len(rows), data.ids[rows[0]])
        if self.answerless_passages is not None:
            passages = passages.subsample_negatives(self.answerless_passages, seed)
            require(
                len(passages.row),
                "task.answerless_passages",
                "must be at least 1 if no passage contains an answer, "
                f"got {self.answerless_passages}",
            )
        _log.info("split %d questions into %d passages", len(data), len(passages.row))
        converter = _with_passage_buckets(converter, passages)
        question_tokens = self._resolve_passage_settings(converter.model)[0]
        has_types = bool(data.labels.is_yes_no.any())

        def build_example(index: int, *_: object) -> Example:
            item = data.items[passages.row[index]]
            prefix = make_prefix(item, converter.tokenizer, question_tokens)
            passage = Passage(item, prefix, int(passages.start[index]), int(passages.stop[index]))
            inputs = passage.make_inputs(converter)
            return inputs | passage.make_labels(len(inputs["ids"]), has_types)

        counts, window_counts = passages.token_counts, passages.window_count
        lengths = converter.get_padded_lengths(counts, passages.prefix_length, window_counts)
        repeated_counts = passages.prefix_length + 1
        slot_lengths = count_slot_lengths(converter.model, counts, repeated_counts, window_counts)
        packing = Packing(counts, slot_lengths, self.pack_sequence)
        return TrainingExamples(len(lengths), build_example, lengths, packing)

    def pack_sequence(self, sequence: PackedSequence) -> Example:
        """A unit's id is its index into "unit_labels", so it is shifted to its document's slot."""
        units = zip((x["unit"] for x in sequence.examples), sequence.starts, strict=True)
        names = "answerable", "starts", "ends", "unit_labels"
        return sequence.make_inputs() | {
            **{name: sequence.concatenate_tokens(name) for name in names},
            "unit": sequence.copy_to_slots(unit + start for unit, start in units),
            "kind": sequence.stack_documents("kind"),
        }

    def make_dummy_example(self, converter: FeatureConverter) -> Example:
        length, prefix_length = (
            converter.model.max_length,
            self._resolve_passage_settings(converter.model)[0],
        )
        context = Tokens(converter.make_dummy_ids(length), np.zeros((length, 2), int))
        item = TokenizedQuestion(Question("", "", ""), context.ids[:0], context)
        passage = Passage(item, context.ids[:prefix_length], 0, length - prefix_length - 1)
        return passage.make_inputs(converter) | passage.make_labels(length, True)

    def describe_dataset(self, data: QuestionDataset, source: DataSource) -> DatasetStatistics:
        questions = data.source.questions
        get_digest = functools.lru_cache(1)(
            lambda context: compute_text_digest([normalize_text(context).strip()])
        )
        fingerprints = [
            RecordFingerprint(
                f"id {q.id}", get_digest(q.context), normalize_text(q.question).strip()
            )
            for q in questions
        ]
        labels = [(q.kind, bool(q.spans)) for q in questions if q.answers is not None]
        statistics = {
            "contexts": len({hash_text(q.context) for q in questions}),
            "question_tokens": compute_percentiles(data.question_lengths),
            "answer_kinds": collections.Counter(kind for kind, _ in labels),
            "answer_tokens": compute_percentiles(data.answer_lengths),
            "repaired_offsets": data.source.repaired,
            "answers_not_in_context": labels.count(("span", False)),
        }
        return DatasetStatistics(fingerprints, data.token_counts, "covered by passages", statistics)

    def decode_targets(
        self, example: Example, tokenizer: Tokenizer, max_length: int
    ) -> dict[str, Any]:
        first, last = example["starts"].argmax(), example["ends"].argmax()
        if first:  # Position 0 means that the passage contains no answer span.
            answer_ids = example["ids"][first : last + 1]
            return {"answer": tokenizer.decode_with_special_tokens(answer_ids)}
        is_yes_no = example["kind"][1:].any()
        return {"answer": ANSWER_TYPES[example["kind"].argmax()] if is_yes_no else None}

    def compute_loss_weights(self, batch: Batch) -> LossSums:
        documents = find_documents(batch)
        return {
            "loss": (documents.compute_sum(batch["starts"]) > 0).sum(),
            "kind_loss": batch["kind"].any(-1).sum(),
            "unit_loss": (documents.compute_sum(batch["unit_labels"]) > 0).sum(),
        }

    def compute_loss_sums(
        self, network: QuestionAnsweringModel, batch: Batch, key: PRNGKeyArray
    ) -> LossSums:
        logits, unit_labels = network(batch, key), batch["unit_labels"]
        documents = find_documents(batch)
        span_losses = [
            _compute_marginal_nll(documents, logits[end], batch[f"{end}s"], batch["answerable"])
            for end in ("start", "end")
        ]
        kinds = documents.flatten_documents(batch["kind"])
        unit_losses = optax.sigmoid_binary_cross_entropy(logits["unit"], unit_labels == 2)
        return {
            "loss": (span_losses[0] + span_losses[1]) / 2,
            "kind_loss": _compute_marginal_nll(Documents(), logits["kind"], kinds),
            "unit_loss": jnp.where(unit_labels > 0, unit_losses, 0).sum(),
        }

    def predict_step(self, network: QuestionAnsweringModel, batch: Batch) -> Batch:
        return network(batch, None)

    def create_predictor(
        self, infer: InferenceFn, data: QuestionDataset, converter: FeatureConverter
    ) -> Predictor:
        aggregate_rows = self._create_aggregator(infer, data, converter)
        threshold = self._get_threshold(data)
        return lambda rows: [_make_record(x, threshold) for x in aggregate_rows(rows)]

    def _get_threshold(self, data: QuestionDataset) -> float | None:
        """Without a tuned threshold, no answer is predicted if it outscores the best span."""
        if self.no_answer_threshold is not None:
            return self.no_answer_threshold
        abstain = not data.is_answerable if self.abstain is None else self.abstain
        return 0.0 if abstain else None

    def evaluate(
        self, infer: InferenceFn, data: QuestionDataset, converter: FeatureConverter
    ) -> dict[str, Any]:
        blocks = self.predict_blocks(infer, data, converter)
        return metrics.score(data.source, [_trim_nbest(x) for block in blocks for x in block])

    def calibrate(
        self, infer: InferenceFn, data: QuestionDataset, converter: FeatureConverter
    ) -> tuple[dict, dict]:
        # The threshold is unknown until every question is scored, so keep both outcomes.
        answers, abstentions = [], []
        aggregate_rows = self._create_aggregator(infer, data, converter)
        for aggregators in map_blocks(aggregate_rows, data.token_counts, "Evaluating"):
            answers += [_trim_nbest(_make_record(x, None)) for x in aggregators]
            abstentions += [_trim_nbest(_make_record(x, -math.inf)) for x in aggregators]
        threshold = self.no_answer_threshold
        if threshold is None:
            threshold = metrics.find_best_threshold(data.source, answers)
        limit = dataclasses.replace(self, no_answer_threshold=threshold)._get_threshold(data)
        predictions = [
            abstention if limit is not None and answer["no_answer_score"] > limit else answer
            for answer, abstention in zip(answers, abstentions, strict=True)
        ]
        return metrics.score(data.source, predictions), {"no_answer_threshold": threshold}

    def _create_aggregator(
        self, infer: InferenceFn, data: QuestionDataset, converter: FeatureConverter
    ) -> Callable[[range], list[SpanAggregator]]:
        converter = _with_passage_buckets(converter, self.index_passages(data, converter))
        settings = self._resolve_passage_settings(converter.model)
        max_answer_length = self.answer_tokens or _DEFAULT_ANSWER_TOKENS

        def aggregate_rows(rows: range) -> list[SpanAggregator]:
            aggregators = [SpanAggregator(data.items[row], max_answer_length) for row in rows]
            examples = (
                ((aggregator, passage), passage.make_inputs(converter))
                for aggregator in aggregators
                for passage in split_into_passages(aggregator.item, converter, *settings)
            )
            for (aggregator, passage), logits in infer(examples):
                aggregator.add_passage(passage, logits)
            return aggregators

        return aggregate_rows


def _compute_marginal_nll(
    documents: Documents, logits: Array, gold: Array, allowed: Array | bool = True
) -> Array:
    """Returns the negative marginal log-likelihood of `gold`, summed over the documents."""
    log_normalizer, gold_logsumexp = (
        documents.compute_logsumexp(jnp.where(x, logits, MASK_VALUE)) for x in (allowed, gold)
    )
    return jnp.where(documents.compute_sum(gold) > 0, log_normalizer - gold_logsumexp, 0).sum()


def _make_record(aggregator: SpanAggregator, threshold: float | None) -> dict[str, Any]:
    record = aggregator.make_prediction(threshold)
    return record | format_units(aggregator.item.question, record)


def _trim_nbest(record: dict[str, Any]) -> dict[str, Any]:
    """The metrics read only the best candidate."""
    return record | {"nbest": record["nbest"][:1]}
