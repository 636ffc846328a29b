"""Computes and draws one head's attention probabilities on one text."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from longseq.checkpoint.saved_model import SavedModel
from longseq.errors import require
from longseq.models.abstract_model import Variables
from longseq.models.attention import MultiHeadAttention
from longseq.models.branches import Branch, GatedBranch, SchemeBranch
from longseq.models.schemes import create_adapter
from longseq.tasks.features import FeatureConverter
from longseq.tasks.task import Batch

_MAX_PIXELS = 512
_MAX_CLUSTERS, _MAX_TOKENS_PER_CLUSTER = 10, 8
_MIN_PROBABILITY = 1e-6


class AttentionMap(NamedTuple):
    """`tokens_per_pixel` adjacent tokens share a pixel along each axis.

    Attributes:
      probs: the attention probability from a pixel's queries to a pixel's keys. Rows sum to 1.
      cluster_ids: of each token, in a layer that routes by cluster.
    """

    ids: np.ndarray
    layer: int
    head: int
    tokens_per_pixel: int
    probs: np.ndarray
    cluster_ids: np.ndarray | None


class _AttentionRecorder(nnx.Module):
    """Wraps attention, and passes it and each call's arguments to `record`."""

    def __init__(self, attention: MultiHeadAttention, record: Callable[..., None]) -> None:
        self.attention, self.record = attention, record

    def __call__(
        self, x: Array, branches: Sequence[Branch], layer_index: Array, key: None
    ) -> Array:
        self.record(self.attention, x, branches, layer_index)
        return self.attention(x, branches, layer_index, key)


def compute_attention_map(
    model: SavedModel, document: np.ndarray, layer: int | None, head: int
) -> AttentionMap:
    """`layer` defaults to the first routed layer, or else to 0."""
    config = dataclasses.replace(
        model.config, scan_layers=False, remat=False, dtype="float32", backend="xla"
    )
    adapter = create_adapter(config)
    layer = min(adapter.get_routed_layers(), default=0) if layer is None else layer
    for flag, value, count in (
        ("--layer", layer, config.num_layers),
        ("--head", head, config.num_heads),
    ):
        require(0 <= value < count, flag, f"must be from 0 to {count - 1}, got {value}")
    example = FeatureConverter(model.tokenizer, config).convert_document(document)
    ids, batch = example["ids"][example["mask"]], jax.tree.map(lambda x: x[None], example)
    compute_token_indices = jax.jit(
        lambda x: _get_token_indices(adapter.create_layout(x, model.task.causal).branch)
    )
    token_count = int(compute_token_indices(batch).max()) + 1
    tokens_per_pixel = -(-token_count // _MAX_PIXELS)

    @jax.jit
    def trace_layer(variables: Variables, batch: Batch) -> tuple[Array, Array | None]:
        encoder, calls = model.task.create_abstract_model(config).bind(variables).encoder, []
        stack = encoder.layers
        stack.attention = _AttentionRecorder(stack.attention, lambda *x: calls.append(x))
        encoder(batch)
        attention, x, branches, layer_index = calls[layer]
        pixels = jax.nn.one_hot(
            _get_token_indices(branches[0])[0] // tokens_per_pixel,
            -(-token_count // tokens_per_pixel),
        )
        probs = _compute_pixel_probs(pixels, attention, x, branches, layer_index)[:, head]
        return pixels.T @ probs / pixels.sum(0)[:, None], _find_cluster_ids(branches, len(ids))

    return AttentionMap(
        ids, layer, head, tokens_per_pixel, *jax.device_get(trace_layer(model.weights, batch))
    )


def _get_token_indices(branch: SchemeBranch) -> Int[Array, "1 R"]:
    """Returns each position's token index, or -1 for padding."""
    indices = branch.positions if branch.token_indices is None else branch.token_indices
    return jnp.where(branch.mask, indices, -1)


def _compute_pixel_probs(
    pixels: Float[Array, "R P"],
    attention: MultiHeadAttention,
    x: Array,
    branches: list[Branch],
    layer_index: Array,
) -> Float[Array, "R H P"]:
    """Every scheme averages values, so one-hot values yield the probability of each pixel."""
    q, (k, v) = attention.project_query(x), attention.project_kv(x)
    one_hot = jnp.broadcast_to(pixels[:, None], (*v.shape[:3], pixels.shape[1]))
    out = attention.attend(
        x, (q, k, jnp.concatenate([v, one_hot], -1)), branches, layer_index, None
    )
    return out[0, :, :, v.shape[-1] :]


def _find_cluster_ids(branches: list[Any], token_count: int) -> Int[Array, "L"] | None:
    for branch in (x.branch if isinstance(x, GatedBranch) else x for x in branches):
        if (cluster_ids := branch.scheme_inputs.get("groups")) is not None:
            indices = jnp.where(branch.mask, branch.positions, token_count)
            return jnp.zeros(token_count, int).at[indices].max(cluster_ids, mode="drop")
    return None


def summarize_attention_map(attention_map: AttentionMap, model: SavedModel) -> dict[str, Any]:
    result: dict[str, Any] = {
        "attention": model.config.layer_schemes[attention_map.layer].name,
        "layer": attention_map.layer,
        "head": attention_map.head,
        "tokens": len(attention_map.ids),
        "tokens_per_pixel": attention_map.tokens_per_pixel,
    }
    if attention_map.cluster_ids is not None:
        result["largest_clusters"] = []
        sizes = collections.Counter(attention_map.cluster_ids.tolist())
        for cluster, size in sizes.most_common(_MAX_CLUSTERS):
            ids = collections.Counter(
                attention_map.ids[attention_map.cluster_ids == cluster].tolist()
            )
            tokens = [
                model.tokenizer.decode_with_special_tokens([id_])
                for id_, _ in ids.most_common(_MAX_TOKENS_PER_CLUSTER)
            ]
            result["largest_clusters"].append({"cluster": cluster, "size": size, "pieces": tokens})
    return result


def draw_attention_map(attention_map: AttentionMap, model: SavedModel) -> Figure:
    panel_count = 1 + (attention_map.cluster_ids is not None)
    figure = Figure((7 * panel_count, 6), 130, layout="constrained")
    scheme = model.config.layer_schemes[attention_map.layer]
    title = f"{scheme.name}, layer {attention_map.layer}, head {attention_map.head}"
    axes = figure.add_subplot(1, panel_count, 1, title=title, xlabel="key", ylabel="query")
    extent, is_attended = (
        len(attention_map.probs) * attention_map.tokens_per_pixel,
        attention_map.probs > 0,
    )
    image = axes.imshow(
        np.ma.array(attention_map.probs.clip(_MIN_PROBABILITY), mask=~is_attended),
        norm=LogNorm(),
        extent=(0, extent, extent, 0),
        interpolation="nearest",
    )
    figure.colorbar(image, label="probability; white is masked")
    if attention_map.cluster_ids is not None:
        axes = figure.add_subplot(1, 2, 2, title="clusters", xlabel="cluster", ylabel="token")
        axes.scatter(
            attention_map.cluster_ids,
            np.arange(len(attention_map.ids)),
            2,
            attention_map.cluster_ids % 10,
            cmap="tab10",
        )
        axes.set_ylim(extent, 0)
    return figure
