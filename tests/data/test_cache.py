import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from longseq.data.cache import get_cache_root, get_cached_directory
from longseq.errors import UserError

KILLED_BUILD = """
import os, signal
from longseq.data.cache import get_cached_directory

def build(directory):
    (directory / "incomplete").write_text("ha")
    os.kill(os.getpid(), signal.SIGKILL)

get_cached_directory("entries", "key", build)
"""


def build_entry(directory):
    (directory / "complete").write_text("complete")


def test_cache_root_follows_environment(monkeypatch, cache_directory):
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert get_cache_root() == cache_directory
    monkeypatch.delenv("LONGSEQ_CACHE")
    assert get_cache_root() == Path("/xdg/longseq")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert get_cache_root() == Path.home() / ".cache/longseq"


@pytest.mark.parametrize("next_key", ["key", "another"])
def test_killed_build_is_ignored_and_removed(cache_directory, next_key):
    process = subprocess.run([sys.executable, "-c", KILLED_BUILD], cwd=Path(__file__).parents[2])
    assert process.returncode == -signal.SIGKILL
    assert list(cache_directory.rglob("incomplete"))
    assert (get_cached_directory("entries", next_key, build_entry) / "complete").exists()
    assert not list(cache_directory.rglob("incomplete"))


def test_concurrent_builds_run_once_per_key():
    started, release = threading.Event(), threading.Event()
    builds = []

    def build_blocking(directory):
        builds.append(directory)
        build_entry(directory)
        started.set()
        release.wait(60)

    with ThreadPoolExecutor() as pool:
        results = [
            pool.submit(get_cached_directory, "entries", "key", build_blocking) for _ in range(3)
        ]
        started.wait(60)
        get_cached_directory("entries", "another", build_entry)
        release.set()
    assert [(result.result() / "complete").read_text() for result in results] == ["complete"] * 3
    assert len(builds) == 1


def test_unwritable_root_error_names_variable(write_file, monkeypatch):
    monkeypatch.setenv("LONGSEQ_CACHE", write_file("a file", ""))
    with pytest.raises(UserError, match=r"cannot write the cache.*LONGSEQ_CACHE"):
        get_cached_directory("entries", "key", build_entry)
