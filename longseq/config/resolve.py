"""Fills in the defaults of a new or resumed run's config, and validates it.

Resuming must not depend on `init_from` still existing.
"""

import dataclasses
import glob
import logging
from pathlib import Path
from typing import Any, TypeVar

from ml_collections import ConfigDict

from longseq import settings
from longseq.checkpoint.hf.exporting import choose_head_settings
from longseq.checkpoint.saved_model import Source
from longseq.checkpoint.source import open_source
from longseq.checkpoint.warm_start import derive_config
from longseq.config.template import update_config
from longseq.data.tokenizers.vocabulary import BYTES, load_tokenizer
from longseq.errors import UserError, require, require_choice
from longseq.models.config import EXECUTION_KEYS, SIZES, ModelConfig
from longseq.models.schemes import get_adapter_class
from longseq.sharding import MeshConfig
from longseq.tasks import TASKS, Task, build_task
from longseq.train.config import PACKING_KEYS, DataConfig, RunConfig, TrainConfig
from longseq.train.optimizer import LORA_LEARNING_RATE_FACTOR
from longseq.train.workdir import StoredRun

_DEFAULT_SCHEME = "bigbird"
T = TypeVar("T")


def resolve_run(
    config: ConfigDict, default_dtype: str | None = None, stored_run: StoredRun | None = None
) -> tuple[RunConfig, Source | None]:
    """Also returns the `init_from` source. `default_dtype` overrides the device's."""
    config.model.dtype = config.model.dtype or default_dtype
    config.init_from = config.init_from or config.train.distill_from
    if stored_run:
        return _resolve_resumed(config, stored_run)
    source = open_source(config.init_from) if config.init_from else None
    return resolve(config, source), source


def resolve(config: ConfigDict, source: Source | None = None) -> RunConfig:
    """`source` is the model that `config.init_from` names."""
    values = config.to_dict()
    values["train"]["distill_from"] = _make_absolute(values["train"]["distill_from"])
    data = _build_section(DataConfig, "data", values["data"])
    model_values = settings.drop_none(values["model"])
    size = model_values.pop("size", None)
    require_choice("model.size", size or "base", SIZES)
    task = settings.drop_none(values["task"])
    if source is None:
        model = _create_model_config(model_values, size, data)
    else:
        model = derive_config(source.model, model_values, SIZES[size or "base"]["max_length"])
        if issubclass(TASKS.get(task["name"], Task), type(source_task := source.model.task)):
            task = {key: getattr(source_task, key) for key in source_task.inherited_settings} | task
    if task["name"] in TASKS:
        task = choose_head_settings(TASKS[task["name"]], model) | task
    train = settings.drop_none(values["train"])
    message = "replaces train.steps. Unset that with --config.train.steps=None"
    require(not {"steps", "epochs"} <= train.keys(), "train.epochs", message)
    lora_factor = LORA_LEARNING_RATE_FACTOR if train.get("lora_rank") else 1
    train.setdefault("learning_rate", (0.0384 if source else 0.256) / model.width * lora_factor)
    train_config = _build_section(TrainConfig, "train", train)
    paths: Any = {key: _make_absolute(getattr(data, key)) for key in ("train", "eval", "tokenizer")}
    paths["mixture"] = data.mixture and tuple((_make_absolute(x) or x, y) for x, y in data.mixture)
    sections = {
        "task": build_task(task),
        "model": model,
        "data": dataclasses.replace(data, **paths),
        "init_from": _make_absolute(values["init_from"]),
        # `prepare_run` converts epochs to steps, once it has the data.
        "train": train_config if train_config.epochs else train_config.resolve_steps(0),
        "mesh": _build_section(MeshConfig, "mesh", values["mesh"]),
    }
    return settings.from_dict(RunConfig, values | sections)


def _build_section(cls: type[T], name: str, values: dict[str, Any]) -> T:
    with settings.prefix_error_key(name):
        return settings.from_dict(cls, values)


def _create_model_config(
    model_values: dict[str, Any], size: str | None, data: DataConfig
) -> ModelConfig:
    defaults = dict(SIZES[size or "base"])
    require(
        not size or not defaults.keys() <= model_values.keys(),
        "model.size",
        f"is {size!r} but has no effect, since the config sets {', '.join(defaults)}",
    )
    if data.tokenizer:
        defaults["vocab_size"] = load_tokenizer(data.tokenizer).size
    attention = {"scheme": _DEFAULT_SCHEME} | settings.drop_none(model_values["attention"])
    adapter = get_adapter_class(attention["scheme"])
    values = defaults | adapter.model_defaults | model_values
    attention = adapter.get_scheme_defaults(attention, values["max_length"], 0) | attention
    return ModelConfig.from_dict(values | {"attention": attention})


def _make_absolute(path: str | None) -> str | None:
    """Makes existing paths and globs absolute, so a saved config works from any directory."""
    is_path = path and path != BYTES and (Path(path).exists() or glob.glob(path, recursive=True))  # noqa: PTH207
    return str(Path(path).absolute()) if path and is_path else path


# Built-in configs set these keys, but runs of the first release must resume without them.
_KEYS_ADDED_AFTER_FIRST_RELEASE = (
    *("train.bias_correction", "train.parameter_scaling", "train.frozen_params"),
    *("model.dropout_before_norm", "task.first_random_id"),
)

_log = logging.getLogger(__name__)


def _resolve_resumed(config: ConfigDict, run: StoredRun) -> tuple[RunConfig, Source | None]:
    """Reads settings derived from the source or the data from `run`, if they could differ now."""
    source = None
    try:
        source = open_source(config.init_from) if config.init_from else None
    except UserError as error:
        if not run.is_source(config.init_from):
            raise
        _log.info("Resuming without init_from, which cannot be opened: %s", error)
        config.init_from = run.config["init_from"]
    stored_train, stored_data = run.config["train"], PACKING_KEYS | run.config["data"]
    _fill_unset(config.data, {key: stored_data[key] for key in PACKING_KEYS})
    _fill_unset(config.train, {"warmup_steps": stored_train["warmup_steps"]})
    if config.train.epochs is None:
        _fill_unset(config.train, {"steps": stored_train["steps"]})
    is_inherited = config.init_from and (source is None or run.is_first_release)
    if run.is_first_release:
        config.update_from_flattened_dict(dict.fromkeys(_KEYS_ADDED_AFTER_FIRST_RELEASE))
        if run.config["train"]["optimizer"] == "adafactor":
            config.train.weight_decay = run.config["train"]["weight_decay"]
    if (is_inherited or run.is_first_release) and config.task.name == run.config["task"]["name"]:
        legacy_defaults = TASKS[config.task.name].first_release_settings
        _fill_unset(config.task, {**legacy_defaults, **run.config["task"]})
    if not is_inherited:
        return resolve(config, source), source
    model = {key: value for key, value in run.config["model"].items() if key not in EXECUTION_KEYS}
    if config.model.attention.scheme not in (None, model["attention"]["scheme"]):
        del model["attention"]
    config.model.size = None
    _fill_unset(config.model, model)
    _fill_unset(config.train, {"learning_rate": run.config["train"]["learning_rate"]})
    return resolve(config), source


def _fill_unset(section: ConfigDict, stored_values: dict[str, Any]) -> None:
    current_values = settings.flatten_dict(section.to_dict())
    missing_values = {
        key: value
        for key, value in settings.flatten_dict(stored_values).items()
        if current_values[key] is None
    }
    update_config(section, missing_values)
