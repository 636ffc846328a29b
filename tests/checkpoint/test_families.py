"""ModernBERT, DistilBERT, Longformer, LED and the decoders, against small random HF models."""

import functools
import json
import logging
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import longseq
from longseq.api import Model
from longseq.attention import BigBird, SlidingWindow
from longseq.checkpoint.hf.exporting import export_transformers
from longseq.checkpoint.saved_model import load_model
from longseq.checkpoint.source import open_source
from longseq.checkpoint.warm_start import convert_model, derive_config
from longseq.config import task_config
from longseq.config.resolve import resolve
from longseq.errors import UserError
from longseq.models.decoder import EncoderMemory
from longseq.models.rope import compute_frequencies
from tests.commands import run_cli, run_cli_expect_error

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 24,
    "max_position_embeddings": 128,
}
ENCODER_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
DECODER = SIZES | {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
MODERNBERT = SIZES | ENCODER_IDS | {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}
DISTILBERT = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "pad_token_id": 1}
LONGFORMER = SIZES | {"attention_window": [8, 4, 8, 8], "type_vocab_size": 1}
ALL_BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}


def scale_rope(**parameters):
    lengths = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 50.0}
    return {"head_dim": 16, "rope_parameters": lengths | parameters}


CASES = {
    "modernbert": ("ModernBertForMaskedLM", MODERNBERT),
    "modernbert-untied": (
        "ModernBertForMaskedLM",
        MODERNBERT | ALL_BIASES | {"tie_word_embeddings": False, "global_attn_every_n_layers": 2},
    ),
    "modernbert-qa": ("ModernBertForQuestionAnswering", MODERNBERT),
    "modernbert-cls": ("ModernBertForSequenceClassification", MODERNBERT),
    "modernbert-mean": (
        "ModernBertForSequenceClassification",
        MODERNBERT | {"classifier_pooling": "mean", "num_labels": 3},
    ),
    "distilbert": ("DistilBertForMaskedLM", DISTILBERT),
    "distilbert-qa": ("DistilBertForQuestionAnswering", DISTILBERT),
    "distilbert-cls": ("DistilBertForSequenceClassification", DISTILBERT),
    "longformer": ("LongformerForMaskedLM", LONGFORMER),
    "longformer-qa": ("LongformerForQuestionAnswering", LONGFORMER),
    "longformer-cls": ("LongformerForSequenceClassification", LONGFORMER),
    "led": (
        "LEDForConditionalGeneration",
        {"d_model": 16, "attention_window": [8, 4]}
        | {"max_encoder_position_embeddings": 128, "max_decoder_position_embeddings": 48}
        | {
            f"{stack}_{key}": value
            for stack in ("encoder", "decoder")
            for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
        },
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 128}
        | {"bos_token_id": 0, "eos_token_id": 0},
    ),
    "llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "llama3": ("LlamaForCausalLM", DECODER | scale_rope(**LLAMA3_ROPE)),
    "llama-yarn": ("LlamaForCausalLM", DECODER | scale_rope(rope_type="yarn")),
    "llama-linear": (
        "LlamaForCausalLM",
        DECODER
        | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}
        | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}},
    ),
    "qwen2": (
        "Qwen2ForCausalLM",
        DECODER | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2},
    ),
    "qwen3": ("Qwen3ForCausalLM", DECODER | {"head_dim": 8}),
}
DECODER_CASES = [name for name in CASES if name.startswith(("gpt2", "llama", "qwen"))]
TEXT = "The for statement is used to iterate over 12 elements of a sequence"


@functools.cache
def train_tokenizer(special_tokens):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([topics["for"]], 300, special_tokens=list(special_tokens))
    return tokenizer.to_str()


def save_checkpoint(directory, case, **overrides):
    class_name, hf_config = CASES[case]
    is_decoder = case in DECODER_CASES
    special_tokens = (
        ("<|endoftext|>", "<|begin|>") if is_decoder else ("<s>", "<pad>", "</s>", "<mask>")
    )
    tokenizer = tokenizers.Tokenizer.from_str(train_tokenizer(special_tokens))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    if not is_decoder:
        tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        options = {"tokenizer_class": "RobertaTokenizer"}
    elif case == "llama3":
        start = "<|begin|>", 1
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<|begin|> $A", special_tokens=[start]
        )
    elif case != "llama":
        options["tokenizer_class"] = "Qwen2Tokenizer" if "qwen" in case else "GPT2Tokenizer"
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(vocab_size=304, **hf_config | overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.3)
    model.save_pretrained(directory)
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps(options))
    return model.eval()


