import json
import math

import jax
import numpy as np
import pytest

import longseq
from longseq.attention import ETC, BigBird, ClusterFormer, Combiner
from longseq.data.qa.dataset import QuestionDataset
from longseq.data.qa.question import Question
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.tasks import QuestionAnswering
from longseq.tasks.features import FeatureConverter
from tests.commands import make_train_command, run_cli, run_cli_expect_error
from tests.models.small import make_random_variables, make_small_config


def write_questions(path, question_count, seed):
    """The answer is the capitalised word, if there is one. Some documents need two passages."""
    rng, input_records = np.random.default_rng(seed), []
    for index in range(question_count):
        words = list(rng.choice(["one", "two", "six"], rng.integers(2, 22)))
        answers = [str(rng.choice(["Q", "Z"]))] * bool(index % 3)
        words.insert(rng.integers(len(words)), " ".join(answers))
        input_records.append(
            {"key": index, "question": "who?", "context": " ".join(words), "answers": answers}
        )
    path.write_text("".join(json.dumps(input_record) + "\n" for input_record in input_records))
    return input_records


@pytest.fixture(scope="module")
def qa_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("qa")
    write_questions(root / "train.jsonl", 200, 0)
    input_records = write_questions(root / "eval.jsonl", 30, 1)
    overrides = {"data.id_field": "key", "data.tokenizer": "bytes", "model.vocab_size": None}
    return (
        root,
        input_records,
        run_cli(*make_train_command(root, root / "run", overrides, "qa:bigbird,tiny")),
    )


def test_train_evaluate_predict_and_score_agree(qa_run, tmp_path):
    root, input_records, result = qa_run
    assert result["model_eval_f1"] == 100
    data = f"--data={root / 'eval.jsonl'}", "--id_field=key"
    assert run_cli("evaluate", f"--model={root / 'run'}", *data, "--batch_size=7")["f1"] == 100
    for name, flags in ("records", []), ("submission", ["--submission"]):
        run_cli(
            "predict", f"--model={root / 'run'}", *data, f"--output={tmp_path / name}.json", *flags
        )
        assert (
            run_cli("score", "--task=qa", *data, f"--predictions={tmp_path / name}.json")["f1"]
            == 100
        )
    records = [json.loads(line) for line in (tmp_path / "records.json").read_text().splitlines()]
    for input_record, record in zip(input_records, records, strict=True):
        assert record["id"] == str(input_record["key"])
        assert (
            record["prediction"]
            == input_record["context"][record["start"] or 0 : record["end"] or 0]
        )
    command = "predict", f"--model={root / 'run'}", *data, f"--output={root / 'eval.jsonl'}"
    assert "exists already" in run_cli_expect_error(*command)


def test_model_answer_returns_character_offsets(qa_run):
    model = longseq.load(qa_run[0] / "run")
    assert model.answer("who?", "one\r\ntwo " * 9 + "Z six")["start"] == 81
    assert model.answer("who?", "")["prediction"] == ""
    forced = longseq.load(qa_run[0] / "run", no_answer_threshold=1e9).answer("Q Z", "one two")
    assert forced["prediction"] in "one two"
    assert forced["prediction"]


def make_first_batch(question, config):
    task, data = QuestionAnswering(), QuestionDataset.from_questions([question], ByteTokenizer())
    example = task.make_training_examples(data, FeatureConverter(data.tokenizer, config), 0).make(
        0, 0, None
    )
    return task, task.create_abstract_model(config), {name: x[None] for name, x in example.items()}


@pytest.mark.parametrize(("spans", "gold_count"), [((), 1), (((0, 1), (5, 6), (9, 10)), 3)])
def test_span_loss_marginalizes_over_mentions(spans, gold_count):
    question = Question("q", "who", "x" * 40, kind="span" if spans else "none", spans=spans)
    task, abstract_model, batch = make_first_batch(question, make_small_config(vocab_size=260))
    weights = {name: np.zeros(x.shape, x.dtype) for name, x in abstract_model.shapes.items()}
    loss_sums = jax.jit(lambda: task.compute_loss_sums(abstract_model.bind(weights), batch, None))()
    assert loss_sums["loss"] == pytest.approx(math.log(41 / gold_count), abs=1e-5)


@pytest.mark.parametrize(
    ("scheme", "layer_count"),
    [
        (BigBird(4, 4, 1, 0), 1),
        (Combiner(span=4, summaries=False), 1),
        (ClusterFormer(8, 8, "none"), 1),
        (ETC(32, 1, 1, True), 2),
    ],
    ids=str,
)
def test_last_token_attends_to_all_question_tokens(scheme, layer_count):
    config = make_small_config(vocab_size=260, attention=scheme, num_layers=layer_count)
    _, abstract_model, batch = make_first_batch(Question("q", "abcdefghi", "x" * 50), config)
    weights = make_random_variables(abstract_model)
    gradients = jax.jit(
        jax.grad(lambda w: abstract_model.bind(w).encoder(batch).hidden_states[0, 60, 0])
    )(weights)
    question_ids = ByteTokenizer().encode(["abcdefghi"])[0]
    assert gradients["encoder/embeddings/tokens/embedding"][question_ids].any(1).all()


def test_training_fits_yes_no_and_supporting_facts(tmp_path):
    def make_record(index):
        answer, fact_index = ["yes", "no", "Q"][index % 3], index // 3 % 2
        sentences = ["one two.", "two one."]
        sentences[fact_index] = {"yes": "YYYY.", "no": "NNNN.", "Q": "Z Q Z."}[answer]
        input_record = {"_id": str(index), "question": "so?", "answer": answer}
        return input_record | {
            "context": [["t", sentences]],
            "supporting_facts": [["t", fact_index]],
        }

    for name in "train", "eval":
        (tmp_path / f"{name}.jsonl").write_text(json.dumps([make_record(n) for n in range(12)]))
    overrides = {"data.tokenizer": "bytes", "model.vocab_size": None}
    result = run_cli(*make_train_command(tmp_path, tmp_path / "run", overrides, "qa:dense,tiny"))
    assert result["eval_joint_exact_match"] == 100

    write_questions(tmp_path / "spans.jsonl", 9, 0)
    overrides |= {
        "init_from": tmp_path / "run",
        "data.train": tmp_path / "spans.jsonl",
        "train.steps": 1,
    }
    run_cli(*make_train_command(tmp_path, tmp_path / "next", overrides, "qa:dense,tiny"))
    assert longseq.load(tmp_path / "run").weights["answer_head/kind/kernel"].any()
    assert not longseq.load(tmp_path / "next").weights["answer_head/kind/kernel"].any()


def test_convert_resets_threshold_if_attention_changes(qa_run, tmp_path):
    for name, flags in ("same", []), ("changed", ["--attention=dense"]):
        run_cli("convert", f"--source={qa_run[0] / 'run'}", f"--output={tmp_path / name}", *flags)
        threshold = longseq.load(tmp_path / name).task.no_answer_threshold
        assert (threshold is None) == bool(flags)
