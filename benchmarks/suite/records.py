"""Time and memory to convert one record of 1 or 10 million characters to training examples."""

import csv
import itertools
from collections.abc import Iterator

from benchmarks import timing
from benchmarks.suite.bench import ResultRow, SuiteContext, time_call
from longseq.data.record import MAX_RECORD_CHARACTERS
from longseq.data.records import DataSource, read_records
from longseq.data.tokenizers.vocabulary import train_tokenizer
from longseq.errors import UserError

_BOOK_CHARACTERS = 10**6
_READ_SCRIPT = """
import resource, sys, time
from longseq.data.records import DataSource
from longseq.data.tokenizers.vocabulary import load_tokenizer
from longseq.models.config import SIZES, ModelConfig
from longseq.tasks import TASKS
from longseq.tasks.features import FeatureConverter
from longseq import multihost
options = {"labels": ("book", "other")} if sys.argv[1] == "classification" else {}
task = TASKS[sys.argv[1]](**options)
model, _ = ModelConfig(**SIZES["base"]), multihost.get_process_index()
features = FeatureConverter(load_tokenizer(sys.argv[3]), model)
before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
dataset = task.read_dataset(DataSource(sys.argv[2]), features.tokenizer)
task.make_training_examples(dataset, features, 0)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def _measure_read(context: SuiteContext, task: str, characters: int) -> tuple[float, str]:
    text = "".join(context.documents)
    text = (text * -(-characters // len(text)))[:characters].replace("\n", "\r\n")
    record = {
        "qa": {"question": "Who?", "context": text, "answers": "the"},
        "summarization": {"document": text, "summary": "A book."},
    }.get(task, {"text": text, "label": "book"})
    if task == "classification":
        with (path := context.directory / "book.csv").open(
            "w", encoding="utf-8", newline=""
        ) as file:
            csv.writer(file).writerows([record, record.values()])
    else:
        path = context.write_jsonl("book.jsonl", [record])
    cost = timing.run_python(
        "-c", _READ_SCRIPT, task, str(path), str(context.directory / "tokenizer")
    )
    seconds, kilobytes = cost.output.split()
    return float(seconds), f"{int(kilobytes) / 1e3:.0f} MB"


def _check_rejection(path: str) -> str:
    try:
        return f"{len(list(read_records(path)))} record, not rejected"
    except UserError:
        return "rejected"


def benchmark_records(context: SuiteContext) -> Iterator[ResultRow]:
    train_tokenizer(DataSource(str(context.corpus_path)), 16_384).save(
        context.directory / "tokenizer"
    )
    for task in "mlm", "qa", "summarization", "classification":
        (short_seconds, short_memory), (long_seconds, long_memory) = (
            _measure_read(context, task, n * _BOOK_CHARACTERS) for n in (1, 10)
        )
        input_description, note = (
            f"{10 * _BOOK_CHARACTERS:,} characters",
            f"{long_memory} against {short_memory}",
        )
        yield ResultRow(
            f"read one record, {task}",
            input_description,
            long_seconds,
            "10 records of 1/10 the length",
            10 * short_seconds,
            note,
        )
    with (path := context.directory / "oversized.jsonl").open("w") as file:
        file.writelines(
            ['{"text": "', *itertools.repeat("word " * 2**18, MAX_RECORD_CHARACTERS >> 18)]
        )
    seconds, note = time_call(lambda: _check_rejection(str(path)))
    yield ResultRow("read one record", "five times the limit", seconds, note=note)
