"""The encoder-decoder families of Transformers: BART, Pegasus and BigBird-Pegasus."""

# ruff: noqa: RUF012  (HFArchitecture declares these class attributes as read-only mappings.)

from typing import cast

import numpy as np

from longseq import settings
from longseq.checkpoint.hf import generation
from longseq.checkpoint.hf.architecture import HFArchitecture, HFConfig, ParamMapping, Tensors
from longseq.checkpoint.hf.attention import BlockSparseMapping, is_block_sparse
from longseq.checkpoint.saved_model import SavedModel
from longseq.checkpoint.warm_start import compute_sinusoids
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError
from longseq.models.config import ModelConfig
from longseq.tasks import Summarization, Task

_STACKS = "encoder", "decoder"
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
_LAYER_MODULES = {
    **{f"attention/{name}": f"self_attn.{hf_name}" for name, hf_name in _PROJECTIONS.items()},
    "attention_norm": "self_attn_layer_norm",
    "expand": "fc1",
    "contract": "fc2",
    "mlp_norm": "final_layer_norm",
}
_CROSS_ATTENTION_MODULES = {
    **{name: f"encoder_attn.{hf_name}" for name, hf_name in _PROJECTIONS.items()},
    "norm": "encoder_attn_layer_norm",
}
_BART_MODULES = {
    "encoder/embeddings/tokens": "{base}.shared",
    "encoder/embeddings/positions": "{base}.encoder.embed_positions",
    "decoder/positions": "{base}.decoder.embed_positions",
    **{f"{stack}/norm": f"{{base}}.{stack}.layernorm_embedding" for stack in _STACKS},
    **{
        f"{stack}/layers/{name}": f"{{base}}.{stack}.layers.{{layer}}.{hf_name}"
        for stack in _STACKS
        for name, hf_name in _LAYER_MODULES.items()
    },
    **{
        f"decoder/cross_layers/{name}": "{base}.decoder.layers.{layer}." + hf_name
        for name, hf_name in _CROSS_ATTENTION_MODULES.items()
    },
}
_PEGASUS_MODULES = _BART_MODULES | {
    f"{stack}/norm": f"{{base}}.{stack}.layer_norm" for stack in _STACKS
}
_BIGBIRD_PEGASUS_MODULES = _BART_MODULES | {
    f"encoder/layers/attention/{name}": "{base}.encoder.layers.{layer}.self_attn."
    + ("output" if name == "output" else f"self.{name}")
    for name in _PROJECTIONS
}


