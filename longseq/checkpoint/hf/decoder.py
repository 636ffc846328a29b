"""What the decoder-only families share: the `lm` task and its generation settings."""

# ruff: noqa: RUF012  (HFArchitecture declares these class attributes as read-only mappings.)

from typing import Any, cast

from longseq import settings
from longseq.checkpoint.hf import generation
from longseq.checkpoint.hf.architecture import HFArchitecture, HFConfig
from longseq.checkpoint.saved_model import SavedModel
from longseq.data.tokenizers.base import Tokenizer
from longseq.data.tokenizers.huggingface import HubTokenizer
from longseq.models.config import ModelConfig
from longseq.tasks import CausalLM, Task


class DecoderArchitecture(HFArchitecture):
    head_classes = {"lm": "ForCausalLM"}
    output_embedding = "lm_head.weight"
    is_generative = True

    def import_task(
        self, hf_config: HFConfig, generation_config: HFConfig, tokenizer: Tokenizer
    ) -> Task:
        values = generation.import_causal_settings(
            hf_config, generation_config, tokenizer.sep_id, hf_config[self.max_length_key]
        )
        values["add_start_token"] = bool(cast(HubTokenizer, tokenizer).template_ids[0])
        return settings.from_dict(CausalLM, values | {"head_transform": False})

    def get_head_settings(self, config: ModelConfig) -> dict[str, Any]:
        return {"head_transform": False}

    def get_head_defaults(self, config: ModelConfig) -> dict[str, Any]:
        """A decoder's first state was never trained to represent the text."""
        return self.get_head_settings(config) | {"pooling": "mean"}

    def get_export_errors(self, model: SavedModel) -> list[str]:
        task = cast(CausalLM, model.task)
        return [
            *super().get_export_errors(model),
            *generation.get_export_errors(task),
            *(
                f"task.{key}={value} must be unset, since Transformers applies it to the prompt"
                for key in ("no_repeat_ngram", "first_id")
                if (value := getattr(task, key))
            ),
        ]

    def export_generation_config(self, model: SavedModel) -> HFConfig:
        task = cast(CausalLM, model.task)
        lengths = {"max_new_tokens": task.max_tokens, "min_new_tokens": task.min_tokens}
        return generation.export_settings(task, self.export_config(model), lengths)
