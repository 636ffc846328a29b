"""A packed batch must have the losses and gradients of its documents, each in its own sequence."""

import json
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest

from longseq.attention import BigBird, Combiner, Dense, SlidingWindow
from longseq.data.batches import stack_padded
from longseq.data.packing import PackingPlan
from longseq.data.records import DataSource
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.sharding import MeshConfig
from longseq.tasks import CausalLM, Classification, MaskedLM, QuestionAnswering, Summarization
from longseq.tasks.features import FeatureConverter
from longseq.tasks.packing import pack_examples
from longseq.train.config import DataConfig, RunConfig, TrainConfig
from longseq.train.sampling import create_sampler
from tests.models.small import make_random_variables, make_small_config

TEXT = " ".join(topics["with"].encode("ascii", "ignore").decode().split())
LENGTHS = 5, 61, 9, 33, 14, 90, 21, 6, 47, 11
EXTENDED = {"source_length": 24, "positions": "learned", "norm": "post"}
LONGFORMER = {"attention": SlidingWindow(3, global_projections=True), "segments": 2}
CASES = {
    "mlm-extended": (MaskedLM(), EXTENDED),
    "lm-bigbird": (CausalLM(), {}),
    "lm-extended": (CausalLM(), EXTENDED | {"attention": Dense()}),
    "classification-extended": (Classification(), EXTENDED | {"segments": 2}),
    "classification-layers": (
        Classification(pooling="mean"),
        {
            "attention": BigBird(4, 1, 1, 0, content_blocks=1),
            "layer_attention": (None, SlidingWindow(2)),
        },
    ),
    "qa-extended": (QuestionAnswering(question_tokens=8, overlap=4), EXTENDED),
    "qa-longformer": (QuestionAnswering(question_tokens=8, overlap=4), LONGFORMER),
    "summarization-extended": (
        Summarization(decoder_layers=1, decoder_length=8),
        EXTENDED | {"attention": Dense()},
    ),
}


def write_records(path, lengths):
    texts = (TEXT[index * 7 :][:length].strip() for index, length in enumerate(lengths))
    records = (
        {"text": x, "text_pair": x[: n % 3 * 2], "label": "ab"[n % 2], "summary": x[: 2 + n % 5]}
        | {"context": x, "question": "why is"[: 2 + n % 5], "answers": x.split()[-1:] * (n % 4 > 0)}
        for n, x in enumerate(texts)
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return DataSource(str(path))


def read_task_data(task, model, source):
    data = task.read_dataset(source, ByteTokenizer())
    return task.infer_defaults([data], None, model), data, FeatureConverter(ByteTokenizer(), model)


@pytest.mark.parametrize("name", CASES)
def test_packed_losses_and_gradients_match_separate_documents(name, tmp_path):
    task, overrides = CASES[name]
    model = make_small_config(vocab_size=260, max_length=80, **overrides)
    task, data, converter = read_task_data(
        task, model, write_records(tmp_path / "a.jsonl", LENGTHS)
    )
    examples = task.make_training_examples(data, converter, 0)
    documents = [
        examples.make(index, 0, np.random.default_rng(index)) for index in range(examples.size)
    ]
    plan = PackingPlan(examples.packing.align_slots(model), 150)
    fixed_examples = examples._replace(make=lambda index, *_: documents[index])
    packed = pack_examples(fixed_examples, model, task.causal, plan, 0)
    assert packed.size <= examples.size / 2
    abstract_model = task.create_abstract_model(model)
    variables = make_random_variables(abstract_model)
    # These gates are open, and not saturated.
    variables |= {key: x / 200 + 0.008 for key, x in variables.items() if key.endswith("/gate")}

    @jax.jit
    def compute_results(batch):
        def compute_loss(variables):
            sums = task.compute_loss_sums(abstract_model.bind(variables), batch, jax.random.key(0))
            return sum(sums.values()), (sums, task.compute_loss_weights(batch))

        return jax.grad(compute_loss, has_aux=True)(variables)

    expected = compute_results(stack_padded(documents))
    actual = compute_results(stack_padded([packed.make(x, 0, None) for x in range(packed.size)]))
    assert expected[1][0]["loss"] > 0
    for (path, x), y in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(x, y, atol=1e-4 * max(np.abs(y).max(), 1), err_msg=str(path))


def test_qa_units_and_answer_types_are_per_document(tmp_path):
    records = [
        {"_id": str(n), "question": "is it", "answer": answer, "supporting_facts": [["T", n % 2]]}
        | {"context": [["T", ["It is red.", " A cat." * (n + 1)]]]}
        for n, answer in enumerate(["yes", "cat", "no"])
    ]
    (tmp_path / "a.json").write_text(json.dumps(records))
    model = make_small_config(vocab_size=260, max_length=160, attention=Dense(), num_layers=1)
    task, data, converter = read_task_data(QuestionAnswering(), model, DataSource(str(tmp_path)))
    examples = task.make_training_examples(data, converter, 0)
    packed = pack_examples(
        examples, model, False, PackingPlan(examples.packing.slot_lengths, 160), 0
    )
    abstract_model = task.create_abstract_model(model)
    network = abstract_model.bind(make_random_variables(abstract_model))
    compute = jax.jit(
        lambda x: (task.compute_loss_sums(network, x, None), task.compute_loss_weights(x))
    )
    actual, expected = (
        jax.tree.map(float, compute(stack_padded([x.make(n, 0, None) for n in range(x.size)])))
        for x in (packed, examples)
    )
    assert packed.size == 1 and all(expected[0].values())
    assert actual == tuple(pytest.approx(x, rel=1e-5) for x in expected)


@pytest.mark.parametrize(
    ("scheme", "data_options", "lengths", "expected"),
    [
        (Dense(), {}, LENGTHS * 5, "packed"),
        (Dense(), {"pack_documents": True, "join_documents": True}, LENGTHS * 5, "packed"),
        (Dense(), {"join_documents": True}, LENGTHS * 5, "joined"),
        (Dense(), {"pack_documents": False}, LENGTHS * 5, "separate"),
        (Combiner(), {}, LENGTHS * 5, "separate"),
        (Dense(), {}, LENGTHS[:3], "separate"),
        (Dense(), {}, [70] * 20, "separate"),
    ],
)
def test_documents_are_joined_only_on_request(scheme, data_options, lengths, expected, tmp_path):
    model = make_small_config(vocab_size=260, max_length=100, attention=scheme)
    task, data, converter = read_task_data(
        MaskedLM(), model, write_records(tmp_path / "a.jsonl", lengths)
    )
    config = RunConfig(task, model, DataConfig(**data_options), TrainConfig(1.0), MeshConfig())
    stream = create_sampler(config, [data], converter, 0).create_stream()
    batch = stack_padded([stream(position) for position in range(8)])
    has_several = ((batch["ids"] == ByteTokenizer.sep_id).sum(1) > 1).any()
    assert ("segment_ids" in batch, has_several) == (expected == "packed", expected != "separate")
