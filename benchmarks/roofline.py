"""Estimates H100 run times without a GPU, from the HLO that XLA compiles. It needs the cuda extra.

python -m benchmarks.roofline [--models=bigbird,etc] [--top=20]
python -m benchmarks.roofline --hlo=FILE    # from `longseq plan --compile --hlo_output=FILE`

A cuBLAS matmul costs its FLOPs or its bytes, whichever takes longer, and any other kernel its
bytes. That is only a lower bound for Mosaic and cuDNN kernels. Collectives are not counted.
"""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import app, flags
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import attention_table, steps, timing
from longseq import hardware
from longseq.attention import BigBird
from longseq.models.config import SIZES, ModelConfig
from longseq.planning import compile_only, plan

_PACKED = flags.DEFINE_bool("packed", False, "Pack documents, where the scheme supports it.")
_MODELS = flags.DEFINE_list("models", list(steps.MODELS), "Base MLM steps at batch 8 x 4,096.")
_BACKENDS = flags.DEFINE_list("backends", "", "BigBird attention at 16 x 4,096, with its VJP.")
_TOPOLOGY = flags.DEFINE_string(
    "topology", "h100-1", "Compilation target. Rates are always an H100's."
)
_HLO = flags.DEFINE_string("hlo", None, "HLO file to estimate in place of --models.")
_TOP = flags.DEFINE_integer("top", 0, "Also list this many of the slowest memory-bound kernels.")

# Sustained H100 rates, which are below the datasheet's peaks.
_BFLOAT16_FLOPS, _OTHER_FLOPS, _BYTES_PER_SECOND, _LAUNCH_SECONDS = 700e12, 350e12, 2.7e12, 2e-6
_CATEGORIES = "matmul", "memory-bound", "custom kernel"
_UNCOUNTED = re.compile(
    "parameter|constant|tuple|get-tuple-element|bitcast|fusion-done"
    "|(all|collective|async)-.*|reduce-scatter.*"
)


@dataclasses.dataclass(frozen=True)
class Instruction:
    result_type: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def arrays(self) -> list[tuple[str, list[int]]]:
        """The dtype and shape of each array in the result."""
        matches = re.findall(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]", self.result_type)
        return [(dtype, list(map(int, re.findall(r"\d+", shape)))) for dtype, shape in matches]

    @property
    def byte_count(self) -> int:
        return sum(_count_array_bytes(*array) for array in self.arrays)

    def get_attribute(self, pattern: str) -> str | None:
        return match[1] if (match := re.search(pattern, self.attributes)) else None


_Computation = dict[str, Instruction]


class KernelCost(NamedTuple):
    category: str
    label: str
    seconds: float


def _count_array_bytes(dtype: str, shape: list[int]) -> int:
    return math.prod(shape) * int(re.sub(r"\D", "", dtype) or 8) // 8


def parse_module(hlo: str) -> dict[str, _Computation]:
    """Returns the computations by name, with the entry computation as "ENTRY"."""
    module = {}
    for is_entry, name, body in re.findall(
        r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S
    ):
        lines = re.findall(
            r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(, .*|)$", body, re.M
        )
        module["ENTRY" if is_entry else name] = {
            key: Instruction(result_type, opcode, re.findall(r"%([^\s,]+)", operands), attributes)
            for key, result_type, opcode, operands, attributes in lines
        }
    return module


def count_fusion_bytes(body: _Computation) -> int:
    """A parameter that is only sliced costs its slices, and one updated in place its updates."""
    total = list(body.values())[-1].byte_count
    for name, parameter in ((k, x) for k, x in body.items() if x.opcode == "parameter"):
        views = {name} | {
            k for k, x in body.items() if x.opcode == "bitcast" and name in x.operands
        }
        users = [x for k, x in body.items() if k not in views and views.intersection(x.operands)]
        opcodes = {x.opcode if x.operands[0] in views else "other" for x in users}
        if opcodes <= {"slice", "dynamic-slice", "gather"}:
            total += min(parameter.byte_count, sum(x.byte_count for x in users))
        elif opcodes <= {"dynamic-update-slice", "scatter"}:
            updates = (x.operands[-1] if x.opcode == "scatter" else x.operands[1] for x in users)
            total += sum(body[update].byte_count for update in updates) - parameter.byte_count
        else:
            total += parameter.byte_count
    return max(total, 0)


