"""Packs training examples into sequences in which each gets the result that it would get alone."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from longseq.attention.base import SegmentAlignment
from longseq.data.batches import Example, TrainingExamples
from longseq.data.packing import PackingPlan
from longseq.models.config import ModelConfig
from longseq.tasks.features import pad_to_length


def get_alignment(model: ModelConfig) -> SegmentAlignment | None:
    """Returns what all of the model's schemes require, or None if any cannot separate documents."""
    alignments = [x for scheme in model.distinct_schemes if (x := scheme.segment_alignment)]
    if len(alignments) < len(model.distinct_schemes):
        return None
    blocked = [x for x in alignments if x.block_size > 1] or [SegmentAlignment()]
    block_sizes, unaligned_lengths = zip(*blocked, strict=True)
    return SegmentAlignment(int(np.lcm.reduce(block_sizes)), min(unaligned_lengths))


def count_slot_lengths(
    model: ModelConfig,
    token_counts: np.ndarray,
    repeated_counts: np.ndarray | int,
    window_counts: np.ndarray | None = None,
) -> np.ndarray:
    """Returns the positions that each example takes, with its windows under context extension.

    Args:
      repeated_counts: the tokens that every window repeats: the prefix and [SEP].
      window_counts: by default, the fewest windows that hold the tokens.
    """
    if not model.source_length:
        return token_counts
    if window_counts is None:
        body_length = model.source_length - repeated_counts
        window_counts = -(-(token_counts - repeated_counts) // body_length)
    return token_counts + (window_counts.clip(1) - 1) * repeated_counts


@dataclasses.dataclass(frozen=True)
class PackedSequence:
    """Padded `examples` in consecutive slots of a sequence of `length` positions.

    Attributes:
      max_documents: the size of the arrays with an entry for each document.
    """

    model: ModelConfig
    causal: bool
    examples: Sequence[Example]
    slot_lengths: Sequence[int]
    length: int
    max_documents: int

    @functools.cached_property
    def starts(self) -> list[int]:
        return np.cumsum([0, *self.slot_lengths[:-1]]).tolist()

    def make_inputs(self) -> Example:
        """Returns the encoder's arrays, which `Encoder.__call__` describes."""
        token_types = (x.get("segments", x["ids"][:0]) for x in self.examples)
        numbers = np.arange(1, len(self.examples) + 1)
        inputs = {
            "ids": self.concatenate_tokens("ids"),
            "mask": self.concatenate_tokens("mask"),
            "segments": self.copy_to_slots(token_types),
            "segment_ids": pad_to_length(np.repeat(numbers, self.slot_lengths), self.length),
            "document_starts": pad_to_length(np.array(self.starts), self.max_documents),
        }
        if "prefix" in self.examples[0]:
            inputs["prefix"] = self.concatenate_tokens("prefix")
        if self.model.source_length:
            tokens, windows = zip(*map(self._list_window_tokens, self.examples), strict=True)
            inputs["window_tokens"] = self.copy_to_slots(map(np.add, tokens, self.starts))
            inputs["window_numbers"] = self.copy_to_slots(windows)
        return inputs

    def concatenate_tokens(self, name: str) -> np.ndarray:
        """Packs an array with an entry for each token."""
        arrays = (example[name] for example in self.examples)
        return self.copy_to_slots(arrays).astype(self.examples[0][name].dtype)

    def stack_documents(self, name: str) -> np.ndarray:
        """Packs an array of a fixed shape, under a new axis of `max_documents`."""
        x = np.stack([example[name] for example in self.examples])
        return np.concatenate([x, np.zeros((self.max_documents - len(x), *x.shape[1:]), x.dtype)])

    def concatenate_targets(self, arrays: Iterable[np.ndarray], length: int) -> np.ndarray:
        """Packs the entries at each example's "is_target" into `length` positions."""
        pairs = zip(arrays, self.examples, strict=True)
        return pad_to_length(np.concatenate([x[y["is_target"]] for x, y in pairs])[:length], length)

    def copy_to_slots(self, arrays: Iterable[np.ndarray]) -> np.ndarray:
        """Copies one array to each slot, without the padding that exceeds it."""
        packed = np.zeros(self.length, np.int32)
        for x, start, slot_length in zip(arrays, self.starts, self.slot_lengths, strict=True):
            packed[start : start + min(len(x), slot_length)] = x[:slot_length]
        return packed

    def _list_window_tokens(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        """Returns each window position's token and 1-based window, as in a WindowLayout."""
        token_count, suffix_length = int(example["mask"].sum()), int(not self.causal)
        prefix_length = int(example["prefix"].sum()) if "prefix" in example else suffix_length
        body_stop = token_count - suffix_length
        prefix, body, suffix = np.split(np.arange(token_count), [prefix_length, body_stop])
        step = self.model.source_length - prefix_length - suffix_length
        stops = example.get("window_stops", np.arange(step, len(body), step))
        bodies = np.split(body, stops[(stops > 0) & (stops < len(body))])
        windows = [np.concatenate([prefix, x, suffix]) for x in bodies]
        numbers = np.repeat(np.arange(1, len(windows) + 1), list(map(len, windows)))
        return np.concatenate(windows), numbers


class Packing(NamedTuple):
    """How a task's TrainingExamples share sequences.

    Attributes:
      token_counts: each example's length, or an upper bound if it is sampled.
      slot_lengths: the result of `count_slot_lengths`.
      pack: returns the training example of a PackedSequence.
      fills_max_length: whether sequences have `model.max_length` even if shorter ones pack well.
    """

    token_counts: np.ndarray
    slot_lengths: np.ndarray
    pack: Callable[[PackedSequence], Example]
    fills_max_length: bool = False

    def align_slots(self, model: ModelConfig) -> np.ndarray:
        """Longer slots precede shorter ones, so rounding them up to blocks aligns them."""
        block_size, max_unaligned_length = get_alignment(model) or SegmentAlignment()
        lengths = self.slot_lengths
        return lengths + -lengths % block_size * (lengths > max_unaligned_length)


def pack_examples(
    examples: TrainingExamples, model: ModelConfig, causal: bool, plan: PackingPlan, seed: int
) -> TrainingExamples:
    def build_sequence(index: int, epoch: int, rng: np.random.Generator) -> Example:
        indices, slot_lengths = plan.get_documents(index, [seed, epoch])
        documents = [examples.make(x, epoch, rng) for x in indices]
        sizes = slot_lengths, plan.capacity, plan.max_documents
        return examples.packing.pack(PackedSequence(model, causal, documents, *sizes))

    return TrainingExamples(plan.size, build_sequence)