def make_batch():
    """Two padded RoBERTa-style pairs, whose questions differ in length."""
    ids = np.random.default_rng(0).integers(4, 300, (2, 40), np.int32)
    lengths, prefix_lengths = np.array([[40], [29]]), np.array([[9], [6]])
    positions = np.arange(40)
    ids[(positions >= prefix_lengths - 2) & (positions < prefix_lengths)] = 2
    ids[positions == lengths - 1], ids[positions >= lengths], ids[:, 0] = 2, 1, 0
    return {"ids": ids, "mask": positions < lengths}, positions[:16] < prefix_lengths


def compute_hf_logits(model):
    batch, _ = make_batch()
    ids, mask = (torch.tensor(batch[name]).long() for name in ("ids", "mask"))
    inputs = {"input_ids": ids, "attention_mask": mask}
    if model.config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": ids[:, 10:20], "global_attention_mask": (ids == 0).long()}
    with torch.no_grad():
        outputs = model(**inputs)
    if hasattr(outputs, "start_logits"):
        return np.stack([outputs.start_logits, outputs.end_logits], 2)[batch["mask"]]
    logits = outputs.logits.numpy()
    return logits[batch["mask"]] if logits.shape[:2] == ids.shape else logits


def compute_logits(model):
    (batch, prefix), task = make_batch(), model.task

    @jax.jit
    def compute(weights):
        network = task.create_abstract_model(model.config).bind(weights)
        if task.name == "classification":
            return network(batch, None)
        if task.name == "qa":
            logits = network(batch | {"prefix": prefix, "unit": 0 * batch["ids"]}, None)
            return jax.numpy.stack([logits["start"], logits["end"]], 2)[batch["mask"]]
        states = network.encoder(batch).hidden_states
        if task.name == "summarization":
            memory = EncoderMemory(states, batch["mask"])
            return network.compute_logits(network.decode(memory, batch["ids"][:, 10:20], None))
        return network.compute_logits(states)[batch["mask"]]

    return np.asarray(compute(model.weights))


def assert_same_logits(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def import_model(directory, **overrides):
    return convert_model(open_source(str(directory)), overrides)


@pytest.mark.parametrize("case", CASES)
def test_import_matches_transformers_and_export_round_trips(case, tmp_path):
    hf_model = save_checkpoint(tmp_path / "source", case)
    expected = compute_hf_logits(hf_model)
    model, report = import_model(tmp_path / "source")
    assert not report["unused"] and not model.has_untrained_head
    assert all(name.startswith(("answer_head/kind", "answer_head/unit")) for name in report["new"])
    assert_same_logits(compute_logits(model), expected)

    export_transformers(model, tmp_path / "exported")
    exported, info = type(hf_model).from_pretrained(tmp_path / "exported", output_loading_info=True)
    assert exported.config.architectures == [CASES[case][0]] and not any(info.values())
    assert_same_logits(compute_hf_logits(exported), expected)
    source_ids, exported_ids = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / name)(TEXT).input_ids
        for name in ("source", "exported")
    )
    assert exported_ids == source_ids

    reimported, _ = import_model(tmp_path / "exported")
    assert reimported.config.get_resolved_sizes() == model.config.get_resolved_sizes()
    assert reimported.config.layer_overrides == model.config.layer_overrides
    assert reimported.tokenizer.fingerprint == model.tokenizer.fingerprint
    assert reimported.task == model.task or case == "led"  # Export states its length limits.
    np.testing.assert_equal(*jax.device_get((reimported.weights, model.weights)))
    np.testing.assert_array_equal(compute_logits(reimported), compute_logits(model))


@pytest.mark.parametrize(
    ("case", "beams"), [("gpt2", 1), ("llama", 3), ("llama3", 1), ("qwen2", 1), ("qwen3", 2)]
)
def test_predict_continues_prompts_as_transformers_does(case, beams, tmp_path):
    hf_model = save_checkpoint(tmp_path / "source", case)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "source")
    prompts = [TEXT, "The", "else:\n "]

    def generate(prompt, **options):
        ids = torch.tensor([tokenizer(prompt).input_ids])
        options |= {"max_new_tokens": 12, "num_beams": beams, "do_sample": False}
        return hf_model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
            0, ids.shape[1] :
        ]

    # A second end token stops the first prompt's continuation early.
    hf_model.generation_config.eos_token_id = [0, int(generate(TEXT)[5])]
    hf_model.generation_config.save_pretrained(tmp_path / "source")
    run_cli("convert", f"--source={tmp_path / 'source'}", f"--output={tmp_path / 'model'}")
    data, output = tmp_path / "prompts.jsonl", tmp_path / "output.jsonl"
    data.write_text("".join(json.dumps({"text": prompt}) + "\n" for prompt in prompts))
    flags = f"--model={tmp_path / 'model'}", f"--data={data}", f"--output={output}"
    run_cli("predict", *flags, "--max_tokens=12", f"--beams={beams}")
    records = [json.loads(line) for line in output.read_text().splitlines()]
    expected = [generate(prompt) for prompt in prompts]
    assert beams > 1 or len(expected[0]) < 12
    assert records == [
        {
            "id": str(number),
            "prediction": tokenizer.decode(ids, skip_special_tokens=True),
            "hit_max_tokens": len(ids) == 12,
        }
        for number, ids in enumerate(expected, 1)
    ]


