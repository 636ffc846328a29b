"""Registers tasks and schemes from other packages. A model directory holds only their names."""

import dataclasses
import functools
import importlib
import importlib.metadata
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from longseq import settings
from longseq.attention import SCHEMES, Scheme
from longseq.errors import UserError
from longseq.models.schemes import ADAPTERS, SchemeAdapter
from longseq.tasks import TASKS, Task

_BUILTIN_CLASSES = frozenset({*TASKS.values(), *SCHEMES.values()})

_TaskT = TypeVar("_TaskT", bound=type[Task])
_SchemeT = TypeVar("_SchemeT", bound=type[Scheme])


def register_task(task: _TaskT) -> _TaskT:
    """Makes a frozen dataclass that subclasses `Task` available as its `name`."""
    _register_class(TASKS, Task, task)
    return task


def register_scheme(scheme: _SchemeT, adapter: type[SchemeAdapter] | None = None) -> _SchemeT:
    """As `register_task`. A scheme with parameters, features or a layout needs an `adapter`."""
    _register_class(SCHEMES, Scheme, scheme)
    if adapter:
        ADAPTERS.insert(0, adapter)
    return scheme


def _register_class(registry: dict[str, Any], base: type, cls: Any) -> None:
    if not (isinstance(cls, type) and issubclass(cls, base) and dataclasses.is_dataclass(cls)):
        raise UserError(f"{cls!r} must be a frozen dataclass that subclasses {base.__name__}")
    name: Any = getattr(cls, "name", None)
    if not isinstance(name, str) or registry.get(name) in _BUILTIN_CLASSES:
        raise UserError(
            f"{cls.__name__}.name must be a name that no built-in {base.__name__} has, got {name!r}"
        )
    field_types = settings.get_field_types(cls)
    for other in (x for x in registry.values() if x.name != name):
        for key, expected in settings.get_field_types(other).items():
            if field_types.get(key, expected) is not expected:
                raise UserError(
                    f"{cls.__name__}.{key} must be of type {expected.__name__} or be renamed, "
                    f"since {other.name!r} has that config key"
                )
    registry[name] = cls


@functools.cache
def load_entry_points() -> None:
    """Registers the classes in the groups `longseq.tasks` and `longseq.schemes`."""
    entry_points = importlib.metadata.entry_points()
    groups: dict[str, Any] = {"longseq.tasks": register_task, "longseq.schemes": register_scheme}
    for group, register in groups.items():
        for entry_point in entry_points.select(group=group):
            try:
                register(entry_point.load())
            except Exception as error:  # A plugin is arbitrary user code.
                raise UserError(
                    f"cannot load the entry point {entry_point.value} of {group}: {error!r}"
                ) from error


def run_python_file(path: Path, extends_import_path: bool = True) -> dict[str, Any]:
    """Returns the file's globals. As for any script, it can import the modules beside it."""
    sys.path += [str(path.parent.resolve())] * extends_import_path
    return runpy.run_path(str(path))


def load_plugin(name: str) -> None:
    """Runs the Python file or imports the module `name`, which registers its classes."""
    try:
        if name.endswith(".py"):
            run_python_file(Path(name).expanduser())
        else:
            importlib.import_module(name)
    except Exception as error:
        raise UserError(f"cannot load --plugin={name}: {error!r}") from None


def require_registered(task: Mapping[str, Any], model: Mapping[str, Any]) -> None:
    """Raises UserError if a stored task or model config names an unknown class."""
    schemes = filter(None, [model["attention"], *model.get("layer_attention", ())])
    names: list[tuple[str, str, Any]] = [
        ("task", task["name"], TASKS),
        *(("scheme", x["scheme"], SCHEMES) for x in schemes),
    ]
    for kind, name, registry in names:
        if name not in registry:
            load_entry_points()
        if name not in registry:
            raise UserError(
                f"the {kind} {name!r} is not registered. Install its package, or pass the file "
                "or module that registers it as --plugin"
            )
