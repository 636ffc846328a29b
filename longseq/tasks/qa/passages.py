"""Splits each question's context into overlapping passages of at most `model.max_length` tokens."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from longseq.data.qa.dataset import QuestionDataset, TokenizedQuestion
from longseq.data.tokenizers.base import Tokenizer
from longseq.tasks.features import FeatureConverter, pad_to_length
from longseq.tasks.task import Example

ANSWER_TYPES = "span", "yes", "no"


class Passage(NamedTuple):
    """A model input: the question ids in `prefix`, then context tokens [`start`, `stop`)."""

    item: TokenizedQuestion
    prefix: np.ndarray
    start: int
    stop: int

    @property
    def length(self) -> int:
        return len(self.prefix) + self.stop - self.start + 1

    def locate_spans(self, spans: np.ndarray) -> np.ndarray:
        """Returns the first and last input position of each span contained in the passage."""
        first, last = spans.T
        is_contained = (self.start <= first) & (first <= last) & (last < self.stop)
        return np.stack([first, last], 1)[is_contained] - self.start + len(self.prefix)

    def locate_units(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of overlapping units, and each token's 1-based index into them."""
        unit_ids = np.zeros(self.stop - self.start, np.int32)
        if not self.item.question.units:
            return np.zeros(0, int), unit_ids
        unit_indices: list[int] = []
        first_tokens, last_tokens = self.item.units.T
        for index in np.flatnonzero(
            (first_tokens < self.stop) & (self.start <= last_tokens)
        ).tolist():
            first, last = self.item.units[index]
            token_slice = unit_ids[max(first - self.start, 0) : max(last + 1 - self.start, 0)]
            if len(token_slice) and len(unit_indices) < len(unit_ids):
                unit_indices.append(index)
                token_slice[:] = len(unit_indices)
        return np.array(unit_indices, int), unit_ids

    def make_inputs(self, converter: FeatureConverter) -> Example:
        context_ids = self.item.context.ids[self.start : self.stop]
        arrays = converter.convert(
            np.concatenate([self.prefix, context_ids, [converter.tokenizer.sep_id]]),
            len(self.prefix),
        )
        unit = np.concatenate([np.zeros_like(self.prefix), self.locate_units()[1]])
        return arrays | {"unit": pad_to_length(unit, len(arrays["ids"]))}

    def make_labels(self, length: int, has_answer_types: bool) -> Example:
        """Position 0, the [CLS] token, is the target if the passage contains no answer."""
        question, positions = self.item.question, np.arange(length)
        gold_spans = self.locate_spans(self.item.answers)
        if not len(gold_spans):
            gold_spans = np.zeros((1, 2), int)
        has_span_loss = question.kind not in ("yes", "no")
        is_gold_unit = np.array([x in question.gold_units for x in self.locate_units()[0]], bool)
        # Label yes/no only on passages with a gold unit: one passage decides it at inference.
        has_yes_no_label = not has_span_loss and (is_gold_unit.any() or not question.gold_units)
        return {
            "answerable": (positions == 0)
            | (len(self.prefix) <= positions) & (positions < self.length - 1),
            "starts": (np.bincount(gold_spans[:, 0], minlength=length) > 0) & has_span_loss,
            "ends": (np.bincount(gold_spans[:, 1], minlength=length) > 0) & has_span_loss,
            "kind": (np.array(ANSWER_TYPES) == (question.kind if has_yes_no_label else "span"))
            & has_answer_types,
            "unit_labels": pad_to_length(
                np.concatenate([[0], 1 + is_gold_unit]), length
            ),  # 0: padding, 1: negative, 2: positive
        }


def make_prefix(item: TokenizedQuestion, tokenizer: Tokenizer, question_tokens: int) -> np.ndarray:
    """`question_tokens` includes [CLS] and the separators."""
    separators = [tokenizer.sep_id] * tokenizer.pair_separators
    question_ids = item.question_ids[: question_tokens - 1 - len(separators)]
    return np.concatenate([[tokenizer.cls_id], question_ids, separators])


