import json

import pytest

from longseq.cli.main import COMMANDS, main
from tests.commands import make_train_command, read_run_metrics, run_cli


def test_evaluate_is_invariant_to_batch_size_and_order(corpus, trained, tmp_path):
    expected = min(record.get("eval_loss", 99) for record in read_run_metrics(trained))
    lines = (corpus / "eval.jsonl").read_text().splitlines()
    renamed_lines = [json.dumps({"body": json.loads(line)["text"]}) for line in reversed(lines)]
    (tmp_path / "eval.jsonl").write_text("\n".join(renamed_lines))
    flags = f"--data={tmp_path / 'eval.jsonl'}", "--text_field=body", "--batch_size=11"
    result = run_cli("evaluate", f"--model={trained}", *flags)
    assert result["loss"] == pytest.approx(expected, abs=1e-5)
    assert (result["targets"], result["documents"]) == (
        read_run_metrics(trained)[-1]["eval_targets"],
        6,
    )


def test_shared_tokenizer_sets_vocab_size(corpus, tmp_path):
    output = tmp_path / "vocabulary"
    result = run_cli("tokenizer", f"--data={corpus}", "--vocab_size=390", f"--output={output}")
    assert result["vocab_size"] == 390
    overrides = {"data.tokenizer": output, "model.vocab_size": None, "train.steps": 1}
    run_cli(
        *make_train_command(
            corpus, tmp_path / "run", overrides | {"data.eval": None}, "mlm:dense,tiny"
        )
    )
    assert json.loads((tmp_path / "run/config.json").read_text())["model"]["vocab_size"] == 390


def test_demo_reports_model_and_unigram_loss(tmp_path):
    result = run_cli("demo", f"--workdir={tmp_path}", "--steps=1")
    assert 5 < result["unigram_loss"] < result["held_out_loss"] < 8


@pytest.mark.parametrize("command", COMMANDS)
def test_help_starts_with_usage(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"longseq {command}")


def test_help_pads_long_flag_names(capsys):
    with pytest.raises(SystemExit):
        main(["predict", "--help"])
    assert "--no_answer_threshold  " in capsys.readouterr().out
