import json

import jax
import numpy as np
import pytest
import tokenizers
import torch

import longseq
from longseq.attention import Dense
from longseq.data.batches import stack_padded
from longseq.data.records import DataSource
from longseq.data.retrieval import RetrievalDataset
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.errors import UserError
from longseq.tasks import Embedding
from longseq.tasks.features import FeatureConverter
from tests.checkpoint.checkpoints import save_random_checkpoint
from tests.checkpoint.test_families import save_checkpoint
from tests.commands import make_train_command, run_cli, run_cli_expect_error
from tests.models.small import make_random_variables, make_small_config

LETTERS = "abcdefghijklmnopqrstuvwxyz"
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def sample_text(length):
    return "".join(np.random.default_rng(length).choice(list(LETTERS), length))


def save_sentence_transformer(directory, pooling, modules=MODULES):
    """Its trained length is 22: 20 letters, [CLS] and [SEP]."""
    model = save_random_checkpoint(directory, "Bert", "Model")
    tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 22}))
    return model.eval()


def compute_hf_embedding(model, passages, mode):
    inputs = (torch.tensor([[1, *(5 + LETTERS.index(x) for x in text), 2]]) for text in passages)
    with torch.no_grad():
        states = [model(ids).last_hidden_state[0] for ids in inputs]
    pooled = torch.stack([x[0] if mode == "cls" else x.mean(0) for x in states])
    return torch.nn.functional.normalize(
        torch.nn.functional.normalize(pooled).mean(0), dim=0
    ).numpy()


@pytest.mark.parametrize(
    ("mode", "pooling"),
    [("mean", {"pooling_mode_mean_tokens": True}), ("cls", {"pooling_mode": "cls"})],
)
def test_embed_matches_source_pooling_at_any_length(tmp_path, mode, pooling):
    source = save_sentence_transformer(tmp_path / "source", pooling)
    run_cli("convert", f"--source={tmp_path}/source", f"--output={tmp_path}/model")
    long_text = sample_text(200)
    passages = [["abc"], [long_text[n : n + 20] for n in range(0, 200, 20)], [""], ["abc"]]
    expected = [compute_hf_embedding(source, x, mode) for x in passages]
    data = write_records(tmp_path / "a.jsonl", [{"id": 1, "body": "".join(x)} for x in passages])
    flags = f"--data={data}", "--text_field=body", f"--output={tmp_path}/out.npy"
    assert run_cli("embed", f"--model={tmp_path}/model", *flags)["shape"] == [4, 16]
    vectors = np.load(tmp_path / "out.npy")
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, expected, atol=1e-5)

    run_cli("export", f"--model={tmp_path}/model", f"--output={tmp_path}/exported")
    run_cli("convert", f"--source={tmp_path}/exported", f"--output={tmp_path}/imported")
    model = longseq.load(tmp_path / "imported")
    np.testing.assert_allclose(model.embed(long_text), expected[1], atol=1e-5)
    assert model.embed([]).shape == (0, 16)


def test_lengthened_embedding_approximates_the_mean_of_windows(tmp_path):
    source = save_sentence_transformer(tmp_path / "source", {"pooling_mode": "mean"})
    flags = "--attention=bigbird", "--max_length=82", f"--output={tmp_path}/model"
    run_cli("convert", f"--source={tmp_path}/source", *flags)
    model, text = longseq.load(tmp_path / "model"), "ab" * 40 + "z" * 80
    assert model.config.source_length == 22
    vector, truncated_vector = model.embed([text, text[:80]])
    windows = [text[n : n + 20] for n in range(0, 160, 20)]
    error = np.linalg.norm(vector - compute_hf_embedding(source, windows, "mean"))
    assert 5 * error < np.linalg.norm(vector - truncated_vector)


@pytest.mark.parametrize(
    ("pooling", "modules", "expected"),
    [
        ({"pooling_mode_max_tokens": True}, MODULES, "pooling_mode_max_tokens"),
        ({"pooling_mode": "lasttoken"}, MODULES, "lasttoken"),
        ({"pooling_mode": "mean"}, [*MODULES, {"path": "2", "type": "models.Dense"}], "Dense"),
    ],
)
def test_convert_rejects_unsupported_pooling(tmp_path, pooling, modules, expected):
    save_sentence_transformer(tmp_path / "source", pooling, modules)
    command = "convert", f"--source={tmp_path}/source", f"--output={tmp_path}/model"
    assert expected in run_cli_expect_error(*command)
    assert run_cli(*command, "--ignore_settings=modules.json")["task"] == "mlm"


