import numpy as np
import pytest

from longseq.data.tokenizers.base import ByteTokenizer, Tokenizer
from longseq.tasks.mlm import mask_words

TOKENS = ["", "", " a", " un", "believ", "able", "", ".\n", "Then", "字", "", ""]
PAD, CLS, A, UN, BELIEV, ABLE, SEP, STOP, THEN, HANZI, MASK, UNKNOWN = range(len(TOKENS))
WORDS = [[A], [UN, ABLE], [UN, BELIEV, ABLE]]


class StubTokenizer(Tokenizer):
    """Has non-contiguous special ids, so that a range check cannot replace `special_ids`."""

    size, pad_id, cls_id, sep_id, mask_id = len(TOKENS), PAD, CLS, SEP, MASK
    special_ids = np.array([PAD, CLS, SEP, MASK, UNKNOWN])
    word_starts = np.array([token.startswith(" ") for token in TOKENS])
    encode = encode_with_offsets = save = None

    def decode(self, ids):
        return "".join(TOKENS[id_] for id_ in ids)


def sample_maskings(ids, sample_count, rate=0.15, max_predictions=10_000):
    ids, tokenizer, rng = np.array(ids, np.int32), StubTokenizer(), np.random.default_rng(0)
    ids.flags.writeable = False
    return [mask_words(ids, tokenizer, rate, max_predictions, rng) for _ in range(sample_count)]


def make_sentence(word_count):
    return [WORDS[choice] for choice in np.random.default_rng(0).integers(3, size=word_count)]


def test_targets_and_replacements_exclude_special_ids():
    ids = np.array([CLS, A, A, UNKNOWN, UN, ABLE, SEP, A, MASK, A, SEP, PAD, PAD])
    replacements = set()
    for inputs, positions, targets in sample_maskings(ids, 10_000):
        assert targets.tolist() == ids[positions].tolist()
        assert set(targets) <= {A, UN, ABLE}
        assert set(np.flatnonzero(inputs != ids)) <= set(positions)
        replacements.update(inputs[positions])
    assert replacements == {MASK, A, UN, BELIEV, ABLE, STOP, THEN, HANZI}


@pytest.mark.parametrize("max_predictions", [2, 7, 1000])
def test_masking_selects_complete_words_within_max_predictions(max_predictions):
    words = make_sentence(100)
    word_indices = np.repeat(np.arange(100), [len(word) for word in words])
    for masked in sample_maskings(np.concatenate(words), 200, max_predictions=max_predictions):
        assert 1 <= len(masked.positions) <= max_predictions
        expected_positions = np.flatnonzero(np.isin(word_indices, word_indices[masked.positions]))
        assert masked.positions.tolist() == expected_positions.tolist()


def test_word_boundary_follows_special_id_or_newline():
    ids = [ABLE, UN, ABLE, SEP, BELIEV, ABLE, STOP, THEN, A]
    masked_positions = {tuple(masked.positions) for masked in sample_maskings(ids, 200, rate=0.01)}
    assert masked_positions == {(0,), (1, 2), (4, 5, 6), (7,), (8,)}


@pytest.mark.parametrize(
    "ids",
    [np.concatenate(make_sentence(2000)), np.concatenate(make_sentence(30)), [HANZI] * 4096],
    ids=["long", "short", "no spaces"],
)
def test_mask_rate_excludes_padding(ids):
    counts = [len(masked.positions) for masked in sample_maskings([*ids, *[PAD] * 500], 200)]
    assert np.mean(counts) / len(ids) == pytest.approx(0.15, abs=0.01)


def test_mask_rate_is_independent_of_word_length():
    ids = np.concatenate(make_sentence(500))
    targets = np.concatenate([masked.targets for masked in sample_maskings(ids, 200)])
    for id_ in (A, BELIEV):
        assert (targets == id_).sum() / (ids == id_).sum() / 200 == pytest.approx(0.15, abs=0.01)


def test_replacement_ratio_is_80_10_10():
    replacements = np.concatenate(
        [m.inputs[m.positions] for m in sample_maskings([HANZI] * 4096, 50)]
    )
    assert np.mean(replacements == MASK) == pytest.approx(0.8, abs=0.01)
    # A random replacement equals the original token with probability 1/7.
    assert np.mean(replacements == HANZI) == pytest.approx(0.1 + 0.1 / 7, abs=0.01)


@pytest.mark.parametrize("ids, expected_count", [([CLS, A, SEP], 1), ([CLS, SEP, PAD], 0), ([], 0)])
def test_short_sequence_has_target_unless_all_special(ids, expected_count):
    [masked] = sample_maskings(ids, 1)
    assert (len(masked.inputs), len(masked.positions), len(masked.targets)) == (
        len(ids),
        expected_count,
        expected_count,
    )


def test_random_replacements_start_at_first_random_id():
    tokenizer, ids = ByteTokenizer(), np.full(5000, 50)
    inputs = mask_words(
        ids, tokenizer, 1, 5000, np.random.default_rng(0), first_random_id=101
    ).inputs
    assert min(set(inputs.tolist()) - {50, tokenizer.mask_id}) == 101
