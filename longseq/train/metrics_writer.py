"""Writes each logged step to metrics.jsonl, TensorBoard and the progress log."""

import datetime
import json
import logging
import operator
import tempfile
import time
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from longseq import storage
from longseq.errors import UserError

# GCS objects cannot be appended to, and allow at most one write per second.
_UPLOAD_INTERVAL_SECONDS = 30
_PROGRESS_METRICS = "loss", "eval_loss", "eval_f1", "eval_mse", "eval_rougeLsum"

_log = logging.getLogger(__name__)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    # The text after the last newline is empty, or a record truncated by a killed process.
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    records = []
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records.append(record := json.loads(line))
                operator.index(record["step"])
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{path}:{line_number}: expected a JSON object with an integer 'step'. "
                "Remove the line"
            ) from None
    return records


class MetricsWriter:
    """Discards the records after `last_step`, because a resumed run repeats those steps.

    Attributes:
      latest_record: the most recently logged record.
    """

    def __init__(
        self, path: Path, events_directory: Path, last_step: int, total_steps: int
    ) -> None:
        records = [record for record in read_metrics(path) if record["step"] <= last_step > 0]
        self._run_directory, self._uploaded_at = path.parent, time.monotonic()
        self._first_step_and_time: tuple[int, float] | None = None
        self._uploaded_sizes: dict[Path, int] = {}
        self._staging_directory = tempfile.TemporaryDirectory() if storage.is_remote(path) else None
        if self._staging_directory:
            path, events_directory = (
                Path(self._staging_directory.name, x.name) for x in (path, events_directory)
            )
        storage.write_text_atomically(
            path, "".join(json.dumps(record) + "\n" for record in records)
        )
        self.latest_record: dict[str, Any] = records[-1] if records else {}
        self._path, self.events_directory, self._total_steps = path, events_directory, total_steps
        self._summary_writer = SummaryWriter(
            str(events_directory), purge_step=last_step + 1 if last_step else None
        )

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self.latest_record = {"step": step, **metrics}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.latest_record) + "\n")
        for name, value in metrics.items():
            self._summary_writer.add_scalar(name, value, step)
        # A loss term is 0 if the data has no labels for it.
        progress_names = [
            x for x in metrics if x in _PROGRESS_METRICS or (x.endswith("_loss") and metrics[x])
        ]
        losses = [f"{name} {metrics[name]:.4f}" for name in progress_names]
        if step:
            losses += [
                f"{metrics['tokens_per_second']:,.0f} tokens/s",
                *self._format_remaining_time(step),
            ]
        _log.info(
            "step %d/%d  %s",
            step,
            self._total_steps,
            "  ".join(losses),
        )
        if time.monotonic() - self._uploaded_at > _UPLOAD_INTERVAL_SECONDS:
            self.flush()

    def _format_remaining_time(self, step: int) -> list[str]:
        """Extrapolates from the first record, which excludes the initial compilation time."""
        first_step, start_time = self._first_step_and_time = self._first_step_and_time or (
            step,
            time.monotonic(),
        )
        if not first_step < step < self._total_steps:
            return []
        seconds = (time.monotonic() - start_time) / (step - first_step) * (self._total_steps - step)
        return [f"{datetime.timedelta(seconds=round(seconds))} remaining"]

    def flush(self) -> None:
        self._summary_writer.flush()
        self._upload_changed_files()

    def close(self) -> None:
        self._summary_writer.close()
        self._upload_changed_files()
        if self._staging_directory:
            self._staging_directory.cleanup()

    def _upload_changed_files(self) -> None:
        if self._staging_directory:
            for file in filter(Path.is_file, self._path.parent.rglob("*")):
                if self._uploaded_sizes.get(file) != (size := file.stat().st_size):
                    storage.upload_file(
                        file, self._run_directory / file.relative_to(self._path.parent)
                    )
                    self._uploaded_sizes[file] = size
        self._uploaded_at = time.monotonic()
