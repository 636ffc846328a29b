import json
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch
import transformers

import longseq
from longseq.checkpoint.source import open_source
from longseq.checkpoint.warm_start import convert_model
from longseq.models.decoder import EncoderMemory
from tests.commands import run_cli, run_cli_expect_error

LETTERS = "abcdefghijklmnopqrstuvwxyz"
TEXTS = ["".join(np.random.default_rng(n).choice(list(LETTERS), n)) for n in (3, 9, 17, 30, 41, 55)]


def save_random_seq2seq(directory, family, **overrides):
    special_tokens = ["<pad>", "</s>", "<s>", "<mask_2>"]
    template = "$A </s>"
    if family == "Bart":
        special_tokens, template = ["<s>", "<pad>", "</s>", "<mask>"], "<s> $A </s>"
    vocabulary = {token: i for i, token in enumerate([*special_tokens, *LETTERS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        template, None, [(x, vocabulary[x]) for x in ("<s>", "</s>")]
    )
    hf_config = {"vocab_size": 30, "d_model": 16, "max_position_embeddings": 64, "dropout": 0.0}
    for stack, layer_count in ("encoder", 2), ("decoder", 3):
        hf_config |= {
            f"{stack}_layers": layer_count,
            f"{stack}_attention_heads": 2,
            f"{stack}_ffn_dim": 24,
        }
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**hf_config | overrides)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    with torch.no_grad():
        for parameter in (
            *(x for x in model.parameters() if x.requires_grad),
            model.final_logits_bias,
        ):
            parameter.add_(torch.randn_like(parameter) * 0.4)
    model.save_pretrained(directory)
    tokenizer.save(str(directory / "tokenizer.json"))
    return model.train(), tokenizer


def compute_hf_logits(model, ids, decoder_input_ids):
    with torch.no_grad():
        outputs = model(
            torch.tensor(ids)[None], decoder_input_ids=torch.tensor(decoder_input_ids)[None]
        )
    return outputs.logits[0].numpy()


def compute_longseq_logits(model, ids, decoder_input_ids):
    batch = {"ids": np.pad(ids, (0, 3))[None], "mask": np.arange(len(ids) + 3)[None] < len(ids)}

    @jax.jit
    def compute_logits(weights):
        module = model.task.create_abstract_model(model.config).bind(weights)
        memory = EncoderMemory(module.encoder(batch).hidden_states, batch["mask"])
        return module.compute_logits(module.decode(memory, np.array([decoder_input_ids]), None))[0]

    return compute_logits(model.weights)


def generate_hf_summary(model, tokenizer, text):
    ids = model.eval().generate(torch.tensor([tokenizer.encode(text).ids]))
    return tokenizer.decode(ids[0].tolist())


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("Bart", {}),
        ("Pegasus", {"scale_embedding": True, "activation_function": "relu"}),
        ("BigBirdPegasus", {"block_size": 2, "num_random_blocks": 2}),
    ],
)
def test_import_and_export_preserve_logits(tmp_path, family, overrides):
    hf_model, tokenizer = save_random_seq2seq(tmp_path / "source", family, **overrides)
    inputs = tokenizer.encode(TEXTS[4]).ids, tokenizer.encode(TEXTS[1]).ids
    report = run_cli("convert", f"--source={tmp_path}/source", f"--output={tmp_path}/model")
    assert report["unused"] == []
    assert all(name.endswith("/bias") and family == "BigBirdPegasus" for name in report["new"])
    expected = compute_hf_logits(hf_model, *inputs)
    np.testing.assert_allclose(
        compute_longseq_logits(longseq.load(tmp_path / "model"), *inputs), expected, atol=1e-4
    )
    run_cli("export", f"--model={tmp_path}/model", f"--output={tmp_path}/out")
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out").train()
    np.testing.assert_allclose(compute_hf_logits(exported, *inputs), expected, atol=1e-5)
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXTS[4]).input_ids
        == inputs[0]
    )