def split_into_passages(
    item: TokenizedQuestion, converter: FeatureConverter, question_tokens: int, overlap: int
) -> Iterator[Passage]:
    prefix = make_prefix(item, converter.tokenizer, question_tokens)
    context_length = len(item.context.ids)
    capacity, start = converter.model.max_length - len(prefix) - 1, 0
    while context_length - start > capacity:
        # End at the last full window, since a partial window costs as much as a full one.
        stops = converter.get_window_stops(
            item.context.ids[start : start + capacity + 1], len(prefix)
        )
        aligned_length = 0 if stops is None else int(np.r_[0, stops][-2])
        stop = start + (aligned_length if aligned_length > 2 * overlap else capacity)
        yield Passage(item, prefix, start, stop)
        start = stop - overlap
    yield Passage(item, prefix, start, context_length)


class PassageIndex(NamedTuple):
    """One entry for each passage of a dataset.

    Attributes:
      row: the index of its question.
      window_count: the number of its sentence-aligned windows. It may be 0 for one window.
      has_answer: whether it contains a gold span.
      is_positive: whether it has any positive label.
      needs_answer: whether its question's answer is a span.
    """

    row: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    prefix_length: np.ndarray
    window_count: np.ndarray
    has_answer: np.ndarray
    is_positive: np.ndarray
    needs_answer: np.ndarray

    @property
    def token_counts(self) -> np.ndarray:
        return self.prefix_length + self.stop - self.start + 1

    def subsample_negatives(self, max_negatives: int, seed: int) -> Self:
        """Keeps all positive passages, and up to `max_negatives` random others per question."""
        order = np.random.default_rng(seed).permutation(len(self.row))
        negatives = order[self.is_positive[order] == 0]
        negatives = negatives[np.argsort(self.row[negatives], kind="stable")]
        rows = self.row[negatives]
        dropped = negatives[np.arange(len(rows)) - rows.searchsorted(rows) >= max_negatives]
        order = order[~np.isin(order, dropped)]
        return type(self)(*(column[order] for column in self))


def index_passages(
    data: QuestionDataset, converter: FeatureConverter, question_tokens: int, overlap: int
) -> PassageIndex:
    model, labels, separator_count = converter.model, data.labels, data.tokenizer.pair_separators
    prefix_lengths = data.question_lengths + separator_count + 1
    context_lengths = data.token_counts + 1 - prefix_lengths
    # A question that is one whole passage of one window needs no decoding.
    is_whole = data.token_counts + 2 <= min(
        model.source_length or model.max_length, model.max_length
    )
    is_whole &= (prefix_lengths <= question_tokens) & (labels.has_units == 0)

    def describe_passages(row: int) -> Iterator[tuple[int, ...]]:
        if is_whole[row]:
            has_answer, sizes = labels.has_answer[row], (context_lengths[row], prefix_lengths[row])
            is_positive = has_answer or labels.is_yes_no[row]
            yield row, 0, *sizes, 0, has_answer, is_positive, labels.needs_answer[row]
            return
        item = data.items[row]
        question = item.question
        for passage in split_into_passages(item, converter, question_tokens, overlap):
            _, prefix, start, stop = passage
            stops = converter.get_window_stops(item.context.ids[start:stop], len(prefix))
            has_answer = len(passage.locate_spans(item.answers)) > 0
            units = passage.locate_units()[0].tolist() if question.gold_units else []
            is_positive = (
                has_answer or labels.is_yes_no[row] or bool({*units} & {*question.gold_units})
            )
            sizes = len(prefix), 0 if stops is None else len(stops)
            yield row, start, stop, *sizes, has_answer, is_positive, labels.needs_answer[row]

    key = [model.max_length, model.source_length, repr(model.attention), question_tokens, overlap]
    return PassageIndex(*data.derive_integers(key, PassageIndex._fields, describe_passages))
