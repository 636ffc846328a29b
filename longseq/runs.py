"""Runs a training job from a config."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from longseq import multihost
from longseq.config.files import merge_into_template, read_config
from longseq.config.resolve import resolve_run
from longseq.errors import report_out_of_memory
from longseq.train.inputs import prepare_run
from longseq.train.workdir import Workdir


def run_training(
    config: ConfigDict | str, workdir: str | Path, *, profile_steps: int = 0
) -> dict[str, Any]:
    """Trains or resumes as `longseq train` does, and returns the result that it prints.

    Args:
      config: a config from `task_config`, which is not modified, or a value of `--config`.
      profile_steps: the number of steps to trace, for TensorBoard.
    """
    with report_out_of_memory(is_training=True):
        with multihost.synchronize_errors():
            values = (
                read_config(config)
                if isinstance(config, str)
                else merge_into_template(config.to_dict())
            )
            directory = Workdir(workdir)
            run_config, source = resolve_run(
                values, directory.read_dtype(), directory.read_stored_run()
            )
            inputs = prepare_run(run_config, directory, source)
        from longseq.train.loop import train  # Orbax takes a second to import.

        return train(inputs, directory, profile_steps)
