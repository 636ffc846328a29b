"""The ONNX export, against longseq's own features and predictions. See `make test-onnx`."""

import dataclasses
import json
import sys
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest

import longseq
from longseq import attention
from longseq.attention.combiner.scheme import PLANS
from longseq.checkpoint.onnx.features import GraphFeatures
from longseq.checkpoint.onnx.support import get_onnx_export_errors
from longseq.checkpoint.saved_model import SavedModel, save_model
from longseq.data.qa.dataset import QuestionDataset
from longseq.data.qa.question import Question
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.models.config import ModelConfig
from longseq.models.schemes.bigbird import BigBirdAdapter
from longseq.tasks import (
    CausalLM,
    Classification,
    Embedding,
    MaskedLM,
    QuestionAnswering,
    Summarization,
)
from longseq.tasks.features import FeatureConverter
from tests.commands import run_cli, run_cli_expect_error

TOKENIZER = ByteTokenizer()
TEXT = "Ada wrote it. Bo read\nthe notes.\n\nIt rained! Was a long_unbroken_word there? No. " * 9
BIGBIRD = attention.BigBird(block_size=4, global_blocks=1, random_blocks=2)
LENGTHENED = {"source_length": 32, "positions": "learned", "norm": "post", "segments": 2}
QA = QuestionAnswering(question_tokens=8, overlap=8)


def make_config(scheme, max_length, **settings):
    return ModelConfig(3, 16, 2, TOKENIZER.size, max_length, scheme, **settings)


def save_random_model(directory, task, config, has_untrained_head=False):
    """Every parameter affects the outputs: none is 0, and the gates are open."""
    abstract_model, rng = task.create_abstract_model(config), np.random.default_rng(0)
    weights = {}
    for name in sorted(abstract_model.saved):
        mean, std = {"gate": (0.008, 0.002), "scale": (1, 0.2)}.get(name.split("/")[-1], (0, 0.3))
        weights[name] = rng.normal(mean, std, abstract_model.shapes[name].shape).astype(np.float32)
    save_model(directory, SavedModel(task, config, TOKENIZER, weights, {}, has_untrained_head))
    return directory


def export_random_model(directory, task, config, **options):
    """Returns the longseq model, the onnxruntime session and the command's result."""
    import onnxruntime

    source = save_random_model(directory / "source", task, config, **options)
    result = run_cli("export", f"--model={source}", "--format=onnx", f"--output={directory}/onnx")
    session = onnxruntime.InferenceSession(directory / "onnx/model.onnx")
    return longseq.load(source, {"data": 1}), session, result


def encode_texts(*texts):
    separated = (np.r_[ids, TOKENIZER.sep_id] for ids in TOKENIZER.encode(list(texts)))
    return np.concatenate([[TOKENIZER.cls_id], *separated])


def run_session(session, examples, side="right"):
    """Pads `examples` to one batch, with ids that would matter if the mask were ignored."""
    width = max(map(len, examples))
    padding = [(0, width - len(x))[:: 1 if side == "right" else -1] for x in examples]
    pairs = list(zip(examples, padding, strict=True))
    inputs = {
        "input_ids": [np.pad(x, sizes, constant_values=TOKENIZER.sep_id) for x, sizes in pairs],
        "attention_mask": [np.pad(np.ones_like(x), sizes) for x, sizes in pairs],
    }
    outputs = session.run(None, {name: np.array(x, np.int64) for name, x in inputs.items()})
    return dict(zip((x.name for x in session.get_outputs()), outputs, strict=True))


def predict_answers(model, session, questions):
    """Runs longseq's passage splitting and span search on onnxruntime's logits."""

    def infer(examples):
        for key, example in examples:
            outputs = run_session(session, [example["ids"][example["mask"]]])
            names = {"start": "start", "end": "end", "kind": "answer_type", "unit": "unit"}
            yield key, {x: outputs[f"{name}_logits"][0] for x, name in names.items()}

    data = QuestionDataset.from_questions(questions, TOKENIZER)
    return model.task.predict(infer, data, FeatureConverter(TOKENIZER, model.config))


