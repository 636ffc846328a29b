"""The encoder: token ids to hidden states, under any attention scheme."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from longseq.models.branches import RecordingBranch
from longseq.models.config import ModelConfig
from longseq.models.embeddings import Embeddings
from longseq.models.layers import LayerNorm, apply_final_norm, apply_input_norm
from longseq.models.layouts import Batch, EncoderOutput, LayerFn, Layout, find_batch_segments
from longseq.models.schemes import create_adapter, create_override_layout
from longseq.models.transformer import create_stack, scan_layers, split_stack


class Encoder(nnx.Module):
    """With `has_global_prefix`, the first token and any question are the `global_indices`."""

    def __init__(
        self,
        config: ModelConfig,
        rngs: nnx.Rngs,
        causal: bool = False,
        has_global_prefix: bool = False,
    ) -> None:
        self.config, self.causal, self.adapter = config, causal, create_adapter(config)
        self.has_global_prefix = has_global_prefix
        self.embeddings = Embeddings(config, self.adapter.global_kind_count, rngs)
        self.layers = create_stack(config, rngs)
        # It follows the embeddings under post-norm, and the last layer under pre-norm.
        self.norm = LayerNorm(config)
        self.clusters = nnx.Dict(self.adapter.create_routing_state())

    def __call__(self, batch: Batch, key: PRNGKeyArray | None = None) -> EncoderOutput:
        """`key` is None outside training. `batch` holds these, and the scheme's own features:

        ids, mask: [B, L], right-padded, with `mask` False for padding.
        segments: [B, L] token type ids, if any is not 0.
        prefix: [B, Q], True for the leading tokens of a question. Q is 0 without even [CLS].
        window_stops: [B, K], the body indices at which the windows of an extended context end.
        global_indices: [B, G], the global tokens of sliding-window attention; -1 if unused.

        Packed sequences have a `prefix` of [B, L], no `window_stops`, and these:

        segment_ids: [B, L], the 1-based document of each position, or 0.
        document_starts: [B, S], the first position of each document.
        window_tokens, window_numbers: [B, L]. For each position in the windows of an extended
          context, its token, and its window's 1-based index in the document, or 0.
        """
        layout, x, _ = self._apply_layers(batch, key, records_qkv=False)
        return layout.restore_tokens(apply_final_norm(self.config, self.norm, x))

    def compute_layer_qkv(self, batch: Batch) -> list[tuple[Array, ...]]:
        """Returns each layer's [B, L, H, D] queries, keys and values, before RoPE."""
        _, _, stacked_qkv = self._apply_layers(batch, None, records_qkv=True)
        return [x for qkv in stacked_qkv for x in zip(*map(jnp.unstack, qkv), strict=True)]

    def _apply_layers(
        self, batch: Batch, key: PRNGKeyArray | None, records_qkv: bool
    ) -> tuple[Layout, Array, list[Any]]:
        config, adapter, training = self.config, self.adapter, key is not None
        if self.has_global_prefix:
            batch = {"global_indices": _find_prefix_indices(batch), **batch}
        layout = adapter.create_layout(batch, self.causal)
        x = apply_input_norm(config, self.norm, layout.embed_batch(self.embeddings), key)
        apply_layer = _apply_recorded_layer if records_qkv else _apply_layer
        override_fns = {
            scheme: functools.partial(
                apply_layer, create_override_layout(config, layout, scheme), key
            )
            for scheme in dict.fromkeys(filter(None, config.layer_overrides))
        }
        starts, outputs = adapter.get_stack_starts(), []
        stops, stacks = [*starts[1:], config.num_layers], split_stack(self.layers, starts)
        for start, stop, stack in zip(starts, stops, stacks, strict=True):
            stack_layout = adapter.route_tokens(layout, start, x, self.clusters, training)
            default_fn = functools.partial(apply_layer, stack_layout, key)
            schemes = config.layer_overrides[start:stop]
            layer_fns = [override_fns[scheme] if scheme else default_fn for scheme in schemes]
            x, output = scan_layers(stack, layer_fns, x, training, start)
            outputs.append(output)
        return layout, x, outputs

    def update_centroids(self, step: Array) -> None:
        """Called after `step` optimizer steps."""
        self.layers.attention.scheme.update_centroids()
        for name in self.clusters:
            self.clusters[name].update_centroids(step)


@dataclasses.dataclass
class CachedEncoder:
    """Replaces a network's `encoder`, so that a head reuses the `output` for the array `ids`."""

    encoder: Encoder
    ids: Array
    output: EncoderOutput

    def __call__(self, batch: Batch, key: PRNGKeyArray | None = None) -> EncoderOutput:
        return self.output if batch["ids"] is self.ids else self.encoder(batch, key)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.encoder, name)


def _apply_layer(
    layout: Layout, key: PRNGKeyArray | None, layer: LayerFn, x: Array, index: Array
) -> tuple[Array, Any]:
    return layout.apply_layer(layer, x, index, key), None


def _apply_recorded_layer(
    layout: Layout, key: PRNGKeyArray | None, layer: LayerFn, x: Array, index: Array
) -> tuple[Array, Any]:
    recorder = RecordingBranch(layout.branch)
    x = layout.apply_layer(
        lambda x, branches, *rest: layer(x, [recorder, *branches[1:]], *rest), x, index, key
    )
    return x, tuple(layout.restore_tokens(y).hidden_states for y in recorder.qkv)


def _find_prefix_indices(batch: Batch) -> Int[Array, "B G"]:
    """The first token, and a question without the separators that end it."""
    ids = batch["ids"]
    if segments := find_batch_segments(batch):
        indices, separator = (
            jnp.arange(ids.shape[1]),
            jnp.take_along_axis(ids, segments.stop - 1, 1),
        )
        is_question = batch.get("prefix", False) & (ids != separator)
        return jnp.where(is_question | (indices == segments.start), indices, -1)
    if "prefix" not in batch or not batch["prefix"].size:
        return jnp.zeros((len(ids), 1), jnp.int32)
    prefix = batch["prefix"][:, : ids.shape[1]]
    indices = jnp.arange(prefix.shape[1])
    separator = jnp.take_along_axis(ids, prefix.sum(1, keepdims=True) - 1, 1, mode="clip")
    is_question = prefix & (ids[:, : len(indices)] != separator)
    return jnp.where(is_question | (indices == 0), indices, -1)
