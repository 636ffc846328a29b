"""Maps the attention keys of a Transformers config.json to and from an attention scheme."""

import itertools
from collections.abc import Sequence
from typing import Any

from longseq import settings
from longseq.attention import BigBird, Dense, Scheme, SlidingWindow
from longseq.errors import require_choice
from longseq.models.config import ModelConfig

FULL_ATTENTION, SLIDING_ATTENTION = "full_attention", "sliding_attention"
_DEFAULT_LONGFORMER_WINDOW = 512


class AttentionMapping:
    """Dense attention, which has no keys in config.json."""

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        """Returns `model.attention`, and any `model.layer_attention`."""
        return {"attention": {"scheme": Dense.name}}

    def export_config(self, config: ModelConfig) -> dict[str, Any]:
        return {}

    def get_export_errors(self, config: ModelConfig) -> list[str]:
        if isinstance(config.attention, Dense):
            return []
        return [f"model.attention.scheme={config.attention.name!r} has no Transformers equivalent"]

    def list_export_differences(self, config: ModelConfig) -> list[str]:
        return []


class BlockSparseMapping(AttentionMapping):
    """BigBird's `attention_type`: "block_sparse" or "original_full"."""

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        if hf_config.get("attention_type") == "original_full":
            return super().import_config(hf_config)
        attention = {
            "scheme": BigBird.name,
            "pattern": "transformers",
            "block_size": hf_config.get("block_size"),
            "random_blocks": hf_config.get("num_random_blocks"),
            "plan_length": hf_config["max_position_embeddings"],
        }
        return {"attention": attention}

    def export_config(self, config: ModelConfig) -> dict[str, Any]:
        if not isinstance(scheme := config.attention, BigBird):
            return {"attention_type": "original_full"}
        return {
            "attention_type": "block_sparse",
            "block_size": scheme.block_size,
            "num_random_blocks": scheme.random_blocks,
        }

    def get_export_errors(self, config: ModelConfig) -> list[str]:
        if not isinstance(scheme := config.attention, BigBird):
            return super().get_export_errors(config)
        required = {"pattern": "transformers", "seed": 0, "plan_length": config.max_length}
        return [
            f"model.attention.{key}={getattr(scheme, key)!r} must be {value!r}"
            for key, value in required.items()
            if getattr(scheme, key) != value
        ]

    def list_export_differences(self, config: ModelConfig) -> list[str]:
        if not isinstance(scheme := config.attention, BigBird) or not scheme.random_blocks:
            return []
        max_dense_length = scheme.max_dense_blocks * scheme.block_size
        if config.max_length <= max_dense_length:
            return []
        return [
            "In eval mode Transformers drops BigBird's random blocks, so its results differ "
            f"on inputs above {max_dense_length:,} tokens"
        ]


class LongformerMapping(AttentionMapping):
    """`attention_window`: twice the radius, for all layers or for each."""

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        windows = hf_config.get("attention_window", _DEFAULT_LONGFORMER_WINDOW)
        windows = [windows] if isinstance(windows, int) else windows
        schemes = [SlidingWindow(window // 2, global_projections=True) for window in windows]
        return make_layer_settings(schemes, schemes[0])

    def export_config(self, config: ModelConfig) -> dict[str, Any]:
        return {"attention_window": [2 * (radius or 1) for radius in get_layer_radii(config)]}

    def get_export_errors(self, config: ModelConfig) -> list[str]:
        if isinstance(config.attention, SlidingWindow):
            return []
        return [f"model.attention.scheme={config.attention.name!r} must be 'sliding_window'"]


def make_layer_settings(schemes: Sequence[Scheme], default: Scheme) -> dict[str, Any]:
    """Returns `default` as `attention`, and the shortest `layer_attention` that gives `schemes`."""
    overrides = [None if x == default else settings.to_tagged_dict(x, "scheme") for x in schemes]
    period = next(n for n in itertools.count(1) if overrides[n:] == overrides[:-n])
    return {
        "attention": settings.to_tagged_dict(default, "scheme"),
        "layer_attention": overrides[:period] if any(overrides) else (),
    }


def import_layer_types(layer_types: Sequence[str], radius: int) -> list[Scheme]:
    schemes = {FULL_ATTENTION: Dense(), SLIDING_ATTENTION: SlidingWindow(radius)}
    for layer_type in layer_types:
        require_choice("layer_types", layer_type, schemes)
    return [schemes[layer_type] for layer_type in layer_types]


def export_layer_types(config: ModelConfig) -> tuple[list[str], int | None]:
    """Returns `layer_types`, and the radius of the first sliding-window layer."""
    radii = get_layer_radii(config)
    layer_types = [FULL_ATTENTION if x is None else SLIDING_ATTENTION for x in radii]
    return layer_types, next((radius for radius in radii if radius is not None), None)


def get_layer_radii(config: ModelConfig) -> list[int | None]:
    return [x.radius if isinstance(x, SlidingWindow) else None for x in config.layer_schemes]


def is_block_sparse(config: ModelConfig) -> bool:
    return isinstance(config.attention, BigBird)
