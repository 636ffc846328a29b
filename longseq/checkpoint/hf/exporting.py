"""Exports a model as a Transformers checkpoint of any registered architecture."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from longseq import settings
from longseq.attention import Dense
from longseq.checkpoint.hf import ARCHITECTURES
from longseq.checkpoint.hf.architecture import HFArchitecture, HFConfig, Tensors
from longseq.checkpoint.hf.sentence_transformers import export_embedding_files
from longseq.checkpoint.hf.tokenizer_export import export_tokenizer, get_tokenizer_export_errors
from longseq.checkpoint.saved_model import SavedModel
from longseq.checkpoint.warm_start import DECODER_POSITIONS, POSITIONS
from longseq.errors import UserError
from longseq.models.config import ModelConfig
from longseq.tasks import Classification, Embedding, MaskedLM, QuestionAnswering, Task


def export_transformers(model: SavedModel, output_directory: Path) -> HFConfig:
    """Writes the checkpoint and returns its config.json.

    Raises:
      UserError: if no architecture can represent `model`.
    """
    architecture, task, model = _select_architecture(model), model.task, _get_exported_model(model)
    hf_config = architecture.export_config(model)
    tensors = architecture.fuse_tensors(_convert_variables(model, architecture))
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    output_directory.mkdir(parents=True, exist_ok=True)
    export_tokenizer(model, output_directory)
    if generation_config := architecture.export_generation_config(model):
        _write_json(output_directory / "generation_config.json", generation_config)
    if isinstance(task, Embedding):
        for name, content in export_embedding_files(task, model.config).items():
            _write_json(output_directory / name, content)
    serialized = safetensors.numpy.save(tensors, {"format": "pt"})
    (output_directory / "model.safetensors").write_bytes(serialized)
    _write_json(output_directory / "config.json", hf_config)
    return hf_config


def list_export_differences(model: SavedModel) -> list[str]:
    """Returns the cases in which Transformers' results differ despite equal parameters."""
    differences = _select_architecture(model).list_export_differences(model.config)
    if isinstance(task := model.task, Classification) and task.thresholds:
        differences.append(f"Transformers does not store task.thresholds={task.thresholds}")
    if isinstance(task, QuestionAnswering) and task.no_answer_threshold is not None:
        differences.append(
            f"Transformers does not store task.no_answer_threshold={task.no_answer_threshold}"
        )
    if isinstance(task, Embedding) or (isinstance(task, Classification) and not task.truncate):
        differences.append("Transformers truncates a text that longseq covers with passages")
    return differences


def get_transformers_export_errors(model: SavedModel) -> list[str]:
    """Returns the settings that differ from the closest architecture's. It needs no weights."""
    return _find_closest_architecture(model)[1]


def _get_exported_model(model: SavedModel) -> SavedModel:
    """An embedding model is exported as an encoder without a head."""
    if not isinstance(model.task, Embedding):
        return model
    return dataclasses.replace(model, task=MaskedLM(), has_untrained_head=True)


def _find_closest_architecture(model: SavedModel) -> tuple[HFArchitecture | None, list[str]]:
    model = _get_exported_model(model)
    candidates = (x for x in ARCHITECTURES.values() if x.is_export_candidate(model))
    architecture, errors = min(
        ((architecture, architecture.get_export_errors(model)) for architecture in candidates),
        key=lambda pair: len(pair[1]),
        default=(None, [f"task.name={model.task.name!r} has no Transformers equivalent"]),
    )
    return architecture, errors + get_tokenizer_export_errors(model.tokenizer)


def choose_head_settings(task: type[Task], config: ModelConfig) -> dict[str, Any]:
    """Returns the settings of a new head that keep a model with `config` exportable.

    A model under another scheme gets the head of the architecture that it was converted from.
    """
    if task is Embedding:
        return {}
    # An encoder task may start from a decoder, but `lm` keeps the head of an encoder.
    architectures = [
        x for x in ARCHITECTURES.values() if task.name in x.head_classes or not task.causal
    ]
    architectures.sort(key=lambda x: task.name not in x.head_classes)
    for backbone in config, dataclasses.replace(config, attention=Dense(), source_length=0):
        for architecture in architectures:
            if not architecture.get_config_errors(backbone):
                return settings.select_fields(task, architecture.get_head_defaults(config))
    return {}


def _select_architecture(model: SavedModel) -> HFArchitecture:
    architecture, errors = _find_closest_architecture(model)
    if errors or not architecture:
        raise UserError(
            f"cannot export with --format=transformers: {'; '.join(errors)}. "
            "--format=safetensors writes the weights under longseq's parameter names"
        )
    return architecture


def _convert_variables(model: SavedModel, architecture: HFArchitecture) -> Tensors:
    max_length = model.config.max_length
    position_offset = architecture.get_position_offset(model.tokenizer.pad_id)
    tensors = {}
    for name, array in sorted(architecture.get_export_variables(model).items()):
        mapping = architecture.get_param_mapping(name, array.shape)
        if not mapping or (model.has_untrained_head and not name.startswith("encoder/")):
            continue
        if name in (POSITIONS, DECODER_POSITIONS) and architecture.has_one_max_length:
            table = array[:max_length]
            array = np.pad(table, [(position_offset, max_length - len(table)), (0, 0)])
        layers = array if mapping.is_stacked else [array]
        for hf_name, layer in zip(mapping.hf_names, layers, strict=True):
            tensors[hf_name] = mapping.to_hf(layer)
    return tensors


def _write_json(path: Path, values: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(values, indent=2) + "\n")
