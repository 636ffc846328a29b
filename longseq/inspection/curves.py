"""Summarizes and plots the logged metrics of runs against the training step."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from longseq.errors import UserError
from longseq.train.metrics_writer import read_metrics
from longseq.train.workdir import Workdir

Logs = dict[str, list[dict[str, Any]]]
_COLUMN_COUNT = 3


def read_logs(runs: Sequence[str]) -> Logs:
    logs = {run: read_metrics(Workdir(run).metrics) for run in runs}
    for run, log in logs.items():
        if not log:
            raise UserError(f"{run} is not a run, or its metrics.jsonl is empty")
    return logs


def _get_series(log: list[dict[str, Any]], name: str) -> dict[int, float]:
    return {record["step"]: record[name] for record in log if name in record}


def _get_metric_names(logs: Logs) -> list[str]:
    """Returns the float metrics, losses first, without the all-zero losses of untrained heads."""
    records = (record for log in logs.values() for record in log)
    names = {name for x in records for name, value in x.items() if isinstance(value, float)}
    names -= {
        name for name in names if name.endswith("_loss") and not _has_nonzero_value(logs, name)
    }
    return sorted(names, key=lambda x: (x != "loss", "loss" not in x, "eval_" not in x, x))


def _has_nonzero_value(logs: Logs, name: str) -> bool:
    return any(record.get(name) for log in logs.values() for record in log)


def summarize_curves(logs: Logs) -> dict[str, Any]:
    """For each run and metric, its first, last, lowest and highest value."""

    def summarize_values(values: list[float]) -> dict[str, float]:
        return {"first": values[0], "last": values[-1], "min": min(values), "max": max(values)}

    return {
        run: {"step": log[-1]["step"]}
        | {
            x: summarize_values(list(_get_series(log, x).values()))
            for x in _get_metric_names({run: log})
        }
        for run, log in logs.items()
    }


def draw_curves(logs: Logs) -> Figure:
    names = _get_metric_names(logs)
    row_count = math.ceil(len(names) / _COLUMN_COUNT)
    figure = Figure((4 * _COLUMN_COUNT, 2.8 * row_count + 0.5), layout="constrained")
    for panel_index, name in enumerate(names, 1):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, panel_index, title=name, xlabel="step")
        for log in logs.values():
            series = _get_series(log, name)
            axes.plot(list(series), list(series.values()), marker="." if len(series) < 30 else "")
    legend = figure.legend(figure.axes[0].lines, list(logs), loc="outside lower center", ncols=2)
    for label in legend.get_texts():
        label.set_parse_math(False)
    return figure
