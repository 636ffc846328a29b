"""Imports a Transformers checkpoint of any registered architecture."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from longseq.checkpoint.hf import ARCHITECTURES
from longseq.checkpoint.hf.architecture import HFArchitecture, HFConfig, Tensors
from longseq.checkpoint.hf.files import Checkpoint, require_supported_keys
from longseq.checkpoint.hf.sentence_transformers import MODULES_FILE, import_embedding_task
from longseq.checkpoint.hf.tokenizer import import_tokenizer
from longseq.checkpoint.saved_model import SavedModel, Source
from longseq.checkpoint.warm_start import DECODER_POSITIONS, POSITIONS
from longseq.errors import UserError
from longseq.models.abstract_model import Variables
from longseq.models.config import ModelConfig
from longseq.tasks import CausalLM, MaskedLM

# Constant buffers, which are not reported as unused.
_BUFFER_SUFFIXES = (
    ".position_ids",
    ".token_type_ids",
    ".version",
    ".attn.bias",
    ".masked_bias",
    ".inv_freq",
)


def import_checkpoint(name: str, ignored_keys: Collection[str] = ()) -> Source:
    """Returns a model whose outputs equal Transformers'. Head parameters may be missing.

    Args:
      name: a directory or a Hub name.
      ignored_keys: keys to drop from the checkpoint's JSON files.
    """
    checkpoint = Checkpoint(name, ignored_keys)
    hf_config = checkpoint.read_json("config.json")
    if not hf_config:
        raise UserError(f"{name} contains no model: found neither longseq.json nor config.json")
    architecture = ARCHITECTURES.get(hf_config.get("model_type", ""))
    if architecture is None:
        raise UserError(
            f"cannot import {name}: model_type={hf_config.get('model_type')!r} "
            f"must be one of {', '.join(ARCHITECTURES)}"
        )
    generation_config = (
        checkpoint.read_json("generation_config.json") if architecture.is_generative else {}
    )
    accepted_keys = {
        *architecture.handled_keys,
        *architecture.no_effect_keys,
        *architecture.config_keys.values(),
        *architecture.bias_keys,
        architecture.activation_key,
        architecture.max_length_key,
    }
    try:
        require_supported_keys("config.json", hf_config, accepted_keys, architecture.fixed_values)
        config = ModelConfig.from_dict(architecture.import_settings(hf_config))
        tokenizer, has_token_type_ids = import_tokenizer(
            checkpoint,
            hf_config,
            architecture.default_tokenizer_class,
            "lm" in architecture.head_classes,
        )
        task = architecture.import_task(hf_config, generation_config, tokenizer)
    except (KeyError, ValueError) as error:
        prefix = "missing key " if isinstance(error, KeyError) else ""
        raise UserError(f"cannot import {name}: {prefix}{error}") from None
    if task.get_min_vocab_size(tokenizer) > config.vocab_size:
        raise UserError(
            f"the tokenizer of {name} has {tokenizer.size} tokens, "
            f"but config.json has vocab_size={config.vocab_size}"
        )
    tensors = architecture.create_default_tensors(config)
    tensors |= architecture.split_tensors(_read_tensors(checkpoint, architecture, config))
    unsupported_head = architecture.find_unsupported_head(hf_config, tensors)
    task = architecture.detect_task(hf_config, config, tensors) or task
    if isinstance(task, MaskedLM | CausalLM) and MODULES_FILE not in ignored_keys:
        try:
            task = import_embedding_task(checkpoint, config, task.causal) or task
        except UserError as error:  # The backbone can still be fine-tuned.
            unsupported_head = f"of {MODULES_FILE} ({error})"
    shapes = task.create_abstract_model(config).shapes
    variables = _extract_variables(name, architecture, hf_config, tensors, shapes)
    model = SavedModel(task, config, tokenizer, variables)
    unused = sorted(hf_name for hf_name in tensors if not hf_name.endswith(_BUFFER_SUFFIXES))
    return Source(architecture.finalize_import(model, has_token_type_ids), unused, unsupported_head)


def _read_tensors(
    checkpoint: Checkpoint, architecture: HFArchitecture, config: ModelConfig
) -> Tensors:
    """Returns the tensors under normalized names. Tied copies must be equal."""
    tensors: Tensors = {}
    for stored_name, tensor in checkpoint.read_tensors().items():
        hf_name = architecture.normalize_tensor_name(stored_name)
        if config.tie_embeddings and hf_name == architecture.output_embedding:
            module = architecture.module_names["encoder/embeddings/tokens"]
            hf_name = f"{module.format(base=architecture.base_model_prefix)}.weight"
        if not np.array_equal(tensors.setdefault(hf_name, tensor), tensor, equal_nan=True):
            raise UserError(
                f"{checkpoint.name}: {stored_name} differs from its tied copy, although "
                "config.json implies tie_word_embeddings=True"
            )
    return tensors


def _extract_variables(
    checkpoint_name: str,
    architecture: HFArchitecture,
    hf_config: HFConfig,
    tensors: Tensors,
    shapes: Mapping[str, Any],
) -> Variables:
    """Converts the variables named in `shapes`, and removes their tensors from `tensors`."""
    position_offset = architecture.get_position_offset(hf_config.get("pad_token_id", 1))
    variables = {}
    for name in sorted(shapes):
        expected_shape = shapes[name].shape
        if not (mapping := architecture.get_param_mapping(name, expected_shape)):
            continue
        if missing_names := [hf_name for hf_name in mapping.hf_names if hf_name not in tensors]:
            is_disabled_bias = name.endswith("/bias") and not hf_config.get("use_bias", True)
            if name.startswith(("encoder/", "decoder/")) and not is_disabled_bias:
                raise UserError(f"{checkpoint_name} is missing the tensor {missing_names[0]}")
            continue
        layers = [mapping.from_hf(tensors.pop(hf_name)) for hf_name in mapping.hf_names]
        array = np.stack(layers) if mapping.is_stacked else layers[0]
        if name in (POSITIONS, DECODER_POSITIONS):
            array = array[position_offset:]
        if array.shape != expected_shape:
            raise UserError(
                f"{checkpoint_name}: {mapping.hf_names[0]} has shape {array.shape} after "
                f"conversion to {name}, but config.json implies {expected_shape}"
            )
        variables[name] = array
    return variables
