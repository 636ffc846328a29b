"""Assigns documents to sequences by best-fit decreasing, on the histogram of their lengths."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np

# Sequences are made longer, up to a limit, until at most this fraction of them is padding.
_TARGET_PADDING = 0.03
_LENGTH_MULTIPLE = 64

# The lengths of a sequence's documents, in descending order.
_Pattern = tuple[int, ...]


class PackingPlan:
    """Every document is in exactly one of the `size` sequences, none of which exceeds `capacity`.

    Attributes:
      max_documents: the most documents in one sequence.
    """

    def __init__(self, lengths: np.ndarray, capacity: int) -> None:
        self._lengths, self._counts, self.capacity = lengths, np.bincount(lengths), capacity
        self._patterns, sequence_counts = zip(*_fit_patterns(self._counts, capacity), strict=True)
        self._bounds = np.r_[0, np.cumsum(sequence_counts)]
        self.size, self.max_documents = int(self._bounds[-1]), max(map(len, self._patterns))
        # Each slot of a pattern takes a consecutive range of the documents of its length.
        used_counts = [0] * len(self._counts)
        self._first_ranks: list[list[int]] = [[] for _ in self._patterns]
        for pattern, count, ranks in zip(
            self._patterns, sequence_counts, self._first_ranks, strict=True
        ):
            for length in pattern:
                ranks.append(used_counts[length])
                used_counts[length] += count

    @property
    def padding_fraction(self) -> float:
        return float(1 - self._lengths.sum() / (self.size * self.capacity))

    def get_documents(self, index: int, epoch_seed: Sequence[int]) -> tuple[list[int], list[int]]:
        """Returns a sequence's documents and their lengths. `epoch_seed` permutes equal ones."""
        pattern_index = int(np.searchsorted(self._bounds, index, "right")) - 1
        lengths = np.array(self._patterns[pattern_index])
        ranks = np.array(self._first_ranks[pattern_index]) + index - self._bounds[pattern_index]
        shifts = np.random.default_rng(epoch_seed).integers(2**62) // lengths
        order, starts = self._sorted_documents
        documents = order[starts[lengths] + (ranks + shifts) % self._counts[lengths]]
        return documents.tolist(), lengths.tolist()

    @functools.cached_property
    def _sorted_documents(self) -> tuple[np.ndarray, np.ndarray]:
        """The documents by length, and the index at which each length starts."""
        # NumPy's stable sort of 16-bit integers takes linear time.
        lengths = self._lengths.astype(np.min_scalar_type(len(self._counts)))
        return np.argsort(lengths, kind="stable"), np.cumsum(self._counts) - self._counts


def choose_capacity(length_arrays: Sequence[np.ndarray], max_length: int) -> int:
    """Returns the shortest length that holds each document, and packs each array tightly."""
    min_length = max(int(lengths.max()) for lengths in length_arrays)
    capacity, padding_by_capacity = min_length, {}
    while True:
        capacity = max(min(capacity + -capacity % _LENGTH_MULTIPLE, max_length), min_length)
        padding = max(PackingPlan(x, capacity).padding_fraction for x in length_arrays)
        padding_by_capacity[capacity] = padding
        if padding <= _TARGET_PADDING or capacity >= max_length:
            return min(padding_by_capacity, key=padding_by_capacity.__getitem__)
        capacity += max(capacity // 4, 1)


def _fit_patterns(counts: np.ndarray, capacity: int) -> list[tuple[_Pattern, int]]:
    """Returns each pattern with its number of sequences. `counts` is indexed by length."""
    # (free positions, pattern, sequence count), in ascending order.
    groups: list[tuple[int, _Pattern, int]] = []
    for length in np.flatnonzero(counts)[::-1].tolist():
        remaining_count = int(counts[length])
        while remaining_count:
            index = bisect.bisect_left(groups, (length,))
            is_new = index == len(groups)
            free, pattern, count = (capacity, (), remaining_count) if is_new else groups.pop(index)
            repeats = min(free // length, remaining_count)
            filled_count = min(count, remaining_count // repeats)
            filled = free - repeats * length, pattern + (length,) * repeats, filled_count
            bisect.insort(groups, filled)
            if filled_count < count and not is_new:
                bisect.insort(groups, (free, pattern, count - filled_count))
            remaining_count -= filled_count * repeats
    return [group[1:] for group in groups]
