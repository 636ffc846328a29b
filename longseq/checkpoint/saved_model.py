"""The model directory: a self-contained, device-independent config, tokenizer and weights."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from longseq import settings, storage
from longseq.data.tokenizers.base import Tokenizer
from longseq.data.tokenizers.vocabulary import load_tokenizer
from longseq.errors import UserError
from longseq.models.abstract_model import Variables
from longseq.models.config import ModelConfig
from longseq.plugins import require_registered
from longseq.tasks import Task, build_task

FORMAT_VERSION = 1
SETTINGS_FILE = "longseq.json"
WEIGHTS_FILE = "weights.safetensors"
RUN_SUBDIRECTORY = "model"
_MAX_HEADER_BYTES = 10**8  # The limit of the safetensors format.


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """The contents of a model directory.

    Attributes:
      fields: default field name -> name in the training data, for the fields that differ.
      has_untrained_head: whether the head is randomly initialized. If so, only encoding works.
    """

    task: Task
    config: ModelConfig
    tokenizer: Tokenizer
    weights: Variables
    fields: Mapping[str, str] = dataclasses.field(default_factory=dict)
    has_untrained_head: bool = False

    def compute_checksum(self) -> int:
        """Returns the CRC-32 of the weights, in name order."""
        arrays = (np.ascontiguousarray(x) for _, x in sorted(self.weights.items()))
        return functools.reduce(lambda checksum, x: zlib.crc32(x.data, checksum), arrays, 0)


class Source(NamedTuple):
    """A model to initialize from.

    Attributes:
      unused: the tensors of an imported checkpoint that have no counterpart in `model`.
      unsupported_head: the class or tensor name of a trained head that was not imported.
      is_longseq_run: whether a longseq training run saved `model`.
    """

    model: SavedModel
    unused: list[str]
    unsupported_head: str | None = None
    is_longseq_run: bool = False


def find_model_directory(path: str | Path) -> Path | None:
    """Returns `path` if it is a model directory, the model directory of a run, or None."""
    path = storage.resolve_path(path)
    for directory in path, path / RUN_SUBDIRECTORY:
        if (directory / SETTINGS_FILE).is_file():
            return directory
    return None


def save_model(directory: Path, model: SavedModel, metadata: dict[str, Any] | None = None) -> None:
    """Creates a model directory, or replaces the weights in an existing one.

    `metadata` is stored in the safetensors header. Its "settings" key overrides task settings,
    such as calibrated thresholds, on load.
    """
    directory.mkdir(parents=True, exist_ok=True)
    saved_names = model.task.create_abstract_model(model.config).saved
    weights = {name: np.ascontiguousarray(model.weights[name]) for name in sorted(saved_names)}
    with storage.atomic_write(directory / WEIGHTS_FILE) as temp_path:
        temp_path.write_bytes(
            safetensors.numpy.save(weights, {"notes": json.dumps(metadata or {})})
        )
    # SETTINGS_FILE is written last, because its presence marks the directory as complete.
    if not (directory / SETTINGS_FILE).exists():
        model.tokenizer.save(directory)
        config = model.config.to_stored_dict()
        task = settings.to_tagged_dict(model.task, "name")
        manifest = {"format_version": FORMAT_VERSION, "task": task, "model": config}
        manifest["tokenizer_fingerprint"] = model.tokenizer.fingerprint
        manifest |= {
            "fields": dict(model.fields),
            "has_untrained_head": model.has_untrained_head,
        }
        storage.write_text_atomically(
            directory / SETTINGS_FILE, json.dumps(manifest, indent=2) + "\n"
        )


def read_metadata(directory: Path) -> dict[str, Any]:
    if not (directory / SETTINGS_FILE).exists():
        return {}
    # Parse the header here, because the safetensors library cannot open remote paths.
    try:
        with (directory / WEIGHTS_FILE).open("rb") as file:
            header_size = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
            header = json.loads(file.read(header_size))
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot read {directory / WEIGHTS_FILE}: {error}. If {directory} belongs to a run, "
            "move it out of the run, and `longseq train` rebuilds it from the last checkpoint"
        ) from None
    return json.loads(header.get("__metadata__", {}).get("notes", "{}"))


def load_model(path: str | Path) -> SavedModel:
    directory = find_model_directory(path)
    if directory is None:
        exists = storage.resolve_path(path).exists()
        reason = f"contains no model ({SETTINGS_FILE})" if exists else "does not exist"
        raise UserError(f"{path} {reason}")
    try:
        manifest = json.loads((directory / SETTINGS_FILE).read_bytes())
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise UserError(
                f"format_version={version} is not {FORMAT_VERSION}, and requires a newer longseq"
            )
        require_registered(manifest["task"], manifest["model"])
        # The first release also stored the training dtype, which is ignored on load.
        config = ModelConfig.from_dict(manifest["model"] | {"dtype": None})
        task = build_task(manifest["task"])
        fingerprint = manifest["tokenizer_fingerprint"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read {directory / SETTINGS_FILE}: {error}") from None
    tokenizer = load_tokenizer(directory)
    if tokenizer.fingerprint != fingerprint:
        raise UserError(
            f"the tokenizer in {directory} does not match the tokenizer_fingerprint "
            f"in {SETTINGS_FILE}"
        )
    try:
        with storage.open_local_copy(directory / WEIGHTS_FILE) as file:
            weights = safetensors.numpy.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"cannot read {directory / WEIGHTS_FILE}: {error}") from None
    tuned_settings = read_metadata(directory).get("settings", {})
    task = build_task({**task.first_release_settings, **manifest["task"], **tuned_settings})
    abstract_model = task.create_abstract_model(config)
    for name in sorted(abstract_model.saved):
        shape = abstract_model.shapes[name].shape
        if name not in weights or weights[name].shape != shape:
            raise UserError(
                f"{directory / WEIGHTS_FILE} is missing the tensor {name} of shape {shape}"
            )
    fields = manifest["fields"] if "fields" in manifest else _read_run_fields(directory)
    return SavedModel(
        task, config, tokenizer, weights, fields, manifest.get("has_untrained_head", False)
    )


def _read_run_fields(model_directory: Path) -> dict[str, str]:
    """The first release stored field names only in the config of the run."""
    try:
        data = json.loads((model_directory.parent / "config.json").read_bytes())["data"]
        names = {
            key.removesuffix("_field"): field
            for key, field in data.items()
            if key.endswith("_field")
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
    is_in_run = model_directory.name == RUN_SUBDIRECTORY
    return {name: field for name, field in names.items() if is_in_run and field != name}
