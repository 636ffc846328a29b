import numpy as np
import pytest

from longseq.data.tokenizers.base import ByteTokenizer
from longseq.generation.window_summaries import combine_summaries

TOKENIZER = ByteTokenizer()


def combine(summaries, max_length):
    return combine_summaries(summaries, TOKENIZER.encode(summaries), TOKENIZER, max_length)


def test_summaries_that_fit_are_joined_in_order():
    assert combine(["One. Two.", "", "Three\nfour"], 99) == "One. Two.\n\nThree\nfour"
    assert combine(["", ""], 99) == ""


def test_a_minor_topic_precedes_more_of_the_main_one():
    summaries = [f"abcdef{n}. ghijkl{n}." for n in range(9)] + ["xyzxyz."]
    assert combine(summaries, 21) == "abcdef0.\n\nxyzxyz."


def test_repeated_sentences_are_dropped():
    assert combine(["No vote. One.", "No vote. Two.", "No vote."], 99) == "No vote. One.\n\nTwo."


def test_abbreviations_do_not_end_a_sentence():
    assert combine(["Mr. Li left the U.S. today. He ran.", ""], 33) == "Mr. Li left the U.S. today."


@pytest.mark.parametrize("seed", range(10))
def test_result_has_leading_sentences_within_max_length(seed):
    rng = np.random.default_rng(seed)
    summaries = [
        " ".join("".join(rng.choice(list("abcdefgh"), rng.integers(2, 20))) + "." for _ in range(3))
        for _ in range(6)
    ]
    result = combine(summaries, 70)
    assert 45 < len(result) <= 70
    remaining = iter(summaries)
    assert all(any(x.startswith(part) for x in remaining) for part in result.split("\n\n"))
