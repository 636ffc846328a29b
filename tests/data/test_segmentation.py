from pydoc_data.topics import topics

import numpy as np
import pytest

from longseq.data.segmentation import find_topic_stops
from longseq.data.tokenizers.base import ByteTokenizer

TOKENIZER = ByteTokenizer()


@pytest.mark.parametrize(
    "text", [topics["with"], "x" * 1000, "a b " * 300, "\n" * 500, "a"], ids=len
)
@pytest.mark.parametrize("max_length", [1, 7, 300])
def test_windows_cover_the_document_within_max_length(text, max_length):
    (ids,) = TOKENIZER.encode([text])
    lengths = np.diff(find_topic_stops(ids, TOKENIZER, max_length), prepend=0)
    assert lengths.sum() == len(ids) and 0 < lengths.min() <= lengths.max() <= max_length


@pytest.mark.parametrize("sentence_counts", [(12, 50), (50, 12), (20, 20), (70, 20)])
def test_a_window_ends_at_the_topic_change(sentence_counts):
    rng = np.random.default_rng(0)
    first, second = (
        " ".join("".join(rng.choice(list(letters), 8)) + "." for _ in range(count))
        for letters, count in zip(("abcdefghijklm", "nopqrstuvwxyz"), sentence_counts, strict=True)
    )
    (ids,) = TOKENIZER.encode([f"{first} {second}"])
    stops = find_topic_stops(ids, TOKENIZER, 520)
    assert len(first) in stops and len(stops) == 2 + (len(first) > 520)


def test_empty_document_is_one_window():
    assert find_topic_stops(np.zeros(0, np.int32), TOKENIZER, 9).tolist() == [0]


def test_one_topic_within_max_length_is_not_split():
    (ids,) = TOKENIZER.encode([topics["with"][:1000]])
    assert find_topic_stops(ids, TOKENIZER, 1100).tolist() == [len(ids)]
