import re
from pydoc_data.topics import topics

import pytest
from rouge_score import rouge_scorer

from longseq.metrics.rouge import ROUGE_TYPES, score_summaries


def compute_scores(reference, prediction, mode="unicode"):
    result = score_summaries({"a": [reference]}, {"a": prediction}, mode)
    return [pytest.approx(result[rouge_type]) for rouge_type in ROUGE_TYPES]


@pytest.mark.parametrize("separator", [" ", "\n", "\r\n"])
def test_lsum_is_invariant_to_sentence_separator(separator):
    first, second = "cats chase mice.", "dogs guard homes."
    assert compute_scores(first + separator + second, f"{second} {first}") == [100, 80, 50, 100]


def test_lsum_splits_paragraphs_into_sentences():
    assert compute_scores("a b. c d.\n\ne f. g h.", "g h. e f.\n\nc d. a b.")[3] == 100


@pytest.mark.parametrize("text", ["кошка спит", "猫在睡觉", "बिल्ली सो रही है", "القط نائم"])
def test_unicode_mode_scores_non_latin_scripts(text, caplog):
    assert compute_scores(text, text) == [100] * 4
    assert compute_scores(text, text, "official") == [0] * 4
    assert "drops the non-ASCII letters" in caplog.text


def test_only_unspaced_scripts_are_split_into_characters():
    assert compute_scores("кошка спит", "кошка ест")[0] == 50
    assert compute_scores("猫在睡觉", "猫在吃饭")[0] == 50
    assert compute_scores("caf\u00e9", "cafe\u0301")[0] == 100


@pytest.mark.parametrize("mode", ["unicode", "official", "scrolls"])
def test_english_scores_match_rouge_score(mode):
    reference, prediction = (
        re.sub(r"\s*\n", "\n", topics[name][:900]).encode("ascii", "ignore").decode()
        for name in ("for", "while")
    )
    expected = rouge_scorer.RougeScorer(ROUGE_TYPES, use_stemmer=mode != "scrolls").score(
        reference, prediction
    )
    assert compute_scores(reference, prediction, mode) == [
        100 * expected[rouge_type].fmeasure for rouge_type in ROUGE_TYPES
    ]


def test_score_uses_best_reference_and_zero_for_missing_prediction():
    result = score_summaries({"a": ["x y", "p q"], "b": ["z"], "c": []}, {"a": "p q", "c": ""})
    assert (result["rouge1"], result["rouge1_interval"]) == (50, [0, 100])
    assert (result["documents"], result["without_reference"], result["missing"]) == (2, 1, 1)
