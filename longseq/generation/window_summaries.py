"""Combines the summaries of a document's windows into one, by selecting their sentences.

No sentence is rewritten, so none can join the facts of two windows.
"""

from collections.abc import Sequence

import numpy as np
import regex

from longseq.data.tokenizers.base import Tokenizer

# Two windows whose TF-IDF cosine is below this have different topics.
_MIN_TOPIC_SIMILARITY = 0.09
# No further topic is added once this fraction of the summary is filled.
_TOPIC_LENGTH_FRACTION = 0.5
_SEPARATOR = "\n\n"
# A period after an abbreviation, such as "Mr" or "U.S", does not end a sentence.
_SENTENCE_END = regex.compile(
    r"""(?<=(?<!\b\p{Lu}\p{Ll}{0,2}|\.\p{L})[.!?]["'\u201d\u2019)]?)(?=\s)"""
    r"|(?<=[\u3002\uff01\uff1f])|(?<=\S)(?=\n)"
)


def combine_summaries(
    summaries: Sequence[str], windows: Sequence[np.ndarray], tokenizer: Tokenizer, max_length: int
) -> str:
    """Returns a paragraph of leading sentences for each selected window, in document order.

    Sentences are added greedily, up to `max_length` tokens: the first window's first one; one
    for each other topic, up to _TOPIC_LENGTH_FRACTION; the first window's others; and then those
    that cover the most of the document per token.
    """
    sentences = _split_distinct_sentences(summaries)
    token_ids = [tokenizer.encode([_SEPARATOR + x[0], *x[1:]] if x else []) for x in sentences]
    vocabulary = np.unique(np.concatenate([*windows, *(x for xs in token_ids for x in xs)]))
    term_counts = [
        np.bincount(np.searchsorted(vocabulary, x), minlength=len(vocabulary)) for x in windows
    ]
    weights = np.log1p(term_counts, dtype=np.float32)
    similarities = _compute_tfidf_cosines(weights)
    coverage, sentence_counts = np.zeros(len(windows)), np.zeros(len(windows), int)
    remaining_tokens = max_length
    while True:
        # Decoding and tokenizing again may lengthen a sentence that was generated within the limit.
        candidates = {
            index: (length, np.searchsorted(vocabulary, np.unique(ids)))
            for index, count in enumerate(sentence_counts)
            for ids in token_ids[index][count : count + 1]
            if (length := max(min(len(ids), max_length), 1)) <= remaining_tokens
        }
        if not candidates:
            break
        index = None
        if remaining_tokens > (1 - _TOPIC_LENGTH_FRACTION) * max_length:
            index = _find_uncovered_topic(similarities, sentence_counts > 0, list(candidates))
        if index is None and 0 in candidates:  # A document's lead is its best single summary.
            index = 0
        if index is None:
            # The square root favors the windows that are covered least.
            gains = {
                index: (np.sqrt(coverage + weights[:, terms].sum(1)) - np.sqrt(coverage)).sum()
                / length
                for index, (length, terms) in candidates.items()
            }
            index = max(gains, key=gains.__getitem__)
        length, terms = candidates[index]
        coverage += weights[:, terms].sum(1)
        weights[:, terms] = 0
        sentence_counts[index] += 1
        remaining_tokens -= length
    paragraphs = (
        "".join(x[:count]).strip() for x, count in zip(sentences, sentence_counts, strict=True)
    )
    return _SEPARATOR.join(filter(None, paragraphs))


def _split_distinct_sentences(texts: Sequence[str]) -> list[list[str]]:
    """Returns each text's sentences, with their leading whitespace, except for repeated ones."""
    first_occurrences: dict[str, tuple[int, str]] = {}
    for index, text in enumerate(texts):
        for sentence in filter(str.strip, _SENTENCE_END.split(text)):
            first_occurrences.setdefault(sentence.strip(), (index, sentence))
    sentences: list[list[str]] = [[] for _ in texts]
    for index, sentence in first_occurrences.values():
        sentences[index].append(sentence)
    return sentences


def _compute_tfidf_cosines(term_weights: np.ndarray) -> np.ndarray:
    window_counts = np.count_nonzero(term_weights, 0).clip(1)
    vectors = term_weights * np.log((len(term_weights) + 1) / window_counts, dtype=np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)
    return vectors @ vectors.T


def _find_uncovered_topic(
    similarities: np.ndarray, is_selected: np.ndarray, candidates: list[int]
) -> int | None:
    """Returns the most central candidate below _MIN_TOPIC_SIMILARITY to every selected window."""
    if not is_selected.any():
        return None
    max_similarities = similarities[is_selected].max(0)
    return max(
        (index for index in candidates if max_similarities[index] < _MIN_TOPIC_SIMILARITY),
        key=lambda index: (similarities[index] - max_similarities).clip(0).sum(),
        default=None,
    )
