import os
import subprocess
import sys

from longseq.cli.runtime import evict_entries

PROGRAM = """
import pathlib, sys
from longseq.cli.runtime import enable_compile_cache
enable_compile_cache(pathlib.Path(sys.argv[1]))
import jax
print(jax.jit(lambda x: x + 1)(1))
"""


def test_truncated_entry_is_replaced(tmp_path):
    def run_program():
        command = [sys.executable, "-c", PROGRAM, tmp_path]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert (result.stdout, result.stderr) == ("2\n", "")

    run_program()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:20])
    run_program()
    assert entry.stat().st_size > 20


def test_eviction_removes_least_recently_used(tmp_path):
    for name, access_time in ("a", 30), ("b", 10), ("c", 20):
        (tmp_path / name).write_bytes(b"1234")
        os.utime(tmp_path / name, (access_time, 0))
    evict_entries(tmp_path, 9)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["a", "c"]
