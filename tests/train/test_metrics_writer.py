import logging

from longseq.train.metrics_writer import MetricsWriter


def test_progress_line_shows_zero_scores_and_omits_zero_loss_terms(tmp_path, caplog):
    writer = MetricsWriter(tmp_path / "metrics.jsonl", tmp_path / "events", 0, 10)
    metrics = {"loss": 0.0, "kind_loss": 0.0, "unit_loss": 0.5, "eval_f1": 0.0}
    with caplog.at_level(logging.INFO):
        writer.write(1, metrics | {"tokens_per_second": 1234.0})
    writer.close()
    assert "step 1/10  loss 0.0000  unit_loss 0.5000  eval_f1 0.0000  1,234 tokens/s" in caplog.text
