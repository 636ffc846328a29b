"""Times everything before a fine-tuning run's first step, with an empty cache and a full one.

python -m benchmarks.example_cache --data=SQUAD_FILE --tokenizers=DIRECTORY,DIRECTORY

Each record is numbered, so no text repeats. With one paragraph, the cost per record weighs most.
"""

import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks import timing
from longseq.data.parts import BATCH_CHARACTERS, group_rows
from longseq.data.qa.readers import read_questions
from longseq.data.tokenizers.base import Tokenizer
from longseq.data.tokenizers.vocabulary import load_tokenizer

_DATA = flags.DEFINE_string("data", None, "Labelled questions.", required=True)
_TOKENIZERS = flags.DEFINE_list("tokenizers", None, "Tokenizer paths.", required=True)
_MEGABYTES = flags.DEFINE_list("megabytes", ["100", "1000"], "The sizes of the data files.")
_PARAGRAPHS = flags.DEFINE_integer("paragraphs", 1, "Paragraphs in a record.")
_TASKS = flags.DEFINE_list("tasks", ["qa", "summarization", "classification"], "Tasks to time.")

_SAMPLE_PARAGRAPHS = 10_000
_START_SCRIPT = """
import sys, threading, time
import psutil
from longseq.cli.config_flag import read_run_config
from longseq.cli.runtime import tune_malloc
from longseq.train.inputs import prepare_run
from longseq.train.workdir import Workdir
import grain
tune_malloc()
config, _ = read_run_config(sys.argv[1], sys.argv[3:])
peak_bytes = 0
def track_memory():
    global peak_bytes
    while not time.sleep(0.5):
        processes = psutil.Process(), *psutil.Process().children(recursive=True)
        sizes = (x.as_dict(["memory_info"])["memory_info"] for x in processes if x.is_running())
        peak_bytes = max(peak_bytes, sum(x.rss for x in sizes if x))
threading.Thread(target=track_memory, daemon=True).start()
started = time.perf_counter()
stream = prepare_run(config, Workdir(sys.argv[2]), None).sampler.create_stream()
examples = [stream(position) for position in range(config.train.batch_size)]
print(time.perf_counter() - started, peak_bytes)
"""


def iterate_records(task: str) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Yields each record, and the texts in it that are tokenized."""
    questions = read_questions(_DATA.value).questions
    contexts = list(dict.fromkeys(question.context for question in questions))
    for index, question in enumerate(itertools.cycle(questions)):
        others = (contexts[(index + n) % len(contexts)] for n in range(1, _PARAGRAPHS.value))
        text = "\n\n".join([f"{question.context} {index}", *others])
        prompt = f"{question.question} {index}"
        if task == "qa":
            answers = [{"text": text[a:b], "answer_start": a} for a, b in question.spans[:1]]
            fields = {"context": text, "question": prompt, "answers": answers}
        elif task == "summarization":
            fields = {"document": text, "summary": prompt}
        else:
            fields = {"text": text, "label": str(index % 10)}
        yield {"id": f"record-{index}", **fields}, [text, prompt][: 1 + (task != "classification")]


def write_records(task: str, path: Path, byte_count: int) -> int:
    """Returns the number of characters to tokenize."""
    character_count = 0
    with path.open("w") as file:
        for record, texts in iterate_records(task):
            character_count += sum(map(len, texts))
            if (byte_count := byte_count - file.write(json.dumps(record) + "\n")) <= 0:
                break
    return character_count


def measure_tokenizer_rate(task: str, tokenizer: Tokenizer) -> float:
    """Returns characters per second on texts in memory. QA needs character offsets."""
    records = itertools.islice(iterate_records(task), _SAMPLE_PARAGRAPHS // _PARAGRAPHS.value)
    texts = [text for _, record_texts in records for text in record_texts]
    batches = list(group_rows(texts, lambda text: [text], BATCH_CHARACTERS))
    encode = tokenizer.encode_with_offsets if task == "qa" else tokenizer.encode
    encode(batches[0])
    started = time.perf_counter()
    for batch in batches:
        encode(batch)
    return sum(map(len, texts)) / (time.perf_counter() - started)


def measure_start(arguments: tuple[str, ...], cache_directory: str) -> timing.ProcessCost:
    """The time excludes imports. The memory is that of the process and all its workers."""
    cost = timing.run_python(*arguments, LONGSEQ_CACHE=cache_directory)
    seconds, total_bytes = cost.output.split()
    return cost._replace(seconds=float(seconds), peak_bytes=max(cost.peak_bytes, int(total_bytes)))


def main(_: list[str]) -> None:
    print(timing.describe_machine("tokenizers", "sentencepiece"))
    cases = itertools.product(_MEGABYTES.value, _TASKS.value, _TOKENIZERS.value)
    for index, (megabytes, task, tokenizer_path) in enumerate(cases):
        with tempfile.TemporaryDirectory() as directory:
            path, tokenizer = Path(directory, "train.jsonl"), load_tokenizer(tokenizer_path)
            character_count = write_records(task, path, int(float(megabytes) * 1e6))
            rate = measure_tokenizer_rate(task, tokenizer)
            overrides = f"--config.data.train={path}", f"--config.data.tokenizer={tokenizer_path}"
            arguments = "-c", _START_SCRIPT, task, f"{directory}/run", *overrides
            first, second = (measure_start(arguments, f"{directory}/cache") for _ in range(2))
        row = {
            "Task": task,
            "Tokenizer": type(tokenizer).__name__,
            "MB": megabytes,
            "First start, s": f"{first.seconds:.0f}",
            "Of the tokenizer's speed": f"{character_count / rate / first.seconds:.0%}",
            "Peak GB": f"{first.peak_bytes / 1e9:.2f}",
            "Second start, s": f"{second.seconds:.1f}",
            "Its peak GB": f"{second.peak_bytes / 1e9:.2f}",
        }
        print(
            *timing.format_markdown_table([row]).splitlines()[2 * bool(index) :],
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    app.run(main)
