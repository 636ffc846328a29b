import numpy as np
import pytest

from longseq.attention import ETC
from longseq.data.text_structure import PARAGRAPH, SENTENCE, find_structure, find_window_stops
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.tasks.features import FeatureConverter
from longseq.tasks.mlm import MaskedLM
from tests.models.small import make_small_config

TOKENIZER = ByteTokenizer()
TEXT = "Pi is 3.14. A line\nwraps!\n\nIs it new? Yes"


def decode_spans(kind, max_spans):
    (ids,) = TOKENIZER.encode([TEXT])
    structure = find_structure(ids, TOKENIZER, max_spans)
    assert len(structure) <= max_spans
    return [
        TOKENIZER.decode(ids[start:stop])
        for span_kind, start, stop in structure
        if span_kind == kind
    ]


def test_find_structure_splits_sentences_and_paragraphs():
    assert decode_spans(SENTENCE, 16) == [
        "Pi is 3.14.",
        " A line\nwraps!\n\n",
        "Is it new?",
        " Yes",
    ]
    assert decode_spans(PARAGRAPH, 16) == ["Pi is 3.14. A line\nwraps!\n\n", "Is it new? Yes"]


@pytest.mark.parametrize("max_spans", range(2, 8))
def test_merged_sentences_cover_text(max_spans):
    assert "".join(decode_spans(SENTENCE, max_spans)) == TEXT


@pytest.mark.parametrize("seed", range(5))
def test_cpc_masks_entire_sentences(seed):
    (text,) = TOKENIZER.encode([" ".join(f"This is sentence {n}." for n in range(24))])
    converter = FeatureConverter(TOKENIZER, make_small_config(attention=ETC(40), max_length=512))
    example = MaskedLM(cpc_weight=0.2).make_example(
        text, converter, np.random.default_rng(seed), True
    )
    assert (example["sentence_lengths"] > 0).sum() >= 2
    targets = example["positions"][example["is_target"]]
    for sentence_index in np.flatnonzero(example["sentence_lengths"]):
        _, start, stop = example["structure"][
            example["masked_global_indices"][sentence_index]
        ].clip(1, len(text) + 1)
        assert (example["ids"][start:stop] == TOKENIZER.mask_id).all()
        assert TOKENIZER.decode(example["sentences"][sentence_index]) == TOKENIZER.decode(
            text[start - 1 : stop - 1]
        )
        assert not ((start <= targets) & (targets < stop)).any()


@pytest.mark.parametrize(
    ("text", "stops"),
    [
        ("a" * 20 + ". b c" + "d" * 9, [21, 34]),
        ("a" * 20 + "b " + "d" * 9, [22, 31]),
        ("a" * 50, [24, 48, 50]),
        ("", [0]),
    ],
)
def test_window_stops_prefer_sentence_then_word_ends(text, stops):
    tokenizer = ByteTokenizer()
    assert find_window_stops(tokenizer.encode([text])[0], tokenizer, 24).tolist() == stops
