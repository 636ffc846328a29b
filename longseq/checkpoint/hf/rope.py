"""Maps Transformers' `rope_parameters` to and from a model's RoPE settings."""

from typing import Any

from longseq.errors import UserError
from longseq.models.config import ModelConfig
from longseq.models.rope import LLAMA3_ROTATIONS, YARN_ROTATIONS

_ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"
_HANDLED_KEYS = {"rope_type", "type", "rope_theta", "factor", _ORIGINAL_LENGTH_KEY}
_LLAMA3_VALUES = dict(zip(("low_freq_factor", "high_freq_factor"), LLAMA3_ROTATIONS, strict=True))
_FIXED_VALUES = {
    **_LLAMA3_VALUES,
    **dict(zip(("beta_slow", "beta_fast"), YARN_ROTATIONS, strict=True)),
    "truncate": True,
    "partial_rotary_factor": 1,
}


def import_rope(parameters: dict[str, Any], default_base: float, max_length: int) -> dict[str, Any]:
    rope_type = parameters.get("rope_type") or parameters.get("type") or "default"
    if rope_type not in ("default", "linear", "llama3", "yarn"):
        raise UserError(f"rope_type={rope_type!r} must be one of default, linear, llama3, yarn")
    for key, value in parameters.items():
        if key not in _HANDLED_KEYS and value not in (None, _FIXED_VALUES.get(key)):
            raise UserError(f"{key}={value!r} in the RoPE parameters is not supported")
    values = {"rope_base": parameters.get("rope_theta", default_base)}
    if rope_type == "default":
        return values | {"rope_original_length": max_length}
    original_length = parameters.get(_ORIGINAL_LENGTH_KEY) or max_length
    if rope_type == "linear":
        original_length = max(round(max_length / parameters["factor"]), 1)
    return values | {
        "rope_scaling": rope_type,
        "rope_factor": parameters["factor"] or max_length / original_length,
        "rope_original_length": original_length,
    }


def export_rope(config: ModelConfig) -> dict[str, Any]:
    parameters = {"rope_type": config.rope_scaling or "default", "rope_theta": config.rope_base}
    if config.rope_scaling:
        parameters["factor"] = config.rope_factor
    if config.rope_scaling in ("llama3", "yarn"):
        parameters[_ORIGINAL_LENGTH_KEY] = config.rope_original_length
    return parameters | (_LLAMA3_VALUES if config.rope_scaling == "llama3" else {})
