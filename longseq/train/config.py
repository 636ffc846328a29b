"""The configuration dataclasses of a run. docs/configuration.md describes the keys."""

import dataclasses
import fnmatch
import math
from collections.abc import Iterable
from typing import Any, Self

import jax
from jax.sharding import Mesh

from longseq import settings
from longseq.data.records import FIELD_NAMES, DataSource
from longseq.errors import require, require_at_least, require_choice, require_seed
from longseq.models.abstract_model import AbstractModel
from longseq.models.config import ModelConfig
from longseq.models.lora import add_adapters
from longseq.models.schemes import create_adapter
from longseq.sharding import MeshConfig
from longseq.tasks import Task
from longseq.tasks.packing import get_alignment
from longseq.train.trackers import TRACKERS

# Their values in a run that was stored without them.
PACKING_KEYS = {"pack_documents": False, "join_documents": True}
_LORA_FROZEN_PARAMS = "encoder/*", "decoder/*", "token_head/output/*"
# The adapters, and the parameters that context extension or a scheme adds to a source.
_LORA_TRAINED_PARAMS = "*/lora_?", "*/gate", "*/windows/*", "*/global_kinds/*", "*/scheme/*"


@dataclasses.dataclass(frozen=True)
class DataConfig:
    train: str = ""
    eval: str | None = None
    tokenizer: str | None = None
    text_field: str = "text"
    text_pair_field: str = "text_pair"
    label_field: str = "label"
    id_field: str = "id"
    question_field: str = "question"
    context_field: str = "context"
    answers_field: str = "answers"
    document_field: str = "document"
    summary_field: str = "summary"
    references_field: str = "references"
    query_field: str = "query"
    positive_field: str = "positive"
    negative_field: str = "negative"
    encoding: str | None = None
    mixture: tuple[tuple[str, float], ...] | None = None
    pack_documents: bool | None = None
    join_documents: bool = False

    def __post_init__(self) -> None:
        if self.pack_documents is None:
            object.__setattr__(self, "pack_documents", not self.join_documents)
        if self.mixture is None:
            return
        require(not self.train, "mixture", "replaces data.train. Set only one of them")
        entries: Any = self.mixture or [()]
        for entry in entries:
            require(
                isinstance(entry, tuple | list)
                and [isinstance(x, str) for x in entry] == [True, False]
                and type(entry[1]) in (int, float)
                and 0 < entry[1] < math.inf,
                "mixture",
                "must hold (path, positive weight) pairs, as in "
                f"\"(('a.jsonl', 3), ('b.jsonl', 1))\"; got {entry!r}",
            )
        object.__setattr__(self, "mixture", tuple((x, float(y)) for x, y in self.mixture))

    @property
    def weighted_paths(self) -> tuple[tuple[str, float], ...]:
        """The training data, whether it is `train` or `mixture`."""
        return self.mixture or ((self.train, 1.0),)

    def get_training_sources(self) -> list[DataSource]:
        require(
            self.train or self.mixture, "data.train", "is not set: pass --config.data.train=PATH"
        )
        return [self.get_source(path) for path, _ in self.weighted_paths]

    def get_source(self, path: str) -> DataSource:
        fields = {name: getattr(self, f"{name}_field") for name in FIELD_NAMES}
        with settings.prefix_error_key("data"):
            return DataSource(path, fields, self.encoding)


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    learning_rate: float
    warmup_steps: int | None = None
    steps: int = 10_000
    batch_size: int = 8
    accumulation: int = 1
    optimizer: str = "adamw"
    schedule: str = "linear"
    weight_decay: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.98
    epsilon: float = 1e-6
    bias_correction: bool = True
    parameter_scaling: bool = False
    frozen_params: tuple[str, ...] | None = None
    distill_from: str | None = None
    distill_weight: float = 1.0
    clip_norm: float = 1.0
    log_every: int = 10
    eval_every: int = 500
    checkpoint_every: int = 500
    keep_checkpoints: int = 2
    epochs: float | None = None
    decay_fraction: float = 0.2
    eval_at_start: bool = True
    early_stopping_evals: int | None = None
    lora_rank: int = 0
    lora_params: tuple[str, ...] = ("*/query/kernel", "*/value/kernel")
    trackers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_at_least(self, 1, "steps", "batch_size", "accumulation", "keep_checkpoints")
        require_at_least(self, 1, "log_every", "eval_every", "checkpoint_every")
        require_at_least(self, 0, "learning_rate", "warmup_steps", "weight_decay", "clip_norm")
        require_at_least(self, 1, "early_stopping_evals")
        require_at_least(self, 0, "lora_rank")
        require(
            self.epochs is None or self.epochs > 0, "epochs", f"must be positive, got {self.epochs}"
        )
        message = f"must be in [0, 1], got {self.decay_fraction}"
        require(0 <= self.decay_fraction <= 1, "decay_fraction", message)
        for name in self.trackers:
            require_choice("trackers", name, TRACKERS)
        require(self.epsilon > 0, "epsilon", f"must be positive, got {self.epsilon}")
        message = f"must be in (0, 1], got {self.distill_weight}"
        require(0 < self.distill_weight <= 1, "distill_weight", message)
        message = "requires train.distill_from"
        require(self.distill_from or self.distill_weight == 1, "distill_weight", message)
        for key in "beta1", "beta2":
            beta = getattr(self, key)
            require(0 <= beta < 1, key, f"must be in [0, 1), got {beta}")
        require_choice("optimizer", self.optimizer, ("adamw", "adafactor", "lamb"))
        require(
            not self.parameter_scaling or self.optimizer == "adafactor",
            "parameter_scaling",
            f"applies to the optimizer 'adafactor' only, not to {self.optimizer!r}",
        )
        require_choice("schedule", self.schedule, ("linear", "cosine", "inverse_sqrt", "wsd"))
        require(
            self.batch_size % self.accumulation == 0,
            "accumulation",
            f"must divide train.batch_size, {self.batch_size}; got {self.accumulation}",
        )

    def resolve_steps(self, epoch_size: int) -> Self:
        """Replaces `epochs` of `epoch_size` sequences by `steps`, and sets the default warmup."""
        steps = math.ceil(self.epochs * epoch_size / self.batch_size) if self.epochs else self.steps
        warmup_steps = min(steps // 10, 10_000) if self.warmup_steps is None else self.warmup_steps
        return dataclasses.replace(self, steps=steps, warmup_steps=warmup_steps, epochs=None)


@dataclasses.dataclass(frozen=True)
class RunConfig:
    task: Task
    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    mesh: MeshConfig
    seed: int = 0
    init_from: str | None = None

    def __post_init__(self) -> None:
        require_seed("seed", self.seed)
        create_adapter(self.model)  # Validates the scheme against the model.
        self.task.validate_model(self.model)
        require(
            self.task.supports_accumulation or self.train.accumulation == 1,
            "train.accumulation",
            f"must be 1 for task.name={self.task.name}, whose loss compares the examples of a "
            f"batch; got {self.train.accumulation}",
        )
        require(self.init_from or not self.train.lora_rank, "train.lora_rank", "requires init_from")
        message = "requires data.eval"
        require(
            self.data.eval or not self.train.early_stopping_evals,
            "train.early_stopping_evals",
            message,
        )

    def create_abstract_model(self, model: ModelConfig | None = None) -> AbstractModel:
        """Returns the task's model, with any LoRA adapters. `model` replaces `self.model`."""
        model, rank = model or self.model, self.train.lora_rank
        if not rank:
            return self.task.create_abstract_model(model)
        return AbstractModel(
            lambda rngs: add_adapters(
                self.task.create_model(model, rngs), rank, self.train.lora_params, rngs
            )
        )

    def select_trained_params(self, abstract_model: AbstractModel) -> frozenset[str]:
        """Returns the names of the parameters that the optimizer updates."""

        def match_names(patterns: Iterable[str]) -> set[str]:
            return {
                x for pattern in patterns for x in fnmatch.filter(abstract_model.trainable, pattern)
            }

        frozen = match_names(self.train.frozen_params or ())
        if self.train.lora_rank:
            frozen |= match_names(_LORA_FROZEN_PARAMS) - match_names(_LORA_TRAINED_PARAMS)
        return abstract_model.trainable - frozen

    @property
    def can_pack_documents(self) -> bool:
        """A teacher would need features of its own for packed sequences."""
        is_supported = get_alignment(self.model) and not self.train.distill_from
        return bool(self.data.pack_documents and is_supported)

    def resolve_mesh(self, device_count: int) -> MeshConfig:
        """Resolves the axis sizes, and validates them against the model and the batch size."""
        with settings.prefix_error_key("mesh"):
            mesh = self.mesh.resolve_axis_sizes(
                device_count, self.model.num_heads, self.model.max_length
            )
        batch_size = self.train.batch_size
        divisor = mesh.data * mesh.fsdp * self.train.accumulation
        nearest_sizes = sorted(
            {max(batch_size // divisor, 1) * divisor, (batch_size // divisor + 1) * divisor}
        )
        require(
            batch_size % divisor == 0,
            "train.batch_size",
            f"is {batch_size}, but must be a multiple of "
            "mesh.data x mesh.fsdp x train.accumulation, "
            f"{mesh.data} x {mesh.fsdp} x {self.train.accumulation}. "
            f"Nearest valid values: {', '.join(map(str, nearest_sizes))}",
        )
        return mesh

    def build_mesh(self) -> Mesh:
        mesh = self.resolve_mesh(jax.device_count())
        with settings.prefix_error_key("mesh"):
            return mesh.create_mesh(self.model.num_heads, self.model.max_length)

    def to_dict(self) -> dict[str, Any]:
        task = settings.to_tagged_dict(self.task, "name")
        return {**dataclasses.asdict(self), "task": task, "model": self.model.to_dict()}
