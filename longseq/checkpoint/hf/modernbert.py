"""ModernBERT (Warner et al., 2024), whose layers alternate between dense and local attention."""

# ruff: noqa: RUF012  (HFArchitecture declares these class attributes as read-only mappings.)

import dataclasses
from typing import Any

from longseq.attention import Dense, SlidingWindow
from longseq.checkpoint.hf.architecture import (
    HFArchitecture,
    HFConfig,
    ParamMapping,
    Tensors,
    map_layer_modules,
)
from longseq.checkpoint.hf.attention import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    AttentionMapping,
    export_layer_types,
    import_layer_types,
    make_layer_settings,
)
from longseq.checkpoint.hf.encoder import EncoderArchitecture
from longseq.checkpoint.hf.rope import export_rope, import_rope
from longseq.checkpoint.saved_model import SavedModel
from longseq.errors import UserError
from longseq.models.config import ModelConfig
from longseq.tasks import Classification, Task

_LAYER_MODULES = {
    "attention/query": "attn.q",
    "attention/key": "attn.k",
    "attention/value": "attn.v",
    "attention/output": "attn.Wo",
    "attention_norm": "attn_norm",
    "mlp_gate": "mlp.gate",
    "expand": "mlp.up",
    "contract": "mlp.Wo",
    "mlp_norm": "mlp_norm",
}
# For each layer type: the legacy key of its RoPE base, and that base's default.
_ROPE_BASES = {
    FULL_ATTENTION: ("global_rope_theta", 160_000.0),
    SLIDING_ATTENTION: ("local_rope_theta", 10_000.0),
}