def assert_same_answers(model, session, pairs):
    questions = [Question(str(index), *pair) for index, pair in enumerate(pairs)]
    for pair, actual in zip(pairs, predict_answers(model, session, questions), strict=True):
        expected = model.answer(*pair)
        assert actual["prediction"] == expected["prediction"]
        assert actual["no_answer_score"] == pytest.approx(expected["no_answer_score"], abs=1e-4)
        assert actual["nbest"] == [pytest.approx(x, abs=1e-4) for x in expected["nbest"]]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    task, config = Classification(labels=("a", "b", "c")), make_config(BIGBIRD, 92, **LENGTHENED)
    return export_random_model(tmp_path_factory.mktemp("classifier"), task, config)


@pytest.mark.onnx
def test_lengthened_classifier_matches_longseq(classifier):
    """The single texts end on both sides of each bucket boundary."""
    model, session, result = classifier
    inputs = [(TEXT[:length].replace(" ", "_"),) for length in (1, 30, 31, 60, 61, 90)]
    inputs += [("Who?", TEXT[:9]), (TEXT[:40], TEXT[50:90])]
    logits = run_session(session, [encode_texts(*texts) for texts in inputs])["logits"]
    expected = [list(model.classify(*texts)["probabilities"].values()) for texts in inputs]
    np.testing.assert_allclose(jax.nn.softmax(logits), expected, atol=1e-5)
    assert np.ptp(expected, axis=0).max() > 0.01
    assert result["outputs"] == ["last_hidden_state", "logits"]
    assert result["checked_lengths"][-1] == 92 and result["max_relative_error"] < 1e-4


@pytest.mark.onnx
def test_outputs_are_invariant_to_padding_and_batch(classifier):
    _, session, _ = classifier
    short, long = encode_texts(TEXT[:40]), encode_texts(TEXT[:90])
    alone = run_session(session, [short])
    for side, tokens in ("right", slice(len(short))), ("left", slice(-len(short), None)):
        outputs = run_session(session, [long, short, short[:0]], side)
        states = outputs["last_hidden_state"]
        np.testing.assert_array_equal(outputs["logits"][1], alone["logits"][0])
        np.testing.assert_array_equal(states[1, tokens], alone["last_hidden_state"][0])
        assert states[1].any(1).sum() == len(short) and not states[2].any()


@pytest.mark.onnx
def test_example_above_max_length_fails(classifier):
    with pytest.raises(Exception, match="more than max_length=92 tokens"):
        run_session(classifier[1], [encode_texts(TEXT[:91])])


@pytest.mark.onnx
def test_directory_has_valid_graph_tokenizer_and_labels(classifier, tmp_path):
    import onnx

    directory = tmp_path / classifier[2]["output"]
    onnx.checker.check_model(directory / "model.onnx", full_check=True)
    assert json.loads((directory / "metadata.json").read_text())["task"]["labels"] == list("abc")
    assert (directory / "tokenizer.bytes").exists()


@pytest.mark.onnx
def test_lengthened_qa_model_matches_longseq(tmp_path):
    """The contexts take 1, 2 and 3 windows, and the last takes several passages."""
    model, session, _ = export_random_model(tmp_path, QA, make_config(BIGBIRD, 64, **LENGTHENED))
    pairs = [("Who?", TEXT[:9]), ("?", TEXT[:45]), ("Where?", TEXT[3:58]), ("Why?", TEXT[:200])]
    assert_same_answers(model, session, pairs)


def create_scheme_case(scheme, is_slow=True, **settings):
    name = "-".join([scheme.name, getattr(scheme, "plan", getattr(scheme, "routing", ""))])
    name += "-lengthened" * ("source_length" in settings)
    return pytest.param(scheme, settings, id=name, marks=[pytest.mark.slow] * is_slow)


CLUSTER_FORMER = attention.ClusterFormer(window=12, stride=9, clusters=3, bank_size=8)
SCHEME_CASES = [
    create_scheme_case(attention.ETC(global_tokens=16, radius=5), is_slow=False),
    create_scheme_case(CLUSTER_FORMER, is_slow=False),
    create_scheme_case(
        attention.SlidingWindow(3, global_projections=True),
        is_slow=False,
        layer_attention=(None, attention.Dense(), attention.SlidingWindow(5)),
        num_kv_heads=1,
        gated_mlp=True,
        embedding_norm=True,
    ),
    *(
        create_scheme_case(attention.Combiner(plan=plan, span=4), is_slow=plan != "mixture")
        for plan in PLANS
    ),
    *(
        create_scheme_case(dataclasses.replace(CLUSTER_FORMER, routing=routing))
        for routing in ("lsh", "sparse")
    ),
    create_scheme_case(attention.BigBird(2, random_blocks=1, pattern="official", plan_length=64)),
    create_scheme_case(attention.Combiner(span=4), **LENGTHENED),
    create_scheme_case(dataclasses.replace(CLUSTER_FORMER, window=32, stride=28), **LENGTHENED),
]


