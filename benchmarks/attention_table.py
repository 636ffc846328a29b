"""Attention's forward and backward times for longseq and its baselines, in interleaved rounds."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from jaxtyping import Array

from benchmarks import timing
from longseq import hardware
from longseq.attention import ETC, BigBird, ClusterFormer, Combiner, Dense, Scheme, attend
from longseq.attention.combiner import PLANS
from longseq.errors import SettingError

HEAD_COUNT, HEAD_DIM = 12, 64


def make_combiner(plan: str, length: int) -> Combiner:
    return Combiner(plan, span=math.isqrt(length), clusters=math.isqrt(length))


# Each scheme's settings at a given length.
SCHEMES: dict[str, Callable[[int], Scheme]] = {
    "bigbird": lambda length: BigBird(),
    "bigbird_official": lambda length: BigBird(pattern="official"),
    **{f"combiner_{plan}": functools.partial(make_combiner, plan) for plan in PLANS},
    "cluster_former": lambda length: ClusterFormer(),
    "cluster_former_windows": lambda length: ClusterFormer(routing="none"),
    "etc": lambda length: ETC(),
    "dense": lambda length: Dense(),
}


class Result(NamedTuple):
    """`flops` and `temp_bytes` are None for baselines."""

    length: int
    name: str
    backward: bool
    seconds: float
    flops: float | None = None
    temp_bytes: int | None = None


def make_random_inputs(
    length: int, dtype: str, batch_size: int = 1, head_count: int = HEAD_COUNT
) -> list[Array]:
    """q, k, v and the output's cotangent."""
    shape = 4, batch_size, length, head_count, HEAD_DIM
    return [
        jnp.asarray(x, dtype) for x in np.random.default_rng(0).standard_normal(shape, np.float32)
    ]


def run_forward_backward(
    scheme: Scheme, causal: bool, mask: Array | None, backend: str, *inputs: Array
) -> tuple[Array, Any]:
    forward = functools.partial(attend, scheme=scheme, causal=causal, mask=mask, backend=backend)
    out, vjp_fn = jax.vjp(forward, *inputs[:3])
    return out, vjp_fn(inputs[3])


class CompiledJobs(NamedTuple):
    """longseq's programs, by name and by whether they include the backward pass."""

    inputs: list[Array]
    programs: dict[tuple[str, bool], Any]
    forward_flops: dict[str, float]

    def create_benchmark_fns(self) -> dict[tuple[str, bool], timing.BenchmarkFn]:
        return {
            key: functools.partial(program, *self.inputs[: 3 + key[1]])
            for key, program in self.programs.items()
        }

    def to_results(self, timings: dict[tuple[str, bool], float]) -> Iterator[Result]:
        for (name, backward), seconds in timings.items():
            result = Result(self.inputs[0].shape[1], name, backward, seconds)
            if name in self.forward_flops:
                temp_bytes = self.programs[name, backward].memory_analysis().temp_size_in_bytes
                # Two matrix products forward, and four more backward.
                flops = self.forward_flops[name] * (1 + 2 * backward)
                result = result._replace(flops=flops, temp_bytes=temp_bytes)
            yield result


@dataclasses.dataclass(frozen=True)
class AttentionBenchmark:
    """Dense attention and Transformers are skipped above `max_quadratic_length` tokens.

    The batch size is `max(tokens // length, 1)`.
    """

    schemes: Sequence[str]
    causal: bool
    include_baselines: bool
    rounds: int
    max_quadratic_length: int
    dtype: str = "float32"
    backends: Sequence[str] = ("auto",)
    tokens: int = 0

    def compile_jobs(self, length: int) -> CompiledJobs:
        batch_size = max(self.tokens // length, 1)
        inputs, lowered, flops = make_random_inputs(length, self.dtype, batch_size), {}, {}
        jit = functools.partial(jax.jit, compiler_options=hardware.get_compiler_options())
        for name, scheme, backend in self._get_cases(length):
            forward = functools.partial(attend, scheme=scheme, causal=self.causal, backend=backend)
            forward_backward = functools.partial(
                run_forward_backward, scheme, self.causal, None, backend
            )
            lowered[name, False] = jit(forward).lower(*inputs[:3])
            lowered[name, True] = jit(forward_backward).lower(*inputs)
            flops[name] = 4 * inputs[0].size * scheme.keys_per_query(length, self.causal)
        with ThreadPoolExecutor() as threads:
            programs = threads.map(lambda x: x.compile(), lowered.values())
            return CompiledJobs(inputs, dict(zip(lowered, programs, strict=True)), flops)

    def measure_length(self, length: int) -> Iterator[Result]:
        logging.info("Timing length %d", length)
        compiled = self.compile_jobs(length)
        jobs = compiled.create_benchmark_fns()
        if self.include_baselines:
            from benchmarks import attention_peers

            quadratic = ["dense"] + ["Transformers"] * (not self.causal)
            for name in [*quadratic * (length <= self.max_quadratic_length), "FlexAttention"]:
                jobs |= attention_peers.create_jobs(name, compiled.inputs, self.causal)
        return compiled.to_results(timing.measure_min_seconds(jobs, self.rounds))

    def _get_cases(self, length: int) -> Iterator[tuple[str, Scheme, str]]:
        for name in self.schemes:
            scheme = SCHEMES[name](length)
            if isinstance(scheme, Dense) and length > self.max_quadratic_length:
                continue
            try:
                if self.causal:
                    scheme.check_causal()
            except SettingError as error:
                logging.warning("Skipping %s: %s", name, error)
                continue
            for backend in self.backends:
                yield f"longseq {name}" + f", {backend}" * (backend != "auto"), scheme, backend


def format_results(results: list[Result], matmul_flops: float) -> str:
    rows = []
    for result in sorted(results, key=lambda x: (x.length, x.backward)):
        row = {
            "length": f"{result.length:,}",
            "pass": "forward + backward" if result.backward else "forward",
            "attention": result.name,
            "time, s": f"{result.seconds:.3g}",
        }
        if result.flops is not None and result.temp_bytes is not None:
            row |= {
                "roofline, s": f"{result.flops / matmul_flops:.3g}",
                "temp, MB": f"{result.temp_bytes / 1e6:.0f}",
            }
            for baseline in results:
                if baseline.flops is None and (baseline.length, baseline.backward) == (
                    result.length,
                    result.backward,
                ):
                    row[f"vs {baseline.name}"] = f"{baseline.seconds / result.seconds:.2f}x"
        rows.append(row)
    return timing.format_markdown_table(rows)
