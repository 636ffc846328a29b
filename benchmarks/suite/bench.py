"""The result row and the context that all parts of the suite use."""

import dataclasses
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from benchmarks import timing

T = TypeVar("T")
SCHEMES = "bigbird", "combiner", "cluster_former"


class ResultRow(NamedTuple):
    """One measurement. `baseline_seconds` is the time of the implementation named `baseline`."""

    feature: str
    input_description: str
    seconds: float
    baseline: str = ""
    baseline_seconds: float | None = None
    note: str = ""

    def format_cells(self) -> dict[str, str]:
        cells = {
            "feature": self.feature,
            "input": self.input_description,
            "seconds": f"{self.seconds:.3g}",
        }
        ratio = (
            "" if self.baseline_seconds is None else f"{self.baseline_seconds / self.seconds:.2f}"
        )
        return cells | {"baseline": self.baseline, "speedup": ratio, "note": self.note}


def time_call(function: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result


@dataclasses.dataclass(frozen=True)
class SuiteContext:
    """A temporary directory, natural-language documents, and the measured matmul FLOP/s."""

    directory: Path
    documents: list[str]
    matmul_flops: float
    flax_packages: str | None

    def write_jsonl(self, name: str, records: list[dict[str, Any]]) -> Path:
        (path := self.directory / name).write_text("".join(json.dumps(x) + "\n" for x in records))
        return path

    @property
    def corpus_path(self) -> Path:
        path = self.directory / "corpus.jsonl"
        return (
            path
            if path.exists()
            else self.write_jsonl(path.name, [{"text": x} for x in self.documents])
        )

    def run_training(
        self, name: str, config: str, settings: dict[str, Any]
    ) -> tuple[timing.ProcessCost, list[dict]]:
        """Returns the cost of `longseq train`, and its logged metrics."""
        workdir, settings = (
            self.directory / name,
            {"data.train": self.corpus_path, "train.log_every": 1} | settings,
        )
        overrides = (f"--config.{key}={value}" for key, value in settings.items())
        cost = timing.run_module(
            "longseq", "train", f"--config={config}", f"--workdir={workdir}", *overrides
        )
        return cost, [json.loads(x) for x in (workdir / "metrics.jsonl").read_text().splitlines()]
