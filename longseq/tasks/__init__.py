"""The task registry. A task defines its examples, head, losses and metrics."""

from collections.abc import Mapping
from typing import Any

from longseq import settings
from longseq.tasks.causal_lm import CausalLM
from longseq.tasks.classification import Classification
from longseq.tasks.embedding import Embedding
from longseq.tasks.mlm import MaskedLM
from longseq.tasks.qa.task import QuestionAnswering
from longseq.tasks.summarization import Summarization
from longseq.tasks.task import Task

__all__ = [
    "TASKS",
    "CausalLM",
    "Classification",
    "Embedding",
    "MaskedLM",
    "QuestionAnswering",
    "Summarization",
    "Task",
]

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (MaskedLM, CausalLM, QuestionAnswering, Summarization, Classification, Embedding)
}


def build_task(values: Mapping[str, Any]) -> Task:
    with settings.prefix_error_key("task"):
        return settings.from_tagged_dict(TASKS, "name", values)
