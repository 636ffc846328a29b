"""Long-sequence pretraining and fine-tuning with sparse attention."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longseq import attention
    from longseq.api import Model, load
    from longseq.plugins import register_scheme, register_task
    from longseq.runs import run_training

__all__ = ["Model", "attention", "load", "register_scheme", "register_task", "run_training"]

_MODULES = {
    **dict.fromkeys(["Model", "load"], "longseq.api"),
    **dict.fromkeys(["register_scheme", "register_task"], "longseq.plugins"),
    "run_training": "longseq.runs",
}


def __getattr__(name: str) -> Any:
    # JAX takes a second to import, which `longseq --help` should not pay.
    if name == "attention":
        return importlib.import_module("longseq.attention")
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'longseq' has no attribute {name!r}")
