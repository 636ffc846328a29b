"""Runs small training jobs in parallel, one process per CPU core."""

import multiprocessing
import os
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from absl import logging

from longseq.checkpoint.source import open_source
from longseq.cli.runtime import tune_malloc
from longseq.train.config import RunConfig
from longseq.train.inputs import prepare_run
from longseq.train.loop import train
from longseq.train.metrics_writer import read_metrics
from longseq.train.workdir import Workdir


def train_all(runs: Mapping[str, RunConfig], root: Path) -> dict[str, list[dict[str, float]]]:
    """Returns evaluations by run. Runs persist in `root`, so a second call resumes them."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(root / "programs"))
    context = multiprocessing.get_context("spawn")
    cores, free_cores = os.sched_getaffinity(0), context.SimpleQueue()
    for core in cores:
        free_cores.put(core)
    results = {}
    with ProcessPoolExecutor(
        min(len(cores), len(runs)), context, _pin_to_core, (free_cores,)
    ) as pool:
        logs = pool.map(_run_training, runs.values(), (root / name for name in runs))
        for name, log in zip(runs, logs, strict=True):
            logging.info("%s: held-out loss %.3f", name, log[-1]["eval_loss"])
            results[name] = log
    return results


def _pin_to_core(free_cores: Any) -> None:
    """These small models gain little from a second core."""
    os.sched_setaffinity(0, [free_cores.get()])
    tune_malloc()


def _run_training(config: RunConfig, path: Path) -> list[dict[str, float]]:
    workdir = Workdir(path)
    source = open_source(config.init_from) if config.init_from else None
    train(prepare_run(config, workdir, source), workdir)
    return [record for record in read_metrics(workdir.metrics) if "eval_loss" in record]
