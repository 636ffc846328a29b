"""Summarization with an encoder-decoder model. The decoder uses dense attention."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import PRNGKeyArray

from longseq import hardware
from longseq.data.records import DataSource
from longseq.data.segmentation import split_into_windows
from longseq.data.summarization import ArticleDataset
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError, require, require_at_least, require_choice
from longseq.generation.config import GenerationConfig
from longseq.generation.window_summaries import combine_summaries
from longseq.metrics import rouge
from longseq.models import flops, layers
from longseq.models.cached_decoding import CachedDecoder
from longseq.models.config import ModelConfig
from longseq.models.context_extension import is_gate_open
from longseq.models.decoder import EncoderDecoderModel, EncoderMemory
from longseq.models.layouts import find_batch_segments
from longseq.tasks.features import FeatureConverter, compute_seed, pad_to_length
from longseq.tasks.generating import GeneratingTask, decode_generated_ids
from longseq.tasks.packing import PackedSequence, Packing, count_slot_lengths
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
    KeyedExample,
    LossSums,
    Predictor,
    Task,
    TrainingExamples,
)

# A packed sequence has capacity for this multiple of the mean target length per input token.
_TARGET_CAPACITY_FACTOR = 2

_log = logging.getLogger(__name__)


def _report_rows(message: str, data: ArticleDataset, is_affected: np.ndarray) -> None:
    if len(rows := np.flatnonzero(is_affected)):
        _log.warning(f"{message} (first: %s)", len(rows), data.source.examples[rows[0]].location)


@dataclasses.dataclass(frozen=True)
class Summarization(GeneratingTask):
    """See docs/summarization.md for the fields."""

    name = "summarization"
    metric_for_best_model = "rougeLsum"
    shape_settings = "decoder_layers", "decoder_length", "shared_decoder"
    inherited_settings = (
        *shape_settings,
        "start_id",
        *(f.name for f in dataclasses.fields(GenerationConfig) if not f.name.endswith("_tokens")),
    )

    beams: int = 4
    decoder_layers: int | None = None
    decoder_length: int = 1024
    shared_decoder: bool | None = None
    start_id: int | None = None
    label_smoothing: float = 0.1
    rouge: str = "unicode"
    summarize_windows: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "decoder_layers")
        require_at_least(self, 2, "decoder_length")
        require_at_least(self, 0, "start_id")
        message = f"must be in [0, 1), got {self.label_smoothing}"
        require(0 <= self.label_smoothing < 1, "label_smoothing", message)
        require_choice("rouge", self.rouge, rouge.MODES)

    def validate_model(self, model: ModelConfig) -> None:
        super().validate_model(model)
        max_decoder_length = self._get_max_decoder_length(model)
        message = f"must be at most the decoder length, {max_decoder_length}; got {self.max_tokens}"
        require((self.max_tokens or 0) <= max_decoder_length, "task.max_tokens", message)
        message = f"must be less than model.vocab_size={model.vocab_size}, got {self.start_id}"
        require((self.start_id or 0) < model.vocab_size, "task.start_id", message)
        require(
            not self.shared_decoder or self.decoder_layers in (None, model.num_layers),
            "task.decoder_layers",
            f"must equal model.num_layers={model.num_layers} if task.shared_decoder is true, "
            f"got {self.decoder_layers}",
        )

    def _get_max_decoder_length(self, model: ModelConfig) -> int:
        if model.positions != "learned":
            return 2**31
        return (
            model.source_length or model.max_length if self.shared_decoder else self.decoder_length
        )

    def get_min_vocab_size(self, tokenizer: Tokenizer) -> int:
        """BART summarization checkpoints have no embedding for the last id, the mask token."""
        return tokenizer.size - (tokenizer.mask_id == tokenizer.size - 1)

    def infer_defaults(
        self, datasets: Sequence[ArticleDataset], source: Task | None, model: ModelConfig
    ) -> Self:
        """Widens the `max_tokens` and `min_tokens` of `source` to cover the training summaries."""
        for data in datasets:
            self.validate_labels(data)
        source_task = source if isinstance(source, Summarization) else None
        if source_task:
            for key in "shared_decoder", "decoder_length":
                value, expected = getattr(self, key), getattr(source_task, key)
                message = f"must equal the init_from model's value, {expected}; got {value}"
                require((value or 0) == (expected or 0), f"task.{key}", message)
            max_layers = source_task.decoder_layers or model.num_layers
            message = f"must be at most {max_layers}, as in init_from; got {self.decoder_layers}"
            require((self.decoder_layers or 0) <= max_layers, "task.decoder_layers", message)
        is_shared = (
            bool(source and not source_task) if self.shared_decoder is None else self.shared_decoder
        )
        task = dataclasses.replace(self, shared_decoder=is_shared)
        target_lengths = np.concatenate([self._count_targets(data) for data in datasets])
        p99_length = int(np.quantile(target_lengths, 0.99, method="higher")) + 1
        default_max_tokens = min(
            max(p99_length, (source_task and source_task.max_tokens) or 0),
            task._get_max_decoder_length(model),
        )
        default_min_tokens = min(
            int(target_lengths.min()) - 1, (source_task and source_task.min_tokens) or 0
        )
        return dataclasses.replace(
            task,
            decoder_layers=self.decoder_layers or (None if is_shared else model.num_layers),
            max_tokens=self.max_tokens or default_max_tokens,
            min_tokens=default_min_tokens if self.min_tokens is None else self.min_tokens,
        )

    def validate_labels(self, data: ArticleDataset) -> None:
        if message := data.summary["label_error"]:
            raise UserError(message)

    def _count_targets(self, data: ArticleDataset) -> np.ndarray:
        return data.pairs.reference_lengths + (self.first_id is not None) + 1

    def create_model(self, model: ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        layer_count = self.decoder_layers or model.num_layers
        return EncoderDecoderModel(
            model, layer_count, self.decoder_length, bool(self.shared_decoder), rngs
        )

    def read_dataset(self, source: DataSource, tokenizer: Tokenizer) -> ArticleDataset:
        return ArticleDataset.load(source, tokenizer)

    def read_vocabulary_texts(self, source: DataSource) -> Iterator[str]:
        return ArticleDataset.read_distinct_texts(source)

    def get_start_id(self, tokenizer: Tokenizer) -> int:
        return tokenizer.cls_id if self.start_id is None else self.start_id

    def make_training_examples(
        self, data: ArticleDataset, converter: FeatureConverter, seed: int
    ) -> TrainingExamples:
        is_skipped = ~data.has_text | (data.reference_counts == 0)
        _report_rows("skipping %d records with an empty document or summary", data, is_skipped)
        (rows, references, _), target_counts = data.pairs, self._count_targets(data)
        converter.report_truncation(document_lengths := data.token_counts[rows])
        converter = converter.with_document_buckets(document_lengths)
        if truncated_count := (target_counts > self.max_new_tokens).sum():
            _log.warning(
                "%d of %d summaries are truncated to task.max_tokens", truncated_count, len(rows)
            )

        def build_example(index: int, *_: object) -> Example:
            return self._make_example(data.token_ids[rows[index]], references[index], converter)

        # A minimum slot length for each target bounds the targets of a sequence.
        counts = converter.count_input_tokens(document_lengths)
        target_counts = target_counts.clip(max=self.max_new_tokens)
        slot_lengths = count_slot_lengths(converter.model, counts, converter.bos_token_count + 1)
        positions_per_target = min(
            slot_lengths.sum() / target_counts.sum() / _TARGET_CAPACITY_FACTOR,
            (slot_lengths.max() - 1) / target_counts.max(),
        )
        slot_lengths = np.maximum(
            slot_lengths, np.ceil(target_counts * positions_per_target).astype(int)
        )
        packing = Packing(
            counts,
            slot_lengths,
            functools.partial(self.pack_sequence, positions_per_target=positions_per_target),
        )
        lengths = converter.get_document_lengths(document_lengths)
        return TrainingExamples(len(rows), build_example, lengths, packing)

    def pack_sequence(
        self, sequence: PackedSequence, positions_per_target: float | None = None
    ) -> Example:
        """The slots must have at least `positions_per_target` positions for each target."""
        length = (
            math.ceil(sequence.length / positions_per_target)
            if positions_per_target
            else self.max_new_tokens
        )
        arrays = {
            name: [example[name] for example in sequence.examples]
            for name in ("decoder_input_ids", "targets", "is_target")
        }
        starts = sequence.starts
        arrays["target_documents"] = [np.full(self.max_new_tokens, x + 1) for x in starts]
        targets = {name: sequence.concatenate_targets(x, length) for name, x in arrays.items()}
        return sequence.make_inputs() | targets | {"is_target": targets["is_target"] > 0}

    def _make_example(
        self, text: np.ndarray, summary: np.ndarray, converter: FeatureConverter
    ) -> Example:
        forced_ids = np.array([] if self.first_id is None else [self.first_id], np.int32)
        targets = np.r_[
            np.r_[forced_ids, summary][: self.max_new_tokens - 1], converter.tokenizer.sep_id
        ]
        return converter.convert_document(text) | {
            "decoder_input_ids": pad_to_length(
                np.r_[self.get_start_id(converter.tokenizer), targets[:-1]], self.max_new_tokens
            ),
            "targets": pad_to_length(targets, self.max_new_tokens),
            "is_target": np.arange(self.max_new_tokens) < len(targets),
        }

    def make_dummy_example(self, converter: FeatureConverter) -> Example:
        text = converter.make_dummy_ids(converter.model.max_length)
        return self._make_example(text, text, converter)

    def estimate_head_flops(self, model: ModelConfig, batch: Mapping[str, Any]) -> float:
        layer_count, length = self.decoder_layers or model.num_layers, batch["mask"].shape[1]
        target_count = batch["targets"].shape[1]
        decoder_flops = flops.estimate_decoder_flops(model, layer_count, length, target_count)
        return decoder_flops + flops.estimate_logit_flops(model, target_count)

    def describe_dataset(self, data: ArticleDataset, source: DataSource) -> DatasetStatistics:
        articles = data.source.examples
        fingerprints = [
            RecordFingerprint(
                article.location, compute_text_digest([article.text]), article.references
            )
            for article in articles
        ]
        statistics = {
            "summary_tokens": compute_percentiles(data.pairs.reference_lengths),
            "empty_summaries": sum(article.references == () for article in articles),
        }
        token_counts = data.token_counts[data.has_text]
        return DatasetStatistics(fingerprints, token_counts, "cut", statistics)

    def compute_loss_weights(self, batch: Batch) -> LossSums:
        return {"loss": batch["is_target"].sum()}

    def compute_loss_sums(
        self, network: EncoderDecoderModel, batch: Batch, key: PRNGKeyArray
    ) -> LossSums:
        encoded = network.encoder(batch, layers.fold_in_optional(key, 0))
        states = network.decode(
            EncoderMemory(encoded.hidden_states, batch["mask"], find_batch_segments(batch)),
            batch["decoder_input_ids"],
            layers.fold_in_optional(key, 1),
            batch.get("target_documents"),
        )
        losses, _ = network.compute_cross_entropy(states, batch["targets"], self.label_smoothing)
        return {"loss": jnp.where(batch["is_target"], losses, 0).sum()}

    def predict_step(self, network: EncoderDecoderModel, batch: Batch) -> Batch:
        return {"states": network.encoder(batch).hidden_states, "mask": batch["mask"]}

    def create_logits_fn(
        self, network: EncoderDecoderModel, batch: Batch
    ) -> tuple[CachedDecoder, Any]:
        states = batch["states"] if "states" in batch else network.encoder(batch).hidden_states
        decoder = CachedDecoder(network, EncoderMemory(states, batch["mask"]))
        return decoder, decoder.create_cache(self.beams, self.max_new_tokens)

    def create_predictor(
        self, infer: InferenceFn, data: ArticleDataset, converter: FeatureConverter
    ) -> Predictor:
        _report_rows("predicting an empty summary for %d empty documents", data, ~data.has_text)
        model, has_closed_gates = converter.model, _has_closed_gates(infer, converter.model)
        attended_length = (
            min(model.source_length, model.max_length) if has_closed_gates else model.max_length
        )
        capacity = attended_length - self.count_special_tokens(converter)
        uses_windows = (
            has_closed_gates if self.summarize_windows is None else self.summarize_windows
        )
        lengths = data.token_counts[data.has_text]
        if not uses_windows and (cut_count := (lengths > capacity).sum()):
            _log.warning(
                "%d of %d documents are truncated to %d tokens",
                *(cut_count, len(lengths), attended_length),
            )
        converter = converter.with_document_buckets(
            lengths.clip(max=capacity) if uses_windows else lengths
        )
        return functools.partial(
            self._summarize_rows, infer, data, converter, capacity, uses_windows
        )

    def _summarize_rows(
        self,
        infer: InferenceFn,
        data: ArticleDataset,
        converter: FeatureConverter,
        capacity: int,
        uses_windows: bool,
        rows: range,
    ) -> list[dict[str, Any]]:
        """The decoder attends to `capacity` tokens of each input."""
        tokenizer, model = converter.tokenizer, converter.model
        articles = [data.source.examples[row] for row in rows]
        windows: dict[str, list[np.ndarray]] = {}
        for row, article in zip(rows, articles, strict=True):
            if article.text and article.text not in windows:
                topics = split_into_windows(article, tokenizer, capacity) if uses_windows else []
                is_split = len(topics) > 1 or (topics and data.token_counts[row] > capacity)
                windows[article.text] = topics if is_split else [data.token_ids[row]]
        generated_ids = self._generate_summaries(infer, windows, converter)
        max_new_tokens = self.get_max_new_tokens(model)
        max_length = max_new_tokens - (self.first_id is not None) - 1

        @functools.cache
        def make_record(text: str) -> dict[str, Any]:
            inputs = windows.get(text, [])
            outputs = [generated_ids[text, index] for index in range(len(inputs))]
            summaries = [decode_generated_ids(ids, tokenizer).strip() for ids in outputs]
            return {
                "prediction": combine_summaries(summaries, inputs, tokenizer, max_length)
                if len(summaries) > 1
                else "".join(summaries),
                "tokens_cut": sum(max(len(ids) - capacity, 0) for ids in inputs),
                "hit_max_tokens": max_new_tokens in map(len, outputs),
            }

        return [{"id": article.id, **make_record(article.text)} for article in articles]

    def _generate_summaries(
        self, infer: InferenceFn, windows: dict[str, list[np.ndarray]], converter: FeatureConverter
    ) -> dict[tuple[str, int], np.ndarray]:
        """Returns the ids by text and window index. Sorts by length, to minimize padding."""
        token_ids = {(text, n): ids for text in windows for n, ids in enumerate(windows[text])}
        keys = sorted(token_ids, key=lambda key: (len(token_ids[key]), key))
        if any(len(x) > 1 for x in windows.values()):
            converter = converter.with_document_buckets(np.array([*map(len, token_ids.values())]))
        start_inputs = {"start_id": np.array(self.get_start_id(converter.tokenizer), np.int32)}
        inputs: Iterable[KeyedExample] = (
            (key, converter.convert_document(token_ids[key])) for key in keys
        )
        # On a single-process CPU, encode in a separate pass to avoid padding to the batch length.
        # Otherwise, transferring the hidden states through the hosts would cost more.
        if hardware.is_cpu_target() and jax.process_count() == 1:
            inputs = infer(inputs)
        generation_inputs = (
            (key, x | start_inputs | {"seed": compute_seed(token_ids[key])}) for key, x in inputs
        )
        return dict(self.generate(infer, generation_inputs, converter))

    def get_max_new_tokens(self, model: ModelConfig) -> int:
        return min(self.max_new_tokens, self._get_max_decoder_length(model))

    def evaluate(
        self, infer: InferenceFn, data: ArticleDataset, converter: FeatureConverter
    ) -> dict[str, Any]:
        records = {record["id"]: record for record in self.predict(infer, data, converter)}
        predictions = {id_: record["prediction"] for id_, record in records.items()}
        return rouge.score_summaries(data.source.get_references(), predictions, self.rouge) | {
            "documents_cut": sum(record["tokens_cut"] > 0 for record in records.values()),
            "hit_max_tokens": sum(record["hit_max_tokens"] for record in records.values()),
        }


def _has_closed_gates(infer: InferenceFn, model: ModelConfig) -> bool:
    """Whether the decoder attends, in effect, only to the first window."""
    if not model.source_length:
        return False
    ((_, outputs),) = infer([(0, {"mask": np.ones(1, bool)})], _compute_gate_status)
    return not outputs["is_open"]


def _compute_gate_status(network: EncoderDecoderModel, batch: Batch) -> Batch:
    return {"is_open": batch["mask"][:, 0] & is_gate_open(network.decoder.cross_layers.gate)}