class EncoderDecoderArchitecture(HFArchitecture):
    base_model_prefix = "model"
    head_classes = {"summarization": "ForConditionalGeneration"}
    config_keys = {
        "num_layers": "encoder_layers",
        "width": "d_model",
        "num_heads": "encoder_attention_heads",
        "mlp_width": "encoder_ffn_dim",
        "vocab_size": "vocab_size",
        "dropout": "dropout",
        "scale_embeddings": "scale_embedding",
    }
    config_defaults = {"scale_embedding": False}
    fixed_settings = {"norm": "pre", "positions": "learned", "segments": 0, "norm_epsilon": 1e-5}
    activation_key = "activation_function"
    decoder_length_key = "max_position_embeddings"
    output_embedding = "lm_head.weight"
    is_generative = True

    def get_param_mapping(self, name: str, shape: tuple[int, ...]) -> ParamMapping | None:
        if name == "token_head/bias":  # Transformers stores it with shape [1, vocab_size].
            return ParamMapping(name, ["final_logits_bias"], np.ravel, np.atleast_2d)
        return super().get_param_mapping(name, shape)

    def normalize_tensor_name(self, hf_name: str) -> str:
        hf_name = super().normalize_tensor_name(hf_name)
        is_copy = hf_name.endswith(".embed_tokens.weight")
        return f"{self.base_model_prefix}.shared.weight" if is_copy else hf_name

    def import_task(
        self, hf_config: HFConfig, generation_config: HFConfig, tokenizer: Tokenizer
    ) -> Task:
        for key in "attention_heads", "ffn_dim":
            encoder_value, decoder_value = (hf_config[f"{stack}_{key}"] for stack in _STACKS)
            if decoder_value != encoder_value:
                raise UserError(
                    f"decoder_{key}={decoder_value} must equal encoder_{key}={encoder_value}"
                )
        decoder_length = hf_config[self.decoder_length_key]
        values = generation.import_settings(
            hf_config, generation_config, tokenizer.sep_id, decoder_length
        ) | {
            "decoder_layers": hf_config["decoder_layers"],
            "decoder_length": decoder_length,
            "shared_decoder": False,
        }
        return settings.from_dict(Summarization, values)

    def find_unsupported_head(self, hf_config: HFConfig, tensors: Tensors) -> str | None:
        prefixes = "classification_head.", "qa_outputs."
        head_tensors = (name for name in tensors if name.startswith(prefixes))
        return super().find_unsupported_head(hf_config, tensors) or next(head_tensors, None)

    def is_export_candidate(self, model: SavedModel) -> bool:
        return _select_export_class(model) is type(self)

    def get_export_errors(self, model: SavedModel) -> list[str]:
        errors, config = super().get_export_errors(model), model.config
        task = cast(Summarization, model.task)
        if task.shared_decoder:
            errors.append(f"task.shared_decoder=True must be False for {self.model_type}")
        max_new_tokens = task.get_max_new_tokens(config)
        if self.has_one_max_length and max_new_tokens > config.max_length:
            errors.append(
                f"task.max_tokens={max_new_tokens} must be <= model.max_length={config.max_length}"
            )
        return errors + generation.get_export_errors(task)

    def export_config(self, model: SavedModel) -> HFConfig:
        config, task = model.config, cast(Summarization, model.task)
        return super().export_config(model) | {
            "decoder_layers": task.decoder_layers or config.num_layers,
            "decoder_attention_heads": config.num_heads,
            "decoder_ffn_dim": config.mlp_dim,
            "decoder_start_token_id": task.get_start_id(model.tokenizer),
            "use_bias": True,
        }

    def export_generation_config(self, model: SavedModel) -> HFConfig:
        task = cast(Summarization, model.task)
        lengths: dict[str, int | None] = {
            "max_length": task.get_max_new_tokens(model.config) + 1,
            "min_length": (task.min_tokens or 0) + 1,
        }
        return generation.export_settings(task, self.export_config(model), lengths)


class Bart(EncoderDecoderArchitecture):
    model_type = "bart"
    class_prefix = "Bart"
    default_tokenizer_class = "RobertaTokenizer"
    module_names = _BART_MODULES
    fixed_settings = EncoderDecoderArchitecture.fixed_settings | {"norm": "post"}

    def get_position_offset(self, pad_id: int) -> int:
        return 2


class Pegasus(EncoderDecoderArchitecture):
    model_type = "pegasus"
    class_prefix = "Pegasus"
    default_tokenizer_class = "PegasusTokenizer"
    module_names = _PEGASUS_MODULES

    def create_default_tensors(self, config: ModelConfig) -> Tensors:
        sinusoids = compute_sinusoids(config.max_length, config.width)
        return {f"model.{stack}.embed_positions.weight": sinusoids for stack in _STACKS}


class BigBirdPegasus(EncoderDecoderArchitecture):
    model_type = "bigbird_pegasus"
    class_prefix = "BigBirdPegasus"
    default_tokenizer_class = "PegasusTokenizer"
    module_names = _BIGBIRD_PEGASUS_MODULES
    attention = BlockSparseMapping()


def _select_export_class(model: SavedModel) -> type[EncoderDecoderArchitecture] | None:
    if not isinstance(model.task, Summarization):
        return None
    if is_block_sparse(model.config):
        return BigBirdPegasus
    return Bart if model.config.norm == "post" else Pegasus
