"""Scores and times `longseq predict` end to end. Differences are relative to the first row.

python -m benchmarks.summarization --data=PATH --models=MODEL,MODEL --output=DIRECTORY [--peer=NAME]
"""

import json
from pathlib import Path

import numpy as np
import regex
from absl import app, flags, logging

from benchmarks import timing
from longseq.data.records import DataSource
from longseq.data.summarization import read_articles, read_summaries
from longseq.metrics.rouge import ROUGE_TYPES, compute_document_scores
from longseq.metrics.statistics import compute_interval

_DATA = flags.DEFINE_string("data", None, "Documents with summaries.", required=True)
_MODELS = flags.DEFINE_list(
    "models", None, "longseq models, each with any flags after spaces.", required=True
)
_OUTPUT = flags.DEFINE_string("output", None, "Directory that caches predictions.", required=True)
_PEER = flags.DEFINE_string("peer", None, "Transformers' model, listed as the first row.")
_PEER_BATCHES = flags.DEFINE_list("peer_batch_sizes", ["4"], "Batch sizes for --peer.")
_LEAD = flags.DEFINE_integer("lead", 3, "Sentences in the first-sentences baseline.")


def main(_: list[str]) -> None:
    articles, output_directory = read_articles(DataSource(_DATA.value)), Path(_OUTPUT.value)
    references, commands = articles.get_references(), {}
    output_directory.mkdir(parents=True, exist_ok=True)
    for batch_size in _PEER_BATCHES.value if _PEER.value else ():
        options = f"--model={_PEER.value}", f"--batch_size={batch_size}"
        commands[f"Transformers, batch {batch_size}"] = ["benchmarks.summarization_peer", *options]
    for model, *model_flags in map(str.split, _MODELS.value):
        name = " ".join([Path(model).name, *model_flags])
        commands[name] = ["longseq", "predict", f"--model={model}", *model_flags]
    with (output_directory / f"first {_LEAD.value} sentences.jsonl").open("w") as lead_file:
        for article in articles.examples:
            sentences = regex.split(r"(?<=[.!?])\s+", article.text)[: _LEAD.value]
            print(
                json.dumps({"id": article.id, "prediction": "\n".join(sentences)}), file=lead_file
            )
    rows: list[dict[str, str]] = []
    texts, scores = [], []
    for name in [*commands, Path(lead_file.name).stem]:
        file, cells = output_directory / f"{name}.jsonl", {"model": name}
        if not file.exists():
            cost = timing.run_module(*commands[name], f"--data={_DATA.value}", f"--output={file}")
            cells |= {"seconds": f"{cost.seconds:.0f}", "peak GB": f"{cost.peak_bytes / 1e9:.1f}"}
        texts.append(read_summaries(str(file), references))
        scores.append(compute_document_scores(references, texts[-1]))
        for kind in ROUGE_TYPES:
            cells[kind] = f"{np.mean(scores[-1][kind]):.1f}"
            if differences := list(np.subtract(scores[-1][kind], scores[0][kind])) * (
                len(rows) > 0
            ):
                cells[kind] += " ({:+.1f} to {:+.1f})".format(*compute_interval(differences))
        cells["words"] = f"{np.mean([len(text.split()) for text in texts[-1].values()]):.0f}"
        cells["same text"] = str(len(texts[-1].items() & texts[0].items()))
        logging.info("%s", cells)
        rows.append(cells)
    print(f"{timing.describe_machine('torch', 'transformers')}; {len(references)} documents.\n")
    print(timing.format_markdown_table(rows))


if __name__ == "__main__":
    app.run(main)
