"""Covers a text of any length with passages, and averages a model's outputs over them."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from longseq.tasks.task import ComputeFn, Example, InferenceFn


def split_evenly(ids: np.ndarray, capacity: int) -> list[np.ndarray]:
    """Returns the fewest passages of at most `capacity` tokens, with nearly equal lengths."""
    return np.array_split(ids, max(-(-len(ids) // capacity), 1))


def count_passage_tokens(token_counts: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the longest of each text's `split_evenly` passages, and their number."""
    passage_counts = (-(-token_counts // capacity)).clip(1)
    return -(-token_counts // passage_counts), passage_counts


def sample_passage(passages: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    return passages[int(rng.integers(len(passages)))]


def average_over_passages(
    infer: InferenceFn,
    passages: Iterable[tuple[int, Example]],
    name: str,
    compute_fn: ComputeFn | None = None,
) -> np.ndarray:
    """Returns the mean of the output `name` for each text index, in ascending order."""
    keyed_passages = (((index, order), x) for order, (index, x) in enumerate(passages))
    outputs = collections.defaultdict(list)
    # A fixed order of summation keeps the result independent of batching.
    for (index, _), output in sorted(infer(keyed_passages, compute_fn), key=lambda x: x[0]):
        outputs[index].append(output[name])
    return np.array([np.mean(x, 0, float) for x in outputs.values()])
