"""Draws a seeded sample of summarization data, as flat JSONL.

python -m benchmarks.summarization_sample --data=PATH --documents=20 --output=FILE
"""

import json
from pathlib import Path

import numpy as np
from absl import app, flags

from longseq.data.records import DataSource, read_records
from longseq.data.summarization import read_articles

_DATA = flags.DEFINE_string("data", None, "Any layout, or SumCoT's CNN/DailyMail.", required=True)
_OUTPUT = flags.DEFINE_string("output", None, "A JSONL file.", required=True)
_DOCUMENTS = flags.DEFINE_integer("documents", 20, "Sample size.")


def main(_: list[str]) -> None:
    if news := next(read_records(_DATA.value)).fields.get("cnndm"):
        pairs = [(record["src"], [record["original_summary"]]) for record in news]
    else:
        pairs = [
            (article.text, list(article.references or ()))
            for article in read_articles(DataSource(_DATA.value)).examples
        ]
    with Path(_OUTPUT.value).open("w") as file:
        for i in sorted(np.random.default_rng(0).permutation(len(pairs))[: _DOCUMENTS.value]):
            print(json.dumps({"document": pairs[i][0], "references": pairs[i][1]}), file=file)


if __name__ == "__main__":
    app.run(main)
