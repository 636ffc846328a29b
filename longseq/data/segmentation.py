"""Splits a document into windows that end where its topic changes."""

import functools

import numpy as np

from longseq.data.summarization import Article
from longseq.data.text_structure import compute_stop_priorities, count_newlines, find_window_stops
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError

# In tokens: the context on each side of a boundary, the shortest first or last topic, and the
# shortest other one.
_CONTEXT_LENGTH, _MIN_TOPIC_LENGTH, _PEAK_RADIUS = 512, 100, 200
# BART's and Pegasus's ids are in order of frequency. Every topic shares this leading fraction.
_COMMON_TOKEN_FRACTION = 0.01
# Added to both counts of crossing terms, which moves a small sample's score to 0.
_SMOOTHING = 4
# A boundary with a higher score is a change of topic.
_TOPIC_CHANGE_SCORE = 0.9
# Added to the score of a boundary: inside a sentence, after a sentence or line, at a blank line.
_BOUNDARY_BONUSES = np.array([-5, 0, 0.05])


def split_into_windows(article: Article, tokenizer: Tokenizer, capacity: int) -> list[np.ndarray]:
    """Each window starts with any query, which may take half of `capacity`."""
    start = article.document_start
    query, document = tokenizer.encode([article.text[:start], article.text[start:]])
    if len(query) > capacity // 2 and len(query) + len(document) > capacity:
        raise UserError(
            f"{article.location}: the query has {len(query)} tokens, but each window repeats it "
            f"and allows {capacity // 2}. Shorten it, or set task.summarize_windows=false"
        )
    stops = find_topic_stops(document, tokenizer, max(capacity - len(query), 1))
    return [np.r_[query, window] for window in np.split(document, stops[:-1])]


def find_topic_stops(ids: np.ndarray, tokenizer: Tokenizer, max_length: int) -> np.ndarray:
    """Returns the end indices of windows of at most `max_length` tokens.

    A window ends at each change of topic, which has a negative cost. Where its length requires
    more boundaries, they minimize the sum of _TOPIC_CHANGE_SCORE minus their scores.
    """
    if not len(ids):
        return np.zeros(1, int)
    newline_counts = count_newlines(ids, tokenizer)
    newline_counts[1:] += newline_counts[:-1] * (newline_counts[1:] > 0)
    boundary_types = np.maximum(
        compute_stop_priorities(ids, tokenizer) > 1, newline_counts.clip(max=2)
    )
    word_stops = find_window_stops(ids, tokenizer, max_length)
    stops = np.union1d(np.r_[0, word_stops], np.flatnonzero(boundary_types) + 1)
    terms = _map_tokens_to_terms(tokenizer)[ids]
    scores = np.array([_score_boundary(terms, stop) for stop in stops])
    scores += _BOUNDARY_BONUSES[boundary_types[stops - 1]]
    # The neighbors of a change of topic score high too, but only its peak may have a negative cost.
    neighborhoods = np.searchsorted(stops, stops[:, None] + [-_PEAK_RADIUS, _PEAK_RADIUS])
    peaks = [start + scores[start:end].argmax() for start, end in neighborhoods]
    is_peak = peaks == np.arange(len(stops))
    costs = _TOPIC_CHANGE_SCORE - scores
    return _find_min_cost_path(stops, np.where(is_peak, costs, costs.clip(0.1)), max_length)


@functools.lru_cache(4)
def _map_tokens_to_terms(tokenizer: Tokenizer) -> np.ndarray:
    """By token id: the lowest id with the same text, ignoring case and spaces; -1 if common."""
    texts = [tokenizer.decode([id_]).strip().casefold() for id_ in range(tokenizer.size)]
    _, first_ids, inverse = np.unique(texts, return_index=True, return_inverse=True)
    terms = first_ids[inverse]
    return np.where(terms >= _COMMON_TOKEN_FRACTION * tokenizer.size, terms, -1)


def _score_boundary(terms: np.ndarray, index: int) -> float:
    """The log of how many fewer repeated terms cross `index` than if the context were shuffled."""
    if min(index, len(terms) - index) < _MIN_TOPIC_LENGTH:
        return 0.0
    contexts = (
        terms[max(index - _CONTEXT_LENGTH, 0) : index],
        terms[index : index + _CONTEXT_LENGTH],
    )
    left, right = (context[context >= 0] for context in contexts)
    _, inverse, counts = np.unique(np.r_[left, right], return_inverse=True, return_counts=True)
    left_counts = np.bincount(inverse[: len(left)], minlength=len(counts))
    # A term with c occurrences weighs each of its pairs by 1 / (c - 1), for a total of c / 2.
    observed = (left_counts * (counts - left_counts) / (counts - 1).clip(1)).sum()
    expected = counts[counts > 1].sum() * len(left) * len(right) / max(len(inverse), 1) ** 2
    return np.log((expected + _SMOOTHING) / (observed + _SMOOTHING))


def _find_min_cost_path(stops: np.ndarray, costs: np.ndarray, max_length: int) -> np.ndarray:
    """Returns the subset of `stops` with the lowest total cost and no gap above `max_length`."""
    totals, predecessors = np.zeros(len(stops)), np.zeros(len(stops), int)
    for index, first in enumerate(np.searchsorted(stops, stops[1:] - max_length), 1):
        predecessors[index] = first + totals[first:index].argmin()
        totals[index] = totals[predecessors[index]] + costs[index]
    path = [len(stops) - 1]
    while predecessors[path[-1]]:
        path.append(predecessors[path[-1]])
    return stops[path[::-1]]
