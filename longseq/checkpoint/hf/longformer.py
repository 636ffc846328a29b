"""Longformer and LED (Beltagy et al., 2020): RoBERTa and BART with sliding-window attention."""

# ruff: noqa: RUF012  (HFArchitecture declares these class attributes as read-only mappings.)

from typing import cast

from longseq.attention import SlidingWindow
from longseq.checkpoint.hf import bart, bert
from longseq.checkpoint.hf.architecture import HFArchitecture, HFConfig, map_layer_modules
from longseq.checkpoint.hf.attention import LongformerMapping
from longseq.checkpoint.saved_model import SavedModel
from longseq.models.config import ModelConfig
from longseq.tasks import Summarization

_PROJECTIONS = "query", "key", "value"


def _map_projections(hf_module: str) -> dict[str, str]:
    return {
        f"attention/{prefix}{name}": f"{hf_module}.{name}{suffix}"
        for name in _PROJECTIONS
        for prefix, suffix in (("", ""), ("scheme/", "_global"))
    }


class _SlidingWindowArchitecture(HFArchitecture):
    attention = LongformerMapping()

    def is_export_candidate(self, model: SavedModel) -> bool:
        is_sliding = isinstance(model.config.attention, SlidingWindow)
        return is_sliding and model.task.name in self.head_classes


class Longformer(_SlidingWindowArchitecture, bert.Roberta):
    model_type = "longformer"
    class_prefix = "Longformer"
    base_model_prefix = "longformer"
    module_names = bert.Roberta.module_names | map_layer_modules(
        "encoder.layer", _map_projections("attention.self")
    )
    handled_keys = {*HFArchitecture.handled_keys, "attention_window"}
    no_effect_keys = {
        *HFArchitecture.no_effect_keys,
        *("attention_mode", "ignore_attention_mask", "onnx_export"),
    }

    def export_config(self, model: SavedModel) -> HFConfig:
        return super().export_config(model) | {"sep_token_id": model.tokenizer.sep_id}


class LED(_SlidingWindowArchitecture, bart.Bart):
    model_type = "led"
    class_prefix = "LED"
    base_model_prefix = "led"
    module_names = bart.Bart.module_names | map_layer_modules(
        "encoder.layers",
        _map_projections("self_attn.longformer_self_attn")
        | {"attention/output": "self_attn.output"},
    )
    config_keys = {k: x for k, x in bart.Bart.config_keys.items() if k != "scale_embeddings"}
    max_length_key = "max_encoder_position_embeddings"
    decoder_length_key = "max_decoder_position_embeddings"
    has_one_max_length = False
    handled_keys = {*Longformer.handled_keys, decoder_length_key}
    no_effect_keys = {*Longformer.no_effect_keys, "scale_embedding"}

    def get_position_offset(self, pad_id: int) -> int:
        return 0

    def list_export_differences(self, config: ModelConfig) -> list[str]:
        return ["Transformers needs a global_attention_mask that is 1 at the first token"]

    def export_config(self, model: SavedModel) -> HFConfig:
        decoder_length = cast(Summarization, model.task).decoder_length
        return super().export_config(model) | {self.decoder_length_key: decoder_length}
