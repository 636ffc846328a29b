"""Draws a seeded sample of a SQuAD-layout file, as flat JSONL.

python -m benchmarks.qa_sample --data=PATH --questions=100 --output=FILE
"""

import json
from pathlib import Path

import numpy as np
from absl import app, flags

from longseq.data.records import read_records

_DATA = flags.DEFINE_string("data", None, "A file in SQuAD's layout.", required=True)
_OUTPUT = flags.DEFINE_string("output", None, "A JSONL file.", required=True)
_QUESTIONS = flags.DEFINE_integer("questions", 100, "Sample size.")
_PARAGRAPHS = flags.DEFINE_integer("paragraphs", 1, "Consecutive paragraphs in each context.")
_SPLIT = flags.DEFINE_enum("split", "all", ["all", "train", "test"], "Every third article is test.")


def main(_: list[str]) -> None:
    (record,), samples = read_records(_DATA.value), []
    for article_index, article in enumerate(record.fields["data"]):
        if _SPLIT.value not in ("all", "train" if article_index % 3 else "test"):
            continue
        for start in range(0, len(article["paragraphs"]), _PARAGRAPHS.value):
            paragraphs, offset = article["paragraphs"][start : start + _PARAGRAPHS.value], 0
            context = "\n\n".join(paragraph["context"] for paragraph in paragraphs)
            for paragraph in paragraphs:
                for qa in paragraph["qas"]:
                    answers = [
                        x | {"answer_start": x["answer_start"] + offset} for x in qa["answers"]
                    ]
                    fields = {"question": qa["question"], "context": context, "answers": answers}
                    samples.append({"id": qa["id"], **fields})
                offset += len(paragraph["context"]) + 2
    indices = sorted(np.random.default_rng(0).permutation(len(samples))[: _QUESTIONS.value])
    Path(_OUTPUT.value).write_text("".join(json.dumps(samples[i]) + "\n" for i in indices))


if __name__ == "__main__":
    app.run(main)
