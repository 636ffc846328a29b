"""Masked language modelling with BigBird's whole-word masking and ETC's contrastive (CPC) loss."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from longseq.data.text_structure import SENTENCE
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import require
from longseq.kernels import MASK_VALUE
from longseq.models.config import ModelConfig
from longseq.models.encoder import Encoder
from longseq.models.language_model import LanguageModel
from longseq.models.schemes import create_adapter
from longseq.tasks.features import FeatureConverter, pad_to_length
from longseq.tasks.language_modeling import LanguageTask
from longseq.tasks.packing import PackedSequence
from longseq.tasks.task import Batch, Example, LossSums

# Longer words, as in text without spaces (Chinese, DNA, URLs), are masked per token.
MAX_WORD_TOKENS = 16

_MASK_TOKEN_PROBABILITY = 0.8
_RANDOM_TOKEN_PROBABILITY = 0.1


class MaskedTokens(NamedTuple):
    inputs: np.ndarray
    positions: np.ndarray
    targets: np.ndarray

    def get_slice(self, start: int, stop: int) -> "MaskedTokens":
        is_inside = (start <= self.positions) & (self.positions < stop)
        positions = self.positions[is_inside] - start
        return MaskedTokens(self.inputs[start:stop], positions, self.targets[is_inside])


def mask_words(
    ids: np.ndarray,
    tokenizer: Tokenizer,
    rate: float,
    max_predictions: int,
    rng: np.random.Generator,
    first_random_id: int = 0,
) -> MaskedTokens:
    """Selects words that cover `rate` of the non-special tokens, up to `max_predictions` tokens.

    A selected token is replaced by the mask token (80%) or a random token (10%), or is unchanged.
    """
    candidates = np.flatnonzero(~np.isin(ids, tokenizer.special_ids))
    word_lengths = _get_word_lengths(ids, candidates, tokenizer)
    is_selected = _sample_words(word_lengths, rate * len(candidates), max_predictions, rng)
    positions = candidates[np.repeat(is_selected, word_lengths)].astype(np.int32)

    inputs = np.array(ids, np.int32)
    targets = inputs[positions]
    uniform_samples = rng.random(len(positions))
    inputs[positions[uniform_samples < _MASK_TOKEN_PROBABILITY]] = tokenizer.require_mask_id()
    replaced = positions[uniform_samples >= 1 - _RANDOM_TOKEN_PROBABILITY]
    start = np.searchsorted(tokenizer.non_special_ids, first_random_id)
    inputs[replaced] = rng.choice(tokenizer.non_special_ids[start:], len(replaced))
    return MaskedTokens(inputs, positions, targets)


def _get_word_lengths(ids: np.ndarray, candidates: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Returns the number of `candidates` in each word, in sequence order."""
    starts = tokenizer.word_starts[ids]
    starts[:1] = True
    starts[1:] |= tokenizer.word_ends[ids[:-1]]
    word_lengths = np.diff(np.flatnonzero(starts[candidates]), append=len(candidates))
    is_split = word_lengths > MAX_WORD_TOKENS
    return np.repeat(np.where(is_split, 1, word_lengths), np.where(is_split, word_lengths, 1))


def _sample_words(
    word_lengths: np.ndarray, target_count: float, max_predictions: int, rng: np.random.Generator
) -> np.ndarray:
    order = rng.permutation(np.flatnonzero(word_lengths <= max_predictions))
    cumulative_lengths = np.cumsum(word_lengths[order])
    # Round to the nearest word boundary: always rounding down would bias the rate.
    is_accepted = (cumulative_lengths - word_lengths[order] / 2 <= target_count) & (
        cumulative_lengths <= max_predictions
    )
    is_accepted[:1] = True
    is_selected = np.zeros(len(word_lengths), bool)
    is_selected[order[is_accepted]] = True
    return is_selected


_SENTENCE_MASK_RATE = 0.1
_MAX_SENTENCE_LENGTH = 128


def mask_sentences(
    example: Example, ids: np.ndarray, mask_id: int, rng: np.random.Generator
) -> Example:
    """Masks random sentences of an MLM `example`. `ids` are its tokens before masking."""
    global_types, starts, stops = example["structure"].T
    starts, stops = starts.clip(1), stops.clip(max=len(ids) - 1)  # Exclude [CLS] and [SEP].
    sentence_length = min(_MAX_SENTENCE_LENGTH, len(example["ids"]))
    eligible = np.flatnonzero(
        (global_types == SENTENCE) & (starts < stops) & (stops - starts <= sentence_length)
    )
    # The negatives are the example's other masked sentences, so at least 2 are required.
    slot_count, masked_count = (
        max(2, math.ceil(_SENTENCE_MASK_RATE * len(x))) for x in (global_types, eligible)
    )
    masked_indices = rng.permutation(eligible)[: masked_count if len(eligible) > 2 else 0]
    is_masked, sentences = (
        np.zeros(len(example["ids"]), bool),
        np.zeros((slot_count, sentence_length), np.int32),
    )
    for slot, index in enumerate(masked_indices):
        is_masked[starts[index] : stops[index]] = True
        sentences[slot] = pad_to_length(ids[starts[index] : stops[index]], sentence_length)
    return example | {
        "ids": np.where(is_masked, np.int32(mask_id), example["ids"]),
        "is_target": example["is_target"] & ~is_masked[example["positions"]],
        "masked_global_indices": pad_to_length(masked_indices, slot_count),
        "sentences": sentences,
        "sentence_lengths": pad_to_length((stops - starts)[masked_indices], slot_count),
    }


