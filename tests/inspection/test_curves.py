import shutil

from longseq.inspection import curves
from longseq.train.metrics_writer import read_metrics
from tests.commands import run_cli


def test_curves_match_logged_metrics_and_escape_run_names(trained, tmp_path):
    second_run = tmp_path / r"$\odd$"
    second_run.mkdir()
    shutil.copy(trained / "metrics.jsonl", second_run)
    image_path = tmp_path / "curves.svg"
    result = run_cli("inspect", f"--run={trained}", f"--run={second_run}", f"--output={image_path}")
    eval_losses = {
        x["step"]: x["eval_loss"]
        for x in read_metrics(trained / "metrics.jsonl")
        if "eval_loss" in x
    }
    assert result["runs"][str(second_run)]["eval_loss"]["min"] == min(eval_losses.values())
    assert "<svg" in image_path.read_text()
    panels = {x.get_title(): x for x in curves.draw_curves(curves.read_logs([str(trained)])).axes}
    assert dict(panels["eval_loss"].lines[0].get_xydata()) == eval_losses
    assert "eval_accuracy" in panels and "eval_targets" not in panels
