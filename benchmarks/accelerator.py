"""Measures the docs' GPU figures: startup, attention and MLM steps, with baselines.

python -m benchmarks.accelerator

It needs a GPU or TPU. The baselines need torch and transformers, and are skipped on a TPU.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from absl import app, flags

from benchmarks import steps, timing
from benchmarks.attention_table import (
    SCHEMES,
    AttentionBenchmark,
    Result,
    format_results,
    make_random_inputs,
)
from benchmarks.isolation import BaselineProcess
from longseq import hardware
from longseq.attention.probe import AttentionProbe
from longseq.kernels import self_check
from longseq.models.config import SIZES, ModelConfig

_ALL_PARTS = ["startup", "check", "attention", "steps"]
_PARTS = flags.DEFINE_multi_enum("part", _ALL_PARTS, _ALL_PARTS, "Repeat the flag for several.")
_LENGTHS = flags.DEFINE_list(
    "lengths", "4096,16384,65536", "Sequence lengths. Steps use the first."
)
# With fewer tokens per call, launch overhead would dominate.
_TOKENS = flags.DEFINE_integer("tokens", 65536, "Tokens per timed attention call.")
_SCHEMES = flags.DEFINE_list(
    "schemes", "bigbird,combiner_fixed,cluster_former,etc", "Schemes to time."
)
_MODELS = flags.DEFINE_list("models", list(steps.MODELS), "Models whose steps are timed.")
_SIZE = flags.DEFINE_enum("size", "base", SIZES, "The size of those models.")
_BATCH = flags.DEFINE_integer("batch_size", 8, "Sequences in a step.")
_PEERS = flags.DEFINE_bool("peers", True, "Time the PyTorch baselines too, except on a TPU.")
_TIMEOUT = flags.DEFINE_float("peer_timeout", 240, "Compilation timeout for baselines, in seconds.")
_TIMING_TIMEOUT = 30
# Dense attention and Transformers take too long or too much memory beyond this length.
_MAX_QUADRATIC_LENGTH = 16384


def measure_startup_seconds(length: int) -> float:
    """From `longseq train`, with empty caches, to the log line of its first step."""
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, "text.txt")
        data.write_text("\n".join(topics.values()), encoding="utf-8")
        overrides = {
            "data.train": data,
            "data.tokenizer": "bytes",
            "model.vocab_size": SIZES[_SIZE.value]["vocab_size"],
            "model.max_length": length,
            "train.batch_size": _BATCH.value,
            "train.log_every": 1,
            "mesh.data": 1,
        }
        command = [sys.executable, "-m", "longseq", "train", f"--workdir={directory}/run"]
        command += [f"--config=mlm:bigbird,{_SIZE.value}"]
        command += [f"--config.{key}={value}" for key, value in overrides.items()]
        environment = os.environ | {
            "LONGSEQ_CACHE": directory,
            "JAX_COMPILATION_CACHE_DIR": directory,
        }
        started = time.perf_counter()
        with subprocess.Popen(
            command, env=environment, stderr=subprocess.PIPE, text=True
        ) as process:
            for line in process.stderr or ():
                print(f"{time.perf_counter() - started:5.1f} s  {line}", end="", file=sys.stderr)
                if line.startswith("step 1/"):
                    process.kill()
                    return time.perf_counter() - started
    raise SystemExit("longseq train ended before its first step")


def check_backend(model: ModelConfig) -> None:
    """Checks the backend that `model` resolved to, which must be the fused one."""
    if model.backend != hardware.get_target_device()[0]:
        raise SystemExit(f"'auto' fell back to {model.backend!r}. Omit --part=check to time that")
    probes = {
        name: AttentionProbe(SCHEMES[name](model.max_length), False, model.dtype, model.head_dim)
        for name in (*_SCHEMES.value, "dense")
    }
    with ThreadPoolExecutor() as threads:
        measure = functools.partial(self_check.measure_error, model.kernel)
        errors = dict(zip(probes, threads.map(measure, probes.values()), strict=True))
    for name, error in errors.items():
        print(f"- {name}: relative error {error:.2%} against the backend 'xla'", flush=True)
    if not all(error <= self_check.MAX_RELATIVE_ERROR for error in errors.values()):
        raise SystemExit(f"A relative error is above {self_check.MAX_RELATIVE_ERROR}")


def create_attention_baseline(
    name: str, lengths: list[int], tokens: int
) -> dict[Any, timing.BenchmarkFn]:
    from benchmarks import attention_peers

    jobs = {}
    for length in lengths:
        inputs = make_random_inputs(length, "bfloat16", max(tokens // length, 1))
        for key, job in attention_peers.create_jobs(name, inputs, causal=False).items():
            jobs[length, *key] = job
    return jobs


def create_step_baseline(
    name: str, model: ModelConfig, batch_size: int
) -> dict[Any, timing.BenchmarkFn]:
    from benchmarks import compiled_peer, step_peers

    if name == "compiled PyTorch":
        return {name: compiled_peer.create_step(model, batch_size)}
    shape = model.num_layers, model.width, model.max_length, batch_size
    return {name: step_peers.create_torch_step("bigbird", *shape, use_bfloat16=True)}


def start_baselines(
    lengths: list[int], model: ModelConfig
) -> dict[tuple[str, str], BaselineProcess]:
    """Returns the baseline processes, keyed by (part, name)."""
    short_lengths = [x for x in lengths if x <= _MAX_QUADRATIC_LENGTH]
    attention = {"FlexAttention": lengths, "dense": short_lengths, "Transformers": lengths[:1]}
    factories = {
        ("attention", name): functools.partial(create_attention_baseline, name, x, _TOKENS.value)
        for name, x in attention.items()
    } | {
        ("steps", name): functools.partial(create_step_baseline, name, model, _BATCH.value)
        for name in ("compiled PyTorch", "Transformers' BigBird")
    }
    return {key: BaselineProcess(x) for key, x in factories.items() if key[0] in _PARTS.value}


def format_steps(seconds: dict[str, float], flops: dict[str, float], peak_flops: float) -> str:
    """`flops` has the keys of longseq steps. The other keys of `seconds` are baselines."""
    rows = []
    for name, elapsed in seconds.items():
        rows.append({"MLM step": name, "time, ms": f"{elapsed * 1e3:.1f}"})
        if name in flops:
            rows[-1]["MFU"] = f"{flops[name] / elapsed / peak_flops:.1%}"
        if name == "bigbird":
            baselines = (baseline for baseline in seconds if baseline not in flops)
            rows[-1] |= {
                f"vs {baseline}": f"{seconds[baseline] / elapsed:.2f}x" for baseline in baselines
            }
    return timing.format_markdown_table(rows)


def main(_: list[str]) -> None:
    os.environ.setdefault(
        "XLA_PYTHON_CLIENT_PREALLOCATE", "false"
    )  # The baselines need memory too.
    started, parts, lengths = time.perf_counter(), _PARTS.value, list(map(int, _LENGTHS.value))
    has_baselines = _PEERS.value and hardware.get_target_device()[0] != "tpu"
    packages = [x for x in ("torch", "transformers") if has_baselines and find_spec(x)]
    print(f"{timing.describe_machine(*packages)}\n", flush=True)
    if "startup" in parts:
        print(f"First step after {measure_startup_seconds(lengths[0]):.0f} s\n", flush=True)
    sizes: dict[str, Any] = SIZES[_SIZE.value] | {"max_length": lengths[0]}
    baselines = start_baselines(lengths, ModelConfig(**sizes)) if has_baselines else {}
    deadline = time.perf_counter() + _TIMEOUT.value
    model = ModelConfig(**sizes).resolve_backend(causal=False)
    print(f"{model.dtype}, backend {model.backend!r}\n", flush=True)
    if "check" in parts:
        check_backend(model)

    # All programs compile concurrently, and timing starts after the last compilation.
    options = False, False, 0, _MAX_QUADRATIC_LENGTH, model.dtype
    cases = [
        (AttentionBenchmark(_SCHEMES.value, *options, tokens=_TOKENS.value), x) for x in lengths
    ]
    cases.append(
        (AttentionBenchmark(_SCHEMES.value[:1], *options, ["xla"], _TOKENS.value), lengths[0])
    )
    cases = cases if "attention" in parts else []
    models = {x: ModelConfig(**sizes | steps.MODELS[x]) for x in _MODELS.value if "steps" in parts}
    with ThreadPoolExecutor() as threads:
        step_futures = {
            k: threads.submit(steps.create_mlm_step, x, _BATCH.value) for k, x in models.items()
        }
        programs = list(threads.map(lambda x: x[0].compile_jobs(x[1]), cases))
    for baseline in baselines.values():
        baseline.wait_until_ready(deadline - time.perf_counter())

    results = [
        x
        for p in programs
        for x in p.to_results(timing.measure_queued_seconds(p.create_benchmark_fns()))
    ]
    step_seconds = timing.measure_queued_seconds(
        {k: x.result()[0] for k, x in step_futures.items()}
    )
    for (part, name), baseline in baselines.items():
        seconds = baseline.measure_seconds(_TIMING_TIMEOUT)
        if baseline.failure:
            print(f"The {part} baseline {name} {baseline.failure}")
        if part == "steps":
            step_seconds |= seconds
        else:
            results += [Result._make([*key, x, None, None]) for key, x in seconds.items()]
    peak_flops = hardware.get_peak_flops(1, model.dtype)
    if results:
        print(f"\n{format_results(results, peak_flops)}")
    if step_seconds:
        flops = {name: x.result()[1] for name, x in step_futures.items()}
        print(f"\n{format_steps(step_seconds, flops, peak_flops)}")
    print(f"\nFinished in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    app.run(main)
