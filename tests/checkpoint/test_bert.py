import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import longseq
from longseq.checkpoint import saved_model
from longseq.checkpoint.source import open_source
from tests.checkpoint.checkpoints import (
    HEADS,
    compute_hf_logits,
    compute_longseq_logits,
    save_random_checkpoint,
)
from tests.commands import make_train_command, run_cli, run_cli_expect_error


def make_inputs(length):
    return np.random.default_rng(0).integers(5, 31, length), (np.arange(length) > 9).astype(int)


def run_convert(source, output, *flags):
    return run_cli("convert", f"--source={source}", f"--output={output}", *flags)


def export_and_load(model, output):
    architecture = run_cli("export", f"--model={model}", f"--output={output}")["architecture"]
    return getattr(transformers, architecture).from_pretrained(output).train()


@pytest.mark.parametrize(
    ("family", "head"),
    [*((f, h) for f in ("Bert", "Roberta", "BigBird") for h in HEADS), ("XLMRoberta", HEADS[0])],
)
def test_import_and_export_preserve_logits(tmp_path, family, head):
    overrides = {"block_size": 2, "num_random_blocks": 2} if family == "BigBird" else {}
    hf_model, ids = (
        save_random_checkpoint(tmp_path / "source", family, head, **overrides),
        make_inputs(40),
    )
    if not open_source(str(tmp_path / "source")).model.config.segments > 1:
        ids = ids[0], 0 * ids[1]
    report = run_convert(tmp_path / "source", tmp_path / "model")
    assert all("kind" in name or "unit" in name for name in report["new"])
    assert all("pooler" in name for name in report["unused"])
    expected = compute_hf_logits(hf_model, *ids)
    np.testing.assert_allclose(
        compute_longseq_logits(saved_model.load_model(tmp_path / "model"), *ids),
        expected,
        atol=1e-4,
    )
    exported = export_and_load(tmp_path / "model", tmp_path / "exported")
    np.testing.assert_allclose(compute_hf_logits(exported, *ids), expected, atol=1e-6)


@pytest.mark.parametrize("max_positions", [1024, 4096])
def test_bigbird_logits_match_at_legacy_plan_lengths(tmp_path, max_positions):
    overrides = {"max_position_embeddings": max_positions, "use_bias": max_positions == 1024}
    hf_model, ids = (
        save_random_checkpoint(tmp_path / "source", "BigBird", HEADS[0], **overrides),
        make_inputs(1000),
    )
    run_convert(tmp_path / "source", tmp_path / "model")
    actual = compute_longseq_logits(saved_model.load_model(tmp_path / "model"), *ids)
    np.testing.assert_allclose(actual, compute_hf_logits(hf_model, *ids), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("distilbert/distilroberta-base", "ForMaskedLM"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "ForSequenceClassification"),
    ],
)
def test_real_checkpoint_ids_and_logits_match(name, head):
    model, text = open_source(name).model, "The naïve capital of  France\nis Paris, 巴黎."
    tokenizer = model.tokenizer
    ids = np.r_[tokenizer.cls_id, tokenizer.encode([text])[0], tokenizer.sep_id]
    assert ids.tolist() == transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    assert not np.isin(tokenizer.encode(["</s> [SEP] <mask>"])[0], tokenizer.special_ids).any()
    assert tokenizer.word_starts[tokenizer.encode([" unspeakableness of"])[0]].sum() == 2
    hf_model = getattr(transformers, f"AutoModel{head}").from_pretrained(name)
    expected = compute_hf_logits(hf_model, ids, 0 * ids)
    np.testing.assert_allclose(compute_longseq_logits(model, ids, 0 * ids), expected, atol=1e-4)


@pytest.fixture
def bert_checkpoint(tmp_path):
    return save_random_checkpoint(tmp_path / "bert", "Bert", HEADS[0]), tmp_path / "bert"


def test_import_reads_pytorch_and_sharded_files(bert_checkpoint, tmp_path, monkeypatch):
    model, source = bert_checkpoint
    model.to(torch.bfloat16).save_pretrained(source)
    expected = open_source(str(source)).model.weights
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    (source / "model.safetensors").unlink()

    legacy_tensors = {
        k.replace("LayerNorm.weight", "LayerNorm.gamma"): x for k, x in tensors.items()
    }
    torch.save(legacy_tensors, source / "pytorch_model.bin")
    np.testing.assert_equal(open_source(str(source)).model.weights, expected)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        assert "longseq[torch]" in run_cli_expect_error(
            "convert", f"--source={source}", f"--output={tmp_path}/out"
        )

    model.save_pretrained(source, max_shard_size="4KB")
    assert (source / "model.safetensors.index.json").exists()
    np.testing.assert_equal(open_source(str(source)).model.weights, expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "t5"}, "model_type='t5' must be one of distilbert, bert, "),
        ({"is_decoder": True}, "is_decoder=True is not supported"),
        ({"window_size": 8}, "in config.json, window_size=8 is not supported"),
        ({"architectures": ["BertForTokenClassification"]}, "head BertForTokenClassification"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"vocab_size": 20}, "has 31 tokens, but config.json has vocab_size=20"),
        ({"vocab_size": 80}, "word_embeddings.weight has shape (70, 16)"),
        ({"num_hidden_layers": 3}, "is missing the tensor bert.encoder.layer.2"),
    ],
)
def test_import_rejects_unsupported_config(bert_checkpoint, tmp_path, overrides, message):
    file = bert_checkpoint[1] / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | overrides))
    assert message in run_cli_expect_error(
        "convert", f"--source={bert_checkpoint[1]}", f"--output={tmp_path / 'out'}"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--attention=bigbird", "model.source_length=66 (gated window attention)"),
        (
            "--attention=bigbird --recipe=plain",
            "model.attention.pattern='default' must be 'transformers'",
        ),
        ("--attention=combiner --recipe=plain", "model.attention.scheme='combiner' has no"),
        ("--config.model.norm=pre", "model.norm='pre' must be 'post'"),
    ],
)
def test_export_rejects_unsupported_settings(bert_checkpoint, tmp_path, flags, message):
    run_convert(bert_checkpoint[1], tmp_path / "model", *flags.split())
    command = "export", f"--model={tmp_path / 'model'}", f"--output={tmp_path / 'out'}"
    assert message in run_cli_expect_error(*command)
    run_cli(*command, "--format=safetensors")
    np.testing.assert_equal(
        *(saved_model.load_model(tmp_path / name).weights for name in ("out", "model"))
    )


def test_export_of_model_trained_from_scratch_includes_tokenizer(corpus, tmp_path):
    overrides = {
        "model.norm": "post",
        "model.positions": "learned",
        "train.steps": 1,
        "data.eval": None,
    }
    run_cli(*make_train_command(corpus, tmp_path / "run", overrides, "mlm:dense,tiny"))
    hf_model, model = (
        export_and_load(tmp_path / "run", tmp_path / "out").eval(),
        longseq.load(tmp_path / "run"),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    for line in (corpus / "eval.jsonl").read_text().splitlines():
        text = json.loads(line)["text"] + " 巴黎\t"
        assert tokenizer(text)["input_ids"][1:-1] == model.tokenizer.encode([text])[0].tolist()
    ids = np.array(tokenizer("if [MASK] is true")["input_ids"])
    logits = compute_hf_logits(hf_model, ids, 0 * ids)[ids == tokenizer.mask_token_id][0]
    top_candidate = model.fill_mask("if [MASK] is true")[0][0]
    assert top_candidate.probability == pytest.approx(
        torch.tensor(logits).softmax(0)[5:].max().item(), abs=1e-5
    )
