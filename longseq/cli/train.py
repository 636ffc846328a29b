"""longseq train --config=mlm:bigbird,tiny --workdir=RUN --config.data.train=PATH

Trains a model. The same command resumes a run that was stopped or killed.
--config.KEY=VALUE overrides any key of the config; docs/configuration.md lists them.
"""

from typing import Any

from absl import flags

from longseq.cli.config_flag import apply_overrides, define_config_flag, split_overrides
from longseq.cli.parsing import parse_flags
from longseq.cli.runtime import define_cluster_flags, initialize_distributed


def run(argv: list[str]) -> dict[str, Any]:
    flag_values = flags.FlagValues()
    define_config_flag(flag_values)
    flags.DEFINE_string("workdir", None, "the run directory", flag_values)
    flags.DEFINE_integer(
        "profile_steps", 0, "steps to trace, for TensorBoard", 0, None, flag_values
    )
    define_cluster_flags(flag_values)
    overrides, other_args = split_overrides(argv)
    parse_flags(flag_values, other_args, __doc__, "config", "workdir")
    initialize_distributed(flag_values)

    from longseq import multihost
    from longseq.config.files import read_config
    from longseq.runs import run_training

    with multihost.synchronize_errors():
        config = apply_overrides(read_config(flag_values.config), overrides)
    result = run_training(config, flag_values.workdir, profile_steps=flag_values.profile_steps)
    return result if multihost.is_main_process() else {}
