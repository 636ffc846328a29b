"""The interface between a Transformers model family and the generic import and export."""

import abc
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from longseq.checkpoint.hf.attention import AttentionMapping
from longseq.checkpoint.hf.generation import GENERATION_KEYS
from longseq.checkpoint.saved_model import SavedModel
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError
from longseq.models.abstract_model import Variables
from longseq.models.config import BIASES, ModelConfig
from longseq.tasks import Task

HFConfig = dict[str, Any]
Tensors = dict[str, np.ndarray]  # Keyed by Transformers' parameter names.

# Export writes the last Transformers name that maps to an activation.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
    "swish": "silu",
    "silu": "silu",
}
# A config.json often has keys that only another family reads, so all families accept these sets.
_HANDLED_KEYS = {
    *("model_type", "architectures", "tokenizer_class", "max_position_embeddings"),
    *("hidden_act", "activation_function", "use_bias", "pad_token_id", "eos_token_id"),
    *("attention_type", "block_size", "num_random_blocks", "id2label", "problem_type"),
    *("decoder_layers", "decoder_attention_heads", "decoder_ffn_dim", *GENERATION_KEYS),
}
_NO_EFFECT_KEYS = {
    # Training only.
    *("attention_probs_dropout_prob", "attention_dropout", "activation_dropout"),
    *("classifier_dropout", "classif_dropout", "encoder_layerdrop", "decoder_layerdrop"),
    *("initializer_range", "init_std", "gradient_checkpointing"),
    # Metadata, redundant keys and runtime options.
    *("_name_or_path", "name", "language", "transformers_version", "finetuning_task"),
    *("label2id", "num_labels", "_num_labels", "num_hidden_layers", "is_encoder_decoder"),
    *("bos_token_id", "sep_token_id", "eos_token_ids", "task_specific_params", "prefix"),
    *("dtype", "torch_dtype", "use_bfloat16", "use_cache", "return_dict", "torchscript"),
    *("output_attentions", "output_hidden_states", "chunk_size_feed_forward"),
    *("_attn_implementation_autoset", "_attn_implementation", "attn_implementation"),
    "transformers.js_config",
    # Keys of other libraries, and legacy keys that Transformers no longer reads.
    *("sbert_ce_default_activation_function", "sentence_transformers", "output_past"),
    *("directionality", "pooler_type", "pooler_fc_size", "pooler_size_per_head"),
    *("pooler_num_attention_heads", "pooler_num_fc_layers", "force_bos_token_to_be_generated"),
    *("add_bias_logits", "add_final_layer_norm", "normalize_before", "normalize_embedding"),
    *("static_position_embeddings", "extra_pos_embeddings"),
}
_FIXED_VALUES = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "rescale_embeddings": False,
    "tie_word_embeddings": True,
    "tie_encoder_decoder": False,
}


def map_layer_modules(hf_layers: str, hf_names: Mapping[str, str]) -> dict[str, str]:
    """Returns the `module_names` of the encoder's layers, which are `{base}.<hf_layers>.N`."""
    return {
        f"encoder/layers/{name}": f"{{base}}.{hf_layers}.{{layer}}.{hf_name}"
        for name, hf_name in hf_names.items()
    }


class ParamMapping(NamedTuple):
    """Maps a longseq parameter to its Transformers tensors.

    Attributes:
      hf_names: one name per layer if the parameter is stacked, otherwise one name.
      from_hf: converts one tensor to longseq's layout. `to_hf` is its inverse.
    """

    name: str
    hf_names: list[str]
    from_hf: Callable[[np.ndarray], np.ndarray] = np.asarray
    to_hf: Callable[[np.ndarray], np.ndarray] = np.asarray
    is_stacked: bool = False


