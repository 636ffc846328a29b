"""Loads the built-in config, Python file or JSON file that `--config` names."""

import importlib.resources
import inspect
import json
import traceback
from pathlib import Path

from ml_collections import ConfigDict

from longseq import settings, storage
from longseq.config.template import task_config, update_config
from longseq.errors import UserError
from longseq.plugins import load_entry_points, run_python_file
from longseq.tasks import TASKS
from longseq.train.config import PACKING_KEYS


def list_builtin_configs() -> dict[str, Path]:
    files = sorted(
        Path(str(file)) for file in importlib.resources.files("longseq_configs").iterdir()
    )
    return {f.stem: f for f in files if f.suffix == ".py" and not f.stem.startswith("_")}


def read_config(reference: str) -> ConfigDict:
    """Reads NAME[:OPTIONS], FILE.py[:OPTIONS], or the config.json of a run."""
    name, colon, options = reference.rpartition(":")
    if not colon or storage.resolve_path(reference).is_file() or options.startswith("//"):
        name, options = reference, ""
    builtin_configs = list_builtin_configs()
    load_entry_points()
    if name in TASKS and name not in builtin_configs:
        return task_config(name, options)
    path = builtin_configs.get(name, storage.resolve_path(name))
    if not path.is_file():
        raise UserError(
            f"--config={name} is neither a file nor one of {', '.join(builtin_configs)}"
        )
    try:
        if path.suffix.lower() == ".json":
            values = json.loads(path.read_bytes())
            # Only a run's config has every key. An earlier one lacks those of packing.
            is_run_config = {"seed", "init_from", "mesh", "data"} <= values.keys()
            if is_run_config and "text_field" in values["data"]:
                values["data"] = PACKING_KEYS | values["data"]
        else:
            get_config = run_python_file(path, name not in builtin_configs).get("get_config")
            if get_config is None:
                raise UserError(f"{path} defines no get_config function")
            if options and not inspect.signature(get_config).parameters:
                raise UserError(f"--config={name} takes no options, got {options!r}")
            values = (get_config(options) if options else get_config()).to_dict()
        return merge_into_template(values)
    except UserError:
        raise
    except Exception as error:  # A config file is arbitrary user code.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UserError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None


def merge_into_template(values: dict) -> ConfigDict:
    """Merges `values` into the template, so that flags can override every key."""
    config = task_config("mlm")
    known_keys = settings.flatten_dict(config.to_dict())
    flat_values = settings.drop_none(settings.flatten_dict(values))
    for key in flat_values:
        settings.require_known_key(key, known_keys)
    update_config(config, flat_values)
    return config
