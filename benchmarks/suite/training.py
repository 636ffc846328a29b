"""Training steps: against baselines, on short inputs, and at the maximum lengths."""

import dataclasses
import functools
import shutil
from collections.abc import Iterator

import jax

from benchmarks import steps, timing
from benchmarks.suite.bench import SCHEMES, ResultRow, SuiteContext, time_call
from longseq import attention
from longseq.checkpoint import saved_model
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.models import flops
from longseq.models.config import SIZES, ModelConfig
from longseq.planning.plan import make_dummy_batch
from longseq.tasks import MaskedLM

_BASE = ModelConfig(**SIZES["base"])
_BASELINES = {
    "bigbird": "Transformers' BigBird",
    "flax": "Transformers' Flax BigBird",
    "longformer": "Transformers' Longformer",
    "dense": "Transformers' BERT with SDPA",
}
_ENCODE_SCRIPT = "import longseq, sys; longseq.load(sys.argv[1]).encode('a' * int(sys.argv[2]))"


def _make_model_config(scheme: str, layer_count: int, length: int) -> ModelConfig:
    scheme_config = attention.SCHEMES[scheme]()
    return dataclasses.replace(
        _BASE, attention=scheme_config, num_layers=layer_count, max_length=length
    )


def _measure_logged_step(
    context: SuiteContext, scheme: str, layer_count: int, length: int, step_count: int
) -> ResultRow:
    settings = {
        "model.num_layers": layer_count,
        "model.max_length": length,
        "train.steps": step_count,
        "data.join_documents": True,  # The baselines have one document in a sequence.
    }
    cost, log = context.run_training(
        "run", f"mlm:{scheme},base", settings | {"train.batch_size": 1}
    )
    shutil.rmtree(context.directory / "run")
    model = _make_model_config(scheme, layer_count, length)
    roofline_seconds = (
        MaskedLM().estimate_training_flops(model, make_dummy_batch(MaskedLM(), model, 1))
        / context.matmul_flops
    )
    seconds = length / max(record["tokens_per_second"] for record in log)
    input_description, note = (
        f"{layer_count} base layers, {length:,} tokens",
        f"{cost.peak_bytes / 1e9:.1f} GB",
    )
    return ResultRow(
        f"MLM step, {scheme}", input_description, seconds, "roofline", roofline_seconds, note
    )


def benchmark_steps(context: SuiteContext) -> Iterator[ResultRow]:
    longseq_rows = [_measure_logged_step(context, scheme, 4, 4096, 3) for scheme in SCHEMES]
    yield from longseq_rows
    for baseline_key, name in _BASELINES.items():
        if baseline_key != "flax" or context.flax_packages:
            environment = (
                {"PYTHONPATH": context.flax_packages or ""} if baseline_key == "flax" else {}
            )
            cost = timing.run_module(
                "benchmarks.step_peers", baseline_key, "4", "768", "4096", **environment
            )
            note = f"{longseq_rows[0].note} against {cost.peak_bytes / 1e9:.1f} GB"
            yield longseq_rows[0]._replace(
                baseline=name, baseline_seconds=float(cost.output), note=note
            )


def benchmark_short_inputs(context: SuiteContext) -> Iterator[ResultRow]:
    """Six layers include both Cluster-Former layer types. A small vocabulary keeps logits cheap."""
    for length in 128, 512, 1024, 2048:
        batch_size, small_config = (
            max(1024 // length, 1),
            dataclasses.replace(ModelConfig(**SIZES["small"]), max_length=length, vocab_size=512),
        )
        jobs = {
            name: steps.create_mlm_step(
                dataclasses.replace(small_config, attention=attention.SCHEMES[name]()), batch_size
            )[0]
            for name in ("dense", *SCHEMES, "etc")
        }
        seconds = timing.measure_min_seconds(jobs, 2)
        dense_seconds = seconds.pop("dense")
        for name, scheme_seconds in seconds.items():
            yield ResultRow(
                f"MLM step, {name}",
                f"small, {batch_size} x {length:,} tokens",
                scheme_seconds,
                "longseq dense",
                dense_seconds,
            )


def benchmark_compilation(context: SuiteContext) -> Iterator[ResultRow]:
    for scheme in SCHEMES:
        small_config = dataclasses.replace(
            _make_model_config(scheme, 12, 4096), width=128, num_heads=2
        )
        jax.clear_caches()
        deep_seconds, shallow_seconds = (
            time_call(
                functools.partial(
                    steps.create_mlm_step, dataclasses.replace(small_config, num_layers=n), 1
                )
            )[0]
            for n in (48, 12)
        )
        yield ResultRow(
            f"compile, {scheme}", "48 narrow layers", deep_seconds, "12 layers", shallow_seconds
        )


def benchmark_max_length(context: SuiteContext) -> Iterator[ResultRow]:
    yield _measure_logged_step(context, "bigbird", 12, 32_768, 1)
    model, task = _make_model_config("bigbird", 12, 131_072), MaskedLM()
    weights = jax.jit(task.create_abstract_model(model).init_variables)(jax.random.key(0))
    saved_model.save_model(
        context.directory / "long", saved_model.SavedModel(task, model, ByteTokenizer(), weights)
    )
    cost = timing.run_python(
        "-c", _ENCODE_SCRIPT, str(context.directory / "long"), str(model.max_length - 2)
    )
    roofline_seconds, note = (
        flops.estimate_encoder_flops(model, model.max_length) / context.matmul_flops,
        f"{cost.peak_bytes / 1e9:.1f} GB",
    )
    yield ResultRow(
        "load and encode, Python",
        "base, 131,072 tokens",
        cost.seconds,
        "roofline",
        roofline_seconds,
        note,
    )
