"""Each task under each scheme, from the command line and from Python, on a small random model."""

import dataclasses
import functools
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import longseq
from benchmarks import timing
from benchmarks.suite.bench import SCHEMES, ResultRow, SuiteContext, time_call
from longseq import attention
from longseq.checkpoint import saved_model
from longseq.data.records import DataSource
from longseq.data.tokenizers.base import Tokenizer
from longseq.data.tokenizers.vocabulary import train_tokenizer
from longseq.models.config import SIZES, ModelConfig
from longseq.models.flops import (
    estimate_decoder_flops,
    estimate_encoder_flops,
    estimate_logit_flops,
)
from longseq.tasks import CausalLM, Classification, MaskedLM, QuestionAnswering, Summarization, Task

_GENERATED_TOKENS = 32
_TASKS = [
    MaskedLM(),
    CausalLM(),
    QuestionAnswering(),
    Classification(("no", "yes")),
    Summarization(max_tokens=_GENERATED_TOKENS, min_tokens=_GENERATED_TOKENS),
]
_DOCUMENT_COUNT, _MIN_CHARACTERS, _MAX_CHARACTERS = 10, 1_000, 16_000
_QUESTION = "What is asked for?"
_SOURCE = "distilbert/distilroberta-base"
_BASELINE_CONVERSION_SCRIPT = """
import sys, transformers
for kind in transformers.AutoModelForMaskedLM, transformers.AutoTokenizer:
    kind.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def _estimate_model_flops(
    task: Task, model: ModelConfig, tokenizer: Tokenizer, texts: list[str]
) -> float:
    """Returns the model FLOPs for `texts`, excluding padding."""

    def estimate_document_flops(length: int) -> float:
        total = estimate_encoder_flops(model, length, task.causal)
        if isinstance(task, Summarization):
            generated_tokens = _GENERATED_TOKENS * task.beams
            total += estimate_decoder_flops(model, model.num_layers, length, generated_tokens)
            return total + estimate_logit_flops(model, generated_tokens)
        return total + estimate_logit_flops(model, length) * {"mlm": 0.15, "lm": 1}.get(
            task.name, 0
        )

    return sum(estimate_document_flops(len(ids)) for ids in tokenizer.encode(texts))


def _count_cached_programs() -> int:
    return len(list(Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("*")))


def _benchmark_task(
    context: SuiteContext, saved: saved_model.SavedModel, texts: list[str]
) -> Iterator[ResultRow]:
    task, path, output = saved.task, context.directory / "model", context.directory / "output.jsonl"
    shutil.rmtree(path, ignore_errors=True)
    saved_model.save_model(path, saved)
    field = {"qa": "context", "summarization": "document"}.get(task.name, "text")
    question_fields = {"question": _QUESTION} if task.name == "qa" else {}
    data = context.write_jsonl("data.jsonl", [{field: x} | question_fields for x in texts])
    subcommand = "evaluate" if isinstance(task, MaskedLM | CausalLM) else "predict"
    command = [
        "longseq",
        subcommand,
        f"--model={path}",
        f"--data={data}",
        *[f"--output={output}"] * (subcommand == "predict"),
    ]

    def run_command() -> tuple[float, int]:
        output.unlink(missing_ok=True)
        initial_count = _count_cached_programs()
        return timing.run_module(*command).seconds, _count_cached_programs() - initial_count

    (cold_seconds, compiled_count), (warm_seconds, recompiled_count) = run_command(), run_command()
    name = f"{subcommand} {task.name}, {saved.config.attention.name}"
    estimate_flops = functools.partial(_estimate_model_flops, task, saved.config, saved.tokenizer)
    note = f"{cold_seconds:.1f} s cold; programs: {compiled_count} cold, {recompiled_count} warm"
    yield ResultRow(
        name,
        f"command, {len(texts)} documents",
        warm_seconds,
        "roofline",
        estimate_flops(texts) / context.matmul_flops,
        note,
    )

    model, text = longseq.load(path), texts[0]
    calls: dict[str, Any] = {
        "qa": lambda: model.answer(_QUESTION, text),
        "classification": lambda: model.classify(text),
        "summarization": lambda: model.summarize(text),
    }
    single_record_path = context.write_jsonl("one.jsonl", [{"text": text}])
    call = calls.get(task.name, lambda: model.evaluate(single_record_path))
    first_call_seconds, second_call_seconds = time_call(call)[0], time_call(call)[0]
    yield ResultRow(
        name,
        "Python, 1 document",
        second_call_seconds,
        "roofline",
        estimate_flops([text]) / context.matmul_flops,
        f"{first_call_seconds:.1f} s for the first call",
    )


def _benchmark_startup_and_io(context: SuiteContext) -> Iterator[ResultRow]:
    def measure_min_wall_time(*arguments: str) -> float:
        return min(timing.run_python(*arguments).seconds for _ in range(3))

    for arguments in ["--help"], ["train", "--help"]:
        yield ResultRow(
            f"longseq {' '.join(arguments)}",
            "",
            measure_min_wall_time("-m", "longseq", *arguments),
            "Python startup",
            measure_min_wall_time("-c", ""),
        )
    converted, copy = context.directory / "converted", context.directory / "copy"
    baseline_seconds = timing.run_python(
        "-c", _BASELINE_CONVERSION_SCRIPT, _SOURCE, str(context.directory / "peer")
    ).seconds
    convert_cost = timing.run_module(
        "longseq", "convert", f"--source={_SOURCE}", "--attention=bigbird", f"--output={converted}"
    )
    yield ResultRow(
        "convert",
        "distilroberta-base",
        convert_cost.seconds,
        "Transformers' load and save",
        baseline_seconds,
    )
    weights = converted / saved_model.WEIGHTS_FILE
    read_seconds, content = time_call(weights.read_bytes)
    seconds, model = time_call(lambda: longseq.load(converted))
    yield ResultRow("load", "distilroberta-base", seconds, "reading the file", read_seconds)

    def write_file() -> None:
        with (context.directory / "bytes").open("wb") as file:
            file.write(content)
            os.fsync(file.fileno())

    saved = saved_model.SavedModel(model.task, model.config, model.tokenizer, model.weights)
    yield ResultRow(
        "save",
        "distilroberta-base",
        time_call(lambda: saved_model.save_model(copy, saved))[0],
        "writing the file",
        time_call(write_file)[0],
    )


def benchmark_commands(context: SuiteContext) -> Iterator[ResultRow]:
    yield from _benchmark_startup_and_io(context)
    small_config = ModelConfig(**SIZES["small"])
    tokenizer = train_tokenizer(DataSource(str(context.corpus_path)), small_config.vocab_size)
    sizes = np.sort(
        np.random.default_rng(0).integers(_MIN_CHARACTERS, _MAX_CHARACTERS, _DOCUMENT_COUNT)
    )
    sorted_documents = sorted(context.documents, key=len, reverse=True)
    texts = [text[:size] for text, size in zip(sorted_documents, sizes, strict=False)]
    for task, scheme in itertools.product(_TASKS, SCHEMES):
        model = dataclasses.replace(small_config, attention=attention.SCHEMES[scheme]())
        rng = np.random.default_rng(0)
        weights = jax.tree.map(
            lambda x, rng=rng: (0.05 * rng.standard_normal(x.shape, np.float32)).astype(x.dtype),
            task.create_abstract_model(model).shapes,
        )
        yield from _benchmark_task(
            context, saved_model.SavedModel(task, model, tokenizer, weights), texts
        )
