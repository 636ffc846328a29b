"""DistilBERT: BERT without token types, and with a ReLU in its classification head."""

# ruff: noqa: RUF012  (HFArchitecture declares these class attributes as read-only mappings.)

from typing import Any

from longseq.checkpoint.hf.architecture import (
    HFArchitecture,
    HFConfig,
    map_layer_modules,
)
from longseq.checkpoint.hf.encoder import PLAIN_HEADS, EncoderArchitecture
from longseq.checkpoint.saved_model import SavedModel
from longseq.models.config import ModelConfig

_LAYER_MODULES = {
    "attention/query": "attention.q_lin",
    "attention/key": "attention.k_lin",
    "attention/value": "attention.v_lin",
    "attention/output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "expand": "ffn.lin1",
    "contract": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}


class DistilBert(EncoderArchitecture):
    model_type = "distilbert"
    class_prefix = "DistilBert"
    base_model_prefix = "distilbert"
    base_modules = "embeddings", "transformer"
    default_tokenizer_class = "BertTokenizer"
    module_names = {
        "encoder/embeddings/tokens": "{base}.embeddings.word_embeddings",
        "encoder/embeddings/positions": "{base}.embeddings.position_embeddings",
        "encoder/norm": "{base}.embeddings.LayerNorm",
        **map_layer_modules("transformer.layer", _LAYER_MODULES),
        "token_head": "vocab_projector",
        "token_head/transform": "vocab_transform",
        "token_head/norm": "vocab_layer_norm",
        "answer_head/span": "qa_outputs",
        "class_head/transform": "pre_classifier",
        "class_head/output": "classifier",
    }
    output_embedding = "vocab_projector.weight"
    config_keys = {
        "num_layers": "n_layers",
        "width": "dim",
        "num_heads": "n_heads",
        "mlp_width": "hidden_dim",
        "vocab_size": "vocab_size",
        "dropout": "dropout",
    }
    config_defaults = {"dropout": 0.1}
    fixed_settings = {"norm": "post", "positions": "learned", "norm_epsilon": 1e-12}
    activation_key = "activation"
    # sinusoidal_pos_embds only initializes the position table, which the checkpoint stores.
    no_effect_keys = {
        *HFArchitecture.no_effect_keys,
        *("qa_dropout", "seq_classif_dropout", "sinusoidal_pos_embds", "tie_weights_"),
    }

    def get_head_settings(self, config: ModelConfig) -> dict[str, Any]:
        return PLAIN_HEADS | {"head_activation": "relu"}

    def is_export_candidate(self, model: SavedModel) -> bool:
        """DistilBERT fixes the epsilon, so BERT is the closer family for any other."""
        has_epsilon = model.config.norm_epsilon == self.fixed_settings["norm_epsilon"]
        return super().is_export_candidate(model) and has_epsilon and not model.config.segments

    def export_config(self, model: SavedModel) -> HFConfig:
        return super().export_config(model) | {"attention_dropout": 0.0}
