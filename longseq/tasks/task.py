"""The `Task` interface, used by training, inference and inspection."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from longseq import settings
from longseq.data.batches import TrainingExamples
from longseq.data.documents import read_text_chunks
from longseq.data.records import DataSource
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError
from longseq.models import flops
from longseq.models.abstract_model import AbstractModel
from longseq.models.config import ModelConfig
from longseq.tasks.blocks import map_blocks
from longseq.tasks.features import FeatureConverter
from longseq.tasks.packing import PackedSequence
from longseq.tasks.statistics import (
    DatasetStatistics,
)

# Every example has a boolean "mask" of its non-padding tokens. All arrays are zero-padded.
Example = dict[str, np.ndarray]
Batch = dict[str, Array]
LossSums = dict[str, Array]
KeyedExample = tuple[Any, Example]
ComputeFn = Callable[[Any, Batch], Batch]
# Returns one prediction record for each of the inputs at these indices.
Predictor = Callable[[range], list[dict[str, Any]]]


class InferenceFn(Protocol):
    def __call__(
        self,
        examples: Iterable[KeyedExample],
        compute: ComputeFn | None = None,
        is_generation: bool = False,
    ) -> Iterator[KeyedExample]:
        """Yields (key, outputs) per example, in any order. `compute` defaults to `predict_step`.

        If `is_generation`, consecutive examples are batched regardless of their lengths.
        """


class Dataset(Protocol):
    @property
    def digest(self) -> str:
        """A hash of the content, independent of its path."""


class Task(abc.ABC):
    """Base class of tasks. Subclasses are frozen dataclasses whose fields are the `task.*` keys.

    Every loss is `compute_loss_sums / compute_loss_weights`. Both terms are summed over all
    devices and microbatches before the division.

    Attributes:
      metric_for_best_model: selects the best model. Maximized, except for "loss" and "mse".
      inherited_settings: the fields that a run inherits from its `init_from` model.
      shape_settings: the fields that determine parameter shapes, and so are fixed once saved.
      first_release_settings: the values of fields that a model or run was stored without.
      supports_accumulation: False if an example's loss depends on the rest of its batch.
    """

    name: ClassVar[str]
    causal: ClassVar[bool] = False
    metric_for_best_model: ClassVar[str] = "loss"
    inherited_settings: ClassVar[tuple[str, ...]] = ()
    shape_settings: ClassVar[tuple[str, ...]] = ()
    first_release_settings: ClassVar[Mapping[str, Any]] = {}
    supports_accumulation: ClassVar[bool] = True

    def validate_model(self, model: ModelConfig) -> None:
        """Raises SettingError if the task cannot run on this model."""
        if self.causal:
            with settings.prefix_error_key("model.attention"):
                model.attention.check_causal()
            with settings.prefix_error_key("model.layer_attention"):
                for scheme in model.distinct_schemes[1:]:
                    scheme.check_causal()

    def create_abstract_model(self, model: ModelConfig) -> AbstractModel:
        return AbstractModel(lambda rngs: self.create_model(model, rngs))

    @property
    def loss_coefficients(self) -> dict[str, float]:
        """The coefficient of each loss in the training objective."""
        return {"loss": 1.0}

    @property
    def max_loss(self) -> float:
        """The divergence threshold. A uniform prediction over 10**6 classes has a loss of 14."""
        return 1000

    def estimate_training_flops(
        self, model: ModelConfig, batch: Mapping[str, Any], document_length: int | None = None
    ) -> float:
        """Estimates FLOPs from the shapes in `batch`, as 3 times the forward pass.

        Args:
          document_length: the typical length of a token's document, in packed sequences.
        """
        batch_size, length = batch["mask"].shape
        attended_length = document_length or length
        encoder_flops = flops.estimate_encoder_flops(model, attended_length, self.causal)
        encoder_flops *= length / attended_length
        return 3 * batch_size * (encoder_flops + self.estimate_head_flops(model, batch))

    def estimate_head_flops(self, model: ModelConfig, batch: Mapping[str, Any]) -> float:
        """Returns the forward FLOPs per example after the encoder, or 0 if negligible."""
        return 0

    def infer_defaults(
        self, datasets: Sequence[Any], source: "Task | None", model: ModelConfig
    ) -> Self:
        """Returns a copy with unset fields inferred from the training data and `init_from`."""
        return self

    def get_params_to_reinitialize(
        self, datasets: Sequence[Any], source: "Task"
    ) -> tuple[str, ...]:
        """Returns the name prefixes of `source` parameters that do not transfer to `datasets`."""
        return ()

    def get_trained_length(self, model: ModelConfig) -> int:
        """Returns the input length that a dense model was trained for, at most `max_length`."""
        return model.max_length

    def get_min_vocab_size(self, tokenizer: Tokenizer) -> int:
        """Returns the minimum `model.vocab_size` for `tokenizer`."""
        return tokenizer.size

    def reset_calibration(self) -> Self:
        """Returns a copy without the settings that `calibrate` selected."""
        return self

    def read_vocabulary_texts(self, source: DataSource) -> Iterator[str]:
        """Returns the texts to train a tokenizer on."""
        return read_text_chunks(source)

    def validate_labels(self, data: Any) -> None:  # noqa: B027
        """Raises UserError if the labels in `data` are missing or invalid."""

    def calibrate(
        self, infer: InferenceFn, data: Any, converter: FeatureConverter
    ) -> tuple[dict, dict]:
        """Returns the metrics on `data` and the settings tuned on it, such as thresholds."""
        return self.evaluate(infer, data, converter), {}

    def read_prediction_dataset(self, source: DataSource, tokenizer: Tokenizer) -> Dataset:
        """Returns the `data` of `predict`."""
        return self.read_dataset(source, tokenizer)

    def create_predictor(
        self, infer: InferenceFn, data: Any, converter: FeatureConverter
    ) -> Predictor:
        """Validates `data` for prediction, and chooses its length buckets."""
        raise UserError(f"task.name={self.name} does not support predict; use evaluate")

    def estimate_prediction_costs(self, data: Any, converter: FeatureConverter) -> np.ndarray:
        """Returns the cost of each input, in encoded tokens."""
        return data.token_counts

    def predict_blocks(
        self, infer: InferenceFn, data: Any, converter: FeatureConverter, start: int = 0
    ) -> Iterator[list[dict[str, Any]]]:
        """Yields the records of consecutive inputs, from the index `start` on."""
        predictor = self.create_predictor(infer, data, converter)
        costs = self.estimate_prediction_costs(data, converter)
        return map_blocks(predictor, costs, "Predicting", start)

    def predict(
        self, infer: InferenceFn, data: Any, converter: FeatureConverter
    ) -> list[dict[str, Any]]:
        return [x for block in self.predict_blocks(infer, data, converter) for x in block]

    def make_joined_examples(
        self, data: Any, converter: FeatureConverter, seed: int
    ) -> TrainingExamples:
        """Returns the examples of `data.join_documents`, which only a corpus has."""
        return self.make_training_examples(data, converter, seed)

    def pack_sequence(self, sequence: PackedSequence) -> Example | None:
        """Returns the training example of several documents, or None if the task has none."""
        return None

    def describe_dataset(self, data: Any, source: DataSource) -> DatasetStatistics:
        """Returns the `longseq inspect` statistics of `data`, which was read from `source`."""
        raise UserError(f"task.name={self.name} does not support inspect --data")

    def decode_targets(
        self, example: Example, tokenizer: Tokenizer, max_length: int
    ) -> dict[str, Any]:
        """Returns the targets of a training example as JSON values, for `longseq inspect`.

        The report shows only the first `max_length` tokens of a sequence.
        """
        return {}

    def count_special_tokens(self, converter: FeatureConverter) -> int:
        """Returns the number of start and end tokens added to each input."""
        return converter.bos_token_count + 1

    @abc.abstractmethod
    def create_model(self, model: ModelConfig, rngs: nnx.Rngs) -> nnx.Module: ...

    @abc.abstractmethod
    def read_dataset(self, source: DataSource, tokenizer: Tokenizer) -> Dataset: ...

    @abc.abstractmethod
    def make_training_examples(
        self, data: Any, converter: FeatureConverter, seed: int
    ) -> TrainingExamples: ...

    @abc.abstractmethod
    def make_dummy_example(self, converter: FeatureConverter) -> Example:
        """Returns a synthetic training example with the maximum shapes."""

    @abc.abstractmethod
    def compute_loss_weights(self, batch: Batch) -> LossSums:
        """Returns the denominator of each loss, such as the number of target tokens."""

    @abc.abstractmethod
    def compute_loss_sums(self, network: Any, batch: Batch, key: PRNGKeyArray) -> LossSums:
        """Returns each loss, summed over `batch`."""

    @abc.abstractmethod
    def predict_step(self, network: Any, batch: Batch) -> Batch:
        """Returns the per-example model outputs that `evaluate` and `predict` consume."""

    @abc.abstractmethod
    def evaluate(
        self, infer: InferenceFn, data: Any, converter: FeatureConverter
    ) -> dict[str, Any]: ...
