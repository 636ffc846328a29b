import io
import json
import random
import re

import numpy as np
import pytest
import sentencepiece
from hypothesis import example, given, settings
from hypothesis import strategies as st

from longseq.data.records import DataSource
from longseq.data.tokenizers import vocabulary
from longseq.data.tokenizers.vocabulary import load_tokenizer, sample_uniformly, train_tokenizer
from longseq.errors import SettingError, UserError


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from(" \n\u2581")), max_size=3))
@example(["  ﬁ\0\r\n\t ", "[SEP] [MASK] <pad><unk><0x41>", "\u2581a \u2581\u2581 \u2585", ""])
def test_encode_round_trips_without_special_ids(tokenizer, texts):
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert ids.dtype == np.int32
        assert tokenizer.decode(ids) == text
        assert not np.isin(ids, tokenizer.special_ids).any()


def test_special_ids_and_word_starts(tokenizer):
    control_ids = {tokenizer.pad_id, tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id}
    assert (tokenizer.size, tokenizer.pad_id, len(control_ids)) == (2000, 0, 4)
    assert control_ids < set(tokenizer.special_ids)
    expected = [tokenizer.decode([id_])[:1].isspace() for id_ in tokenizer.non_special_ids]
    assert tokenizer.word_starts[tokenizer.non_special_ids].tolist() == expected


@pytest.mark.parametrize("size, extra", [(10_000, ""), (10_000, "\u2585"), (200_000, "")])
def test_training_includes_long_lines(write_file, size, extra):
    words = [" zebra", " quokka", " 漢字漢字"]
    lines = [json.dumps({"text": extra + word * (size // len(word))}) for word in words]
    trained = train_tokenizer(DataSource(write_file("a.jsonl", "\n".join(lines))), 400)
    assert [len(ids) for ids in trained.encode(words)] == [1, 1, 1]


def test_training_is_silent_cached_and_path_independent(write_file, prose, capfd, monkeypatch):
    path = write_file("a.txt", prose[:50_000])
    first = train_tokenizer(DataSource(path), 500)
    assert (
        train_tokenizer(DataSource(write_file("b/b.txt", prose[:50_000])), 500).fingerprint
        == first.fingerprint
    )
    assert train_tokenizer(DataSource(path), 501).fingerprint != first.fingerprint
    assert capfd.readouterr() == ("", "")
    monkeypatch.delattr(vocabulary, "_train_bpe")
    assert train_tokenizer(DataSource(path), 500).fingerprint == first.fingerprint


def test_small_corpus_reduces_vocab_size(write_file):
    assert train_tokenizer(DataSource(write_file("a.txt", "a")), 32_000).size < 300


def test_vocab_size_error_reports_minimum(write_file, prose):
    path = write_file("a.txt", prose[:5000])
    with pytest.raises(SettingError, match=r"model\.vocab_size must be above 261"):
        train_tokenizer(DataSource(path), 100)
    with pytest.raises(SettingError, match=r"model\.vocab_size must be at least") as error:
        train_tokenizer(DataSource(path), 270)
    min_size = int(re.search(r"\d+", str(error.value))[0])
    assert train_tokenizer(DataSource(path), min_size).size == min_size


def test_sample_is_bounded_and_unbiased_by_index_and_length():
    rng = random.Random(1)
    texts = [f"{index:05}" * rng.choice([1, 20]) for index in range(40_000)]
    sample = sample_uniformly(texts, 200_000)
    assert 199_900 <= sum(map(len, sample)) <= 200_000
    quarters = np.bincount([int(text[:5]) // 10_000 for text in sample]) / len(sample)
    np.testing.assert_allclose(quarters, 0.25, atol=0.03)
    assert np.mean([len(text) == 5 for text in sample]) == pytest.approx(0.5, abs=0.03)
    assert sorted(sample_uniformly(texts, 10**9)) == texts


def test_load_tokenizer_accepts_file_directory_or_run(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "model")
    for path in (tmp_path, tmp_path / "model", str(tmp_path / "model" / "tokenizer.model")):
        assert load_tokenizer(path).fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize("content", ["", "not a model"])
def test_load_tokenizer_rejects_invalid_file(write_file, tmp_path, content):
    with pytest.raises(UserError, match="is neither a tokenizer file nor a directory"):
        load_tokenizer(tmp_path)
    with pytest.raises(UserError, match=r"a\.model: is not a SentencePiece model"):
        load_tokenizer(write_file("a.model", content))


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_imported_model_keeps_ids_and_appends_special_tokens(
    write_file, prose, tmp_path, model_type
):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose[:20_000].splitlines()),
        model_writer=proto,
        model_type=model_type,
        vocab_size=300,
        user_defined_symbols=["[SEP]"],
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    imported = load_tokenizer(write_file("spiece.model", proto.getvalue()))
    assert (imported.pad_id, imported.cls_id, imported.mask_id, imported.size) == (
        300,
        301,
        302,
        303,
    )
    assert imported.sep_id == original.piece_to_id("[SEP]")
    assert imported.encode([prose[:999]])[0].tolist() == original.encode(prose[:999])
    assert imported.sep_id not in imported.encode(["a [SEP] b"])[0]
    imported.save(tmp_path)
    assert load_tokenizer(tmp_path).fingerprint == imported.fingerprint