def compute_contrastive_loss(
    encoder: Encoder, global_states: Array, batch: Batch, key: PRNGKeyArray
) -> Array:
    """Returns the CPC loss summed over masked sentences, predicted from `global_states`."""
    batch_size, slot_count, sentence_length = batch["sentences"].shape
    is_valid, lengths = batch["sentence_lengths"] > 0, batch["sentence_lengths"].reshape(-1, 1)
    sentence_batch = {
        "ids": batch["sentences"].reshape(-1, sentence_length),
        "mask": jnp.arange(sentence_length) < lengths,
        "structure": jnp.stack([SENTENCE * (lengths > 0), 0 * lengths, lengths], -1),
    }
    sentence_states = encoder(sentence_batch, jax.random.split(key)[1]).global_hidden_states
    assert sentence_states is not None
    predictions = jnp.take_along_axis(global_states, batch["masked_global_indices"][..., None], 1)
    logits = jnp.einsum(
        "BSE,BTE->BST", predictions, sentence_states.reshape(batch_size, slot_count, -1)
    )
    logits = jnp.where(
        is_valid[:, None], logits.astype(jnp.float32) / predictions.shape[-1] ** 0.5, MASK_VALUE
    )
    labels = jnp.broadcast_to(jnp.arange(slot_count), is_valid.shape)
    return jnp.where(
        is_valid, optax.softmax_cross_entropy_with_integer_labels(logits, labels), 0
    ).sum()


@dataclasses.dataclass(frozen=True)
class MaskedLM(LanguageTask):
    name = "mlm"
    added_tokens = 2

    mask_rate: float = 0.15
    cpc_weight: float = 0.0
    first_random_id: int = 0

    def __post_init__(self) -> None:
        require(0 < self.mask_rate <= 1, "mask_rate", f"must be in (0, 1], got {self.mask_rate}")
        require(0 <= self.cpc_weight < 1, "cpc_weight", f"must be in [0, 1), got {self.cpc_weight}")

    def get_min_vocab_size(self, tokenizer: Tokenizer) -> int:
        tokenizer.require_mask_id()
        max_id = tokenizer.non_special_ids[-1]
        message = f"must be in [0, {max_id}], got {self.first_random_id}"
        require(0 <= self.first_random_id <= max_id, "task.first_random_id", message)
        return tokenizer.size

    def validate_model(self, model: ModelConfig) -> None:
        require(
            not self.cpc_weight or create_adapter(model).global_kind_count,
            "task.cpc_weight",
            f"must be 0 under a scheme without sentence-level global tokens, got {self.cpc_weight}",
        )

    @property
    def loss_coefficients(self) -> dict[str, float]:
        cpc_coefficient = {"cpc_loss": self.cpc_weight} if self.cpc_weight else {}
        return {"loss": 1 - self.cpc_weight, **cpc_coefficient}

    def make_example(
        self,
        token_ids: np.ndarray,
        converter: FeatureConverter,
        rng: np.random.Generator,
        is_training: bool,
    ) -> Example:
        tokenizer = converter.tokenizer
        ids = np.r_[tokenizer.cls_id, token_ids, tokenizer.sep_id].astype(np.int32)
        length = converter.get_padded_length(len(ids))
        max_predictions, slot_count = map(self._get_max_targets, (len(ids), length))
        inputs, positions, targets = mask_words(
            ids, tokenizer, self.mask_rate, max_predictions, rng, self.first_random_id
        )
        example = converter.convert(inputs, length=length) | {
            "positions": pad_to_length(positions, slot_count),
            "targets": pad_to_length(targets, slot_count),
            "is_target": np.arange(slot_count) < len(targets),
        }
        if is_training and self.cpc_weight:
            return mask_sentences(example, ids, tokenizer.require_mask_id(), rng)
        return example

    def _get_max_targets(self, length: int) -> int:
        """Leaves capacity for a last word that exceeds the mask rate."""
        return math.ceil(self.mask_rate * length) + MAX_WORD_TOKENS

    def pack_sequence(self, sequence: PackedSequence) -> Example:
        length = self._get_max_targets(sequence.length) + sequence.max_documents
        arrays = {
            name: [example[name] for example in sequence.examples]
            for name in ("positions", "targets", "is_target")
        }
        arrays["positions"] = list(map(np.add, arrays["positions"], sequence.starts))
        targets = {name: sequence.concatenate_targets(x, length) for name, x in arrays.items()}
        return sequence.make_inputs() | targets | {"is_target": targets["is_target"] > 0}

    def decode_targets(
        self, example: Example, tokenizer: Tokenizer, max_length: int
    ) -> dict[str, Any]:
        is_shown = example["is_target"] & (example["positions"] < max_length)
        target_ids = example["targets"][is_shown]
        return {"targets": [tokenizer.decode_with_special_tokens([id_]) for id_ in target_ids]}

    def compute_loss_weights(self, batch: Batch) -> LossSums:
        loss_weights = super().compute_loss_weights(batch)
        if self.cpc_weight:
            loss_weights["cpc_loss"] = (batch["sentence_lengths"] > 0).sum()
        return loss_weights

    def compute_loss_sums(
        self, network: LanguageModel, batch: Batch, key: PRNGKeyArray
    ) -> LossSums:
        encoded = network.encoder(batch, key)
        loss_sums = {"loss": self.compute_example_sums(network, encoded, batch)["loss"].sum()}
        if self.cpc_weight and encoded.global_hidden_states is not None:
            loss_sums["cpc_loss"] = compute_contrastive_loss(
                network.encoder, encoded.global_hidden_states, batch, key
            )
        return loss_sums
