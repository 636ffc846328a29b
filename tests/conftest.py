import importlib.metadata
import json
import os
from pydoc_data.topics import topics

import pytest

# Set before JAX is imported, and inherited by subprocesses. Compilation dominates the test time.
if "CONTRACT_BACKEND" not in os.environ:
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["OMP_NUM_THREADS"] = "1"  # Two test processes share two cores.
# Hub mirrors recommend a timeout so large that it overflows poll() in the hub's HTTP client.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"
if importlib.metadata.version("jax").startswith("0.10."):
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"


@pytest.fixture(scope="session", autouse=True)
def _isolate_caches(tmp_path_factory):
    import jax

    root = tmp_path_factory.mktemp("cache")
    os.environ["LONGSEQ_CACHE"] = str(root)
    jax.config.update("jax_compilation_cache_dir", str(root / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A directory with English text in train.jsonl and eval.jsonl."""
    directory = tmp_path_factory.mktemp("corpus")
    texts = [topics[name][:1500] for name in sorted(topics)]
    for name, split_texts in ("train", texts[:30]), ("eval", texts[30:36]):
        lines = [json.dumps({"text": text}) + "\n" for text in split_texts]
        (directory / f"{name}.jsonl").write_text("".join(lines))
    return directory


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """The workdir of a finished run. Tests must not modify it."""
    from tests.commands import make_train_command, run_cli

    workdir = tmp_path_factory.mktemp("trained")
    run_cli(*make_train_command(corpus, workdir))
    return workdir


@pytest.fixture
def register_backends(monkeypatch, tmp_path):
    """Sets the CPU candidates of backend "auto", in order. Each call clears the probe caches."""
    import logging

    from longseq.kernels import backend, self_check

    def clear_caches():
        self_check._choose_candidate.cache_clear()
        self_check._passes_probe.cache_clear()

    def register(**kernels):
        clear_caches()
        for name, kernel in kernels.items():
            monkeypatch.setitem(backend.BACKENDS, name, kernel)
        monkeypatch.setattr(self_check, "ACCELERATOR_BACKENDS", {"cpu": tuple(kernels)})

    monkeypatch.setattr(self_check, "get_cache_root", lambda: tmp_path / "cache")
    monkeypatch.setattr(logging.getLogger("longseq"), "propagate", True)
    yield register
    clear_caches()