class HFArchitecture(abc.ABC):
    """Describes one `model_type` of Transformers.

    Attributes:
      class_prefix: the prefix of its class names, such as "Bert".
      base_model_prefix: the module that contains all parameters except the heads.
      head_classes: the class name suffix for each exportable task name.
      module_names: longseq module -> Transformers module, with `{base}` and `{layer}` fields.
      config_keys: ModelConfig field -> config.json key, for values that are copied unchanged.
      config_defaults: Transformers' defaults for keys that config.json may omit.
      fixed_settings: the ModelConfig values that the architecture does not let vary.
      bias_keys: config.json key -> the entries of `model.biases` that it enables. The other
        entries are `fixed_settings["biases"]`.
      fused_modules: a Transformers module -> the modules that its output features concatenate.
      base_modules: the top-level modules of a checkpoint that is saved without its head.
      output_embedding: the tensor that equals the token embeddings if those are tied.
      handled_keys: the config.json keys that the import applies, besides `config_keys`.
      no_effect_keys: the config.json keys that do not affect the model's outputs.
      fixed_values: the only supported value of each remaining config.json key.
      is_generative: whether the import reads generation_config.json.
      has_one_max_length: whether `max_length_key` also sizes a decoder's position table.
    """

    model_type: str
    class_prefix: str
    base_model_prefix: str
    default_tokenizer_class: str
    head_classes: Mapping[str, str]
    module_names: Mapping[str, str]
    config_keys: Mapping[str, str]
    config_defaults: Mapping[str, Any]
    fixed_settings: Mapping[str, Any]
    activation_key: str
    max_length_key: str = "max_position_embeddings"
    bias_keys: Mapping[str, tuple[str, ...]] = {}
    fused_modules: Mapping[str, tuple[str, ...]] = {}
    base_modules: tuple[str, ...] = "embeddings", "encoder", "pooler", "decoder", "shared"
    output_embedding: str | None = None
    activations: Mapping[str, str] = _ACTIVATIONS
    attention: AttentionMapping = AttentionMapping()
    handled_keys: Collection[str] = _HANDLED_KEYS
    no_effect_keys: Collection[str] = _NO_EFFECT_KEYS
    fixed_values: Mapping[str, Any] = _FIXED_VALUES
    is_generative: bool = False
    has_one_max_length: bool = True

    def get_position_offset(self, pad_id: int) -> int:
        """Returns the row of the position embedding table that holds position 0."""
        return 0

    def get_param_mapping(self, name: str, shape: tuple[int, ...]) -> ParamMapping | None:
        """Returns None if the architecture has no counterpart of the parameter `name`."""
        module, _, leaf = name.rpartition("/")
        if module not in self.module_names:
            return None
        template = f"{self.module_names[module]}.{'bias' if leaf == 'bias' else 'weight'}"
        is_stacked = "{layer}" in template
        layer_count = shape[0] if is_stacked else 1
        hf_names = [
            template.format(base=self.base_model_prefix, layer=layer)
            for layer in range(layer_count)
        ]
        if leaf == "kernel":
            return ParamMapping(name, hf_names, np.transpose, np.transpose, is_stacked)
        return ParamMapping(name, hf_names, is_stacked=is_stacked)

    def normalize_tensor_name(self, hf_name: str) -> str:
        """Maps legacy names, and the names of tied copies, to those of `module_names`."""
        # A checkpoint of the base model is saved without `base_model_prefix`.
        if hf_name.partition(".")[0] in self.base_modules:
            hf_name = f"{self.base_model_prefix}.{hf_name}"
        hf_name = hf_name.replace("LayerNorm.gamma", "LayerNorm.weight")
        return hf_name.replace("LayerNorm.beta", "LayerNorm.bias")

    def import_settings(self, hf_config: HFConfig) -> dict[str, Any]:
        """Returns the arguments of `ModelConfig.from_dict`."""
        hf_config = {**self.config_defaults, **hf_config}
        activation = hf_config[self.activation_key]
        if activation not in self.activations:
            raise UserError(
                f"{self.activation_key}={activation!r} must be one of {', '.join(self.activations)}"
            )
        biases = {x for key, names in self.bias_keys.items() if hf_config[key] for x in names}
        biases.update(self.fixed_settings.get("biases", BIASES))
        return {
            **{field: hf_config[key] for field, key in self.config_keys.items()},
            **self.fixed_settings,
            **self.attention.import_config(hf_config),
            "max_length": hf_config[self.max_length_key],
            "activation": self.activations[activation],
            "biases": tuple(name for name in BIASES if name in biases),
        }

    def split_tensors(self, tensors: Tensors) -> Tensors:
        """Returns the tensors under the names of `module_names`, as [out, in] matrices."""
        tensors = dict(tensors)
        for fused, parts in self.fused_modules.items():
            for name in [name for name in tensors if f".{fused}." in name]:
                arrays = np.array_split(tensors.pop(name), len(parts))
                tensors |= {name.replace(fused, x): y for x, y in zip(parts, arrays, strict=True)}
        return tensors

    def fuse_tensors(self, tensors: Tensors) -> Tensors:
        """The inverse of `split_tensors`."""
        tensors = dict(tensors)
        for fused, parts in self.fused_modules.items():
            for name in [name for name in tensors if f".{parts[0]}." in name]:
                arrays = [tensors.pop(name.replace(parts[0], part)) for part in parts]
                tensors[name.replace(parts[0], fused)] = np.concatenate(arrays)
        return tensors

    @abc.abstractmethod
    def import_task(
        self, hf_config: HFConfig, generation_config: HFConfig, tokenizer: Tokenizer
    ) -> Task:
        """Returns the task that applies unless `detect_task` finds another head."""

    def detect_task(
        self, hf_config: HFConfig, config: ModelConfig, tensors: Tensors
    ) -> Task | None:
        """Returns the task of a fine-tuned head in `tensors`, if there is one."""
        return None

    def find_unsupported_head(self, hf_config: HFConfig, tensors: Tensors) -> str | None:
        """Returns the class or tensor name of a trained head that the import would drop."""
        for class_name in hf_config.get("architectures") or []:
            if not self.is_class_supported(class_name):
                return class_name
        return None

    def is_class_supported(self, class_name: str) -> bool:
        return class_name.endswith((f"{self.class_prefix}Model", *self.head_classes.values()))

    def create_default_tensors(self, config: ModelConfig) -> Tensors:
        """Returns the constant tensors that a checkpoint may omit."""
        return {}

    def finalize_import(self, model: SavedModel, has_token_type_ids: bool) -> SavedModel:
        """`has_token_type_ids` is whether Transformers' tokenizer returns nonzero token types."""
        return model

    def get_head_settings(self, config: ModelConfig) -> dict[str, Any]:
        """Returns the task settings that the architecture's heads fix."""
        return {}

    def get_head_defaults(self, config: ModelConfig) -> dict[str, Any]:
        """Returns the task settings of a new head on this architecture."""
        return self.get_head_settings(config)

    def is_export_candidate(self, model: SavedModel) -> bool:
        """Whether `model` may be of this family. `get_export_errors` checks its settings."""
        return model.task.name in self.head_classes

    def get_export_errors(self, model: SavedModel) -> list[str]:
        """Returns a message for each setting of `model` that the architecture cannot represent."""
        errors = self.get_config_errors(model.config)
        for key, expected in self.get_head_settings(model.config).items():
            if (actual := getattr(model.task, key, expected)) != expected:
                errors.append(f"task.{key}={actual!r} must be {expected!r} for {self.model_type}")
        return errors

    def get_config_errors(self, config: ModelConfig) -> list[str]:
        """Finds the settings that export, followed by import, would change."""
        errors = self.attention.get_export_errors(config)
        if config.source_length:
            errors.append(
                f"model.source_length={config.source_length} (gated window attention) "
                "has no Transformers equivalent"
            )
        try:
            imported = ModelConfig.from_dict(self.import_settings(self.export_settings(config)))
        except UserError as error:
            return [*errors, f"{error} for {self.model_type}"]
        actual, expected = _describe_function(config), _describe_function(imported)
        if errors:
            del expected["layer_attention"]
        return errors + [
            f"model.{key}={actual[key]!r} must be {expected[key]!r} for {self.model_type}"
            for key in expected
            if key in actual and actual[key] != expected[key]
        ]

    def list_export_differences(self, config: ModelConfig) -> list[str]:
        """Returns the cases in which Transformers' results differ despite equal parameters."""
        return self.attention.list_export_differences(config)

    def export_settings(self, config: ModelConfig) -> HFConfig:
        """The inverse of `import_settings`, for a model without export errors."""
        values = config.to_dict() | config.get_resolved_sizes()
        hf_activations = {name: hf_name for hf_name, name in self.activations.items()}
        return {
            **{key: values[field] for field, key in self.config_keys.items()},
            **{key: names[0] in config.biases for key, names in self.bias_keys.items()},
            self.max_length_key: config.max_length,
            self.activation_key: hf_activations.get(config.activation, "gelu"),
            **self.attention.export_config(config),
        }

    def export_config(self, model: SavedModel) -> HFConfig:
        tokenizer = model.tokenizer
        head_class = "Model" if model.has_untrained_head else self.head_classes[model.task.name]
        return self.export_settings(model.config) | {
            "model_type": self.model_type,
            "architectures": [self.class_prefix + head_class],
            "pad_token_id": tokenizer.pad_id,
            "bos_token_id": tokenizer.cls_id,
            "eos_token_id": tokenizer.sep_id,
        }

    def export_generation_config(self, model: SavedModel) -> HFConfig | None:
        return None

    def get_export_variables(self, model: SavedModel) -> Variables:
        """Returns the variables to export, under longseq's names."""
        return dict(model.weights)


def _describe_function(config: ModelConfig) -> dict[str, Any]:
    """The settings that determine a model's outputs, in a form that is equal for equal outputs."""
    values = config.to_stored_dict() | config.get_resolved_sizes()
    unused_bias = "norm" if config.norm_type == "rms" else None
    values["biases"] = tuple(x for x in BIASES if x in config.biases and x != unused_bias)
    values["layer_attention"] = config.layer_schemes
    values["local_rope_base"] = config.local_rope_base or config.rope_base
    # Other checks cover the first two, and the rest affect only training or the tables' sizes.
    ignored = {"attention", "source_length", "dropout", "dropout_before_norm", "max_length"}
    if config.positions != "rotary":
        ignored |= {key for key in values if "rope" in key}
    if not any(config.layer_overrides):
        ignored.add("local_rope_base")
    if config.rope_scaling in (None, "linear"):
        ignored.add("rope_original_length")
    return {key: value for key, value in values.items() if key not in ignored}
