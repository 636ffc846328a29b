"""Traces a saved model's network once for each bucket, and assembles the ONNX model."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import onnx
from jaxtyping import Array

from longseq import kernels
from longseq.checkpoint.onnx.features import Bucket, GraphFeatures
from longseq.checkpoint.onnx.graph import OutputSpec, assemble_model
from longseq.checkpoint.onnx.lowering import convert_function
from longseq.checkpoint.onnx.support import HEADS
from longseq.checkpoint.saved_model import SavedModel
from longseq.kernels import AttentionOutput, Pattern, xla
from longseq.models.abstract_model import Variables
from longseq.models.config import ModelConfig
from longseq.models.encoder import CachedEncoder
from longseq.tasks.features import FeatureConverter
from longseq.tasks.task import Batch

HIDDEN_STATE = "last_hidden_state"
# Scanned layers keep the graph's size independent of model.num_layers.
EXECUTION_SETTINGS: dict[str, Any] = {
    "dtype": "float32",
    "backend": "xla",
    "remat": False,
    "scan_layers": True,
}
# Attention scores per loop iteration, for any device that traces the model.
_CHUNK_SIZE = 2**20

_log = logging.getLogger(__name__)


class _ExportBackend(kernels.Backend):
    """Calls the XLA kernel on one sequence at a time, such as one window of a document.

    The kernel updates its output in a loop. ONNX copies that output in each iteration, so a call
    on all windows would take quadratic time.
    """

    def __call__(
        self, q: Array, k: Array, v: Array, pattern: Pattern, return_lse: bool = True
    ) -> AttentionOutput:
        attend_blocks = functools.partial(xla.attend_blocks, chunk_size=_CHUNK_SIZE)
        inputs = q, k, v, pattern.fold_causal_mask(q.shape[1])
        if len(q) == 1 or q.size // q.shape[3] * k.shape[1] <= _CHUNK_SIZE:
            return attend_blocks(*inputs)

        def attend_sequence(index: Array) -> AttentionOutput:
            # The index is clamped, so an array that the batch shares is not sliced.
            sliced = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index, 1), inputs)
            return jax.tree.map(lambda x: x[0], attend_blocks(*sliced))

        return jax.lax.map(attend_sequence, jnp.arange(len(q)))


class _ExportConfig(ModelConfig):
    @property
    def kernel(self) -> kernels.Backend:
        return _ExportBackend("xla", finite_padding=True)


def create_graph_features(model: SavedModel) -> GraphFeatures:
    head, task = HEADS[model.task.name], model.task
    prefix_length = 0
    if head.has_questions:
        prefix_length = task.resolve_defaults(model.config).question_tokens  # type: ignore[attr-defined]
    converter = FeatureConverter(model.tokenizer, model.config)
    return GraphFeatures(converter, head.has_pairs, prefix_length)


def compute_outputs(
    model: SavedModel, config: ModelConfig, weights: Variables, batch: Batch
) -> dict[str, Array]:
    """Returns the graph's outputs by name, with `config` in place of `model.config`."""
    abstract_model = model.task.create_abstract_model(config)
    train_only_state = {
        name: jnp.zeros_like(x) for name, x in abstract_model.shapes.items() if name not in weights
    }
    network = abstract_model.bind(train_only_state | weights)
    encoded = network.encoder(batch)
    outputs = {HIDDEN_STATE: encoded.hidden_states}
    if model.has_untrained_head:
        return outputs
    # The head calls the encoder, which would otherwise be in the graph twice.
    network.encoder = CachedEncoder(network.encoder, batch["ids"], encoded)
    return outputs | HEADS[model.task.name].compute_outputs(model.task, network, batch)


def convert_model(model: SavedModel) -> onnx.ModelProto:
    config = _ExportConfig(**vars(model.config) | EXECUTION_SETTINGS)
    features, weights = create_graph_features(model), dict(sorted(model.weights.items()))
    feature_inputs = [jax.ShapeDtypeStruct(x, jnp.int32) for x in ((config.max_length,), ())]
    feature_shapes = jax.eval_shape(features.compute_features, *feature_inputs)
    specs: dict[str, OutputSpec] = {}

    def compute_features(ids: Array, token_count: Array) -> list[Array]:
        arrays = features.compute_features(ids, token_count)
        return [features.choose_bucket(arrays), *(arrays[name] for name in feature_shapes)]

    def run_bucket(bucket: Bucket, *inputs: Array) -> list[Array]:
        arrays = dict(zip([*feature_shapes, *weights], inputs, strict=True))
        batch = {name: arrays.pop(name)[None, :size] for name, size in bucket.items()}
        outputs = compute_outputs(model, config, arrays, batch)
        for name, x in outputs.items():
            is_per_token = name not in HEADS[model.task.name].pooled_outputs
            specs[name] = OutputSpec(name, is_per_token, x.shape[1 + is_per_token :])
        return [x[0] for x in outputs.values()]

    bucket_graphs = []
    for index, bucket in enumerate(features.buckets):
        _log.info(
            "Converting bucket %d of %d: %d tokens", index + 1, len(features.buckets), bucket["ids"]
        )
        inputs = *feature_shapes.values(), *weights.values()
        bucket_graphs.append(convert_function(functools.partial(run_bucket, bucket), *inputs))
    feature_graph = convert_function(compute_features, *feature_inputs)
    return assemble_model(
        feature_graph, bucket_graphs, weights, list(specs.values()), config.max_length
    )
