"""longseq plan --config=mlm:bigbird,base --topology=v5e-256 [--config.mesh.fsdp=16 ...]

Estimates a run's parameter count, FLOPs, memory and communication, without data or devices.
With --compile it also compiles the step for the topology, and reports XLA's memory analysis.
"""

import contextlib
from typing import Any

from absl import flags

from longseq.cli.config_flag import define_config_flag, read_run_config, split_overrides
from longseq.cli.parsing import parse_flags
from longseq.errors import require
from longseq.outputs import create_output_file


def run(argv: list[str]) -> dict[str, Any]:
    flag_values = flags.FlagValues()
    define_config_flag(flag_values)
    flags.DEFINE_string(
        "topology", "h100-1", "CHIP-COUNT, as in v4-64, v6e-256 or a100-8", flag_values
    )
    flags.DEFINE_bool(
        "compile", False, "compile the step; needs the cuda or tpu extra", flag_values
    )
    flags.DEFINE_string(
        "hlo_output", None, "with --compile: a new file for the optimized HLO", flag_values
    )
    overrides, other_args = split_overrides(argv)
    parse_flags(flag_values, other_args, __doc__, "config")
    require(flag_values.compile or not flag_values.hlo_output, "--hlo_output", "needs --compile")

    import jax

    # Planning must not allocate memory on an attached accelerator.
    jax.config.update("jax_platforms", "cpu")

    from longseq.hardware import Topology
    from longseq.planning.plan import compile_step, plan_run

    topology = Topology.from_name(flag_values.topology)
    config, _ = read_run_config(flag_values.config, overrides, topology.device_spec.default_dtype)
    with contextlib.ExitStack() as stack:
        hlo_path = flag_values.hlo_output and stack.enter_context(
            create_output_file(flag_values.hlo_output)
        )
        compiled = compile_step(config, topology) if flag_values.compile else None
        if compiled and hlo_path:
            hlo_path.write_text(compiled.as_text() or "", encoding="utf-8")
    report = plan_run(config, topology, compiled)
    return {"topology": flag_values.topology, "devices": topology.device_count, **report}
