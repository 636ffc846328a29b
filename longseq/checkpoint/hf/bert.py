"""The encoder families of Transformers: BERT, RoBERTa, XLM-R and BigBird."""

# ruff: noqa: RUF012  (HFArchitecture declares these class attributes as read-only mappings.)

import dataclasses
from typing import Any

import numpy as np

from longseq.checkpoint.hf.architecture import HFConfig, map_layer_modules
from longseq.checkpoint.hf.attention import BlockSparseMapping, is_block_sparse
from longseq.checkpoint.hf.encoder import PLAIN_HEADS, EncoderArchitecture
from longseq.checkpoint.saved_model import SavedModel
from longseq.checkpoint.warm_start import SEGMENTS
from longseq.models.abstract_model import Variables
from longseq.models.config import ModelConfig
from longseq.tasks import Classification, QuestionAnswering

_LAYER_MODULES = {
    "attention/query": "attention.self.query",
    "attention/key": "attention.self.key",
    "attention/value": "attention.self.value",
    "attention/output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_BERT_MODULES = {
    "encoder/embeddings/tokens": "{base}.embeddings.word_embeddings",
    "encoder/embeddings/positions": "{base}.embeddings.position_embeddings",
    "encoder/embeddings/segments": "{base}.embeddings.token_type_embeddings",
    "encoder/norm": "{base}.embeddings.LayerNorm",
    **map_layer_modules("encoder.layer", _LAYER_MODULES),
    "token_head": "cls.predictions",
    "token_head/transform": "cls.predictions.transform.dense",
    "token_head/norm": "cls.predictions.transform.LayerNorm",
    "answer_head/span": "qa_outputs",
    "class_head/transform": "bert.pooler.dense",
    "class_head/output": "classifier",
}
_ROBERTA_MODULES = _BERT_MODULES | {
    "token_head": "lm_head",
    "token_head/transform": "lm_head.dense",
    "token_head/norm": "lm_head.layer_norm",
    "class_head/transform": "classifier.dense",
    "class_head/output": "classifier.out_proj",
}
_BIGBIRD_MODULES = _BERT_MODULES | {
    "answer_head/expand": "qa_classifier.intermediate.dense",
    "answer_head/contract": "qa_classifier.output.dense",
    "answer_head/norm": "qa_classifier.output.LayerNorm",
    "answer_head/span": "qa_classifier.qa_outputs",
    "class_head/transform": "classifier.dense",
    "class_head/output": "classifier.out_proj",
}
_DEFAULT_TYPE_VOCAB_SIZE = 2


class Bert(EncoderArchitecture):
    model_type = "bert"
    class_prefix = "Bert"
    base_model_prefix = "bert"
    default_tokenizer_class = "BertTokenizer"
    module_names = _BERT_MODULES
    config_keys = {
        "num_layers": "num_hidden_layers",
        "width": "hidden_size",
        "num_heads": "num_attention_heads",
        "mlp_width": "intermediate_size",
        "vocab_size": "vocab_size",
        "segments": "type_vocab_size",
        "dropout": "hidden_dropout_prob",
        "norm_epsilon": "layer_norm_eps",
    }
    config_defaults = {
        "type_vocab_size": _DEFAULT_TYPE_VOCAB_SIZE,
        "hidden_dropout_prob": 0.1,
        "layer_norm_eps": 1e-12,
    }
    fixed_settings = {"norm": "post", "positions": "learned", "scale_embeddings": False}
    activation_key = "hidden_act"

    def get_head_settings(self, config: ModelConfig) -> dict[str, Any]:
        return PLAIN_HEADS | {"head_activation": "tanh"}

    def normalize_tensor_name(self, hf_name: str) -> str:
        lm_head = self.module_names["token_head"]
        if hf_name == f"{lm_head}.decoder.weight":
            return f"{self.base_model_prefix}.embeddings.word_embeddings.weight"
        if hf_name == f"{lm_head}.decoder.bias":
            return f"{lm_head}.bias"
        return super().normalize_tensor_name(hf_name)

    def import_settings(self, hf_config: HFConfig) -> dict[str, Any]:
        values = super().import_settings(hf_config)
        values["max_length"] -= self.get_position_offset(hf_config.get("pad_token_id", 1))
        return values

    def finalize_import(self, model: SavedModel, has_token_type_ids: bool) -> SavedModel:
        if has_token_type_ids or not isinstance(model.task, Classification | QuestionAnswering):
            return model
        return dataclasses.replace(
            model,
            config=dataclasses.replace(model.config, segments=1),
            weights=model.weights | {SEGMENTS: model.weights[SEGMENTS][:1]},
        )

    def is_export_candidate(self, model: SavedModel) -> bool:
        return super().is_export_candidate(model) and _select_export_class(model) is type(self)

    def get_config_errors(self, config: ModelConfig) -> list[str]:
        # A model without token types is exported with a table of zeros.
        segments = config.segments or _DEFAULT_TYPE_VOCAB_SIZE
        return super().get_config_errors(dataclasses.replace(config, segments=segments))

    def export_config(self, model: SavedModel) -> HFConfig:
        hf_config = super().export_config(model)
        hf_config["max_position_embeddings"] += self.get_position_offset(model.tokenizer.pad_id)
        hf_config["type_vocab_size"] = model.config.segments or _DEFAULT_TYPE_VOCAB_SIZE
        return hf_config | {"attention_probs_dropout_prob": 0.0}

    def get_export_variables(self, model: SavedModel) -> Variables:
        token_types = np.zeros((_DEFAULT_TYPE_VOCAB_SIZE, model.config.width), np.float32)
        return {SEGMENTS: token_types} | super().get_export_variables(model)


class Roberta(Bert):
    model_type = "roberta"
    class_prefix = "Roberta"
    base_model_prefix = "roberta"
    default_tokenizer_class = "RobertaTokenizer"
    module_names = _ROBERTA_MODULES
    # RoBERTa's LM head always uses GELU, whereas longseq's uses model.activation.
    activations = {"gelu": "gelu"}

    def get_position_offset(self, pad_id: int) -> int:
        return pad_id + 1


class XLMRoberta(Roberta):
    model_type = "xlm-roberta"
    class_prefix = "XLMRoberta"
    default_tokenizer_class = "XLMRobertaTokenizer"


class BigBird(Bert):
    model_type = "big_bird"
    class_prefix = "BigBird"
    default_tokenizer_class = "BigBirdTokenizer"
    module_names = _BIGBIRD_MODULES
    attention = BlockSparseMapping()

    def get_head_settings(self, config: ModelConfig) -> dict[str, Any]:
        return PLAIN_HEADS | {"head_mlp": True, "head_activation": config.activation}

    def finalize_import(self, model: SavedModel, has_token_type_ids: bool) -> SavedModel:
        # BigBirdForQuestionAnswering computes token_type_ids itself.
        has_token_type_ids |= isinstance(model.task, QuestionAnswering)
        return super().finalize_import(model, has_token_type_ids)

    def export_config(self, model: SavedModel) -> HFConfig:
        return super().export_config(model) | {"sep_token_id": model.tokenizer.sep_id}


def _select_export_class(model: SavedModel) -> type[Bert]:
    task, tokenizer = model.task, model.tokenizer
    has_bigbird_head = (isinstance(task, QuestionAnswering) and task.head_mlp) or (
        isinstance(task, Classification) and task.head_activation != "tanh"
    )
    if is_block_sparse(model.config) or has_bigbird_head:
        return BigBird
    if tokenizer.pair_separators == 1 or model.config.activation != "gelu":
        return Bert
    return XLMRoberta if getattr(tokenizer, "is_unigram", False) else Roberta
