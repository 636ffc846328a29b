"""Causal language modelling, and the continuation of prompts."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from longseq.data.corpus import Corpus
from longseq.data.records import DataSource
from longseq.data.texts import Prompts
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError
from longseq.generation.beam_search import BeamState, LogitsFn
from longseq.generation.config import GenerationConfig
from longseq.models import flops
from longseq.models.cached_decoding import CachedLanguageModel, find_cached_attentions
from longseq.models.config import ModelConfig
from longseq.models.language_model import LanguageModel
from longseq.tasks.features import FeatureConverter, compute_seed, pad_to_length
from longseq.tasks.generating import GeneratingTask, decode_generated_ids
from longseq.tasks.language_modeling import LanguageTask
from longseq.tasks.packing import PackedSequence
from longseq.tasks.task import Batch, Example, InferenceFn, Predictor


@dataclasses.dataclass(frozen=True)
class CausalLM(LanguageTask, GeneratingTask):
    """See docs/tasks.md for the fields."""

    name = "lm"
    causal = True
    added_tokens = 0
    shape_settings = ("head_transform",)
    inherited_settings = (
        *shape_settings,
        "add_start_token",
        *(
            field.name
            for field in dataclasses.fields(GenerationConfig)
            if not field.name.endswith("_tokens")
        ),
    )

    head_transform: bool = True
    add_start_token: bool = True

    def create_model(self, model: ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        return LanguageModel(model, rngs, causal=True, has_transform=self.head_transform)

    def estimate_head_flops(self, model: ModelConfig, batch: Mapping[str, Any]) -> float:
        return flops.estimate_logit_flops(model, batch["targets"].shape[1], self.head_transform)

    def make_example(
        self,
        token_ids: np.ndarray,
        converter: FeatureConverter,
        rng: np.random.Generator,
        is_training: bool,
    ) -> Example:
        ids = np.r_[converter.tokenizer.cls_id, token_ids[:-1]]
        inputs = converter.convert(ids)
        return inputs | {
            "targets": pad_to_length(token_ids, len(inputs["ids"])),
            "is_target": inputs["mask"],
        }

    def pack_sequence(self, sequence: PackedSequence) -> Example:
        inputs = sequence.make_inputs()
        targets = sequence.concatenate_tokens("targets")
        return inputs | {"targets": targets, "is_target": inputs["mask"]}

    def evaluate(
        self, infer: InferenceFn, data: Corpus, converter: FeatureConverter
    ) -> dict[str, Any]:
        scores = super().evaluate(infer, data, converter)
        return scores | {
            "perplexity": math.exp(min(scores["loss"], 700)),
            "bits_per_byte": scores["loss"] * scores["targets"] / math.log(2) / data.text_bytes,
        }

    def read_prediction_dataset(self, source: DataSource, tokenizer: Tokenizer) -> Prompts:
        return Prompts.load(source, tokenizer)

    def create_predictor(
        self, infer: InferenceFn, data: Prompts, converter: FeatureConverter
    ) -> Predictor:
        data.require_unique_ids()
        self._fit_max_new_tokens(data, int(data.token_counts.argmax()), converter.model)
        return functools.partial(self._continue_prompts, infer, data, converter)

    def _continue_prompts(
        self, infer: InferenceFn, data: Prompts, converter: FeatureConverter, rows: range
    ) -> list[dict[str, Any]]:
        """Sorts the prompts by length before batching, to minimize padding."""
        tokenizer = converter.tokenizer
        records: list[dict[str, Any]] = [{"id": data.ids[row]} for row in rows]
        prompts = [data.token_ids[row] for row in rows]
        inputs = [
            np.r_[tokenizer.cls_id, ids] if self.add_start_token or not len(ids) else ids
            for ids in prompts
        ]
        max_new_tokens = [self._fit_max_new_tokens(data, row, converter.model) for row in rows]
        is_cached = bool(find_cached_attentions(converter.model))

        def make_inputs(index: int) -> tuple[int, Example]:
            ids = inputs[index]
            length = len(ids) + (0 if is_cached else max_new_tokens[index] - 1)
            example = converter.convert(ids, length=converter.get_padded_length(length))
            seed = compute_seed(prompts[index])
            return index, example | {"start_id": example["ids"][len(ids) - 1], "seed": seed}

        order = sorted(range(len(inputs)), key=lambda index: len(inputs[index]))
        for max_tokens, indices in itertools.groupby(order, max_new_tokens.__getitem__):
            task = dataclasses.replace(self, max_tokens=max_tokens)
            for index, ids in task.generate(infer, map(make_inputs, indices), converter):
                records[index] |= {
                    "prediction": _decode_continuation(prompts[index], ids, tokenizer),
                    "hit_max_tokens": len(ids) == max_tokens,
                }
        return records

    def _fit_max_new_tokens(self, data: Prompts, row: int, model: ModelConfig) -> int:
        """An unset `max_tokens` shrinks to the positions that the prompt leaves."""
        prompt_length = int(data.token_counts[row])
        capacity = model.max_length + 1 - max(prompt_length + self.add_start_token, 1)
        if capacity < (self.max_tokens or 2):
            raise UserError(
                f"{data.locations[row]}: the prompt length ({prompt_length:,} tokens) plus "
                f"max_tokens={self.max_new_tokens} exceeds model.max_length={model.max_length:,}"
            )
        return min(self.max_new_tokens, capacity)

    def create_logits_fn(self, network: LanguageModel, batch: Batch) -> tuple[LogitsFn, Any]:
        if attentions := find_cached_attentions(network.config):
            decoder = CachedLanguageModel(network, attentions, batch)
            return decoder, decoder.create_cache(self.beams, self.max_new_tokens)
        return self._create_uncached_logits_fn(network, batch), None

    def _create_uncached_logits_fn(self, network: LanguageModel, batch: Batch) -> LogitsFn:
        """Encodes the whole sequence at every step. `batch` is padded for the new tokens."""
        last_prompt_index = jnp.repeat(batch["mask"].sum(1) - 1, self.beams)
        prompts = jnp.repeat(batch["ids"], self.beams, 0)

        def compute_next_logits(beam_state: BeamState, _: None) -> tuple[Array, None]:
            generated_ids = beam_state.tokens[..., :-1].reshape(len(prompts), -1)
            ids = jax.vmap(jax.lax.dynamic_update_slice)(
                prompts, generated_ids, last_prompt_index[:, None]
            )
            mask = jnp.arange(ids.shape[1]) <= (last_prompt_index + beam_state.step)[:, None]
            states = network.encoder({"ids": ids, "mask": mask}).hidden_states
            logits = network.compute_logits(
                states[jnp.arange(len(ids)), last_prompt_index + beam_state.step]
            )
            return logits.reshape(*beam_state.scores.shape, -1), None

        return compute_next_logits


def _decode_continuation(prompt: np.ndarray, ids: np.ndarray, tokenizer: Tokenizer) -> str:
    """Decodes with the prompt, since some tokenizers strip the leading space of a sequence."""
    full_text = decode_generated_ids(np.r_[prompt, ids], tokenizer)
    return full_text[len(decode_generated_ids(prompt, tokenizer)) :]
