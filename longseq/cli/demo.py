"""longseq demo [--workdir=RUN]

Trains a tokenizer and a tiny BigBird on the Python documentation that ships with Python, and
compares its loss on held-out topics with that of a unigram baseline.
"""

import json
import logging
from pathlib import Path
from typing import Any

from absl import flags

from longseq.cli import train
from longseq.cli.parsing import parse_flags

_log = logging.getLogger(__name__)
_EVAL_TOPIC_INTERVAL = 8


def run(argv: list[str]) -> dict[str, Any]:
    flag_values = flags.FlagValues()
    flags.DEFINE_string("workdir", "runs/demo", "the run directory", flag_values)
    flags.DEFINE_integer("steps", 1000, "training steps", 1, None, flag_values)
    parse_flags(flag_values, argv, __doc__)
    train_path, eval_path = _write_topics()
    config_values = {
        "data.train": train_path,
        "data.eval": eval_path,
        "model.vocab_size": 1024,
        "train.batch_size": 2,
        "train.steps": flag_values.steps,
        "train.log_every": 50,
        "train.eval_every": 250,
        "mesh.data": 1,
    }
    overrides = [f"--config.{key}={value}" for key, value in config_values.items()]
    result = train.run(
        ["--config=mlm:bigbird,tiny", f"--workdir={flag_values.workdir}", *overrides]
    )
    loss, baseline = (
        result["model_eval_loss"],
        _compute_unigram_loss(result["model"], train_path, eval_path),
    )
    _log.info("Held-out loss %.3f; unigram baseline %.3f", loss, baseline)
    return {"held_out_loss": loss, "unigram_loss": baseline, "model": result["model"]}


def _write_topics() -> tuple[Path, Path]:
    from pydoc_data.topics import topics

    from longseq import storage
    from longseq.data.cache import get_cache_root

    # Long topics embed short ones, so deduplicate paragraphs to keep eval text out of training.
    seen_paragraphs: set[str] = set()
    splits = {"train": "", "eval": ""}
    for index, name in enumerate(sorted(topics, key=lambda name: (len(topics[name]), name))):
        paragraphs = [
            p for p in topics[name].split("\n\n") if " ".join(p.split()) not in seen_paragraphs
        ]
        seen_paragraphs.update(" ".join(paragraph.split()) for paragraph in paragraphs)
        split = "train" if index % _EVAL_TOPIC_INTERVAL else "eval"
        splits[split] += json.dumps({"text": "\n\n".join(paragraphs)}) + "\n"
    directory = get_cache_root() / "demo"
    directory.mkdir(parents=True, exist_ok=True)
    for split, text in splits.items():
        storage.write_text_atomically(directory / f"{split}.jsonl", text)
    return directory / "train.jsonl", directory / "eval.jsonl"


def _compute_unigram_loss(model: str, train_path: Path, eval_path: Path) -> float:
    """Returns the cross-entropy of an add-one unigram model on the MLM evaluation targets."""
    import numpy as np

    from longseq.checkpoint import saved_model
    from longseq.data.corpus import tokenize_corpus
    from longseq.data.records import DataSource
    from longseq.tasks import MaskedLM
    from longseq.tasks.features import FeatureConverter

    saved = saved_model.load_model(model)
    train_corpus, eval_corpus = (
        tokenize_corpus(DataSource(str(path)), saved.tokenizer) for path in (train_path, eval_path)
    )
    counts = np.bincount(train_corpus.tokens, minlength=saved.tokenizer.size) + 1
    examples = MaskedLM().make_evaluation_examples(
        eval_corpus, FeatureConverter(saved.tokenizer, saved.config)
    )
    targets = np.concatenate([example["targets"][example["is_target"]] for example in examples])
    return float(-np.log(counts[targets] / counts.sum()).mean())
