"""Summaries from Transformers' `generate`, with the checkpoint's generation config.

python -m benchmarks.summarization_peer --model=NAME --data=PATH --output=FILE
"""

import json
from pathlib import Path

from absl import app, flags
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from longseq.data.records import DataSource
from longseq.data.summarization import read_articles

_MODEL = flags.DEFINE_string("model", None, "A hub name or directory.", required=True)
_DATA = flags.DEFINE_string("data", None, "Documents.", required=True)
_OUTPUT = flags.DEFINE_string("output", None, "A JSONL file.", required=True)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 4, "Documents per batch, sorted by length.")


def main(_: list[str]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(_MODEL.value)
    model = AutoModelForSeq2SeqLM.from_pretrained(_MODEL.value).eval()
    articles, lines = (
        sorted(
            read_articles(DataSource(_DATA.value)).examples, key=lambda article: len(article.text)
        ),
        [],
    )
    for batch_start in range(0, len(articles), _BATCH_SIZE.value):
        batch = articles[batch_start : batch_start + _BATCH_SIZE.value]
        inputs = tokenizer(
            [article.text for article in batch],
            truncation=True,
            max_length=model.config.max_position_embeddings,
            padding=True,
            return_tensors="pt",
        )
        for article, ids in zip(batch, model.generate(**inputs), strict=True):
            text = tokenizer.decode(ids, skip_special_tokens=True).strip()
            lines.append(json.dumps({"id": article.id, "prediction": text}) + "\n")
    Path(_OUTPUT.value).write_text("".join(lines))


if __name__ == "__main__":
    app.run(main)
