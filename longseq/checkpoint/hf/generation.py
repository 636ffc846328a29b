"""Maps the generation settings of a task to and from Transformers' generation_config.json."""

from typing import Any

import numpy as np

from longseq import settings
from longseq.checkpoint.hf.files import require_supported_keys
from longseq.errors import UserError
from longseq.generation.config import GenerationConfig

_COPIED_KEYS = {
    "beams": "num_beams",
    "length_penalty": "length_penalty",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "first_id": "forced_bos_token_id",
    "start_id": "decoder_start_token_id",
}
# Transformers' max_length and min_length include the decoder start token.
_LENGTH_PREFIXES = {"max_tokens": "max", "min_tokens": "min"}
# For a decoder-only model, Transformers applies these to the prompt and its continuation together.
_PROMPT_KEYS = "min_length", "no_repeat_ngram_size", "forced_bos_token_id"
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
_EARLY_STOPPING_MODES = {True: "when_full", False: "when_unlikely", "never": "never"}
_HANDLED_KEYS = {
    *(*_COPIED_KEYS.values(), *_SAMPLING_DEFAULTS, "do_sample", "early_stopping"),
    *("eos_token_id", "forced_eos_token_id"),
    *("max_length", "min_length", "max_new_tokens", "min_new_tokens"),
    # No effect on the generated tokens.
    *("bos_token_id", "pad_token_id", "transformers_version", "_from_model_config", "use_cache"),
    *("output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate"),
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "remove_invalid_values"),
}
_FIXED_VALUES = {
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty", "typical_p"], 1),
    **dict.fromkeys(["num_beam_groups", "num_return_sequences"], 1),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "diversity_penalty"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "renormalize_logits"], 0),
}
GENERATION_KEYS = {*_HANDLED_KEYS, *_FIXED_VALUES}


def import_settings(
    hf_config: dict[str, Any], generation_config: dict[str, Any], eos_id: int, decoder_length: int
) -> dict[str, Any]:
    """Returns task settings. If `generation_config` is empty, the keys of `hf_config` apply."""
    file_name, options = _select_options(hf_config, generation_config)
    require_supported_keys(file_name, options, _HANDLED_KEYS, _FIXED_VALUES)
    if options.get("do_sample") and options.get("num_beams", 1) > 1:
        require_supported_keys(f"{file_name} with num_beams > 1", {"do_sample": True}, (), {})
    end_ids, forced_end_ids = (
        np.ravel(
            eos_id if (ids := (hf_config | generation_config).get(key)) is None else ids
        ).tolist()
        for key in ("eos_token_id", "forced_eos_token_id")
    )
    if eos_id not in end_ids:
        raise UserError(f"eos_token_id={end_ids} must include the tokenizer's EOS id, {eos_id}")
    if forced_end_ids != [eos_id]:
        raise UserError(
            f"forced_eos_token_id={forced_end_ids} must equal the tokenizer's EOS id, {eos_id}"
        )
    values = {"beams": 1, "start_id": hf_config.get("decoder_start_token_id")}
    values |= {field: options[key] for field, key in _COPIED_KEYS.items() if key in options}
    for field, prefix in _LENGTH_PREFIXES.items():
        if f"{prefix}_length" in options:
            values[field] = max(options[f"{prefix}_length"] - 1, 0)
        values[field] = options.get(f"{prefix}_new_tokens", values.get(field))
    if values["max_tokens"]:
        values["max_tokens"] = min(values["max_tokens"], decoder_length)
    if options.get("do_sample"):
        values |= {key: options.get(key, default) for key, default in _SAMPLING_DEFAULTS.items()}
    return values | {
        "early_stop": _EARLY_STOPPING_MODES[options.get("early_stopping", False)],
        "force_end": "forced_eos_token_id" in options,
        "extra_end_ids": [id_ for id_ in end_ids if id_ != eos_id],
    }


def import_causal_settings(
    hf_config: dict[str, Any], generation_config: dict[str, Any], eos_id: int, max_length: int
) -> dict[str, Any]:
    """As `import_settings`, but refuses the keys that would also apply to the prompt."""
    file_name, options = _select_options(hf_config, generation_config)
    # It limits the prompt too, as model.max_length does. max_tokens limits the continuation.
    options.pop("max_length", None)
    prompt_options = {key: options.pop(key) for key in _PROMPT_KEYS if key in options}
    require_supported_keys(file_name, prompt_options, (), dict.fromkeys(_PROMPT_KEYS, 0))
    options.setdefault("eos_token_id", hf_config.get("eos_token_id"))
    return import_settings({}, options, eos_id, max_length) | {"start_id": None}


def _select_options(
    hf_config: dict[str, Any], generation_config: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    if generation_config:
        return "generation_config.json", settings.drop_none(generation_config)
    return "config.json", settings.drop_none(
        {k: hf_config[k] for k in hf_config if k in GENERATION_KEYS}
    )


def get_export_errors(task: GenerationConfig) -> list[str]:
    if task.length_offset and task.beams > 1:
        return [f"task.length_offset={task.length_offset} must be 0 with task.beams={task.beams}"]
    return []


def export_settings(
    task: GenerationConfig, hf_config: dict[str, Any], lengths: dict[str, int | None]
) -> dict[str, Any]:
    """Returns generation_config.json, with the token ids of `hf_config` and the keys `lengths`."""
    options = {key: value for key, value in hf_config.items() if key.endswith("_token_id")}
    options |= settings.drop_none(
        {key: getattr(task, field, None) for field, key in _COPIED_KEYS.items()} | lengths
    )
    hf_modes = {mode: hf_mode for hf_mode, mode in _EARLY_STOPPING_MODES.items()}
    options |= {
        "early_stopping": hf_modes[task.early_stop],
        "forced_eos_token_id": options["eos_token_id"] if task.force_end else None,
    }
    if task.extra_end_ids:
        options["eos_token_id"] = [options["eos_token_id"], *task.extra_end_ids]
    if task.beams == 1:
        del options["early_stopping"], options["length_penalty"]
    if task.temperature:
        options |= {key: getattr(task, key) for key in _SAMPLING_DEFAULTS} | {"do_sample": True}
    return options
