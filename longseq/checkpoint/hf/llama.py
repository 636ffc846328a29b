"""Llama, which includes SmolLM2, and its variants Qwen2 and Qwen3."""

# ruff: noqa: RUF012  (HFArchitecture declares these class attributes as read-only mappings.)

from typing import Any

from longseq.attention import Dense, SlidingWindow
from longseq.checkpoint.hf.architecture import HFArchitecture, HFConfig, map_layer_modules
from longseq.checkpoint.hf.attention import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    AttentionMapping,
    export_layer_types,
    import_layer_types,
    make_layer_settings,
)
from longseq.checkpoint.hf.decoder import DecoderArchitecture
from longseq.checkpoint.hf.rope import export_rope, import_rope
from longseq.checkpoint.saved_model import SavedModel
from longseq.data.tokenizers.huggingface import HubTokenizer
from longseq.models.config import ModelConfig

_LAYER_MODULES = {
    "attention/query": "self_attn.q_proj",
    "attention/key": "self_attn.k_proj",
    "attention/value": "self_attn.v_proj",
    "attention/output": "self_attn.o_proj",
    "attention/query_norm": "self_attn.q_norm",
    "attention/key_norm": "self_attn.k_norm",
    "attention_norm": "input_layernorm",
    "mlp_gate": "mlp.gate_proj",
    "expand": "mlp.up_proj",
    "contract": "mlp.down_proj",
    "mlp_norm": "post_attention_layernorm",
}


class Llama(DecoderArchitecture):
    model_type = "llama"
    class_prefix = "Llama"
    base_model_prefix = "model"
    base_modules = "embed_tokens", "layers", "norm"
    default_tokenizer_class = "PreTrainedTokenizer"
    module_names = {
        "encoder/embeddings/tokens": "{base}.embed_tokens",
        "encoder/norm": "{base}.norm",
        **map_layer_modules("layers", _LAYER_MODULES),
        "token_head/output": "lm_head",
    }
    config_keys = {
        "num_layers": "num_hidden_layers",
        "width": "hidden_size",
        "num_heads": "num_attention_heads",
        "num_kv_heads": "num_key_value_heads",
        "head_width": "head_dim",
        "mlp_width": "intermediate_size",
        "vocab_size": "vocab_size",
        "norm_epsilon": "rms_norm_eps",
        "tie_embeddings": "tie_word_embeddings",
    }
    bias_keys = {"attention_bias": ("qkv", "attention_output"), "mlp_bias": ("mlp",)}
    config_defaults: dict[str, Any] = {
        **dict.fromkeys(["attention_bias", "mlp_bias", "tie_word_embeddings"], False),
        **dict.fromkeys(["num_key_value_heads", "head_dim"]),
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
    }
    fixed_settings: dict[str, Any] = {"gated_mlp": True, "norm_type": "rms", "biases": ()}
    activation_key = "hidden_act"
    handled_keys = {*HFArchitecture.handled_keys, "rope_theta", "rope_scaling", "rope_parameters"}
    no_effect_keys = {*HFArchitecture.no_effect_keys, "pretraining_tp", "is_llama_config"}
    fixed_values = {**HFArchitecture.fixed_values, "rope_interleaved": False, "use_mrope": False}

    def import_settings(self, hf_config: HFConfig) -> dict[str, Any]:
        values = super().import_settings(hf_config)
        parameters = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
        base = hf_config.get("rope_theta", ModelConfig.rope_base)
        return values | import_rope(parameters, base, values["max_length"])

    def export_settings(self, config: ModelConfig) -> HFConfig:
        parameters = export_rope(config)
        # Transformers 4 and the inference servers read the two legacy keys.
        return super().export_settings(config) | {
            "rope_parameters": parameters,
            "rope_theta": config.rope_base,
            **({"rope_scaling": parameters} if config.rope_scaling else {}),
        }


class _QwenMapping(AttentionMapping):
    """Layers from `max_window_layers` on may see only the last `sliding_window` tokens."""

    def import_config(self, hf_config: HFConfig) -> dict[str, Any]:
        window = hf_config.get("use_sliding_window") and hf_config.get("sliding_window", 4096)
        if not window:
            return super().import_config(hf_config)
        layer_types = hf_config.get("layer_types") or [
            FULL_ATTENTION if index < hf_config.get("max_window_layers", 28) else SLIDING_ATTENTION
            for index in range(hf_config["num_hidden_layers"])
        ]
        schemes = import_layer_types(layer_types, window - 1)
        return make_layer_settings(schemes, Dense() if Dense() in schemes else schemes[0])

    def export_config(self, config: ModelConfig) -> HFConfig:
        layer_types, radius = export_layer_types(config)
        if radius is None:
            return {}
        return {
            "use_sliding_window": True,
            "sliding_window": radius + 1,
            "layer_types": layer_types,
        }

    def get_export_errors(self, config: ModelConfig) -> list[str]:
        return (
            [] if isinstance(config.attention, SlidingWindow) else super().get_export_errors(config)
        )


class _Qwen(Llama):
    default_tokenizer_class = "Qwen2Tokenizer"
    attention = _QwenMapping()
    handled_keys = {
        *Llama.handled_keys,
        *("use_sliding_window", "sliding_window", "max_window_layers", "layer_types"),
    }


class Qwen2(_Qwen):
    model_type = "qwen2"
    class_prefix = "Qwen2"
    bias_keys = {}
    fixed_settings = Llama.fixed_settings | {"biases": ("qkv",)}

    def get_export_errors(self, model: SavedModel) -> list[str]:
        errors = super().get_export_errors(model)
        if not isinstance(model.tokenizer, HubTokenizer):
            errors.append("Transformers loads every qwen2 tokenizer as a byte-level BPE")
        return errors


class Qwen3(_Qwen):
    model_type = "qwen3"
    class_prefix = "Qwen3"
    bias_keys = {"attention_bias": ("qkv", "attention_output")}
    config_defaults = Llama.config_defaults | {"head_dim": 128}
    fixed_settings = Llama.fixed_settings | {"qk_norm": True}