def test_pegasus_import_computes_missing_positions(tmp_path):
    save_random_seq2seq(tmp_path, "Pegasus")
    expected = open_source(str(tmp_path)).model.weights
    arrays = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    remaining_arrays = {name: x for name, x in arrays.items() if "positions" not in name}
    assert len(remaining_arrays) == len(arrays) - 2
    safetensors.numpy.save_file(remaining_arrays, tmp_path / "model.safetensors")
    np.testing.assert_equal(open_source(str(tmp_path)).model.weights, expected)


@pytest.mark.parametrize(
    ("family", "generation"),
    [
        ("Bart", {"num_beams": 1, "no_repeat_ngram_size": 2, "min_length": 7}),
        (
            "Bart",
            {
                "num_beams": 4,
                "early_stopping": True,
                "length_penalty": 2.0,
                "min_length": 5,
                "forced_bos_token_id": 0,
                "no_repeat_ngram_size": 3,
            },
        ),
        (
            "Pegasus",
            {"num_beams": 3, "length_penalty": 0.8, "min_length": 5, "no_repeat_ngram_size": 1},
        ),
        (
            "Pegasus",
            {
                "num_beams": 3,
                "early_stopping": "never",
                "length_penalty": 1.5,
                "no_repeat_ngram_size": 1,
                "forced_eos_token_id": None,
            },
        ),
    ],
)
def test_import_and_export_preserve_generation(tmp_path, family, generation):
    hf_model, tokenizer = save_random_seq2seq(tmp_path / "source", family)
    hf_model.generation_config.update(max_length=24, **generation)
    hf_model.final_logits_bias[0, hf_model.config.eos_token_id] += 1.5
    hf_model.save_pretrained(tmp_path / "source")
    expected = [generate_hf_summary(hf_model, tokenizer, text) for text in TEXTS]
    assert len(set(expected)) > 2
    run_cli("convert", f"--source={tmp_path}/source", f"--output={tmp_path}/model")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"document": x}) + "\n" for x in TEXTS))
    records = longseq.load(tmp_path / "model").predict(tmp_path / "a.jsonl")
    assert [record["prediction"] for record in records] == expected
    run_cli("export", f"--model={tmp_path}/model", f"--output={tmp_path}/out")
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    assert [generate_hf_summary(exported, tokenizer, text) for text in TEXTS] == expected


@pytest.mark.parametrize(("family", "scheme"), [("Bart", "bigbird"), ("Pegasus", "cluster_former")])
def test_closed_gates_match_source_on_truncated_input(tmp_path, family, scheme):
    hf_model, tokenizer = save_random_seq2seq(tmp_path / "source", family)
    flags = f"--attention={scheme}", "--max_length=200"
    run_cli("convert", f"--source={tmp_path}/source", f"--output={tmp_path}/model", *flags)
    model = longseq.load(tmp_path / "model")
    assert not model.weights["decoder/cross_layers/gate"].any()
    model.weights |= {k: x - 1 for k, x in model.weights.items() if k.endswith("/gate")}
    hf_model.generation_config.update(max_length=12, num_beams=2)
    tokenizer.enable_truncation(64)
    for text in TEXTS[3], "".join(TEXTS):
        assert model.summarize(text, max_tokens=11, beams=2) == generate_hf_summary(
            hf_model, tokenizer, text
        )
    assert "model.source_length=64 (gated window attention)" in run_cli_expect_error(
        "export", f"--model={tmp_path}/model", f"--output={tmp_path}/o"
    )


def test_real_bart_base_logits_match():
    name = "facebook/bart-base"
    model, tokenizer = (
        convert_model(open_source(name), {})[0],
        transformers.AutoTokenizer.from_pretrained(name),
    )
    inputs = (
        tokenizer(topics["for"][:300]).input_ids,
        [2, *tokenizer("A loop over items.").input_ids],
    )
    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    np.testing.assert_allclose(
        compute_longseq_logits(model, *inputs), compute_hf_logits(hf_model, *inputs), atol=1e-4
    )
    assert (model.task.beams, model.task.no_repeat_ngram, model.task.first_id) == (4, 3, 0)
