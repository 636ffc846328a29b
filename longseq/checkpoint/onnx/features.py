"""Derives an example's features from its token ids inside the graph, with static shapes.

This is the traceable counterpart of `FeatureConverter.convert`.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from longseq.data import text_structure
from longseq.models.schemes import SchemeAdapter, create_adapter
from longseq.tasks.features import FeatureConverter, round_up_window_count

# The size of the first axis of each feature.
Bucket = dict[str, int]

# FeatureConverter has no shorter bucket than 128, to limit compilations.
_SHORT_LENGTHS = 32, 64
# ETC's global tokens in a bucket, before those of a question. More select a larger bucket.
_TOKENS_PER_GLOBAL = 8


@dataclasses.dataclass(frozen=True)
class GraphFeatures:
    """All features are zero-padded, so a bucket's features are slices of the largest bucket's.

    Attributes:
      has_pairs: whether the tokens after the first separator have token type 1.
      max_prefix_length: the limit on the tokens of a question; 0 if the task has no questions.
    """

    converter: FeatureConverter
    has_pairs: bool = False
    max_prefix_length: int = 0

    @functools.cached_property
    def _adapter(self) -> SchemeAdapter:
        return create_adapter(self.converter.model)

    @property
    def _has_window_stops(self) -> bool:
        return bool(self.max_prefix_length) and self._adapter.supports_window_stops()

    @functools.cached_property
    def buckets(self) -> list[Bucket]:
        """In ascending order. The last one fits any example."""
        converter, window_length = self.converter, self._adapter.window_length
        max_length, prefix_length = converter.model.max_length, self.max_prefix_length
        lengths = {min(x, window_length) for x in _SHORT_LENGTHS} | {
            converter.get_padded_length(count, prefix_length or converter.bos_token_count)
            for count in range(1, (window_length if self._has_window_stops else max_length) + 1)
        }
        sizes = [(length, 1) for length in sorted(lengths)]
        if self._has_window_stops:
            # The longest question leaves the shortest windows. The last one can be full.
            capacity = converter.model.source_length - prefix_length - 1
            min_size = capacity - text_structure.get_search_length(capacity) + 1
            max_count = math.ceil((max_length - window_length) / min_size) + 1
            counts = {min(round_up_window_count(x), max_count) for x in range(2, max_count + 1)}
            sizes += [(min(x * window_length, max_length), x) for x in sorted(counts)]
        return [self._create_bucket(*size) for size in sizes]

    def _create_bucket(self, length: int, window_count: int) -> Bucket:
        bucket = dict.fromkeys(["ids", "mask"] + ["segments"] * self.has_pairs, length)
        if self.max_prefix_length:
            bucket["prefix"] = min(self.max_prefix_length, length)
        if self._has_window_stops:
            bucket["window_stops"] = window_count
        if self._adapter.global_kind_count:
            max_count = self._adapter.scheme.global_tokens
            count = length // _TOKENS_PER_GLOBAL + bucket.get("prefix", 1)
            is_last = length == self.converter.model.max_length
            bucket["structure"] = max_count if is_last else min(count, max_count)
        return bucket

    def compute_features(self, ids: Int[Array, "L"], token_count: Array) -> dict[str, Array]:
        """`ids` are padded to model.max_length. The features have the sizes of the last bucket."""
        tokenizer, sizes = self.converter.tokenizer, self.buckets[-1]
        index = jnp.arange(len(ids))
        mask = index < token_count
        features = {"ids": ids, "mask": mask}
        second_start = jnp.where(ids == tokenizer.sep_id, index, len(ids)).min()
        second_start += tokenizer.pair_separators
        if self.has_pairs:
            features["segments"] = (mask & (index >= second_start)).astype(jnp.int32)
        prefix_length: Any = 1
        if self.max_prefix_length:
            # Without a second text, only [CLS] is repeated in each window.
            prefix_length = jnp.where(second_start < token_count, second_start, 1)
            prefix_length = jnp.minimum(prefix_length, sizes["prefix"])
            features["prefix"] = jnp.arange(sizes["prefix"]) < prefix_length
        if "window_stops" in sizes:
            features["window_stops"] = self._find_window_stops(ids, token_count, prefix_length)
        if "structure" in sizes:
            features["structure"] = text_structure.find_padded_structure(
                ids, token_count, tokenizer, sizes["structure"], prefix_length
            )
        return features

    def choose_bucket(self, features: dict[str, Array]) -> Array:
        """Returns the index of the first bucket whose slices drop only zeros."""
        fits: Any = True
        for name, x in features.items():
            is_used = (x != 0).reshape(len(x), -1).any(1)
            size = jnp.where(is_used, jnp.arange(1, len(x) + 1), 0).max()
            fits &= size <= np.array([bucket[name] for bucket in self.buckets], np.int32)
        return jnp.where(fits, jnp.arange(len(fits)), len(fits) - 1).min()

    def _find_window_stops(self, ids: Array, token_count: Array, prefix_length: Array) -> Array:
        priorities = text_structure.compute_stop_priorities(ids, self.converter.tokenizer)
        priorities *= prefix_length > 1  # Without a question, each window is filled.
        capacity = self.converter.model.source_length - prefix_length - 1
        body_length = token_count - prefix_length - 1
        # Each body token is scored with the index after it, so that the last one wins a tie.
        stops = jnp.arange(1, len(ids) + 1) - prefix_length
        scores = priorities * (len(ids) + 1) + stops

        def find_next_stop(start: Array, _: None) -> tuple[Array, Array]:
            limit = start + capacity
            min_stop = limit - text_structure.get_search_length(capacity) + 1
            stop = jnp.where((min_stop <= stops) & (stops <= limit), scores, 0).max()
            stop = jnp.where(limit < body_length, stop % (len(ids) + 1), body_length)
            return stop, jnp.where(start < body_length, stop, 0)

        window_count = self.buckets[-1]["window_stops"]
        return jax.lax.scan(find_next_stop, jnp.int32(0), length=window_count)[1]
