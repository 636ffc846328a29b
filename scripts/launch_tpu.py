"""Runs a longseq command on every host of a Cloud TPU, which must have longseq installed.

python scripts/launch_tpu.py --tpu=NAME --zone=ZONE [--dry_run] -- train --config=... --workdir=gs://...
"""

import os
import shlex

from absl import app, flags

_TPU = flags.DEFINE_string("tpu", None, "The TPU's name, or the queued resource's.", required=True)
_ZONE = flags.DEFINE_string("zone", None, "The TPU's zone.", required=True)
_PROJECT = flags.DEFINE_string(
    "project", None, "Project ID. Defaults to gcloud's configured project."
)
_MULTISLICE = flags.DEFINE_bool(
    "multislice", False, "--tpu is a queued resource of several slices."
)
_PYTHON = flags.DEFINE_string("python", "python3", "The hosts' interpreter.")
_CACHE = flags.DEFINE_string("cache", None, "gs:// directory for the shared token cache.")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "Print the command without running it.")


def main(argv: list[str]) -> None:
    if len(argv) < 2:
        raise app.UsageError("Expected a longseq command after --.")
    cache = ["env", f"LONGSEQ_CACHE={_CACHE.value}"] if _CACHE.value else []
    remote = [*cache, _PYTHON.value, "-m", "longseq", *argv[1:], "--distributed"]
    group = "queued-resources" if _MULTISLICE.value else "tpu-vm"
    command = ["gcloud", "compute", "tpus", group, "ssh", _TPU.value, f"--zone={_ZONE.value}"]
    command += [f"--project={_PROJECT.value}"] if _PROJECT.value else []
    command += ["--node=all"] if _MULTISLICE.value else []
    # With a TTY, a lost connection sends SIGHUP to the hosts, which checkpoint and exit.
    command += ["--worker=all", "--ssh-flag=-tt", f"--command={shlex.join(remote)}"]
    if _DRY_RUN.value:
        print(shlex.join(command))
    else:
        os.execvp(command[0], command)


if __name__ == "__main__":
    app.run(main)
