"""Tests whether context-extension gates open, on a task that window attention cannot learn.

The first window of natural text states a password several times. Later windows mask it.

python -m benchmarks.gates
"""

import dataclasses
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from absl import app, flags
from typing_extensions import override

from benchmarks import timing
from longseq.checkpoint import saved_model
from longseq.checkpoint.saved_model import Source
from longseq.checkpoint.source import open_source
from longseq.checkpoint.warm_start import derive_config
from longseq.models.context_extension import CLOSED_GATE, GATE_GAIN
from longseq.sharding import MeshConfig
from longseq.tasks import MaskedLM
from longseq.tasks.features import FeatureConverter, pad_to_length
from longseq.tasks.task import Example
from longseq.train.config import DataConfig, RunConfig, TrainConfig
from longseq.train.inputs import prepare_run
from longseq.train.loop import train
from longseq.train.workdir import Workdir

MODELS = {
    "windows only": {"scheme": "cluster_former", "routing": "none"},
    "bigbird": {"scheme": "bigbird", "block_size": 16},
    "combiner": {"scheme": "combiner", "span": 16},
    "cluster_former": {"scheme": "cluster_former"},
}
PASSWORDS = ("apple", "river", "tiger", "green", "piano", "winter", "silver", "castle")
_MENTIONS = 4
_HELD_OUT_CHARACTERS = 40_000

_SOURCE = flags.DEFINE_string("source", "distilbert/distilroberta-base", "An MLM checkpoint.")
_MODELS = flags.DEFINE_list("models", list(MODELS), "Models to train.")
_LAYERS = flags.DEFINE_integer("layers", None, "Number of source layers. Defaults to all.")
_WINDOW = flags.DEFINE_integer("window", 128, "The length of a window.")
_WINDOWS = flags.DEFINE_integer("windows", 2, "Windows in a document.")
_STEPS = flags.DEFINE_integer("steps", 300, "Training steps.")
_LEARNING_RATE = flags.DEFINE_float("learning_rate", 1e-4, "Peak learning rate.")


@dataclasses.dataclass(frozen=True)
class PasswordRetrieval(MaskedLM):
    @override
    def make_example(
        self,
        token_ids: np.ndarray,
        converter: FeatureConverter,
        rng: np.random.Generator,
        is_training: bool,
    ) -> Example:
        tokenizer, window = converter.tokenizer, converter.model.source_length - 2
        prefix_ids, password_ids = tokenizer.encode(
            [" The password is", f" {rng.choice(PASSWORDS)}"]
        )
        token_ids, mention_length, target_positions = (
            np.resize(token_ids, converter.model.max_length - 2),
            len(prefix_ids) + 1,
            [],
        )
        for start in range(0, len(token_ids), window):
            for position in start + mention_length * rng.choice(
                window // mention_length, _MENTIONS, replace=False
            ):
                token_ids[position : position + mention_length] = [
                    *prefix_ids,
                    tokenizer.mask_id if start else password_ids[0],
                ]
                target_positions += [position + mention_length] * bool(start)
        return converter.convert(np.r_[tokenizer.cls_id, token_ids, tokenizer.sep_id]) | {
            "positions": pad_to_length(np.array(target_positions), len(target_positions)),
            "targets": np.full(len(target_positions), password_ids[0], np.int32),
            "is_target": np.ones(len(target_positions), bool),
        }


def train_and_evaluate(name: str, source: Source, root: Path) -> dict[str, str]:
    length = _WINDOWS.value * (_WINDOW.value - 2) + 2
    overrides = {"num_layers": _LAYERS.value, "max_length": length, "source_length": _WINDOW.value}
    model = derive_config(source.model, overrides | {"attention": MODELS[name], "dropout": 0.0})
    steps = _STEPS.value
    train_config = TrainConfig(
        _LEARNING_RATE.value, steps // 10, steps, 2, eval_every=steps, checkpoint_every=steps
    )
    data, workdir = (
        DataConfig(str(root / "train.txt"), str(root / "eval.txt"), join_documents=True),
        Workdir(root / name),
    )
    config = RunConfig(
        PasswordRetrieval(), model, data, train_config, MeshConfig(1), init_from=_SOURCE.value
    )
    result = train(prepare_run(config, workdir, source), workdir)
    max_gate = (
        CLOSED_GATE
        + GATE_GAIN
        * saved_model.load_model(workdir.path).weights["encoder/layers/attention/gate"].max()
    )
    return {
        "model": name,
        "held-out accuracy": f"{result['eval_accuracy']:.0%}",
        "held-out loss": f"{result['eval_loss']:.3f}",
        "max gate": f"{max_gate:.1f}",
        "questions": str(result["eval_targets"]),
    }


def main(_: list[str]) -> None:
    source, text = open_source(_SOURCE.value), " ".join(" ".join(topics.values()).split())
    with tempfile.TemporaryDirectory() as root:
        for name, split_text in (
            ("train", text[:-_HELD_OUT_CHARACTERS]),
            ("eval", text[-_HELD_OUT_CHARACTERS:]),
        ):
            Path(root, f"{name}.txt").write_text(split_text, encoding="utf-8")
        rows = [train_and_evaluate(name, source, Path(root)) for name in _MODELS.value]
    print(f"Chance is {1 / len(PASSWORDS):.1%}. Gates start at {CLOSED_GATE}.\n")
    print(timing.format_markdown_table(rows))


if __name__ == "__main__":
    app.run(main)
