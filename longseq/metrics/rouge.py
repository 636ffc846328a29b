"""ROUGE, from the rouge-score library."""

import functools
import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from longseq.data.record import normalize_text
from longseq.metrics.qa_base import UNSPACED_SCRIPTS
from longseq.metrics.statistics import compute_interval

ROUGE_TYPES = "rouge1", "rouge2", "rougeL", "rougeLsum"
MODES = "unicode", "official", "scrolls"

# Scripts without spaces between words are scored by character.
_WORD = regex.compile(
    rf"(?V1)[\p{{L}}&&{UNSPACED_SCRIPTS}]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{Nd}}]--{UNSPACED_SCRIPTS}]+"
)
_SENTENCE_END = regex.compile(
    r"""(?<=[.!?\u061f\u0964]["'\u201d\u2019)]?)\s+|(?<=[\u3002\uff01\uff1f])"""
)
_NON_ASCII_LETTER = regex.compile(r"(?V1)[\p{L}--\p{ASCII}]")

_log = logging.getLogger(__name__)


class _UnicodeTokenizer:
    """Applies the rouge-score tokenizer to ASCII words only, since it drops non-ASCII letters."""

    def __init__(self, ascii_tokenizer: Any) -> None:
        self._tokenize_ascii = functools.cache(ascii_tokenizer.tokenize)

    def tokenize(self, text: str) -> list[str]:
        words = _WORD.findall(text.lower())
        return [
            x for word in words for x in (self._tokenize_ascii(word) if word.isascii() else [word])
        ]


def _split_sentences(text: str) -> str:
    """One sentence per line, for ROUGE-Lsum. Text with newlines but no blank line is not split."""
    text = normalize_text(text).strip()
    return text if "\n" in text and "\n\n" not in text else _SENTENCE_END.sub("\n", text)


def compute_document_scores(
    references: Mapping[str, Sequence[str]], predictions: Mapping[str, str], mode: str = "unicode"
) -> dict[str, list[float]]:
    """F1 from 0 to 100 per id that has references, maximized over its references."""
    from rouge_score import rouge_scorer, tokenizers  # Imports NLTK, which takes a second.

    ascii_tokenizer = tokenizers.DefaultTokenizer(use_stemmer=mode != "scrolls")
    tokenizer = _UnicodeTokenizer(ascii_tokenizer) if mode == "unicode" else ascii_tokenizer
    scorer = rouge_scorer.RougeScorer(ROUGE_TYPES, tokenizer=tokenizer)
    scores = [
        scorer.score_multi(
            list(map(_split_sentences, texts)), _split_sentences(predictions.get(id_, ""))
        )
        for id_, texts in references.items()
        if texts
    ]
    return {
        rouge_type: [100.0 * score[rouge_type].fmeasure for score in scores]
        for rouge_type in ROUGE_TYPES
    }


def score_summaries(
    references: Mapping[str, Sequence[str]], predictions: Mapping[str, str], mode: str = "unicode"
) -> dict[str, Any]:
    """A missing prediction scores 0."""
    non_ascii_count = sum(
        any(map(_NON_ASCII_LETTER.search, texts)) for texts in references.values()
    )
    if non_ascii_count and mode != "unicode":
        _log.warning("%s ROUGE drops the non-ASCII letters of %d references", mode, non_ascii_count)
    scores = compute_document_scores(references, predictions, mode)
    result: dict[str, Any] = {}
    for rouge_type, values in scores.items():
        result |= {
            rouge_type: statistics.fmean(values),
            f"{rouge_type}_interval": compute_interval(values),
        }
    if mode == "scrolls":
        result["scrolls"] = (result["rouge1"] * result["rouge2"] * result["rougeL"]) ** (1 / 3)
    return result | {
        "documents": len(scores["rouge1"]),
        "without_reference": len(references) - len(scores["rouge1"]),
        "missing": len(references.keys() - predictions.keys()),
    }
