"""Input pipeline benchmarks: vocabulary training, tokenization and batching."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator

from benchmarks import timing
from benchmarks.suite.bench import ResultRow, SuiteContext, time_call
from longseq.data.batches import create_stream, iterate_batches
from longseq.data.corpus import tokenize_corpus
from longseq.data.documents import CHUNK_CHARACTERS
from longseq.data.records import DataSource
from longseq.data.tokenizers.vocabulary import train_tokenizer
from longseq.models.config import SIZES, ModelConfig
from longseq.tasks import MaskedLM
from longseq.tasks.features import FeatureConverter

_TOKENIZE_SCRIPT = """
import sys, time
from longseq import multihost
from longseq.data.corpus import tokenize_corpus
from longseq.data.records import DataSource
from longseq.data.tokenizers.vocabulary import load_tokenizer
tokenizer, _ = load_tokenizer(sys.argv[2]), multihost.get_process_index()
started = time.perf_counter()
tokenize_corpus(DataSource(sys.argv[1]), tokenizer)
print(time.perf_counter() - started)
"""
_BATCH_COUNT = 100


def benchmark_pipeline(context: SuiteContext) -> Iterator[ResultRow]:
    text = "".join(context.documents)
    seconds, tokenizer = time_call(
        lambda: train_tokenizer(DataSource(str(context.corpus_path)), 16_384)
    )
    yield ResultRow("train a vocabulary", f"{len(text) / 1e6:.1f} MB", seconds)
    tokenizer.save(context.directory / "vocabulary")
    chunks = [text[n : n + CHUNK_CHARACTERS] for n in range(0, len(text), CHUNK_CHARACTERS)]
    lines = "".join(json.dumps({"text": x}) + "\n" for x in context.documents)
    for size in 10**8, 10**9:
        tokenizer_seconds = timing.measure_min_seconds({"": lambda: tokenizer.encode(chunks)}, 3)[
            ""
        ]
        copy_count, path = round(size / len(text)), context.directory / "large.jsonl"
        with path.open("w") as file:
            file.writelines(itertools.repeat(lines, copy_count))
        cost = timing.run_python(
            "-c", _TOKENIZE_SCRIPT, str(path), str(context.directory / "vocabulary")
        )
        input_description, note = f"{size // 10**6:,} MB", f"{cost.peak_bytes / 1e9:.2f} GB"
        yield ResultRow(
            "build the cache",
            input_description,
            float(cost.output),
            "the tokenizer alone",
            tokenizer_seconds * copy_count,
            note,
        )

    features = FeatureConverter(tokenizer, ModelConfig(**SIZES["base"]))
    examples = MaskedLM().make_joined_examples(
        tokenize_corpus(DataSource(str(path)), tokenizer), features, 0
    )

    def consume_batches(start_step: int, batch_count: int) -> int:
        with contextlib.closing(
            iterate_batches(create_stream(examples, 8, 0), 8, start_step)
        ) as stream:
            return sum(int(x["mask"].sum()) for x in itertools.islice(stream, batch_count))

    first_batch_seconds = timing.measure_min_seconds(
        {n: functools.partial(consume_batches, n, 1) for n in (0, 10**6)}, 3
    )
    yield ResultRow(
        "first batch on resuming",
        "step 1,000,000",
        first_batch_seconds[10**6],
        "step 0",
        first_batch_seconds[0],
    )
    seconds, tokens = time_call(lambda: consume_batches(0, _BATCH_COUNT))
    note = f"{tokens / seconds / 1e6:.1f} million tokens a second, on one thread"
    yield ResultRow("masked batches", f"{_BATCH_COUNT} x 8 x 4,096 tokens", seconds, note=note)
