import numpy as np
import pytest

from longseq.attention import ETC, BigBird, ClusterFormer, Combiner, Dense
from longseq.checkpoint.saved_model import SavedModel
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.inspection import attention_map
from longseq.tasks import CausalLM, MaskedLM
from tests.commands import run_cli, run_cli_expect_error
from tests.models.small import make_random_ids, make_random_variables, make_small_config

TEXT = make_random_ids(46)
ROW, COLUMN = np.indices((48, 48))


def make_model(scheme, task=MaskedLM(), **overrides):  # noqa: B008
    config = make_small_config(attention=scheme, vocab_size=260, max_length=48, **overrides)
    weights = make_random_variables(task.create_abstract_model(config))
    return SavedModel(task, config, ByteTokenizer(), weights)


def compute_map(model, layer=None):
    result = attention_map.compute_attention_map(model, TEXT, layer, 1)
    np.testing.assert_allclose(result.probs.sum(1), 1, atol=1e-5)
    return result


def test_dense_map_matches_pooled_softmax(monkeypatch):
    model = make_model(Dense(), positions="none", norm="post")
    x = model.weights["encoder/embeddings/tokens/embedding"][np.r_[1, TEXT, 2]]
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    x = x * model.weights["encoder/norm/scale"] + model.weights["encoder/norm/bias"]
    names = (f"encoder/layers/attention/{name}" for name in ("query", "key"))
    q, k = (x @ model.weights[f"{n}/kernel"][0] + model.weights[f"{n}/bias"][0] for n in names)
    expected = np.exp(q[:, 8:] @ k[:, 8:].T / 8**0.5)
    expected /= expected.sum(1, keepdims=True)
    monkeypatch.setattr(attention_map, "_MAX_PIXELS", 24)
    pooled = expected.reshape(24, 2, 24, 2).sum(3).mean(1)
    np.testing.assert_allclose(compute_map(model).probs, pooled, atol=1e-4)


def test_bigbird_map_has_window_global_and_random_blocks():
    is_attended = compute_map(make_model(BigBird(4, 1, 3, 1)), layer=1).probs > 0
    fixed = (abs(ROW // 4 - COLUMN // 4) <= 1) | (ROW < 4) | (COLUMN < 4)
    assert is_attended[fixed].all()
    assert ((is_attended & ~fixed).sum(1)[4:] == 4).all()


def test_causal_combiner_map_covers_all_earlier_tokens():
    model = make_model(Combiner("axial_rowmajor", span=8), CausalLM())
    np.testing.assert_array_equal(compute_map(model).probs > 0, COLUMN <= ROW)


def test_cluster_layer_attends_within_sorted_chunks():
    model = make_model(ClusterFormer(47, 47, clusters=4, bank_size=8, routing="lsh"))
    assert (compute_map(model, layer=0).probs > 0).all()
    model = make_model(ClusterFormer(12, 12, clusters=4, bank_size=8))
    result = compute_map(model)
    assert result.layer == 1
    assert (
        sum(
            x["size"]
            for x in attention_map.summarize_attention_map(result, model)["largest_clusters"]
        )
        == 48
    )
    # Only the text's tokens count, since [CLS] has a copy in each window.
    is_attended, clusters = result.probs[1:, 1:] > 0, result.cluster_ids[1:]
    sorted_mask = is_attended[np.ix_(*[np.argsort(clusters, kind="stable")] * 2)]
    assert all(np.ptp(np.flatnonzero(row)) + 1 == row.sum() <= 12 for row in sorted_mask)


def test_etc_global_tokens_are_first_and_dense():
    result = compute_map(make_model(ETC(4, radius=2, max_distance=2), positions="none"))
    is_attended, global_token_count = result.probs > 0, len(result.probs) - 48
    assert (
        global_token_count > 0
        and is_attended[:global_token_count].all()
        and is_attended[:, :global_token_count].all()
    )
    np.testing.assert_array_equal(
        is_attended[global_token_count:, global_token_count:], abs(ROW - COLUMN) <= 2
    )


def test_inspect_writes_attention_image(trained, tmp_path):
    (tmp_path / "a text.txt").write_text("The for statement iterates. " * 30)
    image_path = tmp_path / "links.PNG"
    flags = f"--model={trained}", f"--text={tmp_path / 'a text.txt'}", f"--output={image_path}"
    assert "--head must be from 0 to 1" in run_cli_expect_error("inspect", *flags, "--head=2")
    assert list(tmp_path.iterdir()) == [tmp_path / "a text.txt"]
    result = run_cli("inspect", *flags)
    assert result["tokens"] == 64 and result["attention"] == "bigbird"
    assert image_path.read_bytes().startswith(b"\x89PNG")
    assert "exists already" in run_cli_expect_error("inspect", *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "nothing to inspect"),
        (["--output=a.jpeg2"], "must be one of .png"),
        (["--data=a", "--layer=1"], "--layer does not apply when inspecting data"),
        (["--data=a", "--output=a.json"], "--output does not apply when inspecting data"),
        (["--data=a", "--model=m", "--config=qa"], "either --config or --model"),
        (["--run=absent"], "absent is not a run"),
    ],
)
def test_inspect_rejects_invalid_flags(flags, message):
    assert message in run_cli_expect_error("inspect", *flags)