@pytest.mark.onnx
@pytest.mark.parametrize(("scheme", "settings"), SCHEME_CASES)
def test_scheme_matches_longseq(scheme, settings, tmp_path):
    config = make_config(scheme, 64 if "source_length" in settings else 32, **settings)
    model, session, _ = export_random_model(tmp_path, QA, config)
    assert_same_answers(model, session, [("Who?", TEXT[:9]), ("?", TEXT[:100])])


@pytest.mark.onnx
def test_dense_mlm_matches_longseq_with_external_weights(tmp_path, monkeypatch):
    """The small chunks make the kernel loop over heads and blocks, as it does on long inputs."""
    monkeypatch.setattr("longseq.checkpoint.onnx.exporting.MAX_EMBEDDED_BYTES", 0)
    monkeypatch.setattr("longseq.checkpoint.onnx.network._CHUNK_SIZE", 2**7)
    model, session, _ = export_random_model(
        tmp_path, MaskedLM(), make_config(attention.Dense(), 30)
    )
    ids = np.insert(encode_texts("Ada wrote it."), 4, TOKENIZER.mask_id)
    outputs = run_session(session, [ids, encode_texts(TEXT[:28])])
    (expected,) = model.fill_mask("Ada[MASK] wrote it.", top_k=1)[0]
    probs = jax.nn.softmax(outputs["logits"][0, 4])
    assert probs[TOKENIZER.non_special_ids].max() == pytest.approx(expected.probability, abs=1e-5)
    np.testing.assert_allclose(outputs["last_hidden_state"][1], model.encode(TEXT[:28]), atol=1e-4)
    assert (tmp_path / "onnx/model.onnx.data").stat().st_size


@pytest.mark.onnx
def test_regression_logits_are_predictions(tmp_path, monkeypatch):
    """The small chunks make the export loop over windows."""
    monkeypatch.setattr("longseq.checkpoint.onnx.network._CHUNK_SIZE", 2**9)
    task = Classification(("y",), "regression", target_mean=(50.0,), target_std=(9.0,))
    config = make_config(attention.Dense(), 30, **LENGTHENED | {"source_length": 16})
    model, session, _ = export_random_model(tmp_path, task, config)
    logits = run_session(session, [encode_texts(TEXT[:28])])["logits"]
    assert logits.item() == pytest.approx(model.classify(TEXT[:28])["prediction"], abs=1e-3)


@pytest.mark.onnx
def test_embedding_with_content_blocks_matches_longseq(tmp_path):
    scheme = attention.BigBird(2, 1, 1, 0, trailing_blocks=1, content_blocks=3)
    model, session, _ = export_random_model(tmp_path, Embedding(), make_config(scheme, 32))
    texts = [TEXT[:30], TEXT[:3]]
    actual = run_session(session, list(map(encode_texts, texts)))["embedding"]
    np.testing.assert_allclose(actual, model.embed(texts), atol=1e-4)


@pytest.mark.onnx
def test_untrained_head_is_omitted(tmp_path):
    config = make_config(attention.Dense(), 16)
    _, _, result = export_random_model(tmp_path, MaskedLM(), config, has_untrained_head=True)
    assert result["outputs"] == ["last_hidden_state"]


@pytest.mark.onnx
def test_wrong_graph_fails_check_and_writes_nothing(tmp_path, monkeypatch):
    from longseq.checkpoint.onnx import lowering

    monkeypatch.setitem(lowering._RULES, "erf", lambda x: x)
    source = save_random_model(tmp_path / "source", MaskedLM(), make_config(attention.Dense(), 16))
    flags = f"--model={source}", "--format=onnx", f"--output={tmp_path}/onnx"
    assert "differs from longseq's" in run_cli_expect_error("export", *flags)
    assert not (tmp_path / "onnx").exists()


