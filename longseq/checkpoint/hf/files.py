"""Reads and validates the files of a Transformers checkpoint, in a directory or on the Hub."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from longseq.errors import UserError

SENTENCEPIECE_FILE = "spiece.model"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Checkpoint:
    """A Transformers checkpoint. Files on the Hub are downloaded on demand.

    Args:
      name: a directory, or a Hub name with an optional revision, as in "owner/model@main".
      ignored_keys: keys to drop from the JSON files.
    """

    def __init__(self, name: str, ignored_keys: Collection[str] = ()) -> None:
        self.name, self._directory, self._ignored_keys = name, Path(name).expanduser(), ignored_keys
        self._repository, _, self._revision = name.partition("@")
        # A name that does not match _HUB_NAME is a local path, and is never sent to the Hub.
        is_hub_name = _HUB_NAME.fullmatch(self._repository) and not self._directory.exists()
        if not (self._directory.is_dir() or is_hub_name):
            raise UserError(f"{name} is not a directory")

    def find_file(self, name: str) -> Path | None:
        if self._directory.is_dir():
            return self._directory / name if (self._directory / name).is_file() else None
        # Deferred, since the import is slow and only downloads need it.
        import huggingface_hub
        from huggingface_hub import errors

        revision = self._revision or None
        try:
            return Path(huggingface_hub.hf_hub_download(self._repository, name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # A mirror returns 404 without X-Error-Code. Offline, only a cached 404 means absent.
            response = getattr(error.__cause__, "response", None)
            is_not_found = response is not None and response.status_code == 404
            if is_not_found or huggingface_hub.try_to_load_from_cache(
                self._repository, name, revision=revision
            ):
                return None
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise UserError(f"cannot download {name} of {self.name}: {cause}") from None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            cause = str(error).strip().splitlines()[0]
            raise UserError(
                f"{self.name} is not a directory, and the Hub returned: {cause}"
            ) from None

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns the JSON object without `ignored_keys`, or {} if the file does not exist."""
        file = self.find_file(name)
        try:
            values = dict(json.loads(file.read_bytes())) if file else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{file}: is not a JSON object: {error}") from None
        return {key: value for key, value in values.items() if key not in self._ignored_keys}

    def read_tensors(self) -> dict[str, np.ndarray]:
        for name, read_shard in (
            ("model.safetensors", safetensors.numpy.load_file),
            ("pytorch_model.bin", _read_torch),
        ):
            shards = (
                [name]
                if self.find_file(name)
                else self.read_json(f"{name}.index.json").get("weight_map", {}).values()
            )
            tensors: dict[str, np.ndarray] = {}
            for shard in sorted(set(shards)):
                try:
                    tensors |= read_shard(self.find_file(shard) or shard)
                except Exception as error:  # The readers have no common exception class.
                    raise UserError(f"cannot read {shard} of {self.name}: {error}") from None
            if tensors:
                return {key: x.astype(np.float32, copy=False) for key, x in tensors.items()}
        raise UserError(f"{self.name} has neither model.safetensors nor pytorch_model.bin")


def _read_torch(file: str | Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError:
        raise UserError("reading a PyTorch file requires `pip install 'longseq[torch]'`") from None
    tensors = torch.load(file, map_location="cpu", weights_only=True)
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}


def require_supported_keys(
    file_name: str,
    values: Mapping[str, Any],
    handled_keys: Collection[str],
    fixed_values: Mapping[str, Any],
) -> None:
    """Raises UserError for non-null keys of `values` that the import would otherwise drop.

    Args:
      handled_keys: the keys that are applied, or have no effect on a model's outputs.
      fixed_values: unimplemented options, each with the value that disables it.
    """
    unsupported_keys = [
        key
        for key, value in values.items()
        if key not in handled_keys
        and value not in (None, [], {})
        and value != fixed_values.get(key)
    ]
    if unsupported_keys:
        assignments = ", ".join(f"{key}={values[key]!r:.60}" for key in unsupported_keys)
        raise UserError(
            f"in {file_name}, {assignments} is not supported. To import the model "
            "without these keys, run "
            f"`longseq convert --ignore_settings={','.join(unsupported_keys)}`"
        )
