"""For each Transformers option, the import matches its outputs or rejects it by name."""

import dataclasses
import io
import itertools
import json
from pydoc_data.topics import topics

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import longseq
from longseq.api import Model
from longseq.checkpoint.hf import ARCHITECTURES
from longseq.checkpoint.hf.files import Checkpoint
from longseq.checkpoint.hf.tokenizer import import_tokenizer
from longseq.checkpoint.hf.tokenizer_export import export_tokenizer
from longseq.checkpoint.saved_model import SavedModel
from longseq.checkpoint.source import open_source
from longseq.checkpoint.warm_start import POSITIONS, convert_model
from longseq.data.tokenizers.sentencepiece import SentencePieceTokenizer
from longseq.errors import UserError
from longseq.models.config import ModelConfig
from longseq.tasks import MaskedLM
from tests.checkpoint import test_seq2seq
from tests.checkpoint.checkpoints import save_random_checkpoint
from tests.commands import make_train_command, run_cli, run_cli_expect_error

TEXTS = ["Bill möchte the bill, 東京", " two  spaces", "a [E1] b <doc-sep>c [UNK] <unk> newword"]
WORDS = ["Bill", "bill", "möchte", "mochte", "the", "東京", "東", "京", "a", "b", "c", "two", "##s"]
BERT_VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]


def update_json(path, overrides):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | overrides))


def train_sentencepiece(**options):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["types"].splitlines()),
        model_writer=proto,
        vocab_size=200,
        pad_id=3,
        minloglevel=2,
        **options,
    )
    return proto.getvalue()


def save_tokenizer(directory, model_type, has_added_tokens=False):
    if model_type == "bert":
        tokenizer = transformers.BertTokenizer({x: n for n, x in enumerate(BERT_VOCABULARY)})
    elif model_type == "roberta":
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *alphabet, "Ġa"]
        tokenizer = transformers.RobertaTokenizer(
            {x: n for n, x in enumerate(tokens)}, [("Ġ", "a")]
        )
    else:
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", "▁Bill", "▁a", *WORDS]
        tokenizer = transformers.XLMRobertaTokenizer([(x, -1.0) for x in tokens])
    if has_added_tokens:
        tokenizer.add_special_tokens({"extra_special_tokens": ["[E1]", "<doc-sep>"]})
        tokenizer.add_tokens(["newword"])
    tokenizer.save_pretrained(directory)
    update_json(directory / "config.json", {"model_type": model_type})


def assert_same_ids(directory):
    checkpoint = Checkpoint(str(directory))
    hf_config = checkpoint.read_json("config.json")
    default_class = ARCHITECTURES[hf_config["model_type"]].default_tokenizer_class
    actual, _ = import_tokenizer(checkpoint, hf_config, default_class)
    expected = transformers.AutoTokenizer.from_pretrained(directory)
    assert [x.tolist() for x in actual.encode(TEXTS)] == expected(
        TEXTS, add_special_tokens=False
    ).input_ids


@pytest.mark.parametrize("has_json", [True, False])
def test_bert_tokenizer_options_preserve_ids(tmp_path, has_json):
    save_tokenizer(tmp_path, "bert", has_added_tokens=has_json)
    if not has_json:
        (tmp_path / "tokenizer.json").unlink()
        (tmp_path / "vocab.txt").write_text("\n".join(BERT_VOCABULARY))
        update_json(tmp_path / "added_tokens.json", {"[E1]": 18, "newword": 19})
        update_json(tmp_path / "special_tokens_map.json", {"additional_special_tokens": ["[E1]"]})
    keys = "do_lower_case", "strip_accents", "tokenize_chinese_chars"
    for values in itertools.product([True, False], [True, False, None], [True, False]):
        update_json(tmp_path / "tokenizer_config.json", dict(zip(keys, values, strict=True)))
        assert_same_ids(tmp_path)


@pytest.mark.parametrize("model_type", ["roberta", "xlm-roberta"])
@pytest.mark.parametrize("add_prefix_space", [True, False])
def test_roberta_tokenizer_options_preserve_ids(tmp_path, model_type, add_prefix_space):
    save_tokenizer(tmp_path, model_type, has_added_tokens=True)
    update_json(tmp_path / "tokenizer_config.json", {"add_prefix_space": add_prefix_space})
    assert_same_ids(tmp_path)


