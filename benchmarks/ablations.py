"""The three papers' ablations on a small model: equal steps, equal batches, several seeds.

python -m benchmarks.ablations --data=PATH [--output=DIRECTORY] [--plot=FILE]
"""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import NamedTuple

from absl import app, flags

from benchmarks import experiments, timing
from longseq.attention import BigBird, ClusterFormer, Combiner, Dense, Scheme
from longseq.attention.combiner import PLANS
from longseq.data.documents import read_documents
from longseq.data.records import DataSource
from longseq.models.config import ModelConfig
from longseq.sharding import MeshConfig
from longseq.tasks import TASKS
from longseq.train.config import DataConfig, RunConfig, TrainConfig

_MODEL = ModelConfig(num_layers=2, width=64, num_heads=2, vocab_size=1024, max_length=512)
_BLOCK_SIZE, _HELD_OUT_DOCUMENTS, _HELD_OUT_CHARACTERS = 16, 12, 12_000

_DATA = flags.DEFINE_string("data", None, "Long documents, a few million tokens.", required=True)
_OUTPUT = flags.DEFINE_string("output", "runs/ablations", "Output directory for the runs.")
_STEPS = flags.DEFINE_integer("steps", 1000, "Training steps per run.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "Seeds per variant.", lower_bound=2)
_PLOT = flags.DEFINE_string("plot", None, "Output file for a plot of the loss of every run.")


class Variant(NamedTuple):
    """`baseline` names the variant of the same task that it is compared with."""

    task: str
    name: str
    scheme: Scheme
    baseline: str | None = None


def _make_combiner_variants() -> list[Variant]:
    variants: dict[str, Variant] = {}
    for plan in PLANS:
        scheme = Combiner(plan, span=_BLOCK_SIZE, clusters=_BLOCK_SIZE)
        # The axial plans and the mixture are all built on one pattern.
        sparse_name = f"sparse_{'axial' if plan.startswith(('axial', 'mixture')) else plan}"
        sparse_scheme = dataclasses.replace(scheme, summaries=False)
        variants.setdefault(sparse_name, Variant("lm", sparse_name, sparse_scheme, "dense"))
        variants[plan] = Variant("lm", f"combiner_{plan}", scheme, sparse_name)
    return list(variants.values())


def _make_cluster_former(routing: str) -> ClusterFormer:
    return ClusterFormer(64, 56, routing, clusters=_BLOCK_SIZE, bank_size=4096)


VARIANTS = [
    Variant("mlm", "dense", Dense()),
    Variant("mlm", "random", BigBird(_BLOCK_SIZE, 0, 0, 3), "dense"),
    Variant("mlm", "window", BigBird(_BLOCK_SIZE, 0, 3, 0), "dense"),
    Variant("mlm", "window_random", BigBird(_BLOCK_SIZE, 0, 3, 3), "window"),
    Variant("mlm", "window_global", BigBird(_BLOCK_SIZE, 2, 3, 0), "window"),
    Variant("mlm", "bigbird", BigBird(_BLOCK_SIZE), "window"),
    Variant("lm", "dense", Dense()),
    Variant("lm", "bigbird", BigBird(_BLOCK_SIZE), "dense"),
    *_make_combiner_variants(),
    Variant("lm", "windows_only", _make_cluster_former("none"), "dense"),
    Variant("lm", "lsh", _make_cluster_former("lsh"), "windows_only"),
    Variant("lm", "cluster_former", _make_cluster_former("kmeans"), "windows_only"),
]
Losses = dict[tuple[str, str], list[float]]


def _split_documents(path: str, root: Path) -> DataConfig:
    """Holds out evenly spaced documents, and scores the start of each."""
    documents = list(map("".join, read_documents(DataSource(path))))
    stride = max(len(documents) // _HELD_OUT_DOCUMENTS, 2)
    splits = {
        "train": [text for index, text in enumerate(documents) if index % stride],
        "eval": [text[:_HELD_OUT_CHARACTERS] for text in documents[::stride]],
    }
    root.mkdir(parents=True, exist_ok=True)
    for name, texts in splits.items():
        (root / f"{name}.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
    return DataConfig(str(root / "train.jsonl"), str(root / "eval.jsonl"), join_documents=True)


def _make_run_config(variant: Variant, seed: int, data: DataConfig) -> RunConfig:
    scheme = variant.scheme
    if isinstance(scheme, BigBird | ClusterFormer):  # Vary the scheme's random seed too.
        scheme = dataclasses.replace(scheme, seed=seed)
    steps, model = _STEPS.value, dataclasses.replace(_MODEL, attention=scheme)
    train_config = TrainConfig(
        4e-3, steps // 10, steps, 4, eval_every=steps, checkpoint_every=steps
    )
    return RunConfig(TASKS[variant.task](), model, data, train_config, MeshConfig(1), seed)


def _format_row(variant: Variant, losses: Losses) -> dict[str, str]:
    variant_losses = losses[variant.task, variant.name]
    row = {"task": variant.task, "attention": variant.name}
    row["held-out loss"] = (
        f"{statistics.mean(variant_losses):.3f} ± {statistics.stdev(variant_losses):.3f}"
    )
    if variant.baseline:
        # Runs of one seed share batches and, where shapes match, initial parameters.
        deltas = [
            a - b
            for a, b in zip(variant_losses, losses[variant.task, variant.baseline], strict=True)
        ]
        row["baseline"] = variant.baseline
        row["difference"] = (
            f"{statistics.mean(deltas):+.3f} ({min(deltas):+.3f} to {max(deltas):+.3f})"
        )
    return row


def plot_losses(losses: Losses, file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 4.5), layout="constrained")
    for axes, task in zip(figure.subplots(1, 2), ("mlm", "lm"), strict=True):
        for (variant_task, name), values in losses.items():
            if variant_task == task:
                axes.plot(values, [name] * len(values), "o", color="C0", alpha=0.6)
        axes.set(xlabel=f"held-out {task} loss; one point per seed")
        axes.grid(axis="y", alpha=0.3)
        axes.invert_yaxis()
    figure.savefig(file)


def main(_: list[str]) -> None:
    root, seeds = Path(_OUTPUT.value), range(_SEEDS.value)
    data = _split_documents(_DATA.value, root)
    runs = {
        f"{x.task}_{x.name}_{seed}": _make_run_config(x, seed, data)
        for seed in seeds
        for x in VARIANTS
    }
    logs = experiments.train_all(runs, root)
    losses = {
        (task, name): [logs[f"{task}_{name}_{seed}"][-1]["eval_loss"] for seed in seeds]
        for task, name, *_ in VARIANTS
    }
    print(timing.format_markdown_table([_format_row(variant, losses) for variant in VARIANTS]))
    if _PLOT.value:
        plot_losses(losses, _PLOT.value)


if __name__ == "__main__":
    app.run(main)
