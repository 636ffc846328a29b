"""The directory of one run: its paths, its lock, and the checks for resuming it."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from longseq import hardware, multihost, settings, storage
from longseq.checkpoint import saved_model
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError
from longseq.locks import acquire_lock
from longseq.models.config import EXECUTION_KEYS
from longseq.train.config import PACKING_KEYS, RunConfig
from longseq.train.metrics_writer import read_metrics

# Keys that may change on resume. Data is identified by its digest instead of its path.
_MUTABLE_SECTIONS = "mesh.", "data."
_MUTABLE_KEYS = {
    *(f"model.{key}" for key in EXECUTION_KEYS),
    *(f"train.{key}" for key in ("accumulation", "keep_checkpoints", "trackers")),
    *(f"train.{key}" for key in ("steps", "epochs", "eval_at_start", "early_stopping_evals")),
    *(f"train.{key}_every" for key in ("log", "eval", "checkpoint")),
}


def _describe_device(dtype: str) -> str:
    return f"{hardware.get_target_device()[1]}, {dtype}"


class StoredRun(NamedTuple):
    """`config` is the content of config.json."""

    config: dict[str, Any]
    data_seed: int
    is_first_release: bool

    def is_source(self, path: str) -> bool:
        """Whether `path` is the run's init_from, which is stored as an absolute path."""
        return self.config["init_from"] in (path, str(Path(path).absolute()))