@pytest.mark.parametrize(
    ("case", "file", "changes", "message"),
    [
        ("gpt2", "config", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse"),
        ("gpt2", "config", {"architectures": ["GPT2ForTokenClassification"]}, "GPT2ForToken"),
        ("gpt2", "generation_config", {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size=3"),
        ("llama", "generation_config", {"min_length": 50}, "min_length=50"),
        ("llama", "generation_config", {"eos_token_id": [7]}, r"eos_token_id=\[7\]"),
        ("llama", "config", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("llama", "config", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary"),
        ("llama", "config", {"sliding_window": 8}, "sliding_window=8"),
        ("modernbert", "config", {"classifier_activation": "silu"}, "classifier_activation"),
        ("modernbert", "config", {"layer_types": ["chunked_attention"] * 4}, "chunked_attention"),
        ("modernbert-untied", "config", {"tie_word_embeddings": True}, "tied copy"),
    ],
)
def test_import_refuses_unsupported_settings_by_name(case, file, changes, message, tmp_path):
    save_checkpoint(tmp_path, case)
    path = tmp_path / f"{file}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        import_model(tmp_path)


@pytest.mark.parametrize("base", [10_000.0, 100_000.0, 160_000.0])
def test_rope_frequencies_have_the_rounding_of_transformers(base, tmp_path):
    parameters = {"rope_type": "default", "rope_theta": base}
    hf_model = save_checkpoint(tmp_path, "llama", head_dim=64, rope_parameters=parameters)
    frequencies = compute_frequencies(open_source(str(tmp_path)).model.config)
    np.testing.assert_array_equal(frequencies, hf_model.model.rotary_emb.inv_freq)


def test_legacy_config_keys_equal_their_current_form(tmp_path):
    save_checkpoint(tmp_path, "modernbert-untied", global_rope_theta=70.0, local_rope_theta=30.0)
    expected, path = import_model(tmp_path)[0].config, tmp_path / "config.json"
    hf_config = json.loads(path.read_text())
    del hf_config["layer_types"], hf_config["rope_parameters"]
    path.write_text(json.dumps(hf_config | {"global_rope_theta": 70, "local_rope_theta": 30}))
    assert import_model(tmp_path)[0].config == expected
    assert (expected.rope_base, expected.local_rope_base) == (70, 30)


def test_scheme_replaces_only_the_global_layers_of_modernbert(tmp_path):
    hf_model = save_checkpoint(tmp_path, "modernbert")
    # With ten global blocks BigBird is dense on the batch, so only a local layer could differ.
    attention = {"scheme": "bigbird", "block_size": 4, "global_blocks": 10}
    model, _ = import_model(tmp_path, attention=attention, max_length=128)
    assert model.config.layer_overrides == (None, SlidingWindow(4), SlidingWindow(4), None)
    assert (model.config.attention.global_blocks, model.config.source_length) == (10, 0)
    assert_same_logits(compute_logits(model), compute_hf_logits(hf_model))


def test_longer_max_length_scales_rope_as_transformers_does(tmp_path):
    save_checkpoint(tmp_path / "source", "llama")
    model, _ = import_model(tmp_path / "source", max_length=512)
    assert (model.config.rope_scaling, model.config.rope_factor) == ("yarn", 4)
    export_transformers(model, tmp_path / "exported")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert_same_logits(compute_logits(model), compute_hf_logits(exported))


@pytest.mark.parametrize(
    ("case", "overrides", "expected"),
    [
        ("llama3", {"max_length": 128}, ("llama3", 4)),
        ("llama3", {"max_length": 256}, ("llama3", 8)),
        ("llama-linear", {"max_length": 256}, ("linear", 4)),
        ("llama", {"max_length": 128}, (None, 1)),
        ("llama", {"max_length": 512, "rope_scaling": "linear"}, ("linear", 4)),
        ("llama", {"max_length": 512, "rope_factor": 8}, ("yarn", 8)),
        ("llama", {"max_length": 512, "rope_factor": 1}, (None, 1)),
    ],
)
def test_rope_scaling_is_relative_to_the_trained_length(case, overrides, expected, tmp_path):
    save_checkpoint(tmp_path, case)
    config = derive_config(import_model(tmp_path, max_length=32)[0], overrides)
    assert (config.rope_scaling, config.rope_factor) == expected


@pytest.mark.parametrize(
    ("case", "attention", "expected"),
    [
        ("modernbert", {}, (BigBird(16, 4, 9, 0, trailing_blocks=1, content_blocks=46), "llama3")),
        (
            "modernbert",
            {"block_size": 64, "random_blocks": 2},
            (BigBird(64, 1, 3, 2, trailing_blocks=1, content_blocks=8), "llama3"),
        ),
        ("llama", {}, (BigBird(64, 1, 19, 0, content_blocks=5), "yarn")),
    ],
)
def test_conversion_to_bigbird_selects_blocks_by_content(case, attention, expected, tmp_path):
    hf_model = save_checkpoint(tmp_path, case)
    attention = {"scheme": "bigbird"} | attention
    model, _ = import_model(tmp_path, attention=attention)
    assert (model.config.attention, model.config.rope_scaling) == expected
    assert model.config.attention.keys_per_query(8192, model.task.causal) <= 1024
    model, _ = import_model(tmp_path, attention=attention, max_length=128)
    assert_same_logits(compute_logits(model), compute_hf_logits(hf_model))


def test_local_layers_survive_conversion_to_sliding_window(tmp_path):
    hf_model = save_checkpoint(tmp_path, "modernbert-cls")
    attention = {"scheme": "sliding_window", "radius": 128}
    model, _ = import_model(tmp_path, attention=attention, max_length=128)
    assert_same_logits(compute_logits(model), compute_hf_logits(hf_model))
    assert (
        derive_config(model, {"attention": {"scheme": "dense"}}) == import_model(tmp_path)[0].config
    )


def test_conversion_replaces_every_radius_of_longformer(tmp_path):
    save_checkpoint(tmp_path, "longformer")
    model, _ = import_model(tmp_path, attention={"scheme": "bigbird"})
    assert set(model.config.layer_schemes) == {BigBird()}


@pytest.mark.parametrize(
    "entry",
    [
        {"scheme": "etc"},
        {"scheme": "combiner", "plan": "learnable"},
        {"scheme": "sliding_window", "global_projections": True},
        "dense",
    ],
)
def test_layer_attention_rejects_entry(entry, tmp_path):
    save_checkpoint(tmp_path, "modernbert")
    with pytest.raises(UserError, match=r"model\.layer_attention (cannot|must) contain"):
        import_model(tmp_path, layer_attention=[None, entry])


def test_lm_keeps_the_head_transform_of_an_encoder(tmp_path):
    save_checkpoint(tmp_path, "distilbert")
    assert resolve(task_config("lm"), open_source(str(tmp_path))).task.head_transform


def test_zero_temperature_replaces_imported_sampling(tmp_path):
    hf_model = save_checkpoint(tmp_path, "llama")
    greedy = Model(import_model(tmp_path)[0]).generate("The", max_tokens=8)
    hf_model.generation_config.update(do_sample=True, temperature=5.0, top_k=20)
    hf_model.generation_config.save_pretrained(tmp_path)
    model = Model(import_model(tmp_path)[0])
    assert model.generate("The", max_tokens=8, temperature=0) == greedy
    assert model.generate("The", max_tokens=8) != greedy


def test_new_global_projections_are_copies(tmp_path):
    save_checkpoint(tmp_path, "distilbert-cls")
    attention = {"scheme": "sliding_window", "radius": 2}
    shared, separate = (
        import_model(
            tmp_path,
            attention=attention | {"global_projections": x},
            source_length=0,
            max_length=512,
        )[0]
        for x in (False, True)
    )
    assert_same_logits(compute_logits(separate), compute_logits(shared))


SMALL_SCHEMES = {
    "bigbird": {"block_size": 8},
    "combiner": {"span": 8},
    "cluster_former": {"window": 16, "stride": 12, "clusters": 2, "bank_size": 64},
    "etc": {"radius": 4, "global_tokens": 8},
    "sliding_window": {"radius": 4},
    "dense": {},
}
QUICK_TRAINING_CASES = [
    ("modernbert", "cluster_former"),
    ("modernbert", "etc"),
    ("longformer", "sliding_window"),
    ("qwen3", "bigbird"),
    ("gpt2", "combiner"),
]


@pytest.mark.parametrize(
    ("case", "scheme"),
    [
        pytest.param(
            case, scheme, marks=[pytest.mark.slow] * ((case, scheme) not in QUICK_TRAINING_CASES)
        )
        for case in ("modernbert", "distilbert", "longformer", "gpt2", "qwen2", "qwen3")
        for scheme in SMALL_SCHEMES
        if not (scheme == "etc" and case in DECODER_CASES)
    ],
)
def test_import_trains_further_under_another_scheme(case, scheme, corpus, tmp_path):
    save_checkpoint(tmp_path / "source", case)
    task = "lm" if case in DECODER_CASES else "mlm"
    settings = {
        "init_from": tmp_path / "source",
        "data.train": corpus / "train.jsonl",
        "model.max_length": 160,
        "train.steps": 20,
        "train.batch_size": 2,
        "train.learning_rate": 0.02,
        "train.log_every": 5,
        "mesh.data": 1,
    } | {f"model.attention.{key}": x for key, x in SMALL_SCHEMES[scheme].items()}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    run_cli("train", f"--config={task}:{scheme}", f"--workdir={tmp_path / 'run'}", *flags)
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    assert losses[-1] < losses[0] - 0.2
    assert load_model(tmp_path / "run").config.attention.name == scheme


@pytest.mark.parametrize(
    ("case", "task", "expected_class"),
    [
        ("modernbert", "classification", "ModernBertForSequenceClassification"),
        ("modernbert", "qa", "ModernBertForQuestionAnswering"),
        ("distilbert", "classification", "DistilBertForSequenceClassification"),
        ("llama", "lm", "LlamaForCausalLM"),
    ],
)
def test_fine_tuned_model_exports_with_default_settings(
    case, task, expected_class, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("longseq"), "propagate", True)
    caplog.set_level(logging.INFO, "longseq")
    save_checkpoint(tmp_path / "source", case)
    records = [
        {"text": TEXT, "label": label, "context": TEXT, "question": "Which?", "answers": ["for"]}
        for label in "ab"
    ]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    settings = {"init_from": tmp_path / "source", "data.train": tmp_path / "data.jsonl"}
    settings |= {"train.steps": 1, "train.batch_size": 1, "mesh.data": 1}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    run_cli("train", f"--config={task}", f"--workdir={tmp_path / 'run'}", *flags)
    assert "will export with --format=safetensors, transformers" in caplog.text
    result = run_cli("export", f"--model={tmp_path / 'run'}", f"--output={tmp_path / 'exported'}")
    assert result["architecture"] == expected_class
    exported = getattr(transformers, expected_class).from_pretrained(tmp_path / "exported")
    assert_same_logits(compute_logits(load_model(tmp_path / "run")), compute_hf_logits(exported))


@pytest.mark.parametrize(
    ("case", "overrides", "message"),
    [
        ("llama", {"attention": {"scheme": "bigbird"}}, "scheme='bigbird' has no Transformers"),
        ("llama", {"norm_type": "layer"}, "model.norm_type='layer' must be 'rms'"),
        ("llama", {"scale_embeddings": True}, "model.scale_embeddings=True must be False"),
        ("gpt2", {"layer_attention": [None, {"scheme": "sliding_window"}]}, "layer_attention"),
        ("distilbert", {"qk_norm": True}, "model.qk_norm=True must be False"),
        ("modernbert", {"embedding_norm": False}, "model.embedding_norm=False must be True"),
    ],
)
def test_export_names_the_setting_without_an_equivalent(case, overrides, message, tmp_path):
    save_checkpoint(tmp_path, case)
    with pytest.raises(UserError, match=message):
        export_transformers(import_model(tmp_path, **overrides)[0], tmp_path / "exported")


def test_decoder_tokenizer_is_stored_whole_and_refuses_masked_lm(corpus, tmp_path):
    save_checkpoint(tmp_path / "source", "llama3")
    run_cli("convert", f"--source={tmp_path / 'source'}", f"--output={tmp_path / 'model'}")
    tokenizer = longseq.load(tmp_path / "model").tokenizer
    assert (tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id) == (1, 0, None)
    assert tokenizer.encode(["<|begin|><|endoftext|>"])[0].tolist() == [1, 0]
    flags = f"--config.init_from={tmp_path / 'model'}", f"--config.data.train={corpus}/train.jsonl"
    error = run_cli_expect_error("train", "--config=mlm", f"--workdir={tmp_path / 'run'}", *flags)
    assert "requires a tokenizer with a [MASK]" in error
