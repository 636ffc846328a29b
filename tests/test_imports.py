import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import longseq

# A module or package may import only the entries after it.
IMPORT_ORDER = [
    *("__main__", "__init__", "cli", "runs", "config", "inspection", "api", "planning", "train"),
    *("inference", "checkpoint", "plugins", "tasks", "models", "generation", "metrics"),
    "attention",
    *("kernels", "data", "sharding", "multihost", "hardware", "array_ops", "settings"),
    *("progress", "outputs", "locks", "storage", "errors"),
]
ROOT = Path(longseq.__file__).parent


def list_imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "longseq":
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


def test_imports_follow_layer_order():
    for file in ROOT.rglob("*.py"):
        layer_index = IMPORT_ORDER.index(file.relative_to(ROOT).parts[0].removesuffix(".py"))
        assert [
            package
            for package in list_imported_packages(file)
            if IMPORT_ORDER.index(package) < layer_index
        ] == [], file


def test_modules_have_no_import_cycle():
    """Imports inside functions count too."""
    files = {
        ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for file in ROOT.rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in files:
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in files else node.module for name in submodules}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)


@pytest.mark.parametrize(
    ("module", "forbidden_modules"),
    [
        ("longseq.cli.main", {"jax", "numpy"}),
        (
            "benchmarks.accelerator",
            {
                "orbax",
                "rouge_score",
                "sentencepiece",
                "grain",
                "tensorflow_datasets",
                "ml_collections",
                "torch",
            },
        ),
    ],
)
def test_import_does_not_load_heavy_dependencies(module, forbidden_modules):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded_modules = subprocess.check_output(
        [sys.executable, "-c", program], text=True, cwd=ROOT.parent
    ).split()
    assert not forbidden_modules & set(loaded_modules)