@pytest.mark.parametrize(
    "option",
    [
        {"tokenizer_class": "BertJapaneseTokenizer"},
        {"tokenizer_class": "RobertaTokenizer"},
        {"never_split": ["a-b"]},
        {"truncation_side": "left"},
        {"sep_token": "the"},
    ],
)
def test_import_rejects_unsupported_tokenizer_option(tmp_path, option):
    save_tokenizer(tmp_path, "bert")
    update_json(tmp_path / "tokenizer_config.json", option)
    with pytest.raises(UserError, match=next(iter(option))):
        import_tokenizer(Checkpoint(str(tmp_path)), {}, "BertTokenizer")


def load_source(directory):
    return Model(convert_model(open_source(str(directory)), {})[0])


@pytest.mark.parametrize(
    ("family", "problem_type", "label_count"),
    [
        ("Bert", None, 3),
        ("Bert", None, 1),
        ("Bert", "regression", 1),
        ("Roberta", "regression", 2),
        ("Roberta", "multi_label_classification", 2),
    ],
)
def test_pair_classification_matches_transformers(tmp_path, family, problem_type, label_count):
    options = {"num_labels": label_count, "problem_type": problem_type, "vocab_size": 300}
    hf_model = save_random_checkpoint(
        tmp_path, family, "ForSequenceClassification", **options
    ).eval()
    config = (tmp_path / "config.json").read_text()
    save_tokenizer(tmp_path, json.loads(config)["model_type"])
    model, tokenizer = load_source(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    model.task = dataclasses.replace(model.task, truncate=True)
    pairs = [
        ("a b", "the bill"),
        ("a " * 99, "b"),
        ("a", "b " * 99),
        ("a " * 70, "b " * 99),
        ("a " * 99, "b " * 70),
    ]
    for first_text, second_text in ((x.strip(), y.strip()) for x, y in pairs):
        truncation_options = {"truncation": True, "max_length": model.config.max_length}
        logits = (
            hf_model(
                **tokenizer(first_text, second_text, return_tensors="pt", **truncation_options)
            )
            .logits[0]
            .detach()
        )
        result = model.classify(first_text, second_text)
        if problem_type == "regression":
            np.testing.assert_allclose(result["prediction"], logits.squeeze(), atol=1e-4)
        else:
            expected = logits.softmax(0) if label_count == 3 else logits.sigmoid()
            np.testing.assert_allclose(list(result["probabilities"].values()), expected, atol=1e-4)


@pytest.mark.parametrize(("family", "type_count"), [("Bert", 2), ("Roberta", 1)])
def test_qa_token_types_match_transformers(tmp_path, family, type_count):
    save_random_checkpoint(
        tmp_path, family, "ForQuestionAnswering", vocab_size=300, type_vocab_size=2
    )
    save_tokenizer(tmp_path, family.lower())
    assert open_source(str(tmp_path)).model.config.segments == type_count


def test_untrained_head_cannot_predict(tmp_path):
    save_random_checkpoint(tmp_path / "source", "Bert", "Model")
    for source, output in ("source", "first"), ("first", "second"):
        run_cli("convert", f"--source={tmp_path / source}", f"--output={tmp_path / output}")
    model = longseq.load(tmp_path / "second")
    assert model.encode("abc").shape == (5, 16)
    for method in model.fill_mask, model.evaluate:
        with pytest.raises(UserError, match="head is untrained"):
            method("a [MASK]")
    result = run_cli("export", f"--model={tmp_path / 'second'}", f"--output={tmp_path / 'out'}")
    assert result["architecture"] == "BertModel"


def test_bart_classifier_is_not_imported_as_summarizer(tmp_path):
    summarizer, _ = test_seq2seq.save_random_seq2seq(tmp_path, "Bart")
    transformers.BartForSequenceClassification(summarizer.config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="head BartForSequenceClassification"):
        load_source(tmp_path)


@pytest.mark.parametrize(
    "option",
    [{"repetition_penalty": 1.2}, {"do_sample": True, "num_beams": 2}, {"forced_eos_token_id": 7}],
)
def test_import_rejects_unsupported_generation_option(tmp_path, option):
    test_seq2seq.save_random_seq2seq(tmp_path / "source", "Bart")
    update_json(tmp_path / "source" / "generation_config.json", option)
    command, key = (
        ("convert", f"--source={tmp_path}/source", f"--output={tmp_path}/out"),
        next(iter(option)),
    )
    assert key in run_cli_expect_error(*command)
    run_cli(*command, f"--ignore_settings={key}")


def test_integer_labels_keep_imported_head(tmp_path):
    labels = {"id2label": {0: "yes", 1: "no"}}
    save_random_checkpoint(tmp_path / "source", "Bert", "ForSequenceClassification", **labels)
    (tmp_path / "train.jsonl").write_text('{"text": "ab", "label": 0}\n{"text": "ab", "label": 1}')
    overrides = dict.fromkeys(["model.width", "model.num_heads", "model.vocab_size", "data.eval"])
    overrides |= {"init_from": tmp_path / "source", "train.steps": 1, "train.learning_rate": 0}
    run_cli(*make_train_command(tmp_path, tmp_path / "run", overrides, "classification:dense"))
    source = load_source(tmp_path / "source")
    assert source.evaluate(tmp_path / "train.jsonl")["accuracy"] == 0.5
    assert longseq.load(tmp_path / "run").classify("ab") == source.classify("ab")


def test_regression_export_includes_target_scale(tmp_path):
    save_random_checkpoint(tmp_path / "source", "Bert", "ForMaskedLM")
    (tmp_path / "train.jsonl").write_text(
        '{"text": "ab", "label": 90.5}\n{"text": "b", "label": 70}'
    )
    overrides = dict.fromkeys(["model.width", "model.num_heads", "model.vocab_size", "data.eval"])
    overrides |= {"init_from": tmp_path / "source", "train.steps": 1}
    run_cli(*make_train_command(tmp_path, tmp_path / "run", overrides, "classification:dense"))
    run_cli("export", f"--model={tmp_path}/run", f"--output={tmp_path}/out")
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    expected = longseq.load(tmp_path / "run").classify("ab")["prediction"]
    assert exported(torch.tensor([[1, 5, 6, 2]])).logits.item() == pytest.approx(expected, abs=1e-3)
    assert exported.config.problem_type == "regression"


def test_out_of_vocabulary_newline_encodes_as_space():
    tokenizer = SentencePieceTokenizer(train_sentencepiece(normalization_rule_name="identity"))
    actual, expected = tokenizer.encode_with_offsets(["the type\n\nof\nit", "the type  of it"])
    np.testing.assert_equal(actual, expected)
    assert tokenizer.unknown_id not in tokenizer.encode(["the\ntype"])[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalization_rule_name": "nmt_nfkc_cf"},
        {"normalization_rule_name": "identity", "add_dummy_prefix": False},
    ],
)
def test_unigram_export_preserves_ids(tmp_path, options):
    tokenizer = SentencePieceTokenizer(train_sentencepiece(**options))
    export_tokenizer(SavedModel(MaskedLM(), ModelConfig(1, 8, 2, 300, 64), tokenizer, {}), tmp_path)
    texts = ["The ﬁrst  ｔype\nof OBJECT ", " ① 東京\tis"]
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported(texts, add_special_tokens=False).input_ids == [
        x.tolist() for x in tokenizer.encode(texts)
    ]


def test_transformers_pattern_exports_at_any_length_and_reports_difference(tmp_path):
    save_random_checkpoint(tmp_path / "source", "Bert", "ForMaskedLM")
    flags = "--attention=bigbird", "--recipe=plain", "--max_length=1024"
    pattern = "--config.model.attention.pattern=transformers"
    run_cli("convert", f"--source={tmp_path}/source", f"--output={tmp_path}/model", *flags, pattern)
    result = run_cli("export", f"--model={tmp_path}/model", f"--output={tmp_path}/out")
    assert "above 704 tokens" in result["differences"][0]


def test_sinusoids_are_extended_not_tiled(tmp_path):
    test_seq2seq.save_random_seq2seq(tmp_path / "short", "Pegasus")
    hf_model, _ = test_seq2seq.save_random_seq2seq(
        tmp_path / "long", "Pegasus", max_position_embeddings=200
    )
    model, _ = convert_model(
        open_source(str(tmp_path / "short")), {"max_length": 200, "source_length": 0}
    )
    expected = hf_model.model.encoder.embed_positions.weight.detach()
    np.testing.assert_allclose(model.weights[POSITIONS], expected, atol=1e-6)
