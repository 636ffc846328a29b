"""Associative recall over thousands of tokens, for every scheme.

Key-value pairs (facts), sampled per document, are inserted near the start of natural text. The
keys recur near the end, where the model must predict their values.

One fact among thousands of tokens gives almost no gradient. So each model first trains on the
same task and pattern at an eighth of the size, and then at full size with its default settings.

python -m benchmarks.recall [--output=DIRECTORY] [--plot=FILE]
"""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from absl import app, flags
from typing_extensions import override

from benchmarks import experiments, timing
from longseq.attention import BigBird, ClusterFormer, Combiner, Scheme
from longseq.models.config import ModelConfig
from longseq.sharding import MeshConfig
from longseq.tasks import MaskedLM
from longseq.tasks.features import FeatureConverter
from longseq.tasks.task import Example
from longseq.train.config import DataConfig, RunConfig, TrainConfig

# Each scheme at 1 / n of its size.
SCHEMES: dict[str, Callable[[int], Scheme]] = {
    "window_only": lambda n: BigBird(64 // n, global_blocks=0, random_blocks=0),
    "bigbird": lambda n: BigBird(64 // n),
    "combiner": lambda n: Combiner(span=64 // math.isqrt(n)),
    "cluster_former": lambda n: ClusterFormer(256 // n, 224 // n),
}
KEY_COUNT = VALUE_COUNT = 4
# Facts start after BigBird's global blocks, to which every token attends.
FACT_RANGE, QUERY_RANGE, LENGTH = (128, 384), (2432, 2560), 2560
_SHORT_SCALE_DIVISOR, _TRAINING_MENTIONS = 8, (1, 1, 2, 4)
# The text is ASCII, so the byte tokenizer's upper ids are free.
_FIRST_KEY = 132
_FIRST_VALUE = _FIRST_KEY + KEY_COUNT
_HELD_OUT_DOCUMENTS = 64

_OUTPUT = flags.DEFINE_string("output", "runs/recall", "Output directory for the runs.")
_SCHEMES = flags.DEFINE_list("schemes", list(SCHEMES), "Schemes to train.")
_SHORT_STEPS = flags.DEFINE_integer("short_steps", 400, "Training steps at 1/8 scale.")
_STEPS = flags.DEFINE_integer("steps", 200, "Training steps at full scale.", lower_bound=5)
_PLOT = flags.DEFINE_string("plot", None, "Output file for a plot of accuracy by step.")


@dataclasses.dataclass(frozen=True)
class Recall(MaskedLM):
    @override
    def make_example(
        self,
        token_ids: np.ndarray,
        converter: FeatureConverter,
        rng: np.random.Generator,
        is_training: bool,
    ) -> Example:
        length = converter.model.max_length
        facts, questions = (
            np.arange(*np.array(x) * length // LENGTH) for x in (FACT_RANGE, QUERY_RANGE)
        )
        ids, keys = np.resize(token_ids, length), np.arange(KEY_COUNT)
        values = _FIRST_VALUE + keys * VALUE_COUNT + rng.integers(VALUE_COUNT, size=KEY_COUNT)
        fact_keys = np.tile(keys, rng.choice(_TRAINING_MENTIONS) if is_training else 1)
        fact_positions = rng.choice(facts[::2], len(fact_keys), replace=False)
        ids[fact_positions], ids[fact_positions + 1] = _FIRST_KEY + fact_keys, values[fact_keys]
        positions = rng.choice(questions, KEY_COUNT * (2 if is_training else 1), replace=False)
        ids[positions] = _FIRST_KEY + np.resize(keys, len(positions))
        if is_training:  # Also predict the value at each fact's key, as an auxiliary target.
            positions = np.r_[positions, fact_positions[:KEY_COUNT]]
        return converter.convert(ids, length=length) | {
            "positions": positions.astype(np.int32),
            "targets": np.resize(values, len(positions)).astype(np.int32),
            "is_target": np.ones(len(positions), bool),
        }


def _write_text(root: Path) -> DataConfig:
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    held_out = _HELD_OUT_DOCUMENTS * (LENGTH - Recall.added_tokens)
    root.mkdir(parents=True, exist_ok=True)
    (root / "train.txt").write_bytes(text[:-held_out])
    (root / "eval.txt").write_bytes(text[-held_out:])
    return DataConfig(str(root / "train.txt"), str(root / "eval.txt"), "bytes", join_documents=True)


def plot_accuracy(logs: dict[str, list[dict[str, float]]], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, log in logs.items():
        axes.plot([x["step"] for x in log], [x["eval_accuracy"] for x in log], "o-", label=name)
    axes.axhline(1 / VALUE_COUNT, color="grey", linestyle=":", label="chance")
    axes.set(xlabel="training step at full size", ylabel="held-out accuracy", ylim=(0, 1.03))
    axes.legend()
    figure.savefig(file)


def _make_run_config(
    name: str, scale_divisor: int, data: DataConfig, init_path: Path | None
) -> RunConfig:
    scheme = SCHEMES[name](scale_divisor)
    model = ModelConfig(3, 64, 4, 260, LENGTH // scale_divisor, scheme, mlp_width=128)
    steps, learning_rate = (_STEPS.value, 5e-4) if init_path else (_SHORT_STEPS.value, 2e-3)
    eval_interval = steps // 5 if init_path else steps
    train_config = TrainConfig(
        learning_rate, steps // 20, steps, 2 * scale_divisor, eval_every=eval_interval
    )
    return RunConfig(
        Recall(),
        model,
        data,
        train_config,
        MeshConfig(1),
        init_from=str(init_path) if init_path else None,
    )


def main(_: list[str]) -> None:
    root, names = Path(_OUTPUT.value), _SCHEMES.value
    data = _write_text(root)
    experiments.train_all(
        {x: _make_run_config(x, _SHORT_SCALE_DIVISOR, data, None) for x in names}, root / "short"
    )
    runs = {x: _make_run_config(x, 1, data, root / "short" / x) for x in names}
    logs = experiments.train_all(runs, root / "long")
    rows = [
        {
            "scheme": name,
            "held-out accuracy": f"{log[-1]['eval_accuracy']:.1%}",
            "above 90% by step": next(
                (str(x["step"]) for x in log if x["eval_accuracy"] > 0.9), "never"
            ),
        }
        for name, log in logs.items()
    ]
    print(f"Facts lie more than {QUERY_RANGE[0] - FACT_RANGE[1]:,} tokens before their questions.")
    print(f"Chance is {1 / VALUE_COUNT:.0%}.\n\n{timing.format_markdown_table(rows)}")
    if _PLOT.value:
        plot_accuracy(logs, _PLOT.value)


if __name__ == "__main__":
    app.run(main)
