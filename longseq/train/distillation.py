"""Loads and validates the teacher of `train.distill_from`."""

import dataclasses

from longseq.checkpoint.saved_model import SavedModel
from longseq.checkpoint.source import open_source
from longseq.checkpoint.warm_start import convert_model
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import require
from longseq.models.schemes import create_adapter
from longseq.train.config import RunConfig

_KEY = "train.distill_from"


def load_teacher(config: RunConfig, tokenizer: Tokenizer) -> SavedModel | None:
    """Returns the teacher with only its encoder's weights. A shorter one is extended first."""
    if not (name := config.train.distill_from):
        return None
    source, student = open_source(name), config.model
    model = source.model
    require(
        model.tokenizer.fingerprint == tokenizer.fingerprint,
        _KEY,
        f"is {name!r}, whose tokenizer differs from the run's",
    )
    require(
        model.config.width == student.width,
        _KEY,
        f"has model.width={model.config.width}, but the run has {student.width}",
    )
    require(
        model.task.causal == config.task.causal,
        _KEY,
        f"has task.name={model.task.name}, which differs in causality from {config.task.name}",
    )
    overrides = {"max_length": max(student.max_length, model.config.max_length)}
    model, _ = convert_model(source._replace(unsupported_head=None), overrides)
    # The teacher receives the student's features.
    require(
        model.config.attention == student.attention
        or not create_adapter(model.config).global_kind_count,
        _KEY,
        f"has the scheme {model.config.attention.name!r}, which model.attention must equal",
    )
    require(
        not 0 < model.config.source_length < student.source_length,
        _KEY,
        f"has windows of {model.config.source_length} tokens, "
        f"fewer than the run's model.source_length={student.source_length}",
    )
    # Nothing is differentiated through the teacher, and a scan compiles fastest.
    model_config = dataclasses.replace(
        model.config, dtype=student.dtype, backend=student.backend, remat=False, scan_layers=True
    )
    weights = {key: x for key, x in model.weights.items() if key.startswith("encoder/")}
    return dataclasses.replace(
        model, config=model_config.resolve_backend(model.task.causal), weights=weights
    )
