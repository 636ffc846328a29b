"""Converts token ids to an encoder's padded arrays. Each padded length costs a compilation."""

import dataclasses
import functools
import logging
import zlib
from collections.abc import Callable
from typing import Self

import numpy as np

from longseq.data.text_structure import find_window_stops
from longseq.data.tokenizers.base import Tokenizer
from longseq.models.config import ModelConfig
from longseq.models.schemes import SchemeAdapter, create_adapter

MAX_PADDING_FRACTION = 0.13
_MIN_BUCKET_STEP = 32
_MIN_BUCKET_LENGTH = 128
_MIN_PADDED_PREFIX_LENGTH = 32
_MAX_EXACT_WINDOW_COUNT = 12

_log = logging.getLogger(__name__)


def round_up_coarse(length: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, 16 and so on, for inputs that arrive one at a time."""
    power = 1 << (length - 1).bit_length()
    return power * 3 // 4 if length <= power * 3 // 4 else power


def round_up_fine(length: int) -> int:
    """Rounds up to eight fixed steps per doubling, so that other data hits the compile cache."""
    step = max(1 << (length - 1).bit_length() >> 4, _MIN_BUCKET_STEP)
    return length + -length % step


def choose_bucket_lengths(lengths: np.ndarray, round_up: Callable[[int], int]) -> tuple[int, ...]:
    """Greedily merges the cheapest bucket into the next, up to MAX_PADDING_FRACTION."""
    distinct, counts = np.unique(lengths, return_counts=True)
    buckets, inverse = np.unique([round_up(int(x)) for x in distinct], return_inverse=True)
    counts = np.bincount(inverse, counts)
    while len(buckets) > 1:
        added_padding = counts[:-1] * np.diff(buckets)
        index = added_padding.argmin()
        if (counts @ buckets + added_padding[index]) * (1 - MAX_PADDING_FRACTION) > lengths.sum():
            break
        counts[index + 1] += counts[index]
        buckets, counts = np.delete(buckets, index), np.delete(counts, index)
    return tuple(buckets.tolist())


def pad_to_length(values: np.ndarray, length: int) -> np.ndarray:
    """Zero-pads axis 0, and casts to int32."""
    result = np.zeros((length, *values.shape[1:]), np.int32)
    result[: len(values)] = values
    return result


def compute_seed(ids: np.ndarray) -> np.ndarray:
    """A seed from the content, so that a document's random draws do not depend on its index."""
    return np.array(zlib.crc32(ids.tobytes()), np.uint32)


def round_up_window_count(count: int) -> int:
    return count if count <= _MAX_EXACT_WINDOW_COUNT else round_up_coarse(count)


@dataclasses.dataclass(frozen=True)
class FeatureConverter:
    """`prefix_length` counts the tokens that all others attend to: [CLS] and any question.

    Attributes:
      bucket_lengths: the ascending padded lengths that were chosen for a dataset, if any.
    """

    tokenizer: Tokenizer
    model: ModelConfig
    bucket_lengths: tuple[int, ...] = ()

    @functools.cached_property
    def _adapter(self) -> SchemeAdapter:
        return create_adapter(self.model)

    @property
    def bos_token_count(self) -> int:
        return int(self.tokenizer.add_bos_token)

    def with_length_buckets(self, lengths: np.ndarray, prefix_length: int = 1) -> Self:
        buckets = choose_bucket_lengths(
            lengths.clip(max=self.model.max_length),
            lambda length: self._round_up_length(length, prefix_length, round_up_fine),
        )
        return dataclasses.replace(self, bucket_lengths=buckets)

    def with_document_buckets(self, token_counts: np.ndarray) -> Self:
        """`token_counts` exclude the special tokens."""
        return self.with_length_buckets(self.count_input_tokens(token_counts), self.bos_token_count)

    def report_truncation(self, token_counts: np.ndarray) -> None:
        if count := (token_counts > self.document_capacity).sum():
            _log.warning(
                "%d of %d documents are truncated to model.max_length=%d",
                count,
                len(token_counts),
                self.model.max_length,
            )

    @property
    def document_capacity(self) -> int:
        """The most tokens of a document that fit beside the special tokens."""
        return self.model.max_length - self.bos_token_count - 1

    def count_input_tokens(self, token_counts: np.ndarray) -> np.ndarray:
        """The lengths of documents after `add_special_tokens`."""
        return token_counts.clip(max=self.document_capacity) + self.bos_token_count + 1

    def get_padded_length(
        self, token_count: int, prefix_length: int = 1, window_count: int = 0
    ) -> int:
        """`window_count` is the length of the input's `get_window_stops`, if it has any."""
        if window_count > 1:
            length = round_up_window_count(window_count) * self._adapter.window_length
            return min(length, self.model.max_length)
        bucket = next((length for length in self.bucket_lengths if length >= token_count), 0)
        return bucket or self._round_up_length(
            token_count, prefix_length, lambda x: round_up_coarse(max(x, _MIN_BUCKET_LENGTH))
        )

    def get_padded_lengths(self, *arguments: np.ndarray | int) -> np.ndarray:
        """`get_padded_length` of broadcast arrays. It runs once for each distinct input."""
        shape = [np.max(x, initial=0) + 1 for x in arguments]
        keys = np.ravel_multi_index(np.broadcast_arrays(*arguments), shape)
        distinct_keys = np.unique(keys)
        inputs = np.transpose(np.unravel_index(distinct_keys, shape)).tolist()
        lengths = np.array([self.get_padded_length(*x) for x in inputs], np.int32)
        return lengths[distinct_keys.searchsorted(keys)]

    def get_document_lengths(self, token_counts: np.ndarray) -> np.ndarray:
        return self.get_padded_lengths(self.count_input_tokens(token_counts), self.bos_token_count)

    def count_truncated_tokens(self, document: np.ndarray) -> int:
        return max(len(document) - self.document_capacity, 0)

    def add_special_tokens(self, document: np.ndarray) -> np.ndarray:
        """Also truncates `document` so that the result fits model.max_length."""
        bos = [self.tokenizer.cls_id] * self.bos_token_count
        truncated = document[: len(document) - self.count_truncated_tokens(document)]
        return np.concatenate([bos, truncated, [self.tokenizer.sep_id]]).astype(np.int32)

    def convert_document(self, document: np.ndarray, length: int = 0) -> dict[str, np.ndarray]:
        return self.convert(self.add_special_tokens(document), self.bos_token_count, length)

    def get_window_stops(self, body: np.ndarray, prefix_length: int) -> np.ndarray | None:
        """Sentence-aligned window ends for a question, since a split sentence loses its answer."""
        extension = self._adapter.extension
        if prefix_length <= 1 or not extension or not self._adapter.supports_window_stops():
            return None
        return find_window_stops(body, self.tokenizer, extension.window_length - prefix_length - 1)

    def convert(
        self, ids: np.ndarray, prefix_length: int = 1, length: int = 0
    ) -> dict[str, np.ndarray]:
        """`ids` include special tokens. `length` is the padded length, or 0 for the bucket's."""
        features = {}
        if (stops := self.get_window_stops(ids[prefix_length:-1], prefix_length)) is not None:
            features["window_stops"] = pad_to_length(stops, round_up_window_count(len(stops)))
            if len(stops) > 1:
                length = self.get_padded_length(len(ids), prefix_length, len(stops))
        length = length or self.get_padded_length(len(ids), prefix_length)
        features |= {"ids": pad_to_length(ids, length), "mask": np.arange(length) < len(ids)}
        if prefix_length != 1:
            max_length = prefix_length if stops is None else self._adapter.window_length
            features["prefix"] = np.arange(self._round_up_prefix(max_length)) < prefix_length
        if prefix_length > 1:
            features["segments"] = pad_to_length(np.arange(len(ids)) >= prefix_length, length)
        return features | self._adapter.make_features(ids, self.tokenizer, prefix_length, length)

    def make_dummy_ids(self, token_count: int) -> np.ndarray:
        return np.resize(self.tokenizer.non_special_ids, token_count)

    def _round_up_length(
        self, token_count: int, prefix_length: int, round_up: Callable[[int], int]
    ) -> int:
        """Under context extension, a long input is padded to fill its last window."""
        if not self._adapter.extension or token_count <= self._adapter.window_length:
            return min(round_up(token_count), self._adapter.window_length)
        repeated_count = self._round_up_prefix(prefix_length) + 1
        body_length = self._adapter.window_length - repeated_count
        window_count = round_up_window_count(-(-(token_count - repeated_count) // body_length))
        return min(repeated_count + window_count * body_length, self.model.max_length)

    def _round_up_prefix(self, prefix_length: int) -> int:
        if prefix_length <= 1:
            return prefix_length
        power = 1 << (prefix_length - 1).bit_length()
        return min(max(power, _MIN_PADDED_PREFIX_LENGTH), self._adapter.window_length // 2)
