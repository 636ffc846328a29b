"""Finds paragraphs and sentences, for ETC's global tokens and for the ends of windows.

Functions of an `Array` use static shapes and the array's own namespace, so they can be traced.
"""

import functools
import re
from typing import Any

import numpy as np

from longseq.data.tokenizers.base import Tokenizer

Array = Any  # A NumPy or JAX array.

# The kinds of ETC's global tokens. 0 is padding.
DOCUMENT, PARAGRAPH, SENTENCE, QUESTION = 1, 2, 3, 4

_SENTENCE_END = re.compile("[.!?\u3002\uff01\uff1f][\"')\\]\u2019\u201d]*\\s*$")
_CJK_SENTENCE_END = re.compile("[\u3002\uff01\uff1f]")


@functools.lru_cache(4)
def _classify_vocabulary(tokenizer: Tokenizer) -> tuple[np.ndarray, ...]:
    """By token id: whether it has a sentence terminator, a CJK one, and its newline count."""
    tokens = [tokenizer.decode([id_]) for id_ in range(tokenizer.size)]
    return (
        np.array([bool(_SENTENCE_END.search(token)) for token in tokens]),
        np.array([bool(_CJK_SENTENCE_END.search(token)) for token in tokens]),
        np.array([token.count("\n") for token in tokens]),
    )


def _shift_array(x: Array, offset: int, fill: bool) -> Array:
    """Returns `x[i + offset]` at each index i. `offset` is 1 or -1."""
    xp = x.__array_namespace__()
    edge = xp.full(1, fill)
    return xp.concat([x[1:], edge] if offset > 0 else [edge, x[:-1]])


def _look_up_tokens(ids: Array, *tables: np.ndarray) -> list[Array]:
    return [ids.__array_namespace__().asarray(table)[ids] for table in tables]


def _find_boundaries(ids: Array, tokenizer: Tokenizer) -> tuple[Array, Array]:
    """Whether each token ends a word, and whether it ends a sentence."""
    is_terminator, is_cjk, word_starts, word_ends = _look_up_tokens(
        ids, *_classify_vocabulary(tokenizer)[:2], tokenizer.word_starts, tokenizer.word_ends
    )
    word_ends = word_ends | _shift_array(word_starts, 1, True)
    return word_ends, is_terminator & (word_ends | is_cjk)


def compute_stop_priorities(ids: Array, tokenizer: Tokenizer) -> Array:
    """A window ends after the last token of the highest priority among its last tokens."""
    word_ends, sentence_ends = _find_boundaries(ids, tokenizer)
    return word_ends + 2 * sentence_ends


def count_newlines(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """The number of newlines in each token."""
    return _classify_vocabulary(tokenizer)[2][ids]


def get_search_length(max_length: Any) -> Any:
    """The number of tokens after which a window of `max_length` may end: a sixth, or else 1."""
    return max_length // 6 + (max_length < 6)


def find_window_stops(ids: np.ndarray, tokenizer: Tokenizer, max_length: int) -> np.ndarray:
    """Splits `ids` into windows that end after a sentence, or else a word, in their last sixth."""
    priority, search_length = compute_stop_priorities(ids, tokenizer), get_search_length(max_length)
    stops = [0]
    while (limit := stops[-1] + max_length) < len(ids):
        stops.append(limit - int(priority[limit - search_length : limit][::-1].argmax()))
    return np.array([*stops[1:], len(ids)], np.int32)


def find_structure(
    ids: np.ndarray, tokenizer: Tokenizer, max_count: int, prefix_length: int = 1
) -> np.ndarray:
    """Up to `max_count` (kind, start, stop): the document, question tokens, paragraphs, sentences.

    If there are too many, adjacent ones are merged, so that all tokens stay covered.
    """
    structure = find_padded_structure(ids, len(ids), tokenizer, max_count, prefix_length)
    return structure[structure[:, 0] > 0]


def find_padded_structure(
    ids: Array, token_count: Any, tokenizer: Tokenizer, max_count: int, prefix_length: Any
) -> Array:
    """`find_structure` of the first `token_count` ids, zero-padded to `max_count` rows."""
    xp = ids.__array_namespace__()
    is_terminator, _, newlines = _look_up_tokens(ids, *_classify_vocabulary(tokenizer))
    index, row = xp.arange(len(ids)), xp.arange(max_count)
    is_last = index == token_count - 1
    sentence_ends = _find_boundaries(ids, tokenizer)[1] | is_terminator & is_last
    # A single newline may be line wrapping, so it must follow a sentence or another newline.
    follows_end = _shift_array(sentence_ends | (newlines > 0), -1, False)
    paragraph_ends = (newlines > 1) | (newlines > 0) & (is_terminator | follows_end)
    paragraph_ends |= ids == tokenizer.sep_id

    def make_spans(kind: int, ends: Array, first_row: Any, max_spans: Any) -> tuple[Array, Any]:
        """Returns `max_count` rows with the spans from `first_row` on, and the span count."""
        is_stop = ends & ~_shift_array(ends, 1, True) & (index > 0) & (index < token_count)
        stop_counts = xp.cumsum(is_stop | is_last)
        span_count = xp.minimum(max_spans, stop_counts[-1])
        span = row - first_row
        start, stop = (
            xp.searchsorted(stop_counts, x * stop_counts[-1] // xp.maximum(span_count, 1)) + 1
            for x in (span, span + 1)
        )
        spans = xp.stack([xp.full(max_count, kind), start * (span > 0), stop], axis=1)
        return spans * ((span >= 0) & (span < span_count))[:, None], span_count

    document = xp.stack([DOCUMENT * (row == 0), 0 * row, token_count * (row == 0)], axis=1)
    question = xp.stack([xp.full(max_count, QUESTION), row, row + 1], axis=1)
    question *= ((row > 0) & (row < prefix_length))[:, None]
    paragraphs, paragraph_count = make_spans(
        PARAGRAPH, paragraph_ends, prefix_length, (max_count - prefix_length + 1) // 4
    )
    first_row = prefix_length + paragraph_count
    sentences, _ = make_spans(
        SENTENCE, sentence_ends | paragraph_ends, first_row, max_count - first_row
    )
    return document + question + paragraphs + sentences
