import logging
import sys

from longseq import progress


def test_progress_is_logged_with_the_remaining_time(monkeypatch, caplog, capsys):
    with caplog.at_level(logging.INFO):
        with progress.create_progress_bar("Quick", 4) as bar:
            bar.update()
        assert not caplog.text
        monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 1e-9)
        with progress.create_progress_bar("Slow", 4, initial=1) as bar:
            bar.update()
    assert "Slow:  50%, 00:00 elapsed, 00:00 remaining" in caplog.text
    assert capsys.readouterr() == ("", "")


def test_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.create_progress_bar("Slow", 4, initial=1) as bar:
        bar.refresh()
    assert "Slow:  25% |" in capsys.readouterr().err
