"""Helpers that run a multi-process job on the loopback interface."""

import contextlib
import socket

import pytest

from tests.commands import read_losses, start_cli


@contextlib.contextmanager
def start_processes(*commands, device_count=1, **environment):
    """Starts one process per command, and kills them on exit."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    flags = f"--coordinator=127.0.0.1:{port}", f"--num_processes={len(commands)}"
    environment["JAX_NUM_CPU_DEVICES"] = str(device_count)
    processes = [
        start_cli(*command, *flags, f"--process_id={process_id}", **environment)
        for process_id, command in enumerate(commands)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def run_processes(*commands, exit_code=0, **options):
    """Asserts every process's exit code, and returns each one's (stdout, stderr)."""
    with start_processes(*commands, **options) as processes:
        outputs = [process.communicate(timeout=200) for process in processes]
        assert [process.returncode for process in processes] == [exit_code] * len(commands), outputs
    return outputs


def assert_same_losses(workdir, expected_workdir, step_count=None):
    for actual_record, expected_record in zip(
        read_losses(workdir), read_losses(expected_workdir)[:step_count], strict=True
    ):
        assert actual_record == pytest.approx(expected_record, abs=1e-4)
