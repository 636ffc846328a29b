"""Which models have an ONNX export, and the outputs of each task's head."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from longseq.models.config import ModelConfig
from longseq.models.schemes import SchemeAdapter, create_adapter
from longseq.models.schemes.etc import ETCAdapter
from longseq.tasks.embedding import Embedding
from longseq.tasks.task import Batch, Task

# The implementations of `make_features` that `GraphFeatures` reproduces inside the graph.
_TRACEABLE_FEATURES = SchemeAdapter.make_features, ETCAdapter.make_features


class Head(NamedTuple):
    """How a task's head is exported.

    Attributes:
      compute_outputs: maps (task, network, batch) to the outputs, by their names in the graph.
      pooled_outputs: the outputs that have no length axis.
      has_pairs: whether an input may be a pair of texts.
      has_questions: whether the first text of a pair is repeated in each window.
    """

    compute_outputs: Callable[[Any, Any, Batch], dict[str, Array]]
    pooled_outputs: tuple[str, ...] = ()
    has_pairs: bool = True
    has_questions: bool = False


def _compute_mlm_outputs(task: Any, network: Any, batch: Batch) -> dict[str, Array]:
    return {"logits": network.compute_logits(network.encoder(batch).hidden_states)}


def _compute_classification_outputs(task: Any, network: Any, batch: Batch) -> dict[str, Array]:
    """The logits of a regression model are its predictions."""
    std, mean = (np.array(x, np.float32) for x in (task.target_std or 1, task.target_mean or 0))
    return {"logits": network(batch, None) * std + mean}


def _compute_qa_outputs(task: Any, network: Any, batch: Batch) -> dict[str, Array]:
    """Each token is its own unit, so the caller can average over any sentence or paragraph."""
    units = jnp.broadcast_to(jnp.arange(batch["ids"].shape[1]), batch["ids"].shape)
    logits = network(batch | {"unit": units}, None)
    return {
        "start_logits": logits["start"],
        "end_logits": logits["end"],
        "answer_type_logits": logits["kind"],
        "unit_logits": logits["unit"],
    }


HEADS = {
    "mlm": Head(_compute_mlm_outputs, has_pairs=False),
    "classification": Head(_compute_classification_outputs, ("logits",)),
    "embedding": Head(Embedding.predict_step, ("embedding",), has_pairs=False),
    "qa": Head(_compute_qa_outputs, ("answer_type_logits",), has_questions=True),
}


def get_onnx_export_errors(task: Task, config: ModelConfig) -> list[str]:
    """Returns the reasons why a model has no ONNX export. It neither traces nor imports ONNX."""
    errors = []
    if task.name not in HEADS:
        errors.append(f"task.name={task.name} is not one of the encoder tasks {', '.join(HEADS)}")
    if type(create_adapter(config)).make_features not in _TRACEABLE_FEATURES:
        errors.append(
            f"model.attention.scheme={config.attention.name} needs features that are computed "
            "outside the graph"
        )
    return errors
