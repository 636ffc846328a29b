import json
import shutil

import numpy as np
import pytest
from flax import nnx

import longseq
from longseq.config import task_config
from longseq.errors import UserError
from tests.commands import SMALL_RUN, read_losses
from tests.models import numpy_encoder


@pytest.fixture(scope="module")
def model(trained):
    return longseq.load(trained)


def test_fill_mask_matches_numpy_reference(model):
    # Up to 16 tokens are all global, so dense attention is the oracle.
    tokenizer, weights = model.tokenizer, {k: np.asarray(x) for k, x in model.weights.items()}
    left, right = tokenizer.encode(["in", " of"])
    ids = np.r_[
        tokenizer.cls_id, left, tokenizer.mask_id, right, tokenizer.mask_id, tokenizer.sep_id
    ]
    states = numpy_encoder.encode(ids, weights, model.config)[ids == tokenizer.mask_id]
    states = states @ weights["token_head/transform/kernel"] + weights["token_head/transform/bias"]
    states = numpy_encoder.apply_norm(
        numpy_encoder.gelu(states), weights, "token_head/norm", model.config
    )
    exp_logits = np.exp(
        states @ weights["encoder/embeddings/tokens/embedding"].T + weights["token_head/bias"]
    )
    for candidates, mask_exp_logits in zip(
        model.fill_mask("in [MASK] of <mask>", 3), exp_logits, strict=True
    ):
        assert candidates[0].token == tokenizer.decode([mask_exp_logits.argmax()])
        expected = np.sort(mask_exp_logits / mask_exp_logits.sum())[:-4:-1]
        assert [c.probability for c in candidates] == pytest.approx(expected, abs=1e-5)


def test_encode_normalizes_text(model):
    first, second, empty = model.encode(["cafe\u0301\r\n", "caf\u00e9\n", ""])
    np.testing.assert_array_equal(first, second)
    unbatched = model.encode("cafe\u0301\r\n")
    np.testing.assert_array_equal(unbatched, model.encode(["caf\u00e9\n"])[0])
    # XLA's matmul rounding depends on the batch shape.
    np.testing.assert_allclose(unbatched, first, atol=2e-6)
    assert empty.shape == (2, 32)


def test_model_rejects_invalid_text(model):
    with pytest.raises(UserError, match=r"exceeds model\.max_length=64"):
        model.encode("word " * 100)
    with pytest.raises(UserError, match=r"no \[MASK\]"):
        model.fill_mask("nothing to fill")


def edit_metadata(directory, edit):
    metadata = json.loads((directory / "longseq.json").read_text())
    edit(metadata)
    (directory / "longseq.json").write_text(json.dumps(metadata))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda f: (f / "weights.safetensors").write_bytes(b"cut"), "weights.safetensors"),
        (lambda f: (f / "tokenizer.model").unlink(), "tokenizer"),
        (lambda f: (f / "longseq.json").write_text("{"), "longseq.json"),
        (lambda f: edit_metadata(f, lambda d: d.update(format_version=99)), "newer longseq"),
        (
            lambda f: edit_metadata(f, lambda d: d["model"].update(width=64)),
            "is missing the tensor",
        ),
        (
            lambda f: edit_metadata(f, lambda d: d.update(tokenizer_fingerprint="")),
            "does not match the tokenizer_fingerprint",
        ),
    ],
)
def test_load_rejects_corrupt_model_directory(trained, tmp_path, corrupt, message):
    directory = shutil.copytree(trained / "model", tmp_path / "model")
    corrupt(directory)
    with pytest.raises(UserError, match=message):
        longseq.load(directory)


def test_run_training_matches_the_command_and_keeps_its_config(corpus, trained, tmp_path):
    config = task_config("mlm", "bigbird,tiny")
    config.update_from_flattened_dict(SMALL_RUN | {"data.train": str(corpus / "train.jsonl")})
    values = config.to_dict()
    result = longseq.run_training(config, tmp_path)
    assert (result["step"], result["loss"]) == read_losses(trained)[-1][:2]
    assert longseq.run_training(config, tmp_path) == result
    assert config.to_dict() == values


def test_module_updates_apply_to_the_model_and_are_saved(trained, tmp_path):
    model, text = longseq.load(trained), "The reader finds the answer."
    module, batch = model.get_module(), model.make_batch([text, "Short."])
    initial_states = model.encode(text)
    states = nnx.jit(lambda module: module.encoder(batch).hidden_states)(module)
    np.testing.assert_allclose(states[0][batch["mask"][0]], initial_states, atol=1e-5)
    module.encoder.norm.bias[...] += 1
    model.save(tmp_path / "saved")
    for updated_model in model, longseq.load(tmp_path / "saved"):
        np.testing.assert_allclose(updated_model.encode(text), initial_states + 1, atol=1e-5)
    with pytest.raises(ValueError, match="exists already"):
        model.save(tmp_path / "saved")
