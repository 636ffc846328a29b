"""GPT-2, which stores its matrices as [in, out]."""

# ruff: noqa: RUF012  (HFArchitecture declares these class attributes as read-only mappings.)

from longseq.checkpoint.hf.architecture import HFArchitecture, HFConfig, Tensors, map_layer_modules
from longseq.checkpoint.hf.decoder import DecoderArchitecture
from longseq.checkpoint.saved_model import SavedModel

_LAYER_MODULES = {
    "attention/query": "attn.q",
    "attention/key": "attn.k",
    "attention/value": "attn.v",
    "attention/output": "attn.c_proj",
    "attention_norm": "ln_1",
    "expand": "mlp.c_fc",
    "contract": "mlp.c_proj",
    "mlp_norm": "ln_2",
}


class GPT2(DecoderArchitecture):
    model_type = "gpt2"
    class_prefix = "GPT2"
    base_model_prefix = "transformer"
    base_modules = "wte", "wpe", "h", "ln_f"
    default_tokenizer_class = "GPT2Tokenizer"
    head_classes = {"lm": "LMHeadModel"}
    module_names = {
        "encoder/embeddings/tokens": "{base}.wte",
        "encoder/embeddings/positions": "{base}.wpe",
        "encoder/norm": "{base}.ln_f",
        **map_layer_modules("h", _LAYER_MODULES),
        "token_head/output": "lm_head",
    }
    fused_modules = {"attn.c_attn": ("attn.q", "attn.k", "attn.v")}
    config_keys = {
        "num_layers": "n_layer",
        "width": "n_embd",
        "num_heads": "n_head",
        "mlp_width": "n_inner",
        "vocab_size": "vocab_size",
        "dropout": "resid_pdrop",
        "norm_epsilon": "layer_norm_epsilon",
        "tie_embeddings": "tie_word_embeddings",
    }
    config_defaults = {
        "n_inner": None,
        "resid_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "activation_function": "gelu_new",
    }
    fixed_settings = {"positions": "learned", "biases": ("qkv", "attention_output", "mlp", "norm")}
    activation_key = "activation_function"
    max_length_key = "n_positions"
    no_effect_keys = {
        *HFArchitecture.no_effect_keys,
        *("n_ctx", "attn_pdrop", "embd_pdrop", "reorder_and_upcast_attn"),
        # These configure the multiple-choice head.
        *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
        *("summary_first_dropout", "n_special", "predict_special_tokens"),
    }
    fixed_values = {
        **HFArchitecture.fixed_values,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }

    def split_tensors(self, tensors: Tensors) -> Tensors:
        return super().split_tensors(_transpose_kernels(tensors))

    def fuse_tensors(self, tensors: Tensors) -> Tensors:
        return _transpose_kernels(super().fuse_tensors(tensors))

    def export_config(self, model: SavedModel) -> HFConfig:
        dropout_rates = {"embd_pdrop": model.config.dropout, "attn_pdrop": 0.0}
        return super().export_config(model) | dropout_rates


def _transpose_kernels(tensors: Tensors) -> Tensors:
    return {name: x.T if ".c_" in name else x for name, x in tensors.items()}
