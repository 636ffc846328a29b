"""The files in which Sentence Transformers stores an embedding model's pooling and length."""

import json
from typing import Any

from longseq.checkpoint.hf.files import Checkpoint, require_supported_keys
from longseq.errors import UserError
from longseq.models.config import ModelConfig
from longseq.tasks.embedding import Embedding

MODULES_FILE = "modules.json"
_SETTINGS_FILE, _PROMPTS_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
_MODULE_PATHS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_POOLING_KEYS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens"}
_UNSUPPORTED_POOLING_MODES = (
    "max_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
# The only supported values of these keys of _SETTINGS_FILE.
_TEXT_SETTINGS = {
    "do_lower_case": False,
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}


def import_embedding_task(
    checkpoint: Checkpoint, config: ModelConfig, causal: bool
) -> Embedding | None:
    """Returns None if the checkpoint has no MODULES_FILE.

    Raises:
      UserError: if longseq cannot reproduce the embeddings.
    """
    if not (file := checkpoint.find_file(MODULES_FILE)):
        return None
    if causal:
        raise UserError("an embedding model must be an encoder, and this one is causal")
    try:
        paths = {x["type"].rpartition(".")[2]: x["path"] for x in json.loads(file.read_bytes())}
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{file}: is not a list of modules: {error}") from None
    if "Pooling" not in paths or not paths.keys() <= _MODULE_PATHS.keys():
        raise UserError(
            f"{MODULES_FILE} lists {', '.join(paths)}; expected {', '.join(_MODULE_PATHS)}"
        )
    settings = checkpoint.read_json(_SETTINGS_FILE)
    require_supported_keys(_SETTINGS_FILE, settings, ["max_seq_length"], _TEXT_SETTINGS)
    # A prompt applies only if the caller selects it, or if it is the default one.
    prompt_name = checkpoint.read_json(_PROMPTS_FILE).get("default_prompt_name")
    require_supported_keys(_PROMPTS_FILE, {"default_prompt_name": prompt_name}, (), {})
    tokenizer_length = checkpoint.read_json("tokenizer_config.json").get("model_max_length")
    length = settings.get("max_seq_length") or tokenizer_length or config.max_length
    pooling = _import_pooling(checkpoint, f"{paths['Pooling']}/config.json")
    return Embedding(pooling, int(length) if length < config.max_length else None)


def _import_pooling(checkpoint: Checkpoint, file_name: str) -> str:
    values = checkpoint.read_json(file_name)
    handled_keys = (
        *_POOLING_KEYS.values(),
        *("pooling_mode", "word_embedding_dimension", "embedding_dimension", "include_prompt"),
    )
    disabled_modes = {f"pooling_mode_{mode}": False for mode in _UNSUPPORTED_POOLING_MODES}
    require_supported_keys(file_name, values, handled_keys, disabled_modes)
    modes = [
        mode
        for mode, key in _POOLING_KEYS.items()
        if values.get(key) or values.get("pooling_mode") == mode
    ]
    if len(modes) != 1:
        raise UserError(f"{file_name} must select either cls or mean pooling, got {values}")
    return modes[0]


def export_embedding_files(task: Embedding, config: ModelConfig) -> dict[str, Any]:
    """Returns the JSON content of each file, by relative path."""
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{name}"}
        for n, (name, path) in enumerate(_MODULE_PATHS.items())
    ]
    pooling = {key: mode == task.pooling for mode, key in _POOLING_KEYS.items()}
    return {
        MODULES_FILE: modules,
        _SETTINGS_FILE: {"max_seq_length": task.get_trained_length(config)},
        f"{_MODULE_PATHS['Pooling']}/config.json": {"word_embedding_dimension": config.width}
        | pooling,
    }
