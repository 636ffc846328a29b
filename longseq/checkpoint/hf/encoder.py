"""What the encoder families share: their masked-LM, QA and classification heads."""

# ruff: noqa: RUF012  (HFArchitecture declares these class attributes as read-only mappings.)

import numpy as np

from longseq import settings
from longseq.checkpoint.hf.architecture import HFArchitecture, HFConfig, Tensors
from longseq.checkpoint.saved_model import SavedModel
from longseq.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from longseq.data.tokenizers.base import Tokenizer
from longseq.models.abstract_model import Variables
from longseq.models.config import ModelConfig
from longseq.tasks import Classification, MaskedLM, QuestionAnswering, Task

PLAIN_HEADS = {"head_mlp": False, "head_transform": False, "head_norm": False, "pooling": "cls"}


class EncoderArchitecture(HFArchitecture):
    head_classes = {
        "mlm": "ForMaskedLM",
        "qa": "ForQuestionAnswering",
        "classification": "ForSequenceClassification",
    }

    def import_task(
        self, hf_config: HFConfig, generation_config: HFConfig, tokenizer: Tokenizer
    ) -> Task:
        return MaskedLM()

    def detect_task(
        self, hf_config: HFConfig, config: ModelConfig, tensors: Tensors
    ) -> Task | None:
        head_settings = self.get_head_settings(config)
        if self.has_answer_head(hf_config, tensors):
            return QuestionAnswering(**settings.select_fields(QuestionAnswering, head_settings))
        # Token classification and multiple-choice heads use the same tensor names.
        class_names = hf_config.get("architectures") or []
        if not (all("Sequence" in name for name in class_names) and self._has_classifier(tensors)):
            return None
        label_count = len(tensors[f"{self.module_names['class_head/output']}.weight"])
        labels = hf_config.get("id2label") or {}
        # With no problem_type, Transformers' pipeline applies a sigmoid to a single output.
        default_type = MULTI_LABEL if label_count == 1 else SINGLE_LABEL
        problem_type = hf_config.get("problem_type") or default_type
        return Classification(
            labels=tuple(str(labels.get(str(i), f"LABEL_{i}")) for i in range(label_count)),
            problem_type=problem_type.removesuffix("_classification"),
            **settings.select_fields(Classification, head_settings),
        )

    def has_answer_head(self, hf_config: HFConfig, tensors: Tensors) -> bool:
        return f"{self.module_names['answer_head/span']}.weight" in tensors

    def _has_classifier(self, tensors: Tensors) -> bool:
        modules = "class_head/transform", "class_head/output"
        return all(f"{self.module_names[module]}.weight" in tensors for module in modules)

    def is_class_supported(self, class_name: str) -> bool:
        return class_name.endswith("ForPreTraining") or super().is_class_supported(class_name)

    def find_unsupported_head(self, hf_config: HFConfig, tensors: Tensors) -> str | None:
        class_name = super().find_unsupported_head(hf_config, tensors)
        if class_name or self._has_classifier(tensors):
            return class_name
        return next((name for name in tensors if name.startswith("classifier.")), None)

    def get_export_errors(self, model: SavedModel) -> list[str]:
        errors = super().get_export_errors(model)
        for head, description in ("kind", "yes/no answers"), ("unit", "supporting facts"):
            if np.any(model.weights.get(f"answer_head/{head}/kernel", 0)):
                errors.append(
                    f"the trained answer_head/{head} ({description}) has no Transformers equivalent"
                )
        return errors

    def export_config(self, model: SavedModel) -> HFConfig:
        hf_config = super().export_config(model)
        if isinstance(task := model.task, Classification) and task.labels:
            hf_config["id2label"] = dict(enumerate(task.labels))
            hf_config["label2id"] = {label: index for index, label in enumerate(task.labels)}
            if task.problem_type == REGRESSION:
                hf_config["problem_type"] = REGRESSION
            elif task.schema.problem_type == MULTI_LABEL and len(task.labels) > 1:
                hf_config["problem_type"] = "multi_label_classification"
        return hf_config

    def get_export_variables(self, model: SavedModel) -> Variables:
        variables = dict(model.weights)
        if isinstance(task := model.task, Classification) and (task.target_mean or task.target_std):
            # Fold the target normalization into the output layer.
            mean = np.array(task.target_mean or 0, np.float32)
            std = np.array(task.target_std or 1, np.float32)
            kernel, bias = "class_head/output/kernel", "class_head/output/bias"
            variables |= {kernel: variables[kernel] * std, bias: variables[bias] * std + mean}
        return variables