class Workdir:
    def __init__(self, path: str | Path) -> None:
        self.path = storage.resolve_path(path)
        self.config = self.path / "config.json"
        self.inputs = self.path / "inputs.json"
        self.metrics = self.path / "metrics.jsonl"
        self.tracker_ids = self.path / "trackers.json"
        self.events_directory = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / saved_model.RUN_SUBDIRECTORY
        self._tokenizer_directory = self.path / ".tokenizer"

    def validate(self, config: RunConfig, digests: dict[str, str | None] | None = None) -> None:
        """Raises UserError if this run would overwrite unrelated files or a different run.

        Args:
          digests: the digest of each input by config key, or None before the inputs are read.
        """
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"the workdir {self.path} is a file")
        if not self._is_run():
            run_paths = (
                self.inputs,
                self.config,
                self.metrics,
                self.events_directory,
                self.checkpoints,
                self.model,
            )
            for path in (*run_paths, self.path / saved_model.SETTINGS_FILE):
                if path.exists():
                    raise UserError(
                        f"the workdir {self.path} is not a run, but contains {path.name}"
                    )
        elif self._has_results() and (differences := self._list_differences(config, digests)):
            raise UserError(
                f"{self.path} holds a different run. Choose another --workdir, or revert:\n  "
                + "\n  ".join(differences)
            )
        elif not config.train.epochs and (latest := self._find_latest_step()) > config.train.steps:
            raise UserError(
                f"the run in {self.path} has reached step {latest}, so train.steps cannot be "
                f"{config.train.steps}"
            )
        elif step := self._find_step_without_checkpoint():
            raise UserError(
                f"the run in {self.path} reached step {step}, but {self.checkpoints} holds no "
                f"checkpoint. Training would restart at step 0 and overwrite {self.model}. "
                "Restore the checkpoints, or choose another --workdir"
            )

    @contextlib.contextmanager
    def acquire_lock(
        self,
        config: RunConfig,
        digests: dict[str, str | None],
        backend: str,
        tokenizer: Tokenizer,
        data_seed: int,
    ) -> Iterator[None]:
        """Locks the directory, and writes the config and inputs that a resume requires."""
        self.path.mkdir(parents=True, exist_ok=True)
        with acquire_lock(self.path / ".lock", f"another process is training in {self.path}"):
            self.validate(config, digests)
            backends = self._read_backends()
            if config.model.backend == "auto":
                backends[_describe_device(config.model.dtype)] = backend
            run_metadata: dict[str, Any] = {
                "format_version": saved_model.FORMAT_VERSION,
                "digests": digests,
            }
            if self._has_checkpoint():
                run_metadata = self._read_run_json(self.inputs)
            else:
                run_metadata["data_seed"] = data_seed
                self._tokenizer_directory.mkdir(exist_ok=True)
                for file in filter(
                    lambda path: path.is_file(), self._tokenizer_directory.glob("*")
                ):
                    file.unlink()
                tokenizer.save(self._tokenizer_directory)
            run_metadata["backends"] = backends
            for path, content in (self.inputs, run_metadata), (self.config, config.to_dict()):
                storage.write_text_atomically(path, json.dumps(content, indent=2) + "\n")
            yield

    def read_stored_run(self) -> StoredRun | None:
        """Returns None if there is no checkpoint to resume from."""
        if not (self._is_run() and self._has_checkpoint()):
            return None
        config, run_metadata = map(self._read_run_json, (self.config, self.inputs))
        return StoredRun(
            config, run_metadata.get("data_seed", config["seed"]), "data_seed" not in run_metadata
        )

    def find_tokenizer(self) -> Path | None:
        """Returns the directory of the stored run's tokenizer, if there is one."""
        if saved_model.find_model_directory(self.model):
            return self.model
        if self._has_checkpoint() and self._tokenizer_directory.exists():
            return self._tokenizer_directory
        return None

    def _has_checkpoint(self) -> bool:
        return self._find_latest_step() > 0

    def _find_latest_step(self) -> int:
        """Returns the step of the latest checkpoint, or 0."""
        return max(
            (int(x.name) for x in self.checkpoints.glob("*") if x.name.isdecimal()), default=0
        )

    def read_dtype(self) -> str | None:
        """Returns the stored run's most recent model.dtype, if there is one."""
        return self._read_run_json(self.config).get("model", {}).get("dtype")

    def read_backend(self, dtype: str) -> str | None:
        """Returns the backend that "auto" resolved to for `dtype` on this device kind."""
        return self._read_backends().get(_describe_device(dtype))

    def _read_backends(self) -> dict[str, str]:
        return self._read_run_json(self.inputs).get("backends", {})

    def _read_run_json(self, path: Path) -> dict[str, Any]:
        """Parses the JSON file at `path`. Returns {} if there is no run to resume."""
        if not (self._is_run() and self._has_results()):
            return {}
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot read the settings of the run in {self.path}: {error}"
            ) from None

    def require_shared_storage(self) -> None:
        """Raises UserError unless all hosts share the directory, as sharded checkpoints require."""
        if jax.process_count() == 1:
            return
        with multihost.synchronize_errors():
            marker_file = self.path / f".{multihost.allgather_json(uuid.uuid4().hex)[0]}"
            if multihost.is_main_process():
                storage.write_text_atomically(marker_file, "")
            multihost.allgather_json()
            is_visible = multihost.allgather_json(marker_file.exists())
            if multihost.is_main_process():
                marker_file.unlink()
        if not all(is_visible):
            raise UserError(
                f"process {is_visible.index(False)} does not see process 0's {self.path}. "
                "The workdir must be a gs:// path or on a shared file system"
            )

    def _is_run(self) -> bool:
        try:
            return {"format_version", "digests"} <= set(json.loads(self.inputs.read_bytes()))
        except (OSError, ValueError, TypeError):
            return False

    def _has_results(self) -> bool:
        lines = self.metrics.read_bytes().splitlines() if self.metrics.exists() else []
        has_metrics = any(not line.startswith(b'{"step": 0,') for line in lines)
        return has_metrics or self.model.exists() or any(self.checkpoints.glob("*"))

    def _find_step_without_checkpoint(self) -> int | None:
        """Returns the last known step if the run has a model but its checkpoints were deleted."""
        if self._has_checkpoint() or not self.model.exists():
            return None
        train = self._read_run_json(self.config)["train"]
        logged_steps = (record["step"] for record in read_metrics(self.metrics))
        step = max([saved_model.read_metadata(self.model).get("step", 0), *logged_steps])
        # The first asynchronous save may be uncommitted until the second one starts.
        return step if step == train["steps"] or step > 2 * train["checkpoint_every"] else None

    def _list_differences(
        self, config: RunConfig, digests: dict[str, str | None] | None
    ) -> list[str]:
        stored_config, run_metadata = map(self._read_run_json, (self.config, self.inputs))
        if run_metadata["format_version"] != saved_model.FORMAT_VERSION:
            raise UserError(
                f"the run in {self.path} needs a newer longseq: its format_version is "
                f"{run_metadata['format_version']}, expected {saved_model.FORMAT_VERSION}"
            )
        # A setting that the run predates had its default.
        defaults = {
            "model": settings.get_defaults(config.model),
            "task": settings.get_defaults(config.task, config.task.inherited_settings),
            "train": settings.get_defaults(
                config.train, ["distill_from", "distill_weight", "lora_rank"]
            ),
            "data": PACKING_KEYS if self._has_checkpoint() else {},
        }
        old_values: dict[str, Any] = settings.flatten_dict(json.loads(json.dumps(defaults)))
        old_values |= settings.flatten_dict(stored_config)
        new_values: dict[str, Any] = settings.flatten_dict(json.loads(json.dumps(config.to_dict())))
        digests, stored_digests = digests and dict(digests), run_metadata["digests"]
        # The path of init_from may change if its checksum is the same.
        checksum = digests.pop("init_from") if digests else stored_digests.get("init_from")
        if checksum and checksum == stored_digests.get("init_from"):
            del old_values["init_from"]
        differences = [
            f"{key}: was {old_values[key]!r}, now {new_values[key]!r}"
            for key in old_values
            if new_values.get(key, old_values[key]) != old_values[key]
            and key not in _MUTABLE_KEYS
            # Unset task keys are inferred from the data, which is not read yet.
            and not (digests is None and key.startswith("task.") and new_values[key] is None)
            and not (key == "train.warmup_steps" and new_values[key] is None)
            and (not key.startswith(_MUTABLE_SECTIONS) or key.removeprefix("data.") in PACKING_KEYS)
        ]
        return differences + [
            f"{key}: the content differs (was {old_values[key]!r}, now {new_values[key]!r})"
            for key, digest in (digests or {}).items()
            if stored_digests.get(key) != digest
        ]