def assert_lowering_matches_jax(function, *inputs):
    import onnx
    import onnxruntime

    from longseq.checkpoint.onnx import lowering

    graph = lowering.convert_function(function, *inputs)
    opsets = [onnx.helper.make_opsetid("", lowering.OPSET)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {x.name: y for x, y in zip(graph.input, inputs, strict=True)}
    expected_outputs = jax.jit(function)(*inputs)
    for _ in range(10):
        for actual, expected in zip(session.run(None, feeds), expected_outputs, strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.onnx
def test_lowering_sums_duplicate_indices_on_several_threads():
    inputs = np.ones((20_000, 128), np.float32), np.arange(20_000, dtype=np.int32) % 2
    assert_lowering_matches_jax(lambda x, ids: [jax.ops.segment_sum(x, ids, 2)], *inputs)


@pytest.mark.onnx
def test_lowering_clamps_indices_like_xla():
    def apply_indices(x, indices):
        return [
            x.at[indices].get(mode="clip"),
            x.at[:, indices].get(mode="fill", fill_value=-1),
            x.at[indices].add(1, mode="drop"),
            jax.lax.dynamic_slice(x, (indices[2], 1), (2, 2)),
            jax.lax.dynamic_update_slice(x, -x[:2, :3], (indices[2], indices[0])),
            jax.lax.cummax(indices[::-1], reverse=True),
        ]

    inputs = np.arange(20, dtype=np.float32).reshape(4, 5), np.array([1, -1, 9, 0], np.int32)
    assert_lowering_matches_jax(apply_indices, *inputs)


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [(BIGBIRD, LENGTHENED), (attention.ETC(global_tokens=64), {})],
    ids=["window_stops", "structure"],
)
def test_graph_features_match_feature_converter(scheme, settings):
    converter = FeatureConverter(TOKENIZER, make_config(scheme, 512, **settings))
    features = GraphFeatures(converter, has_pairs=True, max_prefix_length=12)
    compute_features, choose_bucket = map(
        jax.jit, (features.compute_features, features.choose_bucket)
    )
    rng, bucket_indices = np.random.default_rng(0), set()
    for text in [TEXT, topics["with"], "a. " * 200, "x" * 600] * 25:
        question = "?" * rng.integers(11)
        ids = encode_texts(question, text[rng.integers(50) :][: rng.integers(1, 499)])
        actual = compute_features(np.pad(ids, (0, 512 - len(ids))), len(ids))
        bucket_indices.add(index := int(choose_bucket(actual)))
        for name, expected in converter.convert(ids, len(question) + 2).items():
            sliced = np.asarray(actual[name])[: features.buckets[index][name]]
            np.testing.assert_array_equal(*(np.trim_zeros(x, "b", 0) for x in (sliced, expected)))
    assert len(bucket_indices) > len(features.buckets) // 2


def test_short_example_selects_short_bucket():
    config = make_config(BIGBIRD, 4096, source_length=512)
    features = GraphFeatures(FeatureConverter(TOKENIZER, config))
    for token_count, expected in (20, 32), (512, 512), (513, 1022), (4096, 4096):
        ids = np.where(np.arange(4096) < token_count, 9, 0)
        index = features.choose_bucket(features.compute_features(ids, token_count))
        assert features.buckets[index]["ids"] == expected


def test_export_errors_name_cause(monkeypatch):
    config = make_config(BIGBIRD, 64)
    assert get_onnx_export_errors(QA, config) == []
    assert "task.name=summarization" in get_onnx_export_errors(Summarization(), config)[0]
    monkeypatch.setattr(BigBirdAdapter, "make_features", lambda *_: {"extra": np.ones(1)})
    assert "scheme=bigbird" in get_onnx_export_errors(QA, config)[0]


@pytest.mark.parametrize(
    ("task", "message"), [(CausalLM(), "task.name=lm"), (MaskedLM(), "pip install '.[onnx]'")]
)
def test_export_without_extra_reports_first_cause(task, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    source = save_random_model(tmp_path / "source", task, make_config(attention.Dense(), 16))
    flags = f"--model={source}", "--format=onnx", f"--output={tmp_path}/onnx"
    assert message in run_cli_expect_error("export", *flags)
