"""The base class of language modelling tasks."""

import abc
import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from longseq.data.corpus import Corpus, DocumentChunks, JoinedSequences, tokenize_corpus
from longseq.data.documents import read_located_documents
from longseq.data.records import DataSource
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError
from longseq.models import flops
from longseq.models.config import ModelConfig
from longseq.models.language_model import LanguageModel
from longseq.models.layers import gather_tokens
from longseq.models.layouts import EncoderOutput
from longseq.progress import create_progress_bar
from longseq.tasks.features import FeatureConverter, compute_seed
from longseq.tasks.packing import PackedSequence, Packing, count_slot_lengths
from longseq.tasks.statistics import (
    DatasetStatistics,
    RecordFingerprint,
    compute_text_digest,
)
from longseq.tasks.task import Batch, Example, InferenceFn, LossSums, Task, TrainingExamples


class LanguageTask(Task):
    """A task whose examples have "targets" and a boolean loss mask, "is_target".

    The optional "positions" holds the index of the input token that predicts each target.
    """

    added_tokens: ClassVar[int]

    @abc.abstractmethod
    def make_example(
        self,
        token_ids: np.ndarray,
        converter: FeatureConverter,
        rng: np.random.Generator,
        is_training: bool,
    ) -> Example:
        """Builds an example from `token_ids`, which exclude the start and end tokens."""

    def create_model(self, model: ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        return LanguageModel(model, rngs, self.causal)

    def read_dataset(self, source: DataSource, tokenizer: Tokenizer) -> Corpus:
        return tokenize_corpus(source, tokenizer)

    def make_training_examples(
        self, data: Corpus, converter: FeatureConverter, seed: int
    ) -> TrainingExamples:
        """One example for each chunk of a document. A causal one learns to end its document."""
        model, suffix = converter.model, [converter.tokenizer.sep_id] * self.causal
        chunks = DocumentChunks(data, model.max_length - self.added_tokens, suffix)
        token_counts = chunks.lengths + self.added_tokens
        converter = converter.with_length_buckets(token_counts)

        def build_example(index: int, epoch: int, rng: np.random.Generator) -> Example:
            return self.make_example(chunks.get_chunk(index, [seed, epoch]), converter, rng, True)

        slot_lengths = count_slot_lengths(model, token_counts, self.added_tokens)
        packing = Packing(token_counts, slot_lengths, self.pack_sequence, fills_max_length=True)
        lengths = converter.get_padded_lengths(token_counts)
        return TrainingExamples(len(chunks), build_example, lengths, packing)

    def make_joined_examples(
        self, data: Corpus, converter: FeatureConverter, seed: int
    ) -> TrainingExamples:
        length = converter.model.max_length
        sequences = JoinedSequences(data, length - self.added_tokens, converter.tokenizer.sep_id)
        converter = dataclasses.replace(converter, bucket_lengths=(length,))

        def build_example(index: int, epoch: int, rng: np.random.Generator) -> Example:
            token_ids = sequences.get_sequence(index, epoch, seed)
            return self.make_example(token_ids, converter, rng, True)

        return TrainingExamples(len(sequences), build_example)

    @abc.abstractmethod
    def pack_sequence(self, sequence: PackedSequence) -> Example: ...

    def make_dummy_example(self, converter: FeatureConverter) -> Example:
        token_ids = converter.make_dummy_ids(converter.model.max_length - self.added_tokens)
        return self.make_example(token_ids, converter, np.random.default_rng(0), True)

    def estimate_head_flops(self, model: ModelConfig, batch: Mapping[str, Any]) -> float:
        return flops.estimate_logit_flops(model, batch["targets"].shape[1])

    def make_evaluation_examples(
        self, data: Corpus, converter: FeatureConverter
    ) -> Iterator[Example]:
        chunks = DocumentChunks(data, converter.model.max_length - self.added_tokens)
        converter = converter.with_length_buckets(chunks.lengths + self.added_tokens)
        with create_progress_bar("Evaluating", len(data.tokens)) as bar:
            for token_ids in map(chunks.get_chunk, range(len(chunks))):
                rng = np.random.default_rng(int(compute_seed(token_ids)))
                yield self.make_example(token_ids, converter, rng, False)
                bar.update(len(token_ids))

    def describe_dataset(self, data: Corpus, source: DataSource) -> DatasetStatistics:
        fingerprints = [
            RecordFingerprint(location, compute_text_digest(chunks))
            for location, chunks in read_located_documents(source)
        ]
        return DatasetStatistics(fingerprints, np.diff(data.offsets), "split into rows", {})

    def count_special_tokens(self, converter: FeatureConverter) -> int:
        return self.added_tokens

    def compute_loss_weights(self, batch: Batch) -> LossSums:
        return {"loss": batch["is_target"].sum()}

    def compute_loss_sums(
        self, network: LanguageModel, batch: Batch, key: PRNGKeyArray
    ) -> LossSums:
        return {
            "loss": self.compute_example_sums(network, network.encoder(batch, key), batch)[
                "loss"
            ].sum()
        }

    def predict_step(self, network: LanguageModel, batch: Batch) -> Batch:
        return self.compute_example_sums(network, network.encoder(batch), batch)

    def compute_example_sums(
        self, network: LanguageModel, encoded: EncoderOutput, batch: Batch
    ) -> dict[str, Array]:
        """Returns the loss sum, correct prediction count and target count of each example."""
        states, is_target = encoded.hidden_states, batch["is_target"]
        if "positions" in batch:
            states = gather_tokens(states, batch["positions"])
        losses, correct = network.compute_cross_entropy(states, batch["targets"])
        per_token = {
            "loss": jnp.where(is_target, losses, 0),
            "correct": correct & is_target,
            "targets": is_target,
        }
        return {name: x.sum(1) for name, x in per_token.items()}

    def evaluate(
        self, infer: InferenceFn, data: Corpus, converter: FeatureConverter
    ) -> dict[str, Any]:
        sums: dict[str, float] = collections.defaultdict(int)
        for _, outputs in infer(enumerate(self.make_evaluation_examples(data, converter))):
            for name, value in outputs.items():
                sums[name] += value.item()
        if not sums["targets"]:
            raise UserError("the data has 0 target tokens: none of its tokens is in the vocabulary")
        return {
            "loss": sums["loss"] / sums["targets"],
            "accuracy": sums["correct"] / sums["targets"],
            "targets": sums["targets"],
            "documents": len(data),
        }
