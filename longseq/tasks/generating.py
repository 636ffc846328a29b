"""The base class of tasks that generate text."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import require
from longseq.generation.beam_search import LogitsFn, run_beam_search
from longseq.generation.config import GenerationConfig
from longseq.models.config import ModelConfig
from longseq.tasks.features import FeatureConverter
from longseq.tasks.task import Batch, Example, InferenceFn, Task


def decode_generated_ids(ids: np.ndarray, tokenizer: Tokenizer) -> str:
    """Drops ids >= `tokenizer.size`, which occur if `model.vocab_size` is padded."""
    return tokenizer.decode(ids[ids < tokenizer.size])


@dataclasses.dataclass(frozen=True)
class GenerateFn:
    """A `ComputeFn` that runs beam search. Hashed by value, so equal settings compile once."""

    task: "GeneratingTask"
    end_id: int

    def __call__(self, network: Any, batch: Batch) -> Batch:
        logits_fn, cache = self.task.create_logits_fn(network, batch)
        is_valid = batch["mask"].any(1)
        best = run_beam_search(
            logits_fn, cache, batch["start_id"], self.end_id, self.task, batch["seed"], is_valid
        )
        return {"tokens": best.tokens, "length": best.length}


@dataclasses.dataclass(frozen=True)
class GeneratingTask(GenerationConfig, Task):
    def validate_model(self, model: ModelConfig) -> None:
        super().validate_model(model)
        message = f"must be less than model.vocab_size={model.vocab_size}, got {self.first_id}"
        require((self.first_id or 0) < model.vocab_size, "task.first_id", message)

    @abc.abstractmethod
    def create_logits_fn(self, network: Any, batch: Batch) -> tuple[LogitsFn, Any]:
        """Returns the per-step logits function for beam search, and its initial cache."""

    def get_max_new_tokens(self, model: ModelConfig) -> int:
        """Returns the maximum number of tokens to generate with `model`."""
        return self.max_new_tokens

    def estimate_prediction_costs(self, data: Any, converter: FeatureConverter) -> np.ndarray:
        return data.token_counts + self.beams * self.get_max_new_tokens(converter.model)

    def decode_targets(
        self, example: Example, tokenizer: Tokenizer, max_length: int
    ) -> dict[str, Any]:
        target_ids = example["targets"][example["is_target"]][:max_length]
        return {"target": tokenizer.decode_with_special_tokens(target_ids)}

    def generate(
        self,
        infer: InferenceFn,
        examples: Iterable[tuple[Any, Example]],
        converter: FeatureConverter,
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """Yields (key, generated ids) per example. Examples must have "start_id" and "seed"."""
        task = dataclasses.replace(self, max_tokens=self.get_max_new_tokens(converter.model))
        for key, outputs in infer(
            examples, GenerateFn(task, converter.tokenizer.sep_id), is_generation=True
        ):
            yield key, outputs["tokens"][: outputs["length"]]