class _AlternatingMapping(AttentionMapping):
    def import_config(self, hf_config: HFConfig) -> dict[str, Any]:
        layer_types = hf_config.get("layer_types") or [
            SLIDING_ATTENTION if index % hf_config["global_attn_every_n_layers"] else FULL_ATTENTION
            for index in range(hf_config["num_hidden_layers"])
        ]
        schemes = import_layer_types(layer_types, hf_config["local_attention"] // 2)
        return make_layer_settings(schemes, Dense())

    def export_config(self, config: ModelConfig) -> HFConfig:
        layer_types, radius = export_layer_types(config)
        # Transformers 4 reads only the period.
        period = [*layer_types[1:], FULL_ATTENTION].index(FULL_ATTENTION) + 1
        keys = {"layer_types": layer_types, "global_attn_every_n_layers": period}
        return keys | ({"local_attention": 2 * radius} if radius else {})


class ModernBert(EncoderArchitecture):
    model_type = "modernbert"
    class_prefix = "ModernBert"
    base_model_prefix = "model"
    base_modules = "embeddings", "layers", "final_norm"
    default_tokenizer_class = "PreTrainedTokenizer"
    module_names = {
        "encoder/embeddings/tokens": "{base}.embeddings.tok_embeddings",
        "encoder/norm": "{base}.final_norm",
        **map_layer_modules("layers", _LAYER_MODULES),
        **{
            f"{head}/{name}": f"head.{hf_name}"
            for head in ("token_head", "answer_head", "class_head")
            for name, hf_name in (("transform", "dense"), ("norm", "norm"))
        },
        "token_head": "decoder",
        "token_head/output": "decoder",
        "answer_head/span": "classifier",
        "class_head/output": "classifier",
    }
    fused_modules = {"attn.Wqkv": ("attn.q", "attn.k", "attn.v"), "mlp.Wi": ("mlp.gate", "mlp.up")}
    output_embedding = "decoder.weight"
    attention = _AlternatingMapping()
    config_keys = {
        "num_layers": "num_hidden_layers",
        "width": "hidden_size",
        "num_heads": "num_attention_heads",
        "mlp_width": "intermediate_size",
        "vocab_size": "vocab_size",
        "dropout": "embedding_dropout",
        "norm_epsilon": "norm_eps",
        "tie_embeddings": "tie_word_embeddings",
    }
    bias_keys = {
        "attention_bias": ("qkv", "attention_output"),
        "mlp_bias": ("mlp",),
        "norm_bias": ("norm",),
        "classifier_bias": ("head",),
        "decoder_bias": ("logits",),
    }
    config_defaults = dict.fromkeys(bias_keys, False) | {
        "decoder_bias": True,
        "embedding_dropout": 0.0,
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "hidden_activation": "gelu",
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
    }
    fixed_settings = {"gated_mlp": True, "embedding_norm": True, "biases": ()}
    activation_key = "hidden_activation"
    handled_keys = {
        *HFArchitecture.handled_keys,
        *("layer_types", "global_attn_every_n_layers", "local_attention", "rope_parameters"),
        *("global_rope_theta", "local_rope_theta", "classifier_pooling", "classifier_activation"),
    }
    # Transformers reads neither position_embedding_type nor layer_norm_eps for this family.
    no_effect_keys = {
        *HFArchitecture.no_effect_keys,
        *("position_embedding_type", "layer_norm_eps", "mlp_dropout", "cls_token_id"),
        *("initializer_cutoff_factor", "deterministic_flash_attn", "reference_compile"),
        *("sparse_prediction", "sparse_pred_ignore_index", "repad_logits_with_grad"),
        "mask_token_id",
    }
    fixed_values = {**HFArchitecture.fixed_values, "is_causal": False, "causal_mask": False}

    def get_param_mapping(self, name: str, shape: tuple[int, ...]) -> ParamMapping | None:
        mapping = super().get_param_mapping(name, shape)
        if mapping and name.startswith("encoder/layers/attention_norm/"):
            # The norm of the embeddings is the only one before the first layer's attention.
            mapping.hf_names[0] = mapping.hf_names[0].replace(
                "layers.0.attn_norm", "embeddings.norm"
            )
        return mapping

    def import_settings(self, hf_config: HFConfig) -> dict[str, Any]:
        values, parameters = (
            super().import_settings(hf_config),
            hf_config.get("rope_parameters") or {},
        )
        rope, local_rope = (
            import_rope(
                parameters.get(layer_type) or {}, hf_config.get(*base), values["max_length"]
            )
            for layer_type, base in _ROPE_BASES.items()
        )
        if "rope_scaling" in local_rope:
            raise UserError(
                f"rope_type={local_rope['rope_scaling']!r} must be 'default' in local layers"
            )
        activation = hf_config.get("classifier_activation", "gelu")
        if self.activations.get(activation) != values["activation"]:
            raise UserError(f"classifier_activation={activation!r} must equal hidden_activation")
        return values | rope | {"local_rope_base": local_rope["rope_base"]}

    def export_settings(self, config: ModelConfig) -> HFConfig:
        hf_config = super().export_settings(config)
        local_config = config.with_layer_scheme(SlidingWindow())
        return hf_config | {
            "classifier_activation": hf_config[self.activation_key],
            "global_rope_theta": config.rope_base,
            "local_rope_theta": local_config.rope_base,
            "rope_parameters": {
                FULL_ATTENTION: export_rope(config),
                SLIDING_ATTENTION: export_rope(local_config),
            },
        }

    def get_head_settings(self, config: ModelConfig) -> dict[str, Any]:
        heads = {"head_transform": True, "head_norm": True, "head_activation": config.activation}
        return heads | {"head_mlp": False}

    def get_head_defaults(self, config: ModelConfig) -> dict[str, Any]:
        return self.get_head_settings(config) | {"pooling": "mean"}

    def has_answer_head(self, hf_config: HFConfig, tensors: Tensors) -> bool:
        """Its tensors have the names of a classifier's."""
        class_names = hf_config.get("architectures") or []
        return any(name.endswith(self.head_classes["qa"]) for name in class_names)

    def detect_task(
        self, hf_config: HFConfig, config: ModelConfig, tensors: Tensors
    ) -> Task | None:
        task = super().detect_task(hf_config, config, tensors)
        if not isinstance(task, Classification):
            return task
        return dataclasses.replace(task, pooling=hf_config.get("classifier_pooling", "cls"))

    def export_config(self, model: SavedModel) -> HFConfig:
        return super().export_config(model) | {
            "classifier_pooling": getattr(model.task, "pooling", "mean"),
            "cls_token_id": model.tokenizer.cls_id,
            "sep_token_id": model.tokenizer.sep_id,
        }
