"""Starts a model from another: derives its config, and transfers the source's variables."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from longseq import settings
from longseq.checkpoint.saved_model import SavedModel, Source
from longseq.errors import UserError, require
from longseq.models.abstract_model import AbstractModel, Variables
from longseq.models.config import ModelConfig
from longseq.models.schemes import create_adapter, get_adapter_class

POSITIONS, SEGMENTS, WINDOWS = (
    f"encoder/embeddings/{table}/embedding" for table in ("positions", "segments", "windows")
)
DECODER_POSITIONS = "decoder/positions/embedding"
_CROSS_GATE = "decoder/cross_layers/gate"
_SHAPE_SETTINGS = (
    *("vocab_size", "width", "num_heads", "mlp_width", "segments"),
    *("num_kv_heads", "head_width", "gated_mlp", "tie_embeddings"),
)
_HEAD_KERNELS = {
    "token_head/transform/kernel",
    "token_head/output/embedding",
    "answer_head/expand/kernel",
}


class Transfer(NamedTuple):
    """`report` lists the names that are "loaded", "resized", "new" and "unused"."""

    weights: Variables
    report: dict[str, list[str]]


def transfer_weights(
    source: Source, target: AbstractModel, skip_prefixes: tuple[str, ...] = ()
) -> Transfer:
    source_weights, weights = source.model.weights, {}
    for name in sorted(target.saved & source_weights.keys()):
        shape, array = target.shapes[name].shape, source_weights[name]
        array = (
            array[: shape[0]]
            if target.specs[name].is_stacked
            else _resize_table(name, array, shape[0])
        )
        # Only a head's or a scheme's variables can still differ in shape. They are reinitialized.
        if array.shape == shape and not name.startswith(skip_prefixes):
            weights[name] = array
    resized = [name for name, x in weights.items() if x.shape != source_weights[name].shape]
    report = {
        "loaded": [name for name in weights if name not in resized],
        "resized": resized,
        "new": sorted(target.saved - weights.keys()),
        "unused": sorted(source_weights.keys() - weights.keys()) + source.unused,
    }
    # Longformer's global projections start as copies of the local ones.
    for name in report["new"]:
        if (local_name := name.replace("/attention/scheme/", "/attention/")) in weights:
            weights[name] = weights[local_name].copy()
    if _CROSS_GATE in report["new"] and "decoder/cross_layers/query/kernel" in weights:
        weights[_CROSS_GATE] = np.zeros(target.shapes[_CROSS_GATE].shape, np.float32)
    return Transfer(weights, report)


def compute_sinusoids(length: int, width: int, includes_endpoint: bool = False) -> np.ndarray:
    """Pegasus's position table: all sines, then all cosines.

    The timescales run from 1 to 10,000, which Google's code includes and Transformers' does not.
    """
    timescales = np.logspace(0, 4, width // 2, includes_endpoint)
    angles = np.arange(length)[:, None] / timescales
    return np.concatenate([np.sin(angles), np.cos(angles)], 1).astype(np.float32)


def _resize_table(name: str, array: np.ndarray, length: int) -> np.ndarray:
    """Extends sinusoids, tiles learned positions, and repeats the last window embedding."""
    if name == WINDOWS:
        return array[np.arange(length).clip(max=len(array) - 1)]
    if name != POSITIONS:
        return array
    for includes_endpoint in False, True:
        table = compute_sinusoids(max(length, len(array)), array.shape[1], includes_endpoint)
        if table.shape[1] == array.shape[1] and np.allclose(table[: len(array)], array, atol=1e-2):
            return np.concatenate([array, table[len(array) :]])[:length]
    return array[np.arange(length) % len(array)]


def derive_config(
    model: SavedModel,
    overrides: Mapping[str, Any],
    default_length: int = 4096,
    is_gated: bool = False,
) -> ModelConfig:
    """The config of `model`, with `overrides` applied.

    By default a dense source gets context extension, and `default_length` under a sparse scheme.
    A source with `rope_original_length` is extended by scaling RoPE instead, unless `is_gated`.
    """
    source, overrides = model.config, settings.drop_none(overrides)
    defaults: dict[str, Any] = source.to_stored_dict() | {"mlp_width": source.mlp_dim}
    shapes = defaults | source.get_resolved_sizes()
    for key in (*_SHAPE_SETTINGS, "num_layers"):
        value = overrides.get(key, shapes[key])
        require(
            value == shapes[key] or (key == "num_layers" and value < shapes[key]),
            f"model.{key}",
            f"is {value}, but the source's parameters have {shapes[key]}",
        )
    attention = settings.drop_none(overrides.get("attention", {}))
    scheme_name = attention.setdefault("scheme", source.attention.name)
    adapter, source_adapter = map(get_adapter_class, (scheme_name, source.attention.name))
    if not source_adapter.is_sparse and not source.source_length:
        if adapter.is_sparse:
            defaults["max_length"] = max(default_length, source.max_length)
        is_extended = adapter.is_sparse or overrides.get("max_length", 0) > source.max_length
        if is_extended and (is_gated or not source.rope_original_length):
            defaults["source_length"] = model.task.get_trained_length(source)
    if not adapter.supports_context_extension:
        defaults["source_length"] = 0
    if scheme_name != source.attention.name:
        # Longformer's radii per layer only vary the scheme that is replaced.
        is_variant = create_adapter(source).shares_params
        entries = zip(source.layer_attention, defaults["layer_attention"], strict=True)
        defaults["layer_attention"] = [None if x and is_variant(x) else y for x, y in entries]
    values = defaults | overrides
    is_approximation = bool(
        source.rope_original_length
        and not (source_adapter.is_sparse or values["source_length"])
        and adapter.is_sparse
    )
    if not values["source_length"]:
        # On a sparse ModernBERT, YaRN raises the loss three times as much. On SmolLM2 it is better.
        method = "llama3" if is_approximation and not model.task.causal else "yarn"
        values |= _extend_rope(source, values["max_length"], overrides, method) | overrides
    source_length, trained_length = (
        values["source_length"],
        source.source_length or source.max_length,
    )
    require(
        source_length <= trained_length,
        "model.source_length",
        f"must be at most {trained_length}, the source's training length; got {source_length}",
    )
    scheme_defaults = adapter.get_scheme_defaults(attention, values["max_length"], source_length)
    if is_approximation:
        scheme_defaults |= adapter.get_approximation_defaults(attention, model.task.causal)
    if scheme_name == source.attention.name:
        window_settings = adapter.window_settings
        # Without context extension, the source's windows would leave no positions for a prefix.
        dropped = window_settings if source.source_length and not source_length else ()
        inherited = {key: x for key, x in defaults["attention"].items() if key not in dropped}
        derived = {key: x for key, x in scheme_defaults.items() if key not in window_settings}
        scheme_defaults = inherited | derived
    config = ModelConfig.from_dict(values | {"attention": scheme_defaults | attention})
    return create_adapter(config).config


def _extend_rope(
    source: ModelConfig, max_length: int, overrides: Mapping[str, Any], default_method: str
) -> dict[str, Any]:
    """Returns the RoPE scaling that covers `max_length`: the source's method, if it has one."""
    factor = source.rope_factor
    if source.rope_original_length and max_length > source.max_length:
        factor = max(factor, max_length / source.rope_original_length)
    if overrides.get("rope_factor", factor) == 1:
        return {}
    return {"rope_scaling": source.rope_scaling or default_method, "rope_factor": factor}


def convert_model(
    source: Source, overrides: Mapping[str, Any], is_gated: bool = False
) -> tuple[SavedModel, dict[str, list[str]]]:
    """Returns the source with `overrides` to its model settings, and the transfer's report."""
    if source.unsupported_head:
        raise UserError(
            f"the source has the head {source.unsupported_head}, which longseq cannot import. "
            "`longseq train --config.init_from` can train a new head on its other weights"
        )
    task, config = source.model.task, derive_config(source.model, overrides, is_gated=is_gated)
    if config != derive_config(source.model, {}):
        task = task.reset_calibration()
    task.validate_model(config)
    abstract_model = task.create_abstract_model(config)
    weights, report = transfer_weights(source, abstract_model)

    def init_missing_variables() -> dict[str, jax.Array]:
        initial = abstract_model.init_variables(jax.random.key(0))
        return {key: initial[key] for key in abstract_model.saved - weights.keys()}

    weights |= jax.jit(init_missing_variables)() if report["new"] else {}
    is_untrained = source.model.has_untrained_head or not _HEAD_KERNELS.isdisjoint(report["new"])
    changes: dict[str, Any] = {"task": task, "config": config, "weights": weights}
    return dataclasses.replace(source.model, **changes, has_untrained_head=is_untrained), report