def estimate_kernels(module: dict[str, _Computation], name: str = "ENTRY") -> Iterator[KernelCost]:
    computation = module[name]
    for op in computation.values():
        callee = op.get_attribute(r"(?:body|to_apply|calls)=%([^\s,]+)") or ""
        if op.opcode in ("while", "call"):
            trip_count = int(op.get_attribute(r'known_trip_count":\{"n":"(\d+)') or 1)
            yield from list(estimate_kernels(module, callee)) * trip_count
        elif "dynamic_slice_fusion" in op.attributes:  # A custom call that reads slices in place.
            yield from (x for x in estimate_kernels(module, callee) if x.category != "memory-bound")
        elif not _UNCOUNTED.fullmatch(op.opcode):
            yield _estimate_kernel(op, [computation[x] for x in op.operands], module.get(callee))


def _estimate_kernel(
    op: Instruction, operands: list[Instruction], body: _Computation | None
) -> KernelCost:
    category, compute_seconds = "memory-bound", 0.0
    byte_count = sum(x.byte_count for x in (op, *operands))
    if body and op.opcode.startswith("fusion"):
        byte_count = count_fusion_bytes(body)
    elif "__cublas" in op.attributes:
        category, (dtype, left_shape) = "matmul", operands[0].arrays[0]
        axes = re.findall(r"\d+", op.get_attribute(r'lhs_contracting_dimensions":\[(.*?)\]') or "")
        flops = 2 * math.prod(op.arrays[0][1]) * math.prod(left_shape[int(x)] for x in axes)
        compute_seconds = flops / (_BFLOAT16_FLOPS if dtype == "bf16" else _OTHER_FLOPS)
        byte_count -= sum(
            _count_array_bytes(*x) for x in op.arrays[1:] if x[0] == "s8"
        )  # Workspace.
    elif re.search("mosaic_gpu|__cudnn", op.attributes):
        category = "custom kernel"
    source = (op.get_attribute('op_name="([^"]*)"') or op.opcode)[-50:]
    seconds = max(compute_seconds, byte_count / _BYTES_PER_SECOND) + _LAUNCH_SECONDS
    return KernelCost(category, f"{source} -> {op.arrays[-1:]}", seconds)


def compile_step(name: str, topology: hardware.Topology) -> Any:
    model = ModelConfig(
        **SIZES["base"] | steps.MODELS[name], dtype=topology.device_spec.default_dtype
    )
    return plan.compile_step(steps.make_mlm_config(model, 8, _PACKED.value), topology)


def compile_attention(backend: str, topology: hardware.Topology) -> Any:
    mesh = Mesh(compile_only.create_devices(topology)[:1], "only")
    x = jax.ShapeDtypeStruct(
        (16, 4096, 12, 64), "bfloat16", sharding=NamedSharding(mesh, PartitionSpec())
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        function = functools.partial(
            attention_table.run_forward_backward, BigBird(), False, None, backend
        )
        jitted = jax.jit(function, compiler_options=hardware.get_compiler_options())
    return plan.compile_for_mesh(jitted, mesh, x, x, x, x)


def summarize_program(name: str, hlo: str) -> dict[str, str]:
    by_category: dict[str, float] = dict.fromkeys(_CATEGORIES, 0)
    by_label: dict[str, float] = collections.defaultdict(float)
    for category, label, seconds in estimate_kernels(parse_module(hlo)):
        by_category[category] += seconds
        by_label[label] += seconds * (category == "memory-bound")
    for label in sorted(by_label, key=by_label.__getitem__, reverse=True)[: _TOP.value]:
        print(f"{name}: {by_label[label] * 1e3:.2f} ms  {label}")
    by_category["total"] = sum(by_category.values())
    return {"estimate": name} | {f"{k}, ms": f"{x * 1e3:.1f}" for k, x in by_category.items()}


def main(_: list[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    if _HLO.value:
        rows = [summarize_program(_HLO.value, Path(_HLO.value).read_text(encoding="utf-8"))]
    else:
        topology, rows = hardware.Topology.from_name(_TOPOLOGY.value), []
        programs: list[Any] = [(f"{x} step", compile_step, x) for x in _MODELS.value]
        programs += [(f"attention, {x}", compile_attention, x) for x in _BACKENDS.value]
        for label, compile_program, name in programs:
            compiled = compile_program(name, topology)
            temp = {"temp, GB": f"{compiled.memory_analysis().temp_size_in_bytes / 1e9:.1f}"}
            rows.append(summarize_program(label, compiled.as_text()) | temp)
    print(timing.format_markdown_table(rows))


if __name__ == "__main__":
    app.run(main)
