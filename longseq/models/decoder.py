"""An encoder with a dense decoder. Both inputs and the output share one embedding table."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from longseq.attention import Dense
from longseq.attention.segments import find_segments, get_positions
from longseq.kernels import Span
from longseq.models.attention import MultiHeadAttention
from longseq.models.branches import Branch, MemoryBranch, SchemeBranch
from longseq.models.config import ModelConfig
from longseq.models.context_extension import get_context_extension
from longseq.models.language_model import LanguageModel
from longseq.models.layers import LayerNorm, apply_final_norm, apply_input_norm, create_embedding
from longseq.models.transformer import TransformerLayer, create_stack, scan_layers


class EncoderMemory(NamedTuple):
    states: Float[Array, "B L E"]
    mask: Bool[Array, "B L"]
    segments: Span | None = None


class DecoderLayer(nnx.Module):
    """A layer, which may be the encoder's, with cross-attention. Both may be stacks."""

    def __init__(self, layer: TransformerLayer, cross_attention: MultiHeadAttention) -> None:
        self.config, self.layer, self.cross_attention = layer.config, layer, cross_attention

    def __call__(
        self,
        x: Float[Array, "B T E"],
        branch: Branch,
        memory: tuple[Array, Array],
        memory_branches: Sequence[Branch],
        index: Array | int,
        key: PRNGKeyArray | None = None,
    ) -> Array:
        """`branch` is for self-attention. `memory` holds the encoder's keys and values."""

        def apply_cross_attention(x: Array) -> Array:
            return self.cross_attention(x, memory_branches, index, memory=memory)

        return self.layer(
            x, [branch], index, key, (apply_cross_attention, self.cross_attention.norm)
        )


class Decoder(nnx.Module):
    """If `is_shared`, it has only cross-attention, and uses the encoder's other parameters."""

    def __init__(
        self, config: ModelConfig, max_length: int, is_shared: bool, rngs: nnx.Rngs
    ) -> None:
        create_cross_attention = functools.partial(MultiHeadAttention, is_cross=True)
        self.cross_layers = create_stack(config, rngs, create_cross_attention)
        if is_shared:
            return
        self.layers = create_stack(dataclasses.replace(config, source_length=0), rngs)
        self.norm = LayerNorm(config)
        if config.positions == "learned":
            self.positions = create_embedding(config, max_length, rngs)


class EncoderDecoderModel(LanguageModel):
    """A shared decoder also keeps the masked-LM head that its layers were trained with."""

    def __init__(
        self,
        config: ModelConfig,
        layer_count: int,
        max_length: int,
        is_shared: bool,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(config, rngs, has_transform=is_shared, has_global_prefix=True)
        positions = "learned" if config.positions == "learned" else "rotary"
        self.is_shared = is_shared
        self.decoder_config = dataclasses.replace(
            config,
            attention=Dense(),
            layer_attention=(),
            num_layers=layer_count,
            positions=positions,
        )
        self.decoder = Decoder(self.decoder_config, max_length, is_shared, rngs)

    def get_decoder_stack(self) -> DecoderLayer:
        layers = self.encoder.layers if self.is_shared else self.decoder.layers
        return DecoderLayer(layers, self.decoder.cross_layers)

    def get_decoder_norm(self) -> LayerNorm:
        return self.encoder.norm if self.is_shared else self.decoder.norm

    def embed_decoder_inputs(
        self, ids: Int[Array, "B T"], positions: Array, key: PRNGKeyArray | None
    ) -> Array:
        config, embeddings = self.decoder_config, self.encoder.embeddings
        if self.is_shared:
            x = embeddings(ids, positions, jnp.zeros_like(ids))
        else:
            x = embeddings.embed_tokens(ids)
            x += self.decoder.positions(positions) if config.positions == "learned" else 0
        return apply_input_norm(config, self.get_decoder_norm(), x, key)

    def decode(
        self,
        memory: EncoderMemory,
        ids: Int[Array, "B T"],
        key: PRNGKeyArray | None,
        documents: Int[Array, "B T"] | None = None,
    ) -> Float[Array, "B T E"]:
        """The hidden states under teacher forcing.

        Args:
          documents: for packed targets, the 1-based index in `memory` at which each one's document
            starts. It is 0 for padding.
        """
        config, mask = self.decoder_config, jnp.ones(ids.shape, bool)
        segments = ranges = None
        if documents is not None:
            segments = find_segments(documents, documents > 0)
            ranges = jax.tree.map(
                lambda x: jnp.take_along_axis(x, (documents - 1).clip(0), 1), memory.segments
            )
        positions = get_positions(segments, ids.shape[1])
        branch = SchemeBranch(
            config, Dense(), mask, positions, causal=True, right_padded=True, segments=segments
        )
        memory_branches = [MemoryBranch(config, memory.mask, ranges=ranges)]
        extension = get_context_extension(config)
        if extension and extension.window_length < memory.mask.shape[1]:
            is_gated = extension.get_gated_mask(memory.mask, memory.segments)
            memory_branches = [
                MemoryBranch(config, memory.mask & ~is_gated, ranges=ranges),
                MemoryBranch(config, memory.mask & is_gated, is_gated=True, ranges=ranges),
            ]

        def apply_layer(layer: DecoderLayer, x: Array, index: Array) -> tuple[Array, None]:
            key_values = layer.cross_attention.project_kv(memory.states)
            return layer(x, branch, key_values, memory_branches, index, key), None

        x = self.embed_decoder_inputs(ids, positions, key)
        layer_fns = [apply_layer] * config.num_layers
        x, _ = scan_layers(self.get_decoder_stack(), layer_fns, x, key is not None)
        return apply_final_norm(config, self.get_decoder_norm(), x)
