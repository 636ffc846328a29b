import numpy as np
import pytest

import longseq
from longseq.checkpoint import saved_model
from longseq.checkpoint.warm_start import POSITIONS
from tests.checkpoint.checkpoints import (
    compute_hf_logits,
    compute_longseq_logits,
    save_random_checkpoint,
)
from tests.commands import make_train_command, run_cli, run_cli_expect_error

IDS = np.r_[0, np.random.default_rng(0).integers(5, 31, 200), 2]


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    source = tmp_path_factory.mktemp("roberta")
    return save_random_checkpoint(source, "Roberta", "ForMaskedLM"), source


def convert_to_long_context(source, output, *flags):
    report = run_cli(
        "convert", f"--source={source}", f"--output={output}", "--max_length=256", *flags
    )
    return saved_model.load_model(output), report


@pytest.mark.parametrize("scheme", ["bigbird", "combiner", "cluster_former"])
def test_gated_model_matches_source_on_windows(roberta, tmp_path, scheme):
    model, report = convert_to_long_context(roberta[1], tmp_path, f"--attention={scheme}")
    assert "encoder/layers/attention/gate" in report["new"]
    windows = [np.r_[0, IDS[start : min(start + 62, 201)], 2] for start in range(1, 201, 62)]
    expected = np.concatenate(
        [compute_hf_logits(roberta[0], ids, 0 * ids)[1:-1] for ids in windows]
    )
    plain_model, _ = convert_to_long_context(
        roberta[1], tmp_path / "plain", f"--attention={scheme}", "--recipe=plain"
    )
    gated_error, plain_error = (
        np.abs(compute_longseq_logits(candidate, IDS, 0 * IDS)[1:-1] - expected).mean()
        for candidate in (model, plain_model)
    )
    assert 0 < gated_error < min(plain_error / 10, 0.02 * expected.std())
    model.weights["encoder/layers/attention/gate"] = (
        model.weights["encoder/layers/attention/gate"] - 30
    )
    np.testing.assert_allclose(
        compute_longseq_logits(model, IDS, 0 * IDS)[1:-1], expected, atol=1e-4
    )


def test_plain_recipe_tiles_positions_after_offset(roberta, tmp_path):
    model, report = convert_to_long_context(
        roberta[1], tmp_path, "--attention=bigbird", "--recipe=plain"
    )
    assert (report["resized"], report["new"]) == ([POSITIONS], [])
    table = roberta[0].roberta.embeddings.position_embeddings.weight.detach().numpy()
    np.testing.assert_array_equal(model.weights[POSITIONS], np.tile(table[2:], (4, 1)))


def test_init_from_inherits_architecture_and_trains_gates(roberta, corpus, tmp_path):
    overrides = dict.fromkeys(["model.width", "model.num_heads", "model.vocab_size", "data.eval"])
    overrides |= {
        "init_from": roberta[1],
        "model.num_layers": 1,
        "model.max_length": 128,
        "train.steps": 2,
    }
    run_cli(*make_train_command(corpus, tmp_path / "run", overrides))
    model = saved_model.load_model(tmp_path / "run")
    assert (model.config.width, model.config.source_length) == (16, 64)
    source_kernel = roberta[0].roberta.encoder.layer[0].output.dense.weight.detach().numpy()
    np.testing.assert_allclose(
        model.weights["encoder/layers/contract/kernel"], [source_kernel.T], atol=0.01
    )
    assert model.weights["encoder/layers/attention/gate"].all()
    for key, value in ("model.width", 32), ("model.num_layers", 3), ("data.tokenizer", "bytes"):
        assert f"{key} is" in run_cli_expect_error(
            *make_train_command(corpus, tmp_path / "other", overrides | {key: value})
        )


def test_qa_source_length_defaults_to_384(tmp_path):
    save_random_checkpoint(
        tmp_path / "source", "Bert", "ForQuestionAnswering", max_position_embeddings=512
    )
    flags = "--attention=cluster_former", "--max_length=900"
    assert (
        convert_to_long_context(tmp_path / "source", tmp_path / "model", *flags)[
            0
        ].config.source_length
        == 384
    )
    qa_model = longseq.load(tmp_path / "model")
    for context in "", "abc", "abcdefg" * 300:
        answer = qa_model.answer("why", context)
        assert answer["prediction"] == context[answer["start"] : answer["end"]]