def test_loss_excludes_other_relevant_documents(tmp_path):
    records = [
        {"query": "q1", "positive": ["aa", "bb"], "negative": "cc"},
        {"query": "q2", "positive": "aa"},
        {"query": "q3", "positive": "dd", "negative": ["bb"]},
    ]
    task, tokenizer = Embedding(), ByteTokenizer()
    config = make_small_config(attention=Dense(), vocab_size=tokenizer.size)
    converter, abstract_model = (
        FeatureConverter(tokenizer, config),
        task.create_abstract_model(config),
    )
    data = task.read_dataset(
        DataSource(str(write_records(tmp_path / "a.jsonl", records))), tokenizer
    )
    examples = task.make_training_examples(data, converter, 0)
    batch = stack_padded([examples.make(n, 0, np.random.default_rng(0)) for n in range(4)])
    network = abstract_model.bind(make_random_variables(abstract_model))
    texts = ["q1", "q2", "q3", "aa", "bb", "cc", "dd"]
    inputs = stack_padded([converter.convert_document(x) for x in tokenizer.encode(texts)])
    outputs = jax.jit(lambda: task.predict_step(network, inputs))()
    vectors = dict(zip(texts, np.array(outputs["embedding"]), strict=True))
    expected = 0
    for query, *candidates in map(
        str.split,
        ["q1 aa cc cc dd", "q1 bb cc cc dd", "q2 aa bb bb cc cc dd", "q3 dd aa aa bb bb cc cc"],
    ):
        logits = np.array([20 * vectors[query] @ vectors[x] for x in candidates])
        expected += np.logaddexp.reduce(logits) - logits[0]
    loss = jax.jit(lambda: task.compute_loss_sums(network, batch, None))()["loss"]
    assert loss == pytest.approx(expected, rel=1e-4)


def test_training_learns_to_retrieve(tmp_path):
    records = [
        {"query": x.upper() * 3, "positive": x * (5 + 9 * n), "negative": "zzz"}
        for n, x in enumerate(LETTERS[:12])
    ]
    for name in "train", "eval":
        data = write_records(tmp_path / f"{name}.jsonl", records)
    overrides = {"data.tokenizer": "bytes", "model.vocab_size": None, "train.learning_rate": 0.003}
    command = make_train_command(tmp_path, tmp_path / "run", overrides, "embedding:dense,tiny")
    assert "train.accumulation" in run_cli_expect_error(*command, "--config.train.accumulation=2")
    assert run_cli(*command)["model_eval_ndcg_at_10"] == 1
    scores = run_cli("evaluate", f"--model={tmp_path}/run", f"--data={data}")
    assert (scores["recall_at_1"], scores["queries"], scores["documents"]) == (1, 12, 13)
    model = longseq.load(tmp_path / "run")
    (record,) = model.predict(data, {"text": "query"})[:1]
    np.testing.assert_allclose(record["prediction"], model.embed("AAA"), atol=1e-5)


def test_embed_works_for_a_masked_language_model(trained):
    model, text = longseq.load(trained), "the statement"
    mean = model.encode(text).mean(0)
    np.testing.assert_allclose(model.embed(text), mean / np.linalg.norm(mean), atol=1e-5)


def test_reader_parses_lists_in_tables(tmp_path):
    (tmp_path / "a.csv").write_text("query,positive,negative\nq,\"['a', 'b']\",[]\nr,c,d\ns,c,\n")
    judgments = RetrievalDataset.read_rows(DataSource(str(tmp_path / "a.csv")))
    assert [x[:3] for x in judgments] == [
        ("q", ("a", "b"), ()),
        ("r", ("c",), ("d",)),
        ("s", ("c",), ()),
    ]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"query": " ", "positive": "a"}, "'query' must be a non-empty string"),
        ({"query": "a", "positive": [""]}, "'positive' must be at least one"),
        ({"query": "a", "positive": "b", "negative": [3]}, "'negative' must be a string"),
        ({"query": "a"}, "has no field 'positive'"),
    ],
)
def test_reader_names_the_invalid_field(tmp_path, record, expected):
    with pytest.raises(UserError, match=f"a.jsonl:1: .*{expected}"):
        list(
            RetrievalDataset.read_rows(
                DataSource(str(write_records(tmp_path / "a.jsonl", [record])))
            )
        )


def test_convert_rejects_a_causal_embedding_model(tmp_path):
    save_checkpoint(tmp_path / "source", "llama")
    (tmp_path / "source/modules.json").write_text(json.dumps(MODULES))
    command = "convert", f"--source={tmp_path}/source", f"--output={tmp_path}/model"
    assert "causal" in run_cli_expect_error(*command)
