"""Text embeddings for retrieval, trained with in-batch negatives."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from longseq.attention.routing import l2_normalize
from longseq.data.records import DataSource
from longseq.data.retrieval import DistinctTexts, RetrievalDataset
from longseq.data.texts import StrippedTexts
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import require, require_at_least, require_choice
from longseq.kernels import MASK_VALUE
from longseq.metrics.retrieval import score_retrieval
from longseq.models import flops, layers
from longseq.models.config import ModelConfig
from longseq.models.encoder import Encoder
from longseq.models.pooling import POOLING_MODES, pool_states
from longseq.tasks.blocks import map_blocks
from longseq.tasks.features import FeatureConverter, pad_to_length
from longseq.tasks.passages import (
    average_over_passages,
    count_passage_tokens,
    sample_passage,
    split_evenly,
)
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

# A training example's arrays for these texts have a prefix. The positive's have none.
_PREFIXES = "query/", "negative/"

TokenizedTexts = StrippedTexts | DistinctTexts

_log = logging.getLogger(__name__)


class EmbeddingModel(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.encoder = Encoder(config, rngs, has_global_prefix=True)


@dataclasses.dataclass(frozen=True)
class Embedding(Task):
    """See docs/embeddings.md for the fields."""

    name = "embedding"
    metric_for_best_model = "ndcg_at_10"
    inherited_settings = ("pooling",)
    supports_accumulation = False

    pooling: str = "mean"
    passage_tokens: int | None = None
    similarity_scale: float = 20.0

    def __post_init__(self) -> None:
        require_choice("pooling", self.pooling, POOLING_MODES)
        require_at_least(self, 4, "passage_tokens")
        message = f"must be positive, got {self.similarity_scale}"
        require(self.similarity_scale > 0, "similarity_scale", message)

    def get_trained_length(self, model: ModelConfig) -> int:
        return min(self.passage_tokens or model.max_length, model.max_length)

    def create_model(self, model: ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        return EmbeddingModel(model, rngs)

    def read_dataset(self, source: DataSource, tokenizer: Tokenizer) -> RetrievalDataset:
        return RetrievalDataset.load(source, tokenizer)

    def read_prediction_dataset(self, source: DataSource, tokenizer: Tokenizer) -> StrippedTexts:
        return StrippedTexts.load(source, tokenizer)

    def read_vocabulary_texts(self, source: DataSource) -> Iterator[str]:
        return RetrievalDataset.read_distinct_texts(source)

    def _get_passage_capacity(self, converter: FeatureConverter) -> int:
        model = converter.model
        length = model.max_length if model.source_length else self.get_trained_length(model)
        return length - self.count_special_tokens(converter)

    def _choose_buckets(
        self, token_counts: np.ndarray, converter: FeatureConverter
    ) -> FeatureConverter:
        lengths, counts = count_passage_tokens(token_counts, self._get_passage_capacity(converter))
        has_several = len(token_counts) > 1
        return converter.with_document_buckets(lengths.repeat(counts)) if has_several else converter

    def make_training_examples(
        self, data: RetrievalDataset, converter: FeatureConverter, seed: int
    ) -> TrainingExamples:
        """There is one example for each positive. A long text gives one of its passages."""
        queries, documents = data.queries, data.documents
        capacity, (rows, positives) = self._get_passage_capacity(converter), data.positive_pairs
        if split_count := (documents.token_counts > capacity).sum():
            _log.warning(
                "%d of %d documents exceed one passage, so each step samples a passage of them",
                split_count,
                len(documents.token_counts),
            )

        def get_lengths(token_counts: np.ndarray, converter: FeatureConverter) -> np.ndarray:
            return converter.get_document_lengths(count_passage_tokens(token_counts, capacity)[0])

        # Each shape costs a compilation, so all queries have one length, as do all negatives.
        query_converter = self._choose_buckets(queries.token_counts, converter)
        query_length = int(get_lengths(queries.token_counts, query_converter).max())
        converter = self._choose_buckets(documents.token_counts, converter)
        negative_length = int(get_lengths(data.negative_token_counts, converter).max(initial=0))
        max_relevant_count = max(map(len, data.relevant_documents))

        def build_example(index: int, epoch: int, rng: np.random.Generator) -> Example:
            def sample_text(token_ids: np.ndarray) -> np.ndarray:
                return sample_passage(split_evenly(token_ids, capacity), rng)

            query_index, positive = queries.indices[rows[index]], positives[index]
            query = sample_text(queries.token_ids[query_index])
            example = converter.convert_document(sample_text(documents.token_ids[positive]))
            example |= _add_prefix("query/", converter.convert_document(query, query_length))
            # Document ids count from 1, so that 0 is padding.
            relevant_ids = data.relevant_documents[query_index] + 1
            example["relevant_ids"] = pad_to_length(relevant_ids, max_relevant_count)
            example["document_ids"] = np.array([positive + 1], np.int32)
            if not negative_length:
                return example
            negative, negative_id = query[:0], 0
            if len(negatives := data.get_negatives(rows[index])):
                negative_id = negatives[rng.integers(len(negatives))] + 1
                negative = sample_text(documents.token_ids[negative_id - 1])
            example["document_ids"] = np.array([positive + 1, negative_id], np.int32)
            inputs = converter.convert_document(negative, negative_length)
            return example | _add_prefix("negative/", inputs)

        lengths = get_lengths(documents.token_counts[positives], converter)
        return TrainingExamples(len(rows), build_example, lengths)

    def make_dummy_example(self, converter: FeatureConverter) -> Example:
        document = converter.make_dummy_ids(converter.model.max_length)
        inputs, ids = converter.convert_document(document), np.array([1, 2], np.int32)
        return inputs | {
            **_add_prefix("negative/", inputs),
            **_add_prefix("query/", converter.convert_document(document[:1])),
            "relevant_ids": ids[:1],
            "document_ids": ids,
        }

    def estimate_head_flops(self, model: ModelConfig, batch: Mapping[str, Any]) -> float:
        masks = (batch[name] for prefix in _PREFIXES if (name := f"{prefix}mask") in batch)
        return sum(flops.estimate_encoder_flops(model, mask.shape[1], False) for mask in masks)

    def describe_dataset(self, data: RetrievalDataset, source: DataSource) -> DatasetStatistics:
        fingerprints = [
            RecordFingerprint(x.location, compute_text_digest(x.positives), x.query)
            for x in data.read_rows(source)
        ]
        statistics = {"query_tokens": compute_percentiles(data.queries.token_counts)}
        return DatasetStatistics(fingerprints, data.token_counts, "covered by passages", statistics)

    def decode_targets(
        self, example: Example, tokenizer: Tokenizer, max_length: int
    ) -> dict[str, Any]:
        ids = example["query/ids"][example["query/mask"]][:max_length]
        return {"query": tokenizer.decode_with_special_tokens(ids)}

    def compute_loss_weights(self, batch: Batch) -> LossSums:
        return {"loss": batch["mask"][:, 0].sum()}

    def compute_loss_sums(
        self, network: EmbeddingModel, batch: Batch, key: PRNGKeyArray
    ) -> LossSums:
        """InfoNCE over the batch's documents, without each query's other relevant ones."""
        other_batches = [_select_by_prefix(prefix, batch) for prefix in _PREFIXES]
        positives, queries, *negatives = (
            l2_normalize(self._pool_batch(network, x, layers.fold_in_optional(key, index)))
            for index, x in enumerate([batch, *filter(None, other_batches)])
        )
        documents, ids = jnp.concatenate([positives, *negatives]), batch["document_ids"].T.ravel()
        logits = self.similarity_scale * jnp.matmul(queries, documents.T, precision="highest")
        is_negative = (ids > 0) & (batch["relevant_ids"][..., None] != ids).all(1)
        is_target = jnp.eye(len(queries), len(documents), dtype=bool)
        log_probs = jax.nn.log_softmax(jnp.where(is_negative | is_target, logits, MASK_VALUE))
        return {"loss": -jnp.where(is_target & batch["mask"][:, :1], log_probs, 0).sum()}

    def _pool_batch(
        self, network: Any, batch: Batch, key: PRNGKeyArray | None
    ) -> Float[Array, "B E"]:
        encoded = network.encoder(batch, key)
        return pool_states(encoded, batch, self.pooling).astype(jnp.float32)

    def predict_step(self, network: Any, batch: Batch) -> Batch:
        return {"embedding": l2_normalize(self._pool_batch(network, batch, None))}

    def create_embedder(
        self, infer: InferenceFn, texts: TokenizedTexts, converter: FeatureConverter
    ) -> Callable[[range], np.ndarray]:
        """The result returns [texts, width] unit vectors. `infer` may run any task's encoder."""
        capacity = self._get_passage_capacity(converter)
        converter = self._choose_buckets(texts.token_counts, converter)

        def embed_rows(rows: range) -> np.ndarray:
            examples = (
                (row, converter.convert_document(passage))
                for row in rows
                for passage in split_evenly(texts.token_ids[row], capacity)
            )
            means = average_over_passages(infer, examples, "embedding", _EmbedFn(self))
            return (means / np.linalg.norm(means, axis=1, keepdims=True)).astype(np.float32)

        return embed_rows

    def embed_blocks(
        self, infer: InferenceFn, texts: TokenizedTexts, converter: FeatureConverter, start: int = 0
    ) -> Iterator[np.ndarray]:
        """Yields the vectors of consecutive texts, from the index `start` on."""
        embedder = self.create_embedder(infer, texts, converter)
        return map_blocks(embedder, texts.token_counts, "Embedding", start)

    def create_predictor(
        self, infer: InferenceFn, data: StrippedTexts, converter: FeatureConverter
    ) -> Predictor:
        data.require_unique_ids()
        embed_rows = self.create_embedder(infer, data, converter)
        return lambda rows: [
            {"id": data.ids[row], "prediction": vector}
            for row, vector in zip(rows, embed_rows(rows).tolist(), strict=True)
        ]

    def evaluate(
        self, infer: InferenceFn, data: RetrievalDataset, converter: FeatureConverter
    ) -> dict[str, Any]:
        queries, documents = (
            np.concatenate(list(self.embed_blocks(infer, texts, converter)))
            for texts in (data.queries, data.documents)
        )
        return score_retrieval(queries, documents, [x.tolist() for x in data.relevant_documents])


@dataclasses.dataclass(frozen=True)
class _EmbedFn:
    """A `ComputeFn` that is hashed by value, so that equal settings compile once."""

    task: Embedding

    def __call__(self, network: Any, batch: Batch) -> Batch:
        return self.task.predict_step(network, batch)


def _add_prefix(prefix: str, inputs: Example) -> Example:
    return {prefix + name: x for name, x in inputs.items()}


def _select_by_prefix(prefix: str, batch: Batch) -> Batch:
    return {name.removeprefix(prefix): x for name, x in batch.items() if name.startswith(prefix)}
