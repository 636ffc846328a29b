"""Submits a longseq command to Slurm, with one process for each GPU.

python scripts/launch_slurm.py --nodes=4 --gpus=8 [--dry_run] -- train --config=... --workdir=...
"""

import os
import shlex
import sys

from absl import app, flags

_NODES = flags.DEFINE_integer("nodes", 1, "Number of nodes.", lower_bound=1)
_GPUS = flags.DEFINE_integer("gpus", 8, "GPUs on each node.", lower_bound=1)
_CPUS = flags.DEFINE_integer("cpus", 8, "Cores for each GPU.", lower_bound=1)
_TIME = flags.DEFINE_string("time", "24:00:00", "The time limit.")
_GRACE = flags.DEFINE_integer("grace", 300, "Seconds before --time at which to send SIGTERM.")
_SBATCH = flags.DEFINE_multi_string("sbatch", [], "Extra option, as in --sbatch=--partition=a.")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "Print the command without running it.")


def main(argv: list[str]) -> None:
    if len(argv) < 2:
        raise app.UsageError("Expected a longseq command after --.")
    cpus = f"--cpus-per-task={_CPUS.value}"  # srun does not always inherit it from sbatch.
    step = ["srun", "--kill-on-bad-exit=1", cpus, sys.executable, "-m", "longseq", *argv[1:]]
    command = [
        *("sbatch", "--job-name=longseq", f"--nodes={_NODES.value}", f"--time={_TIME.value}"),
        # JAX selects a task's GPU by local rank, so all GPUs of a node must be visible to it.
        *(f"--ntasks-per-node={_GPUS.value}", f"--gpus-per-node={_GPUS.value}", cpus),
        *(f"--signal=TERM@{_GRACE.value}", "--requeue", "--open-mode=append", *_SBATCH.value),
        f"--wrap={shlex.join([*step, '--distributed'])}",
    ]
    if _DRY_RUN.value:
        print(shlex.join(command))
    else:
        os.execvp(command[0], command)


if __name__ == "__main__":
    app.run(main)
