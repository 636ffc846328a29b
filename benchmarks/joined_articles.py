"""Summarizes pairs of unrelated articles, joined by a space in both orders.

python -m benchmarks.joined_articles --data=PATH --model=MODEL --output=DIRECTORY

A summary's sentence draws on an article if it has two word trigrams that only that article has.
A sentence that draws on both mixes them. The summaries stay in --output, for reading.
"""

import itertools
import json
from pathlib import Path

import regex
from absl import app, flags

from benchmarks import timing
from longseq.data.records import DataSource
from longseq.data.summarization import read_articles, read_summaries

_DATA = flags.DEFINE_string("data", None, "Articles.", required=True)
_MODEL = flags.DEFINE_string("model", None, "A longseq model.", required=True)
_OUTPUT = flags.DEFINE_string("output", None, "Directory that caches predictions.", required=True)
_PAIRS = flags.DEFINE_integer("pairs", 10, "Number of pairs, from the end of --data.")


def list_trigrams(text: str) -> set[tuple[str, ...]]:
    words = regex.findall(r"\w+", text.lower())
    return set(zip(words, words[1:], words[2:], strict=False))


def find_sources(sentence: str, pair: tuple[str, ...]) -> set[int]:
    trigrams, (first, second) = list_trigrams(sentence), map(list_trigrams, pair)
    return {n for n, x in enumerate([first - second, second - first]) if len(trigrams & x) >= 2}


def main(_: list[str]) -> None:
    texts = [article.text for article in read_articles(DataSource(_DATA.value)).examples]
    pairs = list(zip(texts[::2], texts[1::2], strict=False))[-_PAIRS.value :]
    inputs = {
        f"{n}{order}": x[::step]
        for n, x in enumerate(pairs)
        for order, step in (("a", 1), ("b", -1))
    }
    directory = Path(_OUTPUT.value)
    directory.mkdir(parents=True, exist_ok=True)
    data_file, output_file = directory / "pairs.jsonl", directory / "summaries.jsonl"
    records = ({"id": id_, "document": " ".join(pair)} for id_, pair in inputs.items())
    data_file.write_text("".join(json.dumps(record) + "\n" for record in records))
    if not output_file.exists():
        options = f"--model={_MODEL.value}", f"--data={data_file}", f"--output={output_file}"
        timing.run_module("longseq", "predict", *options)
    sources = {
        id_: [
            find_sources(x, inputs[id_]) for x in regex.split(r"(?<=[.!?]['\"]?)\s+|\n+", summary)
        ]
        for id_, summary in read_summaries(str(output_file), inputs).items()
    }
    covers_both = {id_: len(set(itertools.chain(*x))) == 2 for id_, x in sources.items()}
    row = {
        "pairs": len(pairs),
        "covered in both orders": sum(
            covers_both[f"{n}a"] and covers_both[f"{n}b"] for n in range(len(pairs))
        ),
        "summaries that cover both": sum(covers_both.values()),
        "summaries with a mixed sentence": sum({0, 1} in x for x in sources.values()),
    }
    print(timing.format_markdown_table([{name: str(count) for name, count in row.items()}]))


if __name__ == "__main__":
    app.run(main)
